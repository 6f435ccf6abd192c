"""The units that make way for any request, because all of their work is idle."""

import functools
from collections.abc import Collection, Set

from vgpu_operator.core import pacing
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.preemption import units
from vgpu_operator.core.preemption.units import Bucket, Unit, UnitIndex


class IdleUnits:
    """The idle units at one moment. Other tiers may offer the same pods, in units of their own."""

    def __init__(self, cache: Cache) -> None:
        self.buckets: list[Bucket] = []
        self._uids: dict[str, Set[str]] = {}
        self._usage = usage = cache.queue_usage
        for leaf, idle in cache.idle.by_leaf.items():
            compute = functools.partial(self._in_leaf, leaf, idle)
            buckets, self._uids[leaf] = usage.memo(("idle", leaf), leaf, compute, also=idle)
            self.buckets += buckets

    def has_pods_of(self, unit: Unit) -> bool:
        return unit.members[0].uid in self._uids.get(unit.queue, ())

    def _in_leaf(self, leaf: str, idle: Set[str]) -> tuple[list[Bucket], Set[str]]:
        is_idle_gang = functools.cache(lambda gang: _is_idle(self._usage.gang(gang), idle))
        found = [
            Unit(unit.members, unit.priority, core=unit.core, is_idle=True)
            for unit in pacing.paced(UnitIndex(self._usage).all_of(leaf).units)
            if all(
                is_idle_gang(each.membership.gang) if each.membership.gang else each.uid in idle
                for each in unit.members
            )
        ]
        return units.in_buckets(found), {member.uid for member in units.members_of(found)}


def _is_idle(gang: Collection[Allocation], idle: Set[str]) -> bool:
    """Whether all its pods with GPUs are idle. A member of another scheduler rules that out."""
    live = [member for member in gang if member.state is not State.SUCCEEDED]
    return (
        any(member.uses_gpus for member in live)
        and all(member.uid in idle for member in live if member.uses_gpus)
        and all(m.owner is Owner.POD and m.is_bound and not m.membership.protected for m in live)
    )
