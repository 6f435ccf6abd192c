"""What a gang needs before it can start, and what a PodGroup says of it."""

import collections
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from vgpu_operator.core.model.pods import GangTopology, Membership, MinResources, PendingPod, Roles

MAX_GANG = 2500


class Member(Protocol):
    """A pod of a gang, waiting or placed."""

    @property
    def membership(self) -> Membership: ...


M = TypeVar("M", bound=Member)


class Minimum(NamedTuple):
    """How many pods of a gang must run together: in all, and of each role."""

    size: int = 0
    roles: Roles = ()

    def up_to(self, wave_size: int) -> "Minimum":
        """What is needed while the controller makes only so many pods. Zero is no limit."""
        return Minimum(wave_size) if 0 < wave_size < self.size else self

    def lacking_roles(self, present: Collection[Member]) -> collections.Counter[str]:
        lacking = collections.Counter(dict(self.roles))
        if lacking:
            lacking.subtract(each.membership.role for each in present)
        return +lacking

    def missing(self, present: Collection[Member]) -> int:
        """How many more pods it takes. Spare pods of one role do not stand in for another's."""
        return max(self.size - len(present), self.lacking_roles(present).total())

    def split(
        self, candidates: Sequence[M], present: Collection[Member]
    ) -> tuple[list[M], list[M]]:
        """Returns the first candidates that complete the core, and the others."""
        lacking = self.lacking_roles(present)
        of_any_role = self.missing(present) - lacking.total()
        core: list[M] = []
        surplus: list[M] = []
        for each in candidates:
            if lacking[each.membership.role] > 0:
                lacking[each.membership.role] -= 1
                core.append(each)
            elif of_any_role > 0:
                of_any_role -= 1
                core.append(each)
            else:
                surplus.append(each)
        return core, surplus


def earliest_wave(members: Iterable[Member]) -> int:
    return min(filter(None, (each.membership.wave_size for each in members)), default=0)


def latest_wave(members: Iterable[Member]) -> int:
    """Returns zero where one of them holds nothing back."""
    waves = {each.membership.wave_size for each in members}
    return 0 if 0 in waves else max(waves, default=0)


class Group(msgspec.Struct, frozen=True, kw_only=True):
    """What a PodGroup says of its pods."""

    size: int = 0  # Zero where its pods are no gang.
    roles: Roles = ()
    min_resources: MinResources | None = None
    topology: GangTopology | None = None
    pool: str = ""
    queue: str = ""
    priority: int | None = None
    may_evict: bool = True
    non_preemptible: bool | None = None  # In KAI's sense. None where it does not say.
    has_no_surplus: bool = False  # Its pods may only be evicted all together.
    problem: str = ""  # What it requires that we cannot give, with the cure.

    def problem_for(self, pods: Iterable[PendingPod]) -> str:
        """Its pool is no part of a pod's shape, so the pods must name that themselves."""
        if self.pool and any(p.shape.asks and p.shape.gpu_rules.pool != self.pool for p in pods):
            return f"it is for the node pool {self.pool}; give its pods the same label"
        return self.problem
