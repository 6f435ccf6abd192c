"""A fence keeps room for a request by an allocation on top of the pods that are there.

Newcomers get only what is left beside both. A fence evicts nothing, and is charged to nobody.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.pods import Footprint
from vgpu_operator.core.model.requests import Requester
from vgpu_operator.core.nominations.reserved_room import ReservedRoom


@dataclasses.dataclass(frozen=True, eq=False)
class Fence:
    """The room that is kept for one request."""

    requester: Requester
    kept_for: dict[str, Allocation]
    """By the UID of a pod that waits, or of one that is to be replaced."""

    @property
    def uids(self) -> list[str]:
        return [allocation.uid for allocation in self.kept_for.values()]

    @property
    def first(self) -> Allocation:
        return next(iter(self.kept_for.values()))

    @property
    def nodes(self) -> set[str]:
        return {allocation.node for allocation in self.kept_for.values()}


class Fencing(NamedTuple):
    """The fences as one request sees them."""

    own: Sequence[Fence] = ()
    others: Sequence[Fence] = ()
    reserved: ReservedRoom | None = None

    @property
    def own_uids(self) -> list[str]:
        return [uid for fence in self.own for uid in fence.uids]


def in_place_of(pod: Allocation, owner: Owner) -> Allocation:
    """Returns an allocation with the pod's room and ports, but no labels, rules or volumes."""
    kept = pod.tentative(State.FENCED)
    own = kept.footprint
    return msgspec.structs.replace(
        kept,
        uid=f"{owner.name} {pod.uid}",  # It only has to differ from every other.
        owner=owner,
        footprint=Footprint(namespace=own.namespace, resources=own.resources, ports=own.ports),
        volume_choices=(),
    )
