"""Joins the ways of holding containers to their slices."""

import time
from collections.abc import Container
from pathlib import Path

from vgpu_agent.enforcement import attribution
from vgpu_agent.enforcement.attribution import ContainerUsage, MeasuredUsage
from vgpu_agent.enforcement.driver_limits import DriverLimits
from vgpu_agent.enforcement.foreign import ForeignMemory
from vgpu_agent.enforcement.levels import Levels
from vgpu_agent.enforcement.libraries import Libraries
from vgpu_agent.enforcement.preload import Preload
from vgpu_agent.enforcement.watchdog import Watchdog
from vgpu_agent.gpus.sensor import Sensor, Survey
from vgpu_agent.host import Host
from vgpu_agent.node.events import EventRecorder
from vgpu_agent.node.view import NodeView
from vgpu_agent.slices.checkpoint import Checkpoint, Grant, Key


class Enforcer:
    """Caps containers as they start, and measures what they then use."""

    def __init__(
        self,
        node: NodeView,
        checkpoint: Checkpoint,
        sensor: Sensor,
        events: EventRecorder,
        *,
        host: Host,
        state_dir: Path,
        preloads: bool,
    ) -> None:
        self._node = node
        self._checkpoint = checkpoint
        self._host = host
        self._libraries = Libraries(state_dir)
        self.driver_limits = DriverLimits(sensor, host, node, checkpoint)
        self.levels = Levels(node, self.driver_limits, self._libraries if preloads else None)
        self.preload = Preload(state_dir, self._libraries, host)
        self.watchdog = Watchdog(events.record_rarely)
        self.foreign = ForeignMemory()
        self.measured = MeasuredUsage()

    async def run(self) -> None:
        self.preload.prepare(*self._checkpoint.all())
        await self.driver_limits.run()

    def reconcile(self, driver_version: str) -> None:
        self._libraries.refresh()
        self.preload.clean_up(self._checkpoint.all())
        if self._checkpoint.by_claim:
            self.preload.follow_claims(
                self._checkpoint.all(), self._checkpoint.users(self._node.live_pods)
            )
        self.driver_limits.reconcile(driver_version)

    def before_start(self, grants: list[Grant]) -> None:
        self.preload.prepare(*grants, starting=True)
        self.driver_limits.before_start(grants)

    def measure(self, survey: Survey, advertised: Container[str]) -> None:
        """`advertised` has the UUIDs of the GPUs that we share. Others' pods may use the rest."""
        self.measured = attribution.measure(
            survey.readings, self._node.live_pods, self._checkpoint.slices_of, self._host
        )
        self.foreign.observe(self.measured.foreign_mib)
        by_slice: dict[tuple[Key, str], list[ContainerUsage]] = {}
        preloaded = set()
        for use in self.measured.uses:
            container = use.pod.metadata.uid, use.container
            grant = self._checkpoint.grants_of(use.pod).get(use.container)
            if grant and grant.library:
                preloaded.add(container)
            if (use.ours or use.gpu in advertised) and not (use.slice and grant and grant.whole):
                by_slice.setdefault((grant.key if grant else container, use.gpu), []).append(use)
        judged = (use for uses in by_slice.values() for use in attribution.pooled(uses, self._host))
        self.watchdog.review(judged, self._node.profile, time.monotonic(), preloaded)

    def forget_measurements(self) -> None:
        self.measured = MeasuredUsage()
        self.watchdog.review([], self._node.profile, time.monotonic())
