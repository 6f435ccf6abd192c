"""What the kubelet and the agent admit pods against.

The kubelet fails a pod for good if its slot or its memory has been withdrawn. So the operator hears
of every reduction first, and the kubelet only once no pod can still be on its way.
"""

import dataclasses

from vgpu_api.k8s.requests import Amounts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Allocatable:
    """The slots, the totals on the Node, and the size of each GPU."""

    slots: dict[str, bool] = dataclasses.field(default_factory=dict)
    """Whether each is healthy, by ID."""
    totals: Amounts = dataclasses.field(default_factory=dict)
    ceiling_mib: dict[str, int] = dataclasses.field(default_factory=dict)
    """The most that a GPU's slices may add up to, by UUID."""

    def at_least(self, other: "Allocatable") -> "Allocatable":
        healthy = {slot: True for slot, is_healthy in other.slots.items() if is_healthy}
        return Allocatable(
            slots=self.slots | healthy,
            totals=_larger(self.totals, other.totals),
            ceiling_mib=_larger(self.ceiling_mib, other.ceiling_mib),
        )


class GracePeriod:
    """Lets `allocatable` grow at once, and shrink only after the operator has had time to know."""

    def __init__(self, seconds: float) -> None:
        self.allocatable = Allocatable()
        self._seconds = seconds
        self._published_since: float | None = None

    def update(self, wanted: Allocatable, now: float, *, is_published: bool) -> None:
        """`is_published` says whether the VGPUNode already shows the GPUs that `wanted` is for."""
        if not is_published:
            self._published_since = None
        elif self._published_since is None:
            self._published_since = now
        is_over = self._published_since is not None and now - self._published_since >= self._seconds
        self.allocatable = wanted if is_over else wanted.at_least(self.allocatable)


def _larger(one: dict[str, int], other: dict[str, int]) -> dict[str, int]:
    return {key: max(one.get(key, 0), other.get(key, 0)) for key in one | other}
