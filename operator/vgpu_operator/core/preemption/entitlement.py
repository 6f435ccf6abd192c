"""Whom one request may evict, and in which order."""

import copy
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from vgpu_api.k8s import duration
from vgpu_operator.core import pacing
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.headroom import Ceiling, Headroom
from vgpu_operator.core.model.prospects import Prospects
from vgpu_operator.core.model.queue_tree import NO_POOL, Queue
from vgpu_operator.core.model.reasons import Rule
from vgpu_operator.core.model.requests import Placement, Request, Requester, Victim
from vgpu_operator.core.preemption import foreign_pods, units
from vgpu_operator.core.preemption.idle_units import IdleUnits
from vgpu_operator.core.preemption.min_runtime import MinRuntime
from vgpu_operator.core.preemption.units import Bucket, Unit, UnitIndex

Tier = tuple[int, Fraction, Fraction, int]
"""Short gangs first, then idle work, and other queues before one's own and other schedulers' pods.

Then the largest borrower comes first, and then the lowest priority.
"""


class Fork(NamedTuple):
    """Where the paths of two leaves part: the children of their lowest common ancestor."""

    ours: Queue
    theirs: Queue


class Entitlement:
    """The rules of preemption and reclaim, as they apply to one request."""

    def __init__(
        self, cache: Cache, request: Request, prospects: Prospects, at: float | None = None
    ) -> None:
        """It judges the age of work `at` a time on the API server's clock, or else now."""
        usage = cache.queue_usage
        self.requester = requester = request.requester
        self.min_runtime = MinRuntime(
            usage.tree,
            at=cache.server_time() if at is None else at,
            asked=min(pod.created for pod in request.pods),
        )
        self._cache = cache
        self._request = request
        self._usage = usage
        self._units = UnitIndex(usage)
        self._prospects = prospects
        self._path = usage.tree.path(requester.queue)
        self._forks: dict[str, Fork | None] = {}
        self._tiers: dict[tuple[str, str, int], Tier] = {}

    def by_pool(self) -> list["Entitlement"]:
        """The same for each pool that could hold all of the request, where it has a choice."""
        if len(self._prospects.least) <= 1:
            return [self]
        twins = {pool: copy.copy(self) for pool in self._prospects.whole}
        for pool, twin in twins.items():
            twin._prospects = self._prospects.only(pool)
        return [twin for twin in twins.values() if twin.may_have_victims]

    @property
    def can_span(self) -> bool:
        return self._prospects.can_span

    @property
    def may_have_victims(self) -> bool:
        # The foreign pods come first, since they must be found before any trial begins.
        return bool(self._foreign) or self._may_free_gpus

    @property
    def _may_free_gpus(self) -> bool:
        return self.may_preempt or self.may_reclaim or bool(self._short_gangs or self._idle.buckets)

    @property
    def may_preempt(self) -> bool:
        return self._usage.has_lower_priority(self.requester.queue, self.requester.priority)

    @property
    def may_reclaim(self) -> bool:
        """Whether some guarantee has room for it. It can be wrong only by saying yes."""
        return any(self._is_within(q, pool) for q in self._path for pool in self._prospects.least)

    @property
    def has_guarantee(self) -> bool:
        return bool(self._path[-1].guaranteed_in_all)

    def could_take_from(self, other: Requester, kept: Collection[Allocation]) -> bool:
        """Whether it could evict a request that has no place yet, were that to get one."""
        if other.queue == self.requester.queue:
            return self.requester.may_evict and other.priority < self.requester.priority
        usage, fork = self._usage, self._fork(other.queue)
        charges = usage.charges_of(kept)
        if fork is None or not (self.requester.may_evict and charges):
            return False
        path = usage.tree.path(other.queue)
        branch = *itertools.takewhile(lambda q: q.parent != fork.theirs.parent, path), fork.theirs
        return all(
            self._is_within(fork.ours, pool) and all(charge > usage.owed(q, pool) for q in branch)
            for pool, charge in charges.items()
        )

    def tiers(self, *, shedding: bool = False) -> Iterator[list[Bucket]]:
        """Yields the legal victims tier by tier, and works each out only when it is reached.

        With `shedding`, it assumes that victims of our own will bring us within the guarantee.
        """
        if self._short_gangs:
            yield [Bucket(0, self._short_gangs)]
        yield from _by_priority(self.min_runtime.without_young(list(self._idle.buckets)))
        accounts = sorted(
            (self.tier_at(leaf, pool, 0), leaf, pool, fork.theirs.name)
            for leaf in self._usage.by_leaf
            if (fork := self._fork(leaf))
            for pool in self._prospects.least
            if self._is_within(fork.ours, pool, shedding=shedding)
            and self._usage.owed(fork.theirs, pool) < 0
        )
        offered: set[tuple[str, frozenset[str]]] = set()
        for _, alike in itertools.groupby(accounts, key=lambda each: each[0]):
            buckets: list[Bucket] = []
            for _, leaf, pool, branch in alike:
                for pools, found in self._units.reclaimable(leaf, branch).items():
                    if pool in pools and (leaf, pools) not in offered:
                        offered.add((leaf, pools))
                        buckets += found
            yield from _by_priority(self.min_runtime.without_young(buckets))
        own = [bucket for bucket in self._own() if bucket.priority < self.requester.priority]
        yield from _by_priority(self.min_runtime.without_young(own) + self._foreign)

    def units_of(self, victims: Collection[Victim]) -> list[Unit] | None:
        """The units that these pods make up. None where the tiers do not offer them all."""
        uids = {victim.allocation.uid for victim in victims}
        tiers = self.tiers(shedding=True) if uids and self.requester.may_evict else ()
        offered = (unit for tier in tiers for bucket in tier for unit in bucket.units)
        offered = (unit for unit in offered if not self._is_idle_twin(unit))
        found = [u for u in pacing.paced(offered) if all(each.uid in uids for each in u.members)]
        return found if uids == {member.uid for member in units.members_of(found)} else None

    def tier_at(self, leaf: str, pool: str, priority: int) -> Tier:
        if (tier := self._tiers.get((leaf, pool, priority))) is None:
            tier = 1, Fraction(), Fraction(), priority
            if fork := self._fork(leaf):
                own = self._usage.tree.path_of_pods(leaf)[0]
                tier = 0, self._owed(fork.theirs, pool), self._owed(own, pool), priority
            self._tiers[leaf, pool, priority] = tier
        return tier

    def order_of(self, unit: Unit) -> tuple[Tier, tuple[bool, int, str, int]]:
        if unit.repairs:
            return (-2, Fraction(), Fraction(), unit.priority), unit.order
        if unit.is_idle:
            return (-1, Fraction(), Fraction(), unit.priority), unit.order
        leaf = self.requester.queue if unit.is_foreign else unit.queue
        pools = self._units.pools_of(unit) or [NO_POOL]
        return min(self.tier_at(leaf, pool, unit.priority) for pool in pools), unit.order

    def is_excluded(self, unit: Unit) -> bool:
        """Whether it is of the request's own gang, or of one that an earlier tier offers whole."""
        if self._is_idle_twin(unit):
            return True
        if not unit.gang or unit.repairs:
            return False
        return unit.gang == self.requester.gang or any(
            unit.gang == u.gang for u in self._short_gangs
        )

    def is_covered(self, unit: Unit) -> bool:
        return self._is_preempted(unit) and unit.is_among(
            self._units.cover(self._path[-1].name).uids
        )

    def headroom(self, victims: Collection[Unit]) -> Headroom | None:
        """The most that the request may be charged once these are gone. None for any amount."""
        return self._usable(self._ceilings(victims))

    def headroom_without_ceilings(self) -> Headroom | None:
        """A headroom that only keeps the request in the pools that it can use."""
        return self._usable([])

    def headrooms_to_try(self) -> list[Headroom | None]:
        """The headrooms for a search that does not know its victims yet, the smallest first."""
        if not self._prospects.total or self._short_gangs:
            return [self.headroom_without_ceilings()]
        usage, ceilings = self._usage, self._usage.ceilings(self.requester)
        # Victims may free quota under a limit, but never that of non-preemptible pods.
        emptied = [each if each.is_for_protected else each._replace(used=0) for each in ceilings]
        owed = [
            Ceiling(self.requester.queue, pool, max(usage.owed(q, pool) for q in self._path), 0)
            for pool in self._prospects.least
            if any(self._is_within(queue, pool) for queue in self._path)
        ]
        if self.can_span:  # It may reclaim in some pools, and borrow in others.
            options = [ceilings + owed, emptied + owed, ceilings, emptied]
        elif self.may_preempt:
            options = [emptied]
        else:
            options = [emptied + owed if owed else ceilings]
        if self._idle.buckets:  # Taking their room needs no guarantee.
            options += ceilings, emptied
        headrooms = list(map(self._usable, options))
        return [each for at, each in enumerate(headrooms) if each not in headrooms[:at]]

    def overdrawn(
        self, victims: Collection[Unit], placements: Sequence[Placement]
    ) -> list[Ceiling]:
        """The limits and the guarantees that the plan must keep to, and would exceed."""
        charges = self._usage.charges_of(each for _, each in placements)
        return [
            each
            for each in self._ceilings(victims)
            if (charges.total() if each.pool is None else charges[each.pool]) > max(0, each.left)
        ]

    def frees(self, unit: Unit, ceiling: Ceiling) -> bool:
        is_under = bool(unit.charge) and self._usage.tree.is_under(unit.queue, ceiling.queue)
        return is_under and (ceiling.pool is None or ceiling.pool in self._units.pools_of(unit))

    def allows(self, victims: Collection[Unit], placements: Sequence[Placement]) -> bool:
        """Whether a plan is legal, given that each victim comes from `tiers`."""
        if self.overdrawn(victims, placements):
            return False
        pools = self._usage.charges_of(each for _, each in placements).keys()
        if any(
            pools.isdisjoint(self._units.pools_of(unit)) for unit, _ in self._reclaimed(victims)
        ):
            return False
        nodes = {each.node for _, each in placements}
        if any(unit.is_foreign and unit.members[0].node not in nodes for unit in victims):
            return False
        own = list(filter(self._is_preempted, victims))
        for queue in self._path:
            if any(unit.is_among(self._units.cover(queue.name).uids) for unit in own):
                # What a queue covers, those above it cover too.
                placed = [each.in_state(State.PLANNED) for _, each in placements]
                after = self._units.cover_after(queue.name, units.members_of(victims), placed)
                exposed = self._usage.charges_of(p for p in placed if p.uid not in after.uids)
                return bool(pools - exposed.keys())
        return True

    def rule_for(self, unit: Unit) -> tuple[Rule, str]:
        if unit.repairs:
            return Rule.GANG_REPAIR, "its gang is short, and so is one that goes before it"
        if unit.is_idle:
            period = duration.text(self._usage.tree.idle_after_s(unit.queue))
            whose = "its gang's" if unit.gang else "its"
            return Rule.IDLE, f"{whose} GPUs have been idle for {period} or more"
        if unit.is_foreign or (fork := self._fork(unit.queue)) is None:
            return Rule.PREEMPTION, f"priority {self.requester.priority} is above {unit.priority}"
        pools = sorted(self._units.pools_of(unit) & self._prospects.least.keys())
        where = self._usage.tree.where(max(pools, key=lambda p: self._usage.owed(fork.ours, p)))
        return Rule.RECLAIM, (
            f"queue {fork.ours.name} is within its guarantee{where}, and that of queue "
            f"{fork.theirs.name} does not cover this pod"
        )

    def _is_preempted(self, unit: Unit) -> bool:
        return unit.queue == self.requester.queue and not (unit.repairs or unit.is_idle)

    def _is_idle_twin(self, unit: Unit) -> bool:
        """Whether this is the one of an idle pod's two units that must be ignored.

        Such a pod is in the idle tier, and may be in a later one too. The idle unit counts, unless
        the request is of the pod's own lineage: a replica in its place would help nobody.
        """
        if unit.repairs or not self._idle.has_pods_of(unit):
            return False
        return unit.is_idle != self._lineages.isdisjoint(each.lineage for each in unit.members)

    @functools.cached_property
    def _idle(self) -> IdleUnits:
        return IdleUnits(self._cache)

    @functools.cached_property
    def _lineages(self) -> set[str]:
        return {pod.lineage for pod in self._request.pods if pod.lineage}

    @functools.cached_property
    def _short_gangs(self) -> list[Unit]:
        own, usage = self.requester.repair, self._usage
        later = (gang for gang, other in usage.repair_victims.items() if own and own < other)
        gangs = (tuple(each for each in usage.gang(gang) if each.is_charged) for gang in later)
        return [
            Unit(members, max(each.membership.priority for each in members), repairs=True)
            for members in gangs
            if members
            and all(each.counts.victim for each in members)
            and not usage.is_reserved(members)
        ]

    @functools.cached_property
    def _foreign(self) -> list[Bucket]:
        can_free_gpus = self._may_free_gpus
        pods = foreign_pods.in_the_way(self._cache, self._request, can_free_gpus=can_free_gpus)
        return units.in_buckets(Unit((pod,), pod.membership.priority) for pod in pods)

    def _own(self) -> list[Bucket]:
        return self._units.preemptible(self.requester.queue) if self.may_preempt else []

    def _ceilings(self, victims: Collection[Unit]) -> list[Ceiling]:
        """The request's limits, and its guarantee in each pool in which it reclaims."""
        guarantees = {
            (fork.ours.name, pool): (fork.ours, pool)
            for unit, fork in self._reclaimed(victims)
            for pool in self._units.pools_of(unit)
        }
        gone = units.members_of(victims)
        return self._usage.ceilings(self.requester, gone=gone, guarantees=guarantees.values())

    def _reclaimed(self, victims: Collection[Unit]) -> Iterator[tuple[Unit, Fork]]:
        for unit in victims:
            if not (unit.repairs or unit.is_idle or unit.is_foreign) and (
                fork := self._fork(unit.queue)
            ):
                yield unit, fork

    def _usable(self, ceilings: list[Ceiling]) -> Headroom | None:
        tree = self._usage.tree
        if not (self._prospects.total and (ceilings or tree.has_pools)):
            return None
        headroom = self._usage.headroom_under(ceilings) or Headroom.unlimited(tree.pools)
        return self._prospects.usable(headroom)

    def _is_within(self, queue: Queue, pool: str, *, shedding: bool = False) -> bool:
        room = queue.guaranteed_in(pool) if shedding else self._usage.owed(queue, pool)
        return 0 < self._prospects.least.get(pool, 0) <= room

    def _owed(self, queue: Queue, pool: str) -> Fraction:
        return self._usage.owed(queue, pool) / Fraction(queue.weight)

    def _fork(self, leaf: str) -> Fork | None:
        """Returns None for the request's own leaf, and for one that is sheltered."""
        if leaf not in self._forks:
            path = self._usage.tree.path_of_pods(leaf)
            pairs = zip(reversed(self._path), reversed(path), strict=False)
            forks = (Fork(ours, theirs) for ours, theirs in pairs if ours.name != theirs.name)
            self._forks[leaf] = None if leaf in self._usage.sheltered else next(forks, None)
        return self._forks[leaf]


def _by_priority(buckets: list[Bucket]) -> Iterator[list[Bucket]]:
    buckets.sort(key=lambda bucket: bucket.priority)
    for _, tier in itertools.groupby(buckets, key=lambda bucket: bucket.priority):
        yield list(tier)
