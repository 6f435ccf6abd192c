"""The VGPUActivity resource. crds/vgpuactivities.yaml describes each field."""

import datetime

import msgspec

from vgpu_api.k8s.objects import Model, Object

MOST_SLICES = 1024
REPORT_EVERY_S = 30
REPORT_LIFE_S = 45
_MOST_AHEAD_S = 5  # Each reader knows the API server's clock only to about a second.


class SliceActivity(Model, frozen=True, kw_only=True):
    """What one container uses of one GPU. None stands for what could not be measured."""

    container: int  # Not its name, which is often the pod's.
    gpu: str
    memory_mib: int | None = msgspec.field(default=None, name="memoryMiB")
    peak_memory_mib: int | None = msgspec.field(default=None, name="peakMemoryMiB")
    cores: int | None = None
    peak_cores: int | None = None
    sharers: int = 1  # The containers that have this slice, through one claim.


class PodActivity(Model, frozen=True, kw_only=True):
    """What one pod does with its slices."""

    uid: str
    idle_seconds: int | None = None
    watched_seconds: int = 0
    slices: tuple[SliceActivity, ...] = ()

    @property
    def surely_idle_s(self) -> int:
        """The idle time since the last gap in the polls, in which the pod may have worked."""
        return min(self.idle_seconds or 0, self.watched_seconds)


class ActivityStatus(Model, frozen=True):
    """One report of an agent."""

    measured_at: datetime.datetime | None = None
    gpu_memory_mib: dict[str, int] = msgspec.field(default={}, name="gpuMemoryMiB")
    mig_shares: dict[str, float] = {}
    pods: tuple[PodActivity, ...] = ()

    def life_left_s(self, server_time: float) -> float:
        """How much longer the report counts. One dated in the future does not count."""
        if self.measured_at is None:
            return 0
        age_s = server_time - self.measured_at.timestamp()
        return max(0, REPORT_LIFE_S - max(0, age_s)) if age_s > -_MOST_AHEAD_S else 0


class VGPUActivity(Object, frozen=True):
    """What the pods do with their slices, on the Node that has the same name."""

    status: ActivityStatus = ActivityStatus()
