"""What can be evicted as one: a lone pod, a surplus pod, a whole gang, or a claim's pods."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Set
from typing import Any

from vgpu_operator.core import pacing
from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.allocations import Allocation, Owner
from vgpu_operator.core.model.queue_tree import NO_POOL
from vgpu_operator.core.preemption import coverage
from vgpu_operator.core.preemption.coverage import Cover, Work

_IN_NO_POOL = frozenset([NO_POOL])


class Unit:
    """Pods that are evicted together or not at all."""

    __slots__ = (
        "_charged",
        "charge",
        "core",
        "is_idle",
        "lost",
        "members",
        "order",
        "priority",
        "repairs",
    )

    def __init__(
        self,
        members: tuple[Allocation, ...],
        priority: int,
        *,
        core: tuple[Allocation, ...] = (),
        repairs: bool = False,
        is_idle: bool = False,
    ) -> None:
        self.members = members
        self.core = core or members
        """Its members, without the surplus of a whole gang."""
        self.priority = priority
        self.repairs = repairs
        """Whether it is a short gang that makes way for the repair of another."""
        self.is_idle = is_idle
        """Whether it makes way because it is idle."""
        self._charged: list[str] = []
        self.charge = 0
        self.lost = 0
        """The charge of the work that evicting it ends. Dropping a nomination ends none."""
        latest, first = (False, False, 0), members[0].uid
        for member in members:  # One loop, since a search makes a unit for every running pod.
            recency = is_tentative, _, _ = member.recency
            latest, first = max(latest, recency), min(first, member.uid)
            if member.charge:
                self._charged.append(member.uid)
                self.charge += member.charge
                self.lost += 0 if is_tentative else member.charge
        nominated, _, started = latest
        self.order = (not nominated, -started, first, len(members))
        """The one that started last sorts first."""

    @property
    def queue(self) -> str:
        return self.members[0].queue

    @property
    def gang(self) -> str:
        return self.members[0].membership.gang

    @property
    def is_foreign(self) -> bool:
        return self.members[0].owner is Owner.FOREIGN_POD

    @property
    def protected(self) -> bool:
        return any(member.membership.protected for member in self.members)

    def is_among(self, covered: Set[str]) -> bool:
        return not covered.isdisjoint(self._charged)


@dataclasses.dataclass(eq=False)
class Bucket:
    """Units of one tier and one priority. Searches keep what they derive from it in `notes`."""

    priority: int
    units: list[Unit]
    notes: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


class UnitIndex:
    """Each queue's units and cover. They are worked out again only after the queue has changed."""

    def __init__(self, usage: QueueUsage) -> None:
        self._usage = usage

    def cover(self, name: str) -> Cover:
        compute = functools.partial(coverage.cover_of, self._usage, name, self._works, self.cover)
        return self._usage.memo(("cover", name), name, compute)

    def cover_after(
        self, name: str, gone: Collection[Allocation], come: Collection[Allocation]
    ) -> Cover:
        """What the queue would cover once a plan was carried out."""
        usage, uids = self._usage, {member.uid for member in gone}
        changed = {member.queue for member in (*gone, *come)}

        @functools.cache
        def works(leaf: str) -> list[Work]:
            if leaf not in changed:
                return self._works(leaf)
            members = [m for m in usage.by_leaf.get(leaf, {}).values() if m.uid not in uids]
            return coverage.works_of(usage, members + [m for m in come if m.queue == leaf])

        def cover(queue: str) -> Cover:
            return coverage.cover_of(usage, queue, works, cover)

        return cover(name)

    def all_of(self, leaf: str) -> Bucket:
        """Returns every unit of the leaf, whatever its priority and its protection."""
        return self._usage.memo(("all", leaf), leaf, lambda: Bucket(0, _units(self._works(leaf))))

    def unit_of(self, member: Allocation) -> Unit | None:
        """The smallest that has this pod. None where that cannot be evicted now."""
        leaf = member.queue
        by_pod = self._usage.memo(
            ("by pod", leaf), leaf, lambda: smallest_by_pod(self.all_of(leaf).units)
        )
        return by_pod.get(member.uid)

    def preemptible(self, leaf: str) -> list[Bucket]:
        """Returns the lowest priority first."""

        def compute() -> list[Bucket]:
            return in_buckets(unit for unit in self.all_of(leaf).units if not unit.protected)

        return self._usage.memo(("own", leaf), leaf, compute)

    def reclaimable(self, leaf: str, branch: str) -> dict[frozenset[str], list[Bucket]]:
        """What the guarantees of `branch`, the leaf or an ancestor, leave open to outsiders.

        The keys are the pools that the units are charged in.
        """
        usage, members = self._usage, self._usage.by_leaf[leaf]
        covered = usage.memo(
            ("covered", leaf, branch), branch, lambda: self.cover(branch).uids & members.keys()
        )

        def compute() -> dict[frozenset[str], list[Bucket]]:
            queue, pools = usage.tree.path(leaf)[0], usage.tree.pools
            honoured = {p for p in pools if 0 < usage.protected[leaf, p] <= queue.guaranteed_in(p)}
            unsettled = {pool for pool in pools if (leaf, pool) in usage.unsettled}
            by_pools: dict[frozenset[str], list[Unit]] = {}
            for unit in pacing.paced(self.all_of(leaf).units):
                if unit.charge and not (unit.is_among(covered) or usage.is_reserved(unit.members)):
                    its = self.pools_of(unit)
                    if not (its & unsettled or (its & honoured and unit.protected)):
                        by_pools.setdefault(its, []).append(unit)
            return {its: in_buckets(units) for its, units in by_pools.items()}

        # A change in a sibling seldom moves what the branch covers of this leaf.
        return usage.memo(("open", leaf, branch), leaf, compute, also=covered)

    def pools_of(self, unit: Unit) -> frozenset[str]:
        if not self._usage.tree.has_pools:
            return _IN_NO_POOL
        return frozenset([self._usage.pool_of(each) for each in unit.members if each.charge])

    def _works(self, leaf: str) -> list[Work]:
        usage, members = self._usage, self._usage.by_leaf.get(leaf, {}).values()
        return usage.memo(("works", leaf), leaf, lambda: coverage.works_of(usage, members))


