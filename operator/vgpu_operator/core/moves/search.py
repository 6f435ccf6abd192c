"""The fewest pods to move so that a request fits: exact among a few pods, and greedy among many."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.moves import MOST_FOR_ONE_REQUEST
from vgpu_operator.core.model.reasons import Rule
from vgpu_operator.core.model.requests import Placement, Plan, Request, Victim
from vgpu_operator.core.moves import successors
from vgpu_operator.core.moves.candidates import Candidates, Obstacle, keep_gangs_whole, too_early
from vgpu_operator.core.nominations.fence import Fencing
from vgpu_operator.core.placement.packing.policy import BEST_FIT, Policy
from vgpu_operator.core.placement.placer import Placer
from vgpu_operator.core.preemption import domain_victims
from vgpu_operator.core.preemption.disruptions import Disruptions
from vgpu_operator.core.preemption.greedy import Greedy
from vgpu_operator.core.preemption.units import Bucket, Unit, members_of

_MOST_UNITS_FOR_EXACT = 12
_MOST_SETS_TRIED = 300
_GREEDY_ROUNDS = 8
_SEARCHES = 1000
_SEARCHES_PER_POD = 20


@dataclasses.dataclass(eq=False, kw_only=True)
class MoveSearch:
    """One search for the moves that one request needs. It leaves the cache as it was."""

    cache: Cache
    policy: Policy
    request: Request
    fencing: Fencing
    headroom: Headroom | None
    place: Callable[[], list[Placement] | None]
    """Places the request in the future ledger, as that is at the moment."""
    now: float
    candidates: Candidates
    _early: dict[str, Obstacle] = dataclasses.field(default_factory=dict)
    """By UID, the pods that were passed over until a later time."""

    @functools.cached_property
    def plan(self) -> Plan | None:
        if (most := self.cache.moves.left(self.now)) <= 0:
            return None
        return self._fewest(self.candidates.units(self._may_go), most, self._disruptions)

    def obstacle(self) -> Obstacle | None:
        """What keeps pods in place whose moving would help. Read `plan` first."""
        moves, most = self.cache.moves, self.cache.moves.left(self.now)
        if not (self._early or self._disruptions.blocking or most < MOST_FOR_ONE_REQUEST):
            return None
        units = self.candidates.units(lambda unit: True)
        if (plan := self._fewest(units, MOST_FOR_ONE_REQUEST, Disruptions())) is None:
            return None
        if len(plan.victims) > most:
            return Obstacle("too many have been moved lately", moves.grows_at(self.now))
        whys = (self._early.get(victim.allocation.uid) for victim in plan.victims)
        why = next(filter(None, whys), Obstacle("a disruption budget or the API server forbids it"))
        # Other pods may do as well, so the first time at which any is ready needs a new look.
        return why._replace(until=min((each.until for each in self._early.values()), default=0))

    def _may_go(self, unit: Unit) -> bool:
        if why := too_early(self.cache.queue_usage, unit, self.now):
            self._early[unit.members[0].uid] = why
        return not why and self._disruptions.allow(unit.members)

    @functools.cached_property
    def _disruptions(self) -> Disruptions:
        return Disruptions.left_in(self.cache)

    def _fewest(self, units: list[Unit], most: int, disruptions: Disruptions) -> Plan | None:
        best = self._greedy(units, most, disruptions) if units else None
        if best:
            most = len(best.victims) - 1
            if len(units) > _MOST_UNITS_FOR_EXACT:
                nodes = {victim.allocation.node for victim in best.victims}
                units = [unit for unit in units if unit.members[0].node in nodes]
        elif len(units) > _MOST_UNITS_FOR_EXACT:
            return None
        return self._exact(units, most, disruptions) or best

    def _exact(self, units: list[Unit], most: int, disruptions: Disruptions) -> Plan | None:
        pods = members_of(sorted(units, key=lambda unit: unit.order))
        if not (most and pods and self._fits_without(pods)):
            return None
        sets = (each for size in range(1, most + 1) for each in itertools.combinations(pods, size))
        for moved in itertools.islice(sets, _MOST_SETS_TRIED):
            if disruptions.allow(moved) and isinstance(outcome := self._moving(moved), Plan):
                return outcome
        return None

    def _greedy(self, units: list[Unit], most: int, disruptions: Disruptions) -> Plan | None:
        """Chooses pods as if they would vanish. If one has nowhere to go, it tries without it."""
        cache, tiers, staying = self.cache, [[Bucket(0, units)]], set[str]()
        searches = _SEARCHES + _SEARCHES_PER_POD * len(self.request.pods)
        rounds = iter(range(_GREEDY_ROUNDS))

        def may_take(unit: Unit) -> bool:
            return unit.members[0].uid not in staying and disruptions.allow(unit.members)

        for request in domain_victims.in_likely_domains(cache, self.request, self.headroom, tiers):
            placer = Placer(cache.future, request, self.policy, searches=searches)
            for _ in rounds:
                with cache.future.trial():
                    greedy = Greedy(placer, iter(tiers), disruptions.copy(), may_take)
                    moved = members_of(greedy.victims) if greedy.place(self.headroom) else []
                if not moved:
                    break
                outcome = self._moving(moved) if len(moved) <= most else None
                if isinstance(outcome, Plan):
                    return outcome
                staying.add((outcome or moved[0]).uid)
        return None

    def _fits_without(self, pods: Iterable[Allocation]) -> bool:
        with self.cache.future.without(pod.uid for pod in pods):
            return self.place() is not None

    def _moving(self, pods: Sequence[Allocation]) -> Plan | Allocation | None:
        """Returns the plan that moves these pods, or else one for which no place is left."""
        future = self.cache.future
        if not keep_gangs_whole(self.cache.queue_usage, pods):
            return None
        with future.without(pod.uid for pod in pods):
            if (placements := self.place()) is None:
                return None
            placed = [allocation.tentative(State.PLANNED) for _, allocation in placements]
            for allocation in *placed, *self._closed:
                future.book(allocation)
            outcome = self._victims(pods, placed, self.policy)
            if isinstance(outcome, Allocation) and len(pods) > 1:
                outcome = self._victims(pods, placed, BEST_FIT)
        if isinstance(outcome, Allocation):
            return outcome
        return Plan(self.request, placements, victims=outcome)

    def _victims(
        self, pods: Sequence[Allocation], placed: Sequence[Allocation], policy: Policy
    ) -> list[Victim] | Allocation:
        victims, come = [], list(placed)
        with self.cache.future.trial():
            for pod in sorted(pods, key=lambda pod: (-pod.charge, pod.uid)):
                held = successors.hold_for(self.cache, policy, pod, gone=pods, come=come)
                if held is None:
                    return pod
                self.cache.future.book(held)
                come.append(held)
                why = f"it is movable, and room is held for its successor on {held.node}"
                victims.append(Victim(pod, Rule.MOVE, why, held))
        return victims

    @functools.cached_property
    def _closed(self) -> list[Allocation]:
        """The fences and lots that no successor may use, although the request may pass them."""
        fenced = (each for fence in self.fencing.others for each in fence.kept_for.values())
        lots = self.fencing.reserved.lots if self.fencing.reserved else ()
        return [*fenced, *(lot.allocation for lot in lots)]
