"""What the planner hands back. Each decision is a frozen value."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vgpu_api import text
from vgpu_api.holds import HoldRecord
from vgpu_api.resizes import Answer, Record
from vgpu_operator.core.model import idle
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.reasons import Code, Diagnosis, Rule
from vgpu_operator.core.model.requests import Placement, Requester, Victim, eviction_of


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
                idle={
                    pod.uid: idle.digest(pod.lineage)
                    for pod in (
                        v.allocation for v in self.victims[at::count] if v.rule is Rule.IDLE
                    )
                    if pod.lineage
                },
            )
            for at, (_, allocation) in enumerate(self.placements)
        ]

    def diagnoses(self) -> Iterator[tuple[PendingPod, Diagnosis]]:
        """What each of its pods is told."""
        namespace, victims = self.placements[0].pod.namespace, [v.allocation for v in self.victims]
        own = [each.key for each in victims if each.namespace == namespace]
        others = [each.key for each in victims if each.namespace != namespace]
        counted = f"{text.count(len(others), 'pod')} outside its namespace" if others else ""
        common = Diagnosis(
            Code.WAITING_FOR_VICTIMS,
            "",
            eviction=eviction_of(self.victims),
            obstacle=", and ".join(filter(None, (text.some(own), counted))),
            withheld=text.some(others),
        )
        for pod, allocation in self.placements:
            message = f"Waiting for pods to leave: room is held for it on {allocation.node}."
            yield pod, common._replace(message=message)

    def requester_for(self, namespace: str | None) -> str:
        """Names the request as a namespace may know it, or with None as an administrator may."""
        first, count = self.placements[0].allocation, len(self.placements)
        if namespace in (None, first.namespace):
            return first.key + (f" and {text.count(count - 1, 'other pod')}" if count > 1 else "")
        return f"{text.count(count, 'pod')} of queue {first.queue} in another namespace"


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


class WarnIdle(NamedTuple):
    """Tell this pod that it has been idle for so long that it makes way."""

    pod: Allocation
    idle_after_s: int


class Resize(NamedTuple):
    """Write these slices and their record onto this version of a running pod."""

    after: Allocation
    record: Record
    version: str
    grows: bool  # If so, the room is already booked.


class ResizeAnswered(NamedTuple):
    """Tell this pod how its resize stands. There is no answer where it asks for none."""

    uid: str
    answer: Answer | None


class Busy:
    """There is nothing to do after this step, but there are more steps to come."""


Decision = (
    Bind
    | Nominate
    | Unschedulable
    | Disband
    | ConfirmGang
    | WarnIdle
    | Resize
    | ResizeAnswered
    | Busy
)

Decisions = collections.deque[Decision]
"""Those that have been made, and not yet handed back."""