def _units(works: list[Work]) -> list[Unit]:
    units = _with_sharers(list(of_works(works)))
    return [unit for unit in units if all(member.counts.victim for member in unit.members)]


def _with_sharers(units: list[Unit]) -> list[Unit]:
    """Widens each bearer's unit to all the pods of its claim, or no slice would be freed."""
    holding = [unit for unit in units if any(member.resource_claims for member in unit.members)]
    sharers: dict[str, dict[str, Unit]] = {}
    smallest = smallest_by_pod(holding)
    for member in members_of(holding):
        for hold in member.resource_claims:
            sharers.setdefault(hold.key, {})[member.uid] = smallest[member.uid]
    widened = {}
    for unit in pacing.paced(holding):
        holds = ((member, hold) for member in unit.members for hold in member.resource_claims)
        borne = (h.key for member, h in holds if h.gpus and h.gpus[0].ask in member.slices)
        parts = dict.fromkeys([unit, *(each for key in borne for each in sharers[key].values())])
        if len(members := members_of(parts)) > len(unit.members):
            members.sort(key=lambda member: not member.membership.gang)  # The first names its gang.
            core = tuple(member for part in parts for member in part.core)
            widened[unit] = Unit(tuple(members), max(part.priority for part in parts), core=core)
    return [widened.get(unit, unit) for unit in units] if widened else units


def of_works(works: list[Work]) -> Iterable[Unit]:
    """Makes a unit of each. That of a core has the surplus too, which is no use without it."""
    surplus: dict[str, list[Allocation]] = {}
    for work in works:
        if work.core:
            surplus.setdefault(work.core, []).extend(work.members)
    return (
        Unit(
            (*work.members, *surplus.get(work.members[0].uid, ())), work.priority, core=work.members
        )
        for work in pacing.paced(works)
    )


def smallest_by_pod(units: Iterable[Unit]) -> dict[str, Unit]:
    """By UID. A surplus pod is in two units: its own, and that of its whole gang."""
    largest_first = sorted(units, key=lambda unit: -len(unit.members))
    return {member.uid: unit for unit in largest_first for member in unit.members}


def in_buckets(units: Iterable[Unit]) -> list[Bucket]:
    by_priority: dict[int, list[Unit]] = {}
    for unit in pacing.paced(units):
        by_priority.setdefault(unit.priority, []).append(unit)
    return [Bucket(*each) for each in sorted(by_priority.items())]


def members_of(units: Iterable[Unit]) -> list[Allocation]:
    """Returns each pod once, although a surplus pod is both a unit and a part of its gang's."""
    return list({member.uid: member for unit in units for member in unit.members}.values())
