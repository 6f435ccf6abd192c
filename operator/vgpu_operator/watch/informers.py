"""What the operator reads from the API server, apart from what Kopf watches."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from vgpu_api import names
from vgpu_api.client import listing, paths
from vgpu_api.client.kube import Kube, Page
from vgpu_api.client.watching import BY_UID, Watch
from vgpu_api.k8s import objects, pods, storage
from vgpu_api.k8s.objects import Body
from vgpu_api.process import tasks
from vgpu_operator.watch.claim_informers import ClaimInformers
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.pod_groups import PodGroups
from vgpu_operator.watch.policy_informers import PolicyInformers

T = TypeVar("T")

_TIDY_EVERY_S = 30
_STORAGE: dict[str, type[objects.Object]] = {
    paths.CLAIMS: storage.Claim,
    paths.VOLUMES: storage.Volume,
    f"{paths.STORAGE}/storageclasses": storage.StorageClass,
    f"{paths.STORAGE}/csinodes": storage.CsiNode,
    f"{paths.STORAGE}/csidrivers": storage.CsiDriver,
    f"{paths.STORAGE}/csistoragecapacities": storage.StorageCapacity,
    f"{paths.STORAGE}/volumeattachments": storage.Attachment,
}


class Informers:
    """Our own watches, and the listings from which Kopf's watches start."""

    def __init__(self, kube: Kube, handlers: EventHandlers) -> None:
        self._kube = kube
        self._handlers = handlers
        handlers.agents.namespaces.add(kube.namespace)
        handlers.owners.has_reader = True
        # A field selector cannot name several schedulers, so with aliases the handlers pick ours.
        ours = f",spec.schedulerName={names.SCHEDULER}" if len(handlers.schedulers) == 1 else ""
        self.pending_pods = f"spec.nodeName={ours}"
        self.policies = PolicyInformers(kube, handlers)
        self.dra = ClaimInformers(kube, handlers.claims)
        self.storage_changed = asyncio.Event()
        self._listed = {paths.PODS: asyncio.Event(), paths.VGPUNODES: asyncio.Event()}
        """Of what Kopf watches."""
        self.bound_pods = Watch(
            kube,
            paths.PODS,
            pods.Pod,
            on_change=handlers.bound_pod,
            on_gone=handlers.bound_pod_gone,
            fields=f"spec.nodeName!=,{pods.UNFINISHED}",
            key=BY_UID,
            starts_from_cache=True,
        )
        self._watches: list[Watch[Any] | PodGroups] = [
            self.bound_pods,
            Watch(
                kube,
                paths.PODS,
                pods.Pod,
                on_change=handlers.succeeded_pod,
                on_gone=handlers.succeeded_pod_gone,
                fields=f"status.phase=Succeeded{ours}",
                key=BY_UID,
                starts_from_cache=True,
            ),
            Watch(
                kube,
                paths.PODS,
                pods.Pod,
                on_change=handlers.foreign_pending_pod,
                on_gone=handlers.planner.rival_gone,
                fields=f"spec.nodeName=,spec.schedulerName!={names.SCHEDULER}",
                key=BY_UID,
                starts_from_cache=True,
            ),
            *self.policies.watches,
            self.dra.claims,
            Watch(
                kube,
                paths.NODES,
                objects.Node,
                on_change=handlers.node,
                on_gone=handlers.node_gone,
                starts_from_cache=True,
            ),
            Watch(
                kube,
                paths.NAMESPACES,
                objects.Object,
                on_change=handlers.namespace,
                on_gone=handlers.namespace_gone,
            ),
            *itertools.starmap(self._storage_watch, _STORAGE.items()),
        ]

    async def load(self) -> None:
        """Reads everything once, for a command that only looks."""
        loads = (watch.load() for watch in self._watches)
        await asyncio.gather(self.list_vgpunodes(), *loads, self.dra.load())
        await self.list_pending_pods()
        await self._handlers.owners.load(self._kube)
        self.policies.flush()
        await self.policies.activities.load()

    async def run(self) -> None:
        await tasks.race(
            self._forget_vanished(),
            self._handlers.owners.run(self._kube),
            self.policies.activities.run(),
            self.dra.run(),
            *(watch.run() for watch in self._watches),
        )

    @property
    def is_synced(self) -> bool:
        return all(event.is_set() for event in self._first_listings())

    async def synced(self) -> None:
        """Returns when the planner knows the whole cluster."""
        for event in self._first_listings():
            await event.wait()
        await self.dra.synced()
        await self._handlers.owners.synced()
        self.policies.flush()
        await self.policies.activities.synced()

    async def list_pending_pods(self) -> str:
        """Returns the version to watch from."""
        handlers, listed = self._handlers, set()
        async for page in self._pages(paths.PODS, pods.Pod, {"fieldSelector": self.pending_pods}):
            for pod in page.items or ():
                listed.add(uid := pod.metadata.uid)
                if handlers.is_news(uid, pod.metadata.resource_version):
                    handlers.pending_pod(pod)
        for uid in handlers.pending.keys() - listed:
            handlers.pending_pod_gone(uid)
        self._listed[paths.PODS].set()
        return page.metadata.resource_version

    async def list_vgpunodes(self) -> str:
        """Returns the version to watch from."""
        handlers, listed = self._handlers, set()
        async for page in self._pages(paths.VGPUNODES, Body, {}):
            for body in page.items or ():
                listed.add(body["metadata"]["name"])
                handlers.vgpunode_body(body)
        for name in handlers.vgpunodes.keys() - listed:
            handlers.vgpunode_gone(name, handlers.vgpunodes[name].metadata.uid)
        self._listed[paths.VGPUNODES].set()
        return page.metadata.resource_version

    def _pages(self, path: str, kind: type[T], params: dict[str, str]) -> AsyncIterator[Page[T]]:
        """A later listing must not be older than what the watch has reported."""
        version = listing.NEWEST if self._listed[path].is_set() else listing.ANY_VERSION
        return listing.pages(self._kube, path, kind, params, version)

    def _first_listings(self) -> list[asyncio.Event]:
        return [*self._listed.values(), *(watch.synced for watch in self._watches)]

    async def _forget_vanished(self) -> None:
        """A pod that was deleted while its Binding was on its way leaves no other trace."""
        pending, view = self._handlers.pending, self._handlers.planner.view
        while True:
            await asyncio.sleep(_TIDY_EVERY_S)
            self._handlers.translated.keep_only(lambda uid: uid in pending or view.is_placed(uid))

    def _storage_watch(self, path: str, kind: type[objects.Object]) -> Watch[Any]:
        def pass_on(key: str, item: objects.Object | None = None) -> None:
            self._handlers.planner.set_storage(kind, key, item)
            self.storage_changed.set()
            self.storage_changed.clear()

        return Watch(
            self._kube, path, kind, on_change=lambda item: pass_on(item.key, item), on_gone=pass_on
        )
