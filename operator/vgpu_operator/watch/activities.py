"""Feeds the planner with how long pods have been idle, while some queue has an `idleAfter`."""

import asyncio

from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.client.watching import OptionalWatch
from vgpu_api.process import tasks
from vgpu_api.vgpuactivities import VGPUActivity
from vgpu_operator.core.planner import Planner


class Activities:
    """A watch of VGPUActivities that runs only while it is needed, since every node writes one."""

    def __init__(self, kube: Kube, planner: Planner) -> None:
        self.queues_changed = asyncio.Event()
        self._kube = kube
        self._planner = planner
        self._watch = OptionalWatch(
            kube,
            paths.VGPUACTIVITIES,
            VGPUActivity,
            on_change=self._changed,
            on_gone=lambda node: planner.set_idle(node, {}, 0),
        )

    async def load(self) -> None:
        if self._is_needed:
            await self._watch.load()

    async def run(self) -> None:
        while True:
            await self._until(is_needed=True)
            await tasks.race(self._watch.run(), self._until(is_needed=False))

    async def synced(self) -> None:
        """A plan that evicts idle pods can be resumed only once they are known to be idle."""
        while self._is_needed and not self._watch.synced.is_set():
            await asyncio.sleep(0.05)

    @property
    def _is_needed(self) -> bool:
        return self._planner.view.queues.has_idle_after

    async def _until(self, *, is_needed: bool) -> None:
        while self._is_needed != is_needed:
            await tasks.wait_for(self.queues_changed, None)

    def _changed(self, source: VGPUActivity) -> None:
        idle_s = {pod.uid: seconds for pod in source.status.pods if (seconds := pod.surely_idle_s)}
        life_s = source.status.life_left_s(self._kube.clock.now())
        self._planner.set_idle(source.key, idle_s, life_s)
