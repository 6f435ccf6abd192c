"""Watches pending pods and VGPUNodes with Kopf. No other module knows Kopf or its workarounds.

Only `on.event` is used: Kopf's other handlers write annotations and finalizers on what they watch.
We replace two of Kopf's private functions, so pyproject.toml pins its minor version.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
from collections.abc import AsyncIterator
from typing import Any, cast

import kopf
import msgspec
from kopf._cogs.clients import fetching, watching
from kopf._core.reactor import inventory

from vgpu_api import names
from vgpu_api.client.failures import retry_forever
from vgpu_api.client.kube import TIMEOUT_S, Kube
from vgpu_api.errors import SetupError
from vgpu_api.k8s import pods
from vgpu_api.process import tasks
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.informers import Informers

log = logging.getLogger(__name__)

# Kopf narrates every event and every retry. We log what matters of that ourselves.
_LOG_LEVELS = {
    "kopf": logging.WARNING,
    "kopf.objects": logging.ERROR,
    "kopf._core.reactor": logging.CRITICAL,
}
_KOPFS_WATCH = watching.infinite_watch


class KopfWatches:
    """Passes the events of Kopf's two watches to our handlers, and restarts Kopf when it fails."""

    def __init__(self, kube: Kube, handlers: EventHandlers, informers: Informers) -> None:
        self.started = asyncio.Event()
        """Set once Kopf has started for the first time."""
        self._kube = kube
        self._handlers = handlers
        self._informers = informers

    async def run(self, stop: asyncio.Event) -> None:
        """Runs until the process ends. `stop` is the event that SIGINT and SIGTERM must set."""
        for name, level in _LOG_LEVELS.items():
            logging.getLogger(name).setLevel(level)
        fetching.fetch_objs = functools.partial(_our_listing, self._informers)
        watching.infinite_watch = functools.partial(_without_echoes, self._handlers)
        try:
            for pause_s in tasks.backoff(0.5):
                try:
                    await self._run_once(stop)
                except SetupError:
                    raise
                except Exception as error:
                    log.warning("watching pending pods failed, and starts again: %r", error)
                await asyncio.sleep(pause_s)
        finally:
            # A watch that is cut off amid an event raises when it is cleaned up at exit.
            logging.getLogger("asyncio").disabled = True

    async def _run_once(self, stop: asyncio.Event) -> None:
        # `kopf.operator` would cancel every task that was started after it, ours too.
        running = await kopf.spawn_tasks(
            registry=_registry(self._kube, self._handlers),
            settings=_settings(self._informers.pending_pods),
            memories=_NoMemories(),
            identity=cast(Any, names.SCHEDULER),  # Else Kopf needs a user name, which UIDs lack.
            standalone=True,
            clusterwide=True,
            ready_flag=self.started,
        )
        tasks.set_on_signal(stop)  # Kopf has just taken the signals.
        try:
            await tasks.first_of(running)
        finally:
            # When one of its watches fails, Kopf leaves the other running.
            for task in asyncio.all_tasks():
                if task.get_name().startswith("watcher for "):
                    task.cancel()


async def _our_listing(informers: Informers, **arguments: Any) -> AsyncIterator[Any]:
    """Lists in Kopf's place, and gives it only the version to watch from.

    Kopf would not say when a listing is whole, nor what was deleted while its watch was broken.
    """
    listings = {"pods": informers.list_pending_pods, "vgpunodes": informers.list_vgpunodes}
    plural = arguments["resource"].plural
    yield (), await retry_forever(listings[plural], f"list {plural}")


async def _without_echoes(handlers: EventHandlers, **arguments: Any) -> AsyncIterator[Any]:
    """Keeps from Kopf the events that only repeat our own Binding.

    Kopf starts a task for each event before it applies any filter, which costs a tenth of the
    bind rate.
    """
    async with contextlib.aclosing(cast(Any, _KOPFS_WATCH(**arguments))) as events:
        async for event in events:
            match event:
                case {"type": "DELETED", "object": {"metadata": {"uid": uid}}} if (
                    handlers.planner.view.is_placed(uid)
                ):
                    handlers.pending_pod_gone(uid)
                case _:
                    yield event


class _NoDiffBase(kopf.DiffBaseStorage):
    """Spares Kopf a deep copy of each object, for a diff that `on.event` never uses."""

    def build(self, **_: Any) -> Any:
        return None

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


class _NoMemories(inventory.ResourceMemories):
    """Kopf would keep a record of each object until it sees it deleted, which it often does not."""

    async def recall(self, *arguments: Any, **options: Any) -> inventory.ResourceMemory:
        options["ephemeral"] = True
        return await super().recall(*arguments, **options)


def _settings(pending_pods: str) -> kopf.OperatorSettings:
    tuned = kopf.OperatorSettings()
    tuned.watching.field_selectors["v1", "pods"] = pending_pods
    tuned.persistence.diffbase_storage = _NoDiffBase()
    tuned.queueing.idle_timeout = 0.05
    tuned.queueing.exit_timeout = 0.1
    tuned.posting.enabled = False
    tuned.scanning.disabled = True
    tuned.networking.error_backoffs = itertools.repeat(1)  # Outlasts any outage.
    tuned.networking.connect_timeout = TIMEOUT_S
    tuned.networking.request_timeout = 4 * TIMEOUT_S
    tuned.process.ultimate_exiting_timeout = None
    return tuned


def _registry(kube: Kube, handlers: EventHandlers) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def log_in(**_: Any) -> kopf.AiohttpSession:
        return kopf.AiohttpSession(server=kube.server, aiohttp_session=kube.session())

    @kopf.on.event("", "v1", "pods", registry=registry)
    async def pending_pod(*, event: Any, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        if event["type"] == "DELETED":
            handlers.pending_pod_gone(metadata["uid"])
        elif handlers.is_news(metadata["uid"], metadata["resourceVersion"]):
            handlers.pending_pod(msgspec.convert(event["object"], pods.Pod))

    @kopf.on.event(names.GROUP, names.VERSION, "vgpunodes", registry=registry)
    async def vgpunode(*, event: Any, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        if event["type"] == "DELETED":
            handlers.vgpunode_gone(metadata["name"], metadata["uid"])
        else:
            handlers.vgpunode_body(event["object"])

    return registry
