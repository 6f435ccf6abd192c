"""What the planner hands back. Each decision is a frozen value."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from vgpu_api.holds import HoldRecord
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.reasons import Code, Diagnosis, Eviction
from vgpu_operator.core.model.requests import Placement, Requester, Victim

_VICTIMS_NAMED = 5


class Bind(NamedTuple):
    """Send these pods' Bindings. The pods are already assumed."""

    placements: tuple[Placement, ...]
    requester: Requester


class Nominate(NamedTuple):
    """Record these places on their pods, and then evict the victims."""

    id: str
    placements: tuple[Placement, ...]
    victims: tuple[Victim, ...]
    is_recorded: bool = False  # An earlier leader has written the records.

    def records(self) -> list[HoldRecord]:
        """The victims are dealt out, so that no annotation grows with the whole gang."""
        victims, count = [victim.allocation.uid for victim in self.victims], len(self.placements)
        return [
            HoldRecord(
                uid=allocation.uid,
                plan=self.id,
                members=count,
                node=allocation.node,
                containers=allocation.slices,
                victims=victims[at::count],
            )
            for at, (_, allocation) in enumerate(self.placements)
        ]

    def diagnosis_on(self, node: str) -> Diagnosis:
        message = f"Waiting for pods to leave: room is held for it on {node}."
        named = ", ".join(victim.allocation.key for victim in self.victims[:_VICTIMS_NAMED])
        if (more := len(self.victims) - _VICTIMS_NAMED) > 0:
            named += f" and {more} more"
        eviction = Eviction.PLANNED if self.victims else Eviction.NOT_NEEDED
        return Diagnosis(Code.WAITING_FOR_VICTIMS, message, eviction=eviction, obstacle=named)


class Unschedulable(NamedTuple):
    """Tell these pods why they wait. It names only the pods to which that is news."""

    pods: tuple[PendingPod, ...]
    diagnosis: Diagnosis
    error: Exception | None = None


class Disband(NamedTuple):
    """Evict these pods together: a gang that stayed short, or borrowers of reserved GPUs."""

    victims: tuple[Victim, ...]
    reservation: str = ""  # Its version. An edit, or its end, spares those not yet evicted.


class ConfirmGang(NamedTuple):
    """Lift the provisional marks of these pods, since their gang runs."""

    members: Sequence[Allocation]


class Busy:
    """There is nothing to do after this step, but there are more steps to come."""


Decision = Bind | Nominate | Unschedulable | Disband | ConfirmGang | Busy

Decisions = collections.deque[Decision]
"""Those that have been made, and not yet handed back."""
