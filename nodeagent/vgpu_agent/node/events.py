"""Tells people what the agent found, in its log and in events."""

import asyncio
import contextlib
import functools
import logging

from vgpu_api.client import failures
from vgpu_api.client.events import Event
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube

log = logging.getLogger(__name__)

_MOST_QUEUED = 1000
_BETWEEN_POSTS_S = 0.05
_QUIET_S = 600


class EventRecorder:
    """Logs events, and posts them in the background at a limited rate."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._queue: asyncio.Queue[Event] = asyncio.Queue(_MOST_QUEUED)
        self._recent: set[object] = set()

    def record(self, event: Event) -> None:
        level = logging.WARNING if event.warning else logging.INFO
        log.log(level, "%s %s: %s", event.subject.kind, event.subject.key, event.message)
        if event.subject.uid:
            with contextlib.suppress(asyncio.QueueFull):
                self._queue.put_nowait(event)

    def record_rarely(self, event: Event) -> None:
        """Drops repeats for a while, since a pod can cause some events again and again."""
        if (key := (event.subject, event.reason)) not in self._recent:
            self._recent.add(key)
            asyncio.get_running_loop().call_later(_QUIET_S, self._recent.discard, key)
            self.record(event)

    async def run(self) -> None:
        while True:
            event = await self._queue.get()
            await asyncio.sleep(_BETWEEN_POSTS_S)
            try:
                await failures.retry(functools.partial(event.post, self._kube, "vgpu-agent"))
            except KubeError as error:
                log.warning("cannot post an event: %s", error)
