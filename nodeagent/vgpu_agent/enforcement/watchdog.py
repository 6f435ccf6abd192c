"""Notices containers outside their slices. It reports; only the operator evicts."""

import dataclasses
from collections.abc import Callable, Container, Iterable

from vgpu_agent.enforcement.attribution import ContainerUsage
from vgpu_agent.node.profile import Profile
from vgpu_api.client.events import Event, Subject
from vgpu_api.vgpunodes import REPEAT_REPORT_S, Violation

_TOLERANCE = 1.1
_TOLERANCE_MIB_PER_PROCESS = 512
# The library misses loaded code, graphs and the stacks of kernels: up to 1,940 MiB on an H100.
_TOLERANCE_MIB_PER_CAPPED_PROCESS = 2560


@dataclasses.dataclass
class Breach:
    """A container's use of a GPU beyond its slice, over consecutive polls."""

    use: ContainerUsage
    sightings: int = 0
    grave_since: float | None = None
    report: Violation | None = None

    @property
    def kind(self) -> str:
        return "SliceExceeded" if self.use.slice else "GPUNotAssigned"

    @property
    def confirmed(self) -> bool:
        """One sighting could be of a process ID that has just been reused."""
        return self.sightings >= 2

    @property
    def grave(self) -> bool:
        return _is_over(self.use, tolerant=True) if self.use.slice else self.use.ours

    def __str__(self) -> str:
        use = self.use
        limit = (
            f"over its slice of {use.slice.memory_mib} MiB"
            if use.slice
            else "which it was not given"
        )
        uses = "and the others of its claim use" if use.is_pooled else "uses"
        return f"container {use.container} {uses} {use.memory_mib} MiB on GPU {use.gpu}, {limit}"


class Watchdog:
    """Follows breaches from poll to poll, and reports the grave ones that last."""

    def __init__(self, record: Callable[[Event], object]) -> None:
        self._record = record
        self._breaches: dict[tuple[str, str, str], Breach] = {}

    @property
    def breaches(self) -> list[Breach]:
        return [breach for breach in self._breaches.values() if breach.confirmed]

    @property
    def violations(self) -> tuple[Violation, ...]:
        return tuple(breach.report for breach in self.breaches if breach.report)

    def review(
        self,
        uses: Iterable[ContainerUsage],
        profile: Profile,
        now: float,
        preloaded: Container[tuple[str, str]] = (),
    ) -> None:
        """Takes one poll's uses. A breach that they do not show is over, also if data is missing.

        `preloaded` has the pod UID and name of each container with HAMi-core's library. That counts
        less than NVML does, so a container which keeps to its cap can be over its slice.
        """
        before, self._breaches = self._breaches, {}
        for use in uses:
            container = use.pod.metadata.uid, use.container
            if _is_over(use, tolerant=container in preloaded):
                key = *container, use.gpu
                breach = self._breaches[key] = before.get(key) or Breach(use)
                breach.use = use
                breach.sightings += 1
                if breach.sightings == 2:
                    self._record(Event(Subject.of("Pod", use.pod), breach.kind, str(breach)))
                _update_report(breach, profile, now)


def _is_over(use: ContainerUsage, *, tolerant: bool) -> bool:
    if use.slice is None:
        return True
    tolerated = (
        use.slice.memory_mib * _TOLERANCE
        + (len(use.pids) - use.capped) * _TOLERANCE_MIB_PER_PROCESS
        + use.capped * _TOLERANCE_MIB_PER_CAPPED_PROCESS
    )
    return use.memory_mib > (tolerated if tolerant else use.slice.memory_mib)


def _update_report(breach: Breach, profile: Profile, now: float) -> None:
    if not breach.grave or profile.watchdog != "evict":
        breach.grave_since = breach.report = None
        return
    if breach.grave_since is None:
        breach.grave_since = now
    seconds = int(now - breach.grave_since)
    due = breach.report.seconds + REPEAT_REPORT_S if breach.report else profile.evict_after_seconds
    if seconds >= due:
        breach.report = Violation(breach.use.pod.metadata.uid, str(breach), seconds)
