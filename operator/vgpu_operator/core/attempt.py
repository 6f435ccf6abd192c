"""One try for one request: bind it now, hold room that is being freed, move pods, or evict."""

import bisect
import functools
from collections.abc import Collection

from vgpu_api.k8s import timestamp
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.queue_usage import SHELTER_S
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.prospects import Prospects
from vgpu_operator.core.model.reasons import CAPPED, Code, Diagnosis, Eviction, Reason
from vgpu_operator.core.model.requests import Placement, Plan, Request, Victim, eviction_of
from vgpu_operator.core.moves.candidates import Candidates
from vgpu_operator.core.moves.search import MoveSearch
from vgpu_operator.core.nominations.fence import Fence, Fencing
from vgpu_operator.core.placement import diagnosing, domains, min_resources, over_limit, pools
from vgpu_operator.core.placement.filters import resource_quota
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.placement.placer import in_order
from vgpu_operator.core.preemption.disruptions import Blocker, Disruptions
from vgpu_operator.core.preemption.domain_victims import DomainSearch
from vgpu_operator.core.preemption.entitlement import Entitlement
from vgpu_operator.core.preemption.victims import VictimSearch

_SHELTERED = Reason("sheltered")


class Attempt:
    """Works out a plan or a diagnosis, and changes nothing. `vgpu explain` uses it too."""

    def __init__(
        self,
        cache: Cache,
        policy: Policy,
        request: Request,
        fencing: Fencing,
        at: float | None = None,
    ) -> None:
        """With `at`, running work is as old as it will be at that time."""
        self._at = at
        self._cache = cache
        self._policy = policy
        self._request = request
        self._fencing = fencing
        self._own_fence = fencing.own_uids

    @functools.cached_property
    def plan(self) -> Plan | None:
        if self._over_quota:  # As in Kubernetes, nobody is evicted to free a ResourceQuota.
            return None
        if self._short_of_min_resources():
            return None
        if passable := self._passable_fences:
            with self._cache.without(self._own_fence):
                if plan := self._without_victims():
                    return plan
        with self._cache.without([*self._own_fence, *passable]):
            outcome = self._without_victims() or self._with_moves() or self._with_victims
            plan = outcome if isinstance(outcome, Plan) else None
            if (plan is None or plan.victims) and (yielding := self._yielding(evicts=bool(plan))):
                with self._cache.without(yielding):
                    return self._without_victims() or plan
            return plan

    def reconsider(self, draft: Plan) -> Plan | None:
        """For a plan with victims that was made a while ago: are they still needed, and legal?"""
        cache, own = self._cache, [pod.uid for pod in self._request.pods]
        current = (cache.allocations.get(victim.allocation.uid) for victim in draft.victims)
        victims = [
            v for v, now in zip(draft.victims, current, strict=True) if now and now.counts.victim
        ]
        with cache.without([*own, *self._own_fence, *self._passable_fences]):
            if plan := self._without_victims():
                return plan
            if eviction_of(draft.victims) is Eviction.MOVES:
                return self._move_search(
                    cache.movable.keys() & {v.allocation.uid for v in victims}
                ).plan
            # Pods of its own queue that have overtaken it cost it none of its guarantee.
            charged = dict.fromkeys(cache.queue_usage.charges_of(draft.allocations), 1)
            entitlement = Entitlement(cache, self._request, Prospects.exactly(charged))
            return (
                None if entitlement.units_of(victims) is None else draft._replace(victims=victims)
            )

    def shortcut(self) -> Plan | None:
        """For a request that is nominated: a plan that can be bound now, wherever that is."""
        ledger, own = self._cache.ledger, [pod.uid for pod in self._request.pods]
        headroom = self._headroom_now([self._cache.allocations[uid] for uid in own])
        with ledger.without([*own, *self._passable_fences]):
            placements = self._place(ledger, headroom)
        return Plan(self._request, placements, ready=True) if placements else None

    def diagnose(self) -> Diagnosis:
        """Says why there is no plan. Read `plan` first."""
        cache, request = self._cache, self._request
        if diagnosis := diagnosing.lasting_obstacle(cache, request):
            is_capped = self.is_over_limit or self._over_quota
            return (
                diagnosis._replace(causes=diagnosis.causes | {CAPPED}) if is_capped else diagnosis
            )
        if diagnosis := self._over_quota or self._short_of_min_resources():
            return diagnosis
        usage, has_choice = cache.queue_usage, len(self._prospects.least) > 1
        with cache.without(self._own_fence):
            if self.is_over_limit or self._lacks_only_quota():
                diagnosis = over_limit.diagnose(usage, request.requester, self._prospects)
            else:
                headroom = self._headroom if has_choice else None
                diagnosis = diagnosing.lack_of_room(cache, request, self._policy, headroom)
                if fence := self._fence_in_the_way():
                    diagnosis = diagnosis._replace(code=Code.FENCED, message=self._kept_by(fence))
        if not isinstance(outcome := self._with_victims, Plan):
            eviction, blocker = outcome
            obstacle, withheld = blocker.told_to(request.namespace) if blocker else ("", "")
            diagnosis = diagnosis._replace(eviction=eviction, obstacle=obstacle, withheld=withheld)
        return self._with_shelters(self._with_obstacle_to_moves(self._with_min_runtime(diagnosis)))

    @property
    def is_over_limit(self) -> bool:
        return self._headroom is not None and self._prospects.exceed(self._headroom)

    def _lacks_only_quota(self) -> bool:
        """Where it could wait for room in another pool, the limit of one is not its reason."""
        if self._headroom is None:
            return False
        if len(self._prospects.least) > 1:
            return not diagnosing.fits_empty_nodes(self._cache, self._request, self._headroom)
        return bool(self._place(self._cache.future, None))

    def _short_of_min_resources(self) -> Diagnosis | None:
        if not self._request.requester.min_resources:
            return None
        can_evict = self._request.requester.may_evict and self._entitlement.may_have_victims
        return min_resources.shortage(self._cache, self._request, may_have_victims=can_evict)

    def _without_victims(self) -> Plan | None:
        if self.is_over_limit:
            return None
        if placements := self._place(self._cache.ledger, self._headroom_now()):
            return Plan(self._request, placements, ready=True)
        if self._cache.leaving and (placements := self._place(self._cache.future, self._headroom)):
            return Plan(self._request, placements)
        return None

    def _with_moves(self) -> Plan | None:
        return self._moves.plan if self._moves else None

    @functools.cached_property
    def _moves(self) -> MoveSearch | None:
        """Pods are moved only for a request that has enough room in all, but not in one piece."""
        cache, request = self._cache, self._request
        if not (cache.movable and request.requester.may_evict) or self.is_over_limit:
            return None
        code = diagnosing.lack_of_room(cache, request, self._policy, self._headroom).code
        if code is not Code.FRAGMENTED or diagnosing.lasting_obstacle(cache, request):
            return None
        return self._move_search(cache.movable)

    def _move_search(self, among: Collection[str]) -> MoveSearch:
        return MoveSearch(
            cache=self._cache,
            policy=self._policy,
            request=self._request,
            fencing=self._fencing,
            headroom=self._headroom,
            place=lambda: self._place(self._cache.future, self._headroom),
            now=self._cache.server_time() if self._at is None else self._at,
            candidates=Candidates(self._cache, self._request, among),
        )

    def _with_obstacle_to_moves(self, diagnosis: Diagnosis) -> Diagnosis:
        with self._cache.without(self._own_fence):
            if not (self._moves and (obstacle := self._moves.obstacle())):
                return diagnosis
        return diagnosis._replace(
            message=f"{diagnosis.message} Moving pods would help, but {obstacle.text}.",
            causes=diagnosis.causes | {Reason(obstacle.text)},
            retry_at=min(filter(None, (diagnosis.retry_at, obstacle.until)), default=0),
        )

    @functools.cached_property
    def _with_victims(self) -> Plan | tuple[Eviction, Blocker | None]:
        """A plan, or else why nobody is evicted and what stands in the way."""
        entitlement, cache, request = self._entitlement, self._cache, self._request
        if request.requester.replaces_idle:
            return Eviction.REPLACES_IDLE, None
        if not request.requester.may_evict:
            return Eviction.POLICY_NEVER, None
        if not request.requester.repair and over_limit.is_held_to_guarantee(
            cache.queue_usage, request.requester, self._prospects
        ):
            return Eviction.OVER_GUARANTEE, None
        if not entitlement.may_have_victims:
            return self._why_nobody(), None
        if diagnosing.lasting_obstacle(cache, request._replace(pods=in_order(request.pods)[:1])):
            return Eviction.NO_LEGAL_VICTIMS, None
        disruptions = Disruptions.left_in(cache)
        search = self._victim_search(disruptions)
        if choice := search.best():
            victims = {
                member.uid: Victim(member, *entitlement.rule_for(unit))
                for unit in choice.victims
                for member in unit.members
            }
            return Plan(request, choice.placements, victims=list(victims.values()))
        if search.gave_up:
            return Eviction.SEARCH_BUDGET, None
        if disruptions.blocking and self._victim_search(Disruptions()).best():
            return Eviction.BLOCKED_BY_PDB, min(disruptions.blocking)
        return Eviction.WOULD_NOT_HELP if search.has_candidates() else self._why_nobody(), None

    def _victim_search(self, disruptions: Disruptions) -> VictimSearch | DomainSearch:
        given = self._request, self._policy, self._entitlement, disruptions
        if self._request.requester.topology:
            return DomainSearch(self._cache, *given)
        return VictimSearch(self._cache.future, *given)

    def _why_nobody(self) -> Eviction:
        over = (
            self._prospects.total
            and self._entitlement.has_guarantee
            and not self._entitlement.may_reclaim
        )
        return Eviction.OVER_GUARANTEE if over else Eviction.NO_LEGAL_VICTIMS

    def _fence_in_the_way(self) -> Fence | None:
        if not (fences := self._fencing.others):
            return None
        with self._cache.without([uid for fence in fences for uid in fence.uids]):
            placements = self._place(self._cache.future, self._headroom)
        nodes = {allocation.node for _, allocation in placements or ()}
        return next((fence for fence in fences if not nodes.isdisjoint(fence.nodes)), None)

    def _kept_by(self, fence: Fence) -> str:
        """A pod's message names no pod of another namespace."""
        kept, owner = fence.first, f"a pod of queue {fence.requester.queue}"
        if kept.namespace == self._request.namespace:
            owner = f"pod {kept.key}"
        if kept.owner is Owner.REPLACEMENT:
            return f"The room that it would take is kept for the replacement of {owner}."
        return f"The room that it would take is kept for {owner}, which has waited long."

    def _with_min_runtime(self, diagnosis: Diagnosis) -> Diagnosis:
        """Finds the first time at which enough work will be old enough to make way."""
        cache, request = self._cache, self._request
        if not (cache.queue_usage.tree.has_min_runtime and request.requester.may_evict):
            return diagnosis
        list(self._entitlement.tiers(shedding=True))  # A search need not have looked at them all.
        if not (ends := sorted(self._entitlement.min_runtime.ends)):
            return diagnosis

        def has_plan(at: int) -> bool:
            return Attempt(cache, self._policy, request, self._fencing, at).plan is not None

        if not has_plan(ends[-1]):
            return diagnosis._replace(retry_at=ends[-1])
        end = ends[bisect.bisect_left(ends, True, hi=len(ends) - 1, key=has_plan)]
        return diagnosis._replace(
            eviction=Eviction.BLOCKED_BY_MIN_RUNTIME, obstacle=timestamp.text(end), retry_at=end
        )

    def _with_shelters(self, diagnosis: Diagnosis) -> Diagnosis:
        usage, minutes = self._cache.queue_usage, SHELTER_S // 60
        notes = [
            f"Queue {leaf} is missing or invalid, and its pods cannot be reclaimed "
            f"until it has been so for {minutes} minutes."
            for leaf in sorted(usage.sheltered)
            if usage.used[leaf]
        ] + [
            f"Pods of queue {leaf} have just come to count against the GPUs"
            f"{usage.tree.where(pool)}, and cannot be reclaimed there for {minutes} minutes."
            for leaf, pool in sorted(usage.unsettled)
            if pool in self._prospects.least and usage.used_in(leaf, pool)
        ]
        if not (notes and self._request.requester.may_evict and self._entitlement.may_reclaim):
            return diagnosis
        causes = diagnosis.causes | {_SHELTERED}
        return diagnosis._replace(message=f"{diagnosis.message} {notes[0]}", causes=causes)

    def _place(self, ledger: Ledger, headroom: Headroom | None) -> list[Placement] | None:
        usage = self._cache.queue_usage
        place = functools.partial(domains.place, self._cache, ledger, self._request, self._policy)
        if not usage.tree.has_pools or len(self._prospects.least) <= 1:
            return place(headroom)
        # What is reserved for it comes even before its guarantee in another pool.
        if (reserved := self._request.preferred_gpus) and (placements := place(headroom)):
            on_reserved = (not reserved.isdisjoint(each.loads) for _, each in placements)
            if any(on_reserved):
                return placements
        parts = pools.preferences(usage, self._request.requester, self._prospects, headroom)
        return next(filter(None, map(place, parts)), None)

    def _headroom_now(self, own: Collection[Allocation] = ()) -> Headroom | None:
        evicting = self._cache.evicting.values()
        if self._headroom is None or not (evicting or own):
            return self._headroom
        return self._cache.queue_usage.headroom(self._request.requester, evicting, own)

    @functools.cached_property
    def _headroom(self) -> Headroom | None:
        """What costs nothing is never held back, even in a queue that is over its limit."""
        left = self._cache.queue_usage.headroom(self._request.requester)
        return self._prospects.usable(left) if left and self._prospects.total else None

    @property
    def _passable_fences(self) -> list[str]:
        """The allocations of the fences whose request this one could evict anyway."""
        return [
            uid
            for fence in self._fencing.others
            if self._entitlement.could_take_from(fence.requester, fence.kept_for.values())
            for uid in fence.uids
        ]

    def _yielding(self, *, evicts: bool) -> list[str]:
        """The room that it may take from others who have not got it yet.

        That is the room of a lower priority, and rather than evict, that of any unfinished attempt.
        """
        return [
            uid
            for uid, other in self._cache.yielding.items()
            if other.membership.priority < self._request.requester.priority
            or (evicts and other.state is State.TRYING)
        ]

    @property
    def _over_quota(self) -> Diagnosis | None:
        if self._request.namespace not in self._cache.ledger.quotas.caps:
            return None
        return resource_quota.excess(self._cache.future, self._request.pods)

    @functools.cached_property
    def _prospects(self) -> Prospects:
        return pools.prospects_of(self._cache, self._request.pods)

    @functools.cached_property
    def _entitlement(self) -> Entitlement:
        return Entitlement(self._cache, self._request, self._prospects, self._at)
