"""The best legal set of victims for a request: exact among a few units, and greedy among many.

Best means the earliest last tier, then the least work lost, then the fewest pods.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from vgpu_operator.core import pacing
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.queue_tree import NO_POOL
from vgpu_operator.core.model.requests import Placement, Request
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.placement.placer import Placer
from vgpu_operator.core.preemption import node_victims
from vgpu_operator.core.preemption.disruptions import Disruptions
from vgpu_operator.core.preemption.entitlement import Entitlement, Tier
from vgpu_operator.core.preemption.greedy import Greedy
from vgpu_operator.core.preemption.units import Unit, members_of

_MOST_UNITS_FOR_EXACT = 10
_SEARCHES = 3000
_SEARCHES_PER_POD = 20


class Choice(NamedTuple):
    """Where a request's pods go, once these units have been evicted."""

    placements: list[Placement]
    victims: list[Unit]


class Cost(NamedTuple):
    """What a set of victims costs. The best sorts first."""

    last_tier: Tier | tuple[()]
    lost: int
    pods: int
    order: list[tuple[object, ...]]

    def exceeds(self, other: "Cost") -> bool:
        """Whether it is worse in any way but the order among equals."""
        return self.last_tier > other.last_tier or self.lost > other.lost or self.pods > other.pods


class VictimSearch:
    """One search for the victims of one request. It leaves the ledger as it was."""

    def __init__(
        self,
        ledger: Ledger,
        request: Request,
        policy: Policy,
        entitlement: Entitlement,
        disruptions: Disruptions,
    ) -> None:
        self.gave_up = False
        self._placer = Placer(ledger, request, policy)
        self._ledger = ledger
        self._request = request
        self._entitlement = entitlement
        self._disruptions = disruptions

    def has_candidates(self) -> bool:
        return next(iter(self._candidates(shedding=True)), None) is not None

    def best(self) -> Choice | None:
        """Each pool has a search of its own. A gang spans pools only where none will do alone."""
        everywhere = self._entitlement
        with self._ledger.quotas.keeping(self._request.namespace):
            if choices := list(filter(None, map(self._best_under, everywhere.by_pool()))):
                return min(choices, key=lambda choice: self.cost(choice.victims))
            self._entitlement = everywhere
            return self._best_under(everywhere) if everywhere.can_span else None

    def _best_under(self, entitlement: Entitlement) -> Choice | None:
        self._entitlement = entitlement
        self._placer.searches_left = _SEARCHES + _SEARCHES_PER_POD * len(self._request.pods)
        choice = None
        for headroom in entitlement.headrooms_to_try():
            choice = choice or self._greedy(headroom, shedding=False, covered=True)
            if entitlement.may_preempt and entitlement.has_guarantee:
                # Covered victims are legal only if the request ends up covered in their place.
                choice = choice or self._greedy(headroom, shedding=False, covered=False)
                choice = choice or self._greedy(headroom, shedding=True, covered=True)
        if (few := self.few_candidates()) is not None:
            choice = self._exact(few, choice) or choice
        self.gave_up |= self._is_spent
        return choice

    @property
    def _is_spent(self) -> bool:
        return self._placer.searches_left <= 0

    def placed_anew(
        self, choice: Choice, place: Callable[[Headroom | None], list[Placement] | None]
    ) -> Choice:
        """Has `place` choose anew, in the same pools, from all the room that the victims leave."""
        ledger, gone = self._ledger, (member.uid for member in members_of(choice.victims))
        with ledger.quotas.keeping(self._request.namespace), ledger.without(gone):
            if headroom := self._entitlement.headroom(choice.victims):
                pools = {ledger.node_info(each.node).pool for _, each in choice.placements}
                headroom = headroom.only(p if p in headroom.pools else NO_POOL for p in pools)
            placements = place(headroom)
            if not (placements and self._entitlement.allows(choice.victims, placements)):
                return choice
            for _, allocation in placements:
                ledger.book(allocation)
            return Choice(placements, self._needed(choice.victims, placements))

    def cost(self, victims: Sequence[Unit]) -> Cost:
        order = sorted(map(self._entitlement.order_of, victims))
        lost, pods, _ = node_victims.price_of(victims)
        return Cost(order[-1][0] if order else (), lost, pods, list(order))

    def few_candidates(self) -> list[Unit] | None:
        """Returns None where there are too many for an exact search."""
        few = list(itertools.islice(self._candidates(shedding=True), _MOST_UNITS_FOR_EXACT + 1))
        return few if len(few) <= _MOST_UNITS_FOR_EXACT else None

    def _candidates(self, *, shedding: bool) -> Iterable[Unit]:
        buckets = itertools.chain.from_iterable(self._entitlement.tiers(shedding=shedding))
        units = (unit for bucket in buckets for unit in bucket.units)
        return itertools.filterfalse(self._entitlement.is_excluded, units)

    def _exact(self, candidates: list[Unit], to_beat: Choice | None) -> Choice | None:
        anywhere = self._entitlement.headroom_without_ceilings()
        if to_beat is None and not self._place_without(candidates, anywhere):
            return None
        # What cannot be spared when all the others go is in every set that works.
        needed = {
            unit
            for unit in candidates
            if not unit.gang
            and not self._place_without(
                [other for other in candidates if other is not unit], anywhere
            )
        }
        sizes = range(1, len(candidates) + 1)
        subsets = (each for size in sizes for each in itertools.combinations(candidates, size))
        for victims in sorted(filter(needed.issubset, subsets), key=self.cost):
            if self._is_spent or (to_beat and self.cost(victims) >= self.cost(to_beat.victims)):
                break
            members = members_of(victims)
            overlap = len(members) < sum(len(unit.members) for unit in victims)
            if not overlap and self._disruptions.allow(members):
                placements = self._place_without(victims, self._entitlement.headroom(victims))
                if placements and self._entitlement.allows(victims, placements):
                    return Choice(placements, list(victims))
        return None

    def _greedy(self, headroom: Headroom | None, *, shedding: bool, covered: bool) -> Choice | None:
        entitlement, disruptions = self._entitlement, self._disruptions.copy()

        def may_take(unit: Unit) -> bool:
            excluded = entitlement.is_excluded(unit) or (
                not covered and entitlement.is_covered(unit)
            )
            return not excluded and disruptions.allow(unit.members)

        with self._ledger.trial():
            tiers = entitlement.tiers(shedding=shedding)
            greedy = Greedy(self._placer, tiers, disruptions, may_take)
            if (placements := greedy.place(headroom)) is None:
                return None
            victims = greedy.victims
            for unit in self._freeing_quota(victims, placements, may_take, shedding=shedding):
                disruptions.spend(unit.members)
                victims.append(unit)
            if not self._entitlement.allows(victims, placements):
                return None
            return Choice(placements, self._needed(victims, placements))

    def _freeing_quota(
        self,
        victims: list[Unit],
        placements: list[Placement],
        may_take: Callable[[Unit], bool],
        *,
        shedding: bool,
    ) -> Iterable[Unit]:
        """Yields more victims while the request would overdraw a queue. The caller adds each."""
        entitlement = self._entitlement
        if short := entitlement.overdrawn(victims, placements):
            taken = set(victims)
            for unit in sorted(self._candidates(shedding=shedding), key=entitlement.order_of):
                helps = any(entitlement.frees(unit, ceiling) for ceiling in short)
                if helps and unit not in taken and may_take(unit):
                    yield unit
                    pacing.checkpoint()
                    if not (short := entitlement.overdrawn(victims, placements)):
                        return

    def _needed(self, victims: list[Unit], placements: list[Placement]) -> list[Unit]:
        """Puts back, the most valued first, each unit that the placements turn out not to need."""
        ledger = self._ledger
        in_gangs = {m.uid for unit in victims if len(unit.members) > 1 for m in unit.members}
        needed = [u for u in victims if len(u.members) > 1 or u.members[0].uid not in in_gangs]
        for member in members_of(needed):
            ledger.release(member.uid)
        on_node: dict[str, list[Allocation]] = {}
        for _, allocation in placements:
            on_node.setdefault(allocation.node, []).append(allocation)
        for unit in sorted(needed, key=self._entitlement.order_of, reverse=True):
            pacing.checkpoint()
            if not self._leave_room(unit.members, on_node):
                continue
            savepoint, fewer = ledger.savepoint(), [other for other in needed if other is not unit]
            for member in unit.members:
                ledger.book(member)
            if self._entitlement.allows(fewer, placements) and self._keep_rules(
                unit.members, placements
            ):
                needed = fewer
            else:
                ledger.restore(savepoint)
        return needed

    def _leave_room(
        self, returning: Collection[Allocation], placed: dict[str, list[Allocation]]
    ) -> bool:
        nodes: dict[str, NodeInfo] = {}
        for allocation in returning:
            if allocation.node in placed:
                node = nodes.get(allocation.node) or self._ledger.node_info(allocation.node)
                nodes[allocation.node] = node.with_allocation(allocation)
        return all(node.bears(each) for name, node in nodes.items() for each in placed[name])

    def _keep_rules(self, returning: Collection[Allocation], placements: list[Placement]) -> bool:
        """Whether the placements pass the filters that look at more than the room on a node."""
        ledger, shapes = self._ledger, {pod.shape.unlabelled for pod in self._request.pods}
        others = [each.footprint for each in returning]
        may_clash = any(other.ports or other.claims or other.anti_affinity for other in others)
        if not (may_clash or any(ledger.concerns(s, other) for s in shapes for other in others)):
            return True
        with ledger.without(pod.uid for pod in self._request.pods):
            return Placer(ledger, self._request).recheck(placements) is not None

    def _place_without(
        self, victims: Iterable[Unit], headroom: Headroom | None
    ) -> list[Placement] | None:
        with self._ledger.without(member.uid for member in members_of(victims)):
            return self._placer.place(headroom)
