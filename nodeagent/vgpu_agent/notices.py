"""Tells people what the agent found, in its log and in events."""

import asyncio
import contextlib
import logging

from vgpu_api import tasks
from vgpu_api.events import Event
from vgpu_api.kube import Kube, KubeError

log = logging.getLogger(__name__)

_MOST_QUEUED = 1000
_BETWEEN_POSTS_S = 0.05
_QUIET_S = 600


class Notices:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._queue: asyncio.Queue[Event] = asyncio.Queue(_MOST_QUEUED)
        self._recent: set[object] = set()

    def tell(self, event: Event) -> None:
        level = logging.WARNING if event.warning else logging.INFO
        log.log(level, "%s %s: %s", event.subject.kind, event.subject.key, event.message)
        if event.subject.uid:
            with contextlib.suppress(asyncio.QueueFull):
                self._queue.put_nowait(event)

    def tell_rarely(self, event: Event) -> None:
        """For what a pod can cause again and again."""
        if (key := (event.subject, event.reason)) not in self._recent:
            self._recent.add(key)
            asyncio.get_running_loop().call_later(_QUIET_S, self._recent.discard, key)
            self.tell(event)

    async def run(self) -> None:
        while True:
            event = await self._queue.get()
            for pause_s in tasks.backoff(_BETWEEN_POSTS_S):
                await asyncio.sleep(pause_s)
                try:
                    await event.post(self._kube, "vgpu-agent")
                    break
                except KubeError as error:
                    if not error.may_pass:
                        log.warning("cannot post an event: %s", error)
                        break
