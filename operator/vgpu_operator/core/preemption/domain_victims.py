"""The best victims for a gang that has a topology: a search in each of the likeliest domains."""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.requests import Placement, Request
from vgpu_operator.core.placement import domains
from vgpu_operator.core.placement.domains import Domains
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.preemption.candidate_domains import CandidateDomains
from vgpu_operator.core.preemption.disruptions import Disruptions
from vgpu_operator.core.preemption.entitlement import Entitlement, Tier
from vgpu_operator.core.preemption.units import Bucket
from vgpu_operator.core.preemption.victims import Choice, Cost, VictimSearch

_MOST_FAILURES = 64
_MOST_COMPARED = 8
_PODS_COMPARED = 128


def to_compare(request: Request) -> int:
    """The number of domains that are worth a full search, once one has been found that works."""
    return min(_MOST_COMPARED, max(1, _PODS_COMPARED // len(request.pods)))


def in_likely_domains(
    cache: Cache, request: Request, headroom: Headroom | None, tiers: Iterable[list[Bucket]]
) -> Iterator[Request]:
    """Yields the request for each required domain that these units could clear, or as it is."""
    if not (key := request.requester.domain_key):
        yield request
        return
    here = Domains(cache, cache.future, request, headroom)
    candidates = CandidateDomains(here, key).ranked(tiers, here.eligible(key))
    for candidate in itertools.islice(candidates, _MOST_FAILURES):
        yield request.confined(key, candidate.value)


class _Lead(NamedTuple):
    """A domain to search, with the rights of one pool. No plan there has an earlier last tier."""

    tier: Tier
    loss: float
    value: str
    entitlement: Entitlement
    is_exact: bool


class DomainSearch:
    """Has the interface of a `VictimSearch`, and makes one for each domain that it tries."""

    def __init__(
        self,
        cache: Cache,
        request: Request,
        policy: Policy,
        entitlement: Entitlement,
        disruptions: Disruptions,
    ) -> None:
        self.gave_up = False
        self._cache = cache
        self._ledger = cache.future
        self._request = request
        self._policy = policy
        self._entitlement = entitlement
        self._disruptions = disruptions
        self._judge = self._search(request, entitlement)  # It only compares and checks choices.

    def has_candidates(self) -> bool:
        return self._judge.has_candidates()

    def best(self) -> Choice | None:
        request, everywhere = self._request, self._entitlement
        assert request.requester.topology
        required, preferred = request.requester.domain_key, request.requester.topology.preferred
        if not required:
            choice = self._run(request, everywhere)
        elif not (choice := self._best(request, required, everywhere.by_pool())):
            choice = self._best(request, required, [everywhere]) if everywhere.can_span else None
        if not (choice and preferred):
            return choice
        if required and (node := self._ledger.node_info(choice.placements[0].allocation.node).node):
            request = request.confined(required, node.labels[required])
        return self._gathered(request, preferred, choice)

    def _gathered(self, request: Request, key: str, choice: Choice) -> Choice:
        """Tries for the preferred domain, but only with victims that cost no more than these."""

        def place(headroom: Headroom | None) -> list[Placement] | None:
            return domains.place(self._cache, self._ledger, request, self._policy, headroom)

        gathered = self._best(request, key, self._entitlement.by_pool(), no_dearer_than=choice)
        return self._judge.placed_anew(gathered or choice, place)

    def _best(
        self,
        request: Request,
        key: str,
        entitlements: list[Entitlement],
        *,
        no_dearer_than: Choice | None = None,
    ) -> Choice | None:
        cost, best = self._judge.cost, None
        limit = no_dearer_than and cost(no_dearer_than.victims)
        reached = limit
        leads = (self._leads(request, key, entitlement, limit) for entitlement in entitlements)
        for tried, lead in enumerate(heapq.merge(*leads, key=lambda lead: lead[:3])):
            if reached is None and tried >= _MOST_FAILURES:
                self.gave_up = True
                break
            if reached:
                # Where the counts promise an earlier tier than was found, it looks a bit further.
                most = to_compare(request) + 2 * (reached.last_tier > lead.tier)
                if reached.last_tier < lead.tier or (tried >= most and not lead.is_exact):
                    break
            if found := self._run(request.confined(key, lead.value), lead.entitlement):
                price = cost(found.victims)
                is_dearer = limit and price.exceeds(limit)
                if not is_dearer and (best is None or not reached or price < reached):
                    best, reached = found, price
        return best

    def _leads(
        self, request: Request, key: str, entitlement: Entitlement, limit: Cost | None
    ) -> Iterator[_Lead]:
        def is_affordable(tier: list[Bucket]) -> bool:
            firsts = (entitlement.order_of(unit)[0] for each in tier for unit in each.units[:1])
            return not limit or min(firsts, default=limit.last_tier) <= limit.last_tier

        here = Domains(self._cache, self._ledger, request, entitlement.headroom_without_ceilings())
        among = here.eligible(key)
        if taken := here.taken(key):
            among &= np.array([value in taken for value in here.values(key)], np.bool_)
        is_exact = self._search(request, entitlement).few_candidates() is not None
        tiers = entitlement.tiers(shedding=is_exact or entitlement.may_preempt)
        affordable = itertools.takewhile(is_affordable, tiers)
        for value, unit, loss in CandidateDomains(here, key).ranked(affordable, among):
            yield _Lead(entitlement.order_of(unit)[0], loss, value, entitlement, is_exact)

    def _run(self, request: Request, entitlement: Entitlement) -> Choice | None:
        search = self._search(request, entitlement)
        choice = search.best()
        self.gave_up |= search.gave_up
        return choice

    def _search(self, request: Request, entitlement: Entitlement) -> VictimSearch:
        return VictimSearch(self._ledger, request, self._policy, entitlement, self._disruptions)
