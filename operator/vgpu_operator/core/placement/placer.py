"""Finds places for all the pods of a request, or for none."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from vgpu_api import slices
from vgpu_operator.core import pacing
from vgpu_operator.core.cache import charges, quotas
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.pods import TYPICAL_GPU_MIB, PendingPod
from vgpu_operator.core.model.requests import Placement, Request
from vgpu_operator.core.model.resource_claims import ClaimHold
from vgpu_operator.core.placement import capacity
from vgpu_operator.core.placement.filters.protocol import Query
from vgpu_operator.core.placement.packing.policy import BEST_FIT, Policy
from vgpu_operator.core.placement.search import Fit, Search

_MOST_DEAD_ENDS = 300


class Placer:
    """Places one request's pods in one ledger, which it leaves as it was."""

    def __init__(
        self, ledger: Ledger, request: Request, policy: Policy = BEST_FIT, *, searches: int = 2**62
    ) -> None:
        self.ledger = ledger
        self.request = request
        self.searches_left = searches
        self._policy = policy
        self._domain_key = request.requester.domain_key
        # Where its pods differ, spreading the first of them can leave no room for the last.
        self._shuns_gang = bool(request.requester.gang) and _are_alike(request.pods)

    def search(self, pod: PendingPod, headroom: Headroom | None = None) -> Search:
        pacing.checkpoint()
        self.searches_left -= 1
        return Search(self.ledger, self.query(pod, headroom), self._policy)

    def query(self, pod: PendingPod, headroom: Headroom | None = None) -> Query:
        selector, gang = self.request.node_selector, self.request.requester.gang
        queue = self.request.requester.queue
        return Query(pod.shape, headroom, selector, gang, self._domain_key, self._shuns_gang, queue)

    def placement(self, pod: PendingPod, fit: Fit) -> Placement:
        loads = slices.peak_loads(fit.slices, pod.shape.phases)
        allocation = Allocation(
            uid=pod.uid,
            name=pod.name,
            state=State.ASSUMED,
            node=fit.node,
            footprint=pod.shape.footprint,
            slices=fit.slices,
            loads=loads,
            volume_choices=fit.volume_choices,
            resource_claims=fit.resource_claims and _with_keys(fit.resource_claims, pod),
            gpu_rules=pod.shape.gpu_rules,
            membership=pod.membership,
            queue=self.request.requester.queue,
            charge=charges.of_loads(loads, self.ledger.node_info(fit.node).gpus),
            created=pod.created,
        )
        return Placement(pod, allocation)

    def left_after(self, placed: Allocation, headroom: Headroom | None) -> Headroom | None:
        return headroom and headroom.less(placed.charge, self.ledger.node_info(placed.node).pool)

    def place(self, headroom: Headroom | None = None) -> list[Placement] | None:
        """`headroom` caps the sum of their charges."""
        pods = self.request.pods
        if len(pods) == 1:
            fit = self._best(pods[0], headroom)
            return [self.placement(pods[0], fit)] if fit else None
        if not capacity.may_fit(self.ledger.nodes, pods, headroom):
            return None
        if not self._shuns_gang and any(pod.shape.shares_gpus for pod in pods):
            spreading = copy.copy(self)
            spreading._shuns_gang = True
            if placements := spreading.place(headroom):
                return placements
        with self.ledger.trial():
            return self._backtrack(in_order(pods), headroom)

    def recheck(self, placements: Sequence[Placement]) -> list[Placement] | None:
        """Returns the same nodes and devices, with volumes chosen anew, if they all still fit."""
        kept, ledger, placer = [], self.ledger, self
        with ledger.trial():
            for pod, before in placements:
                search, there = placer.search(pod), ledger.node_info(before.node)
                choices = search.reserve_on(before.node)
                holds = search.claims_on(there, before.slices, before.resource_claims)
                if choices is None or holds is None:
                    return None
                if placer is self and (key := self._domain_key):
                    # Naming the domain saves each of the others a look at the whole gang.
                    node = ledger.node_infos[before.node].node
                    assert node
                    placer = Placer(ledger, self.request.confined(key, node.labels[key]))
                kept.append(self.placement(pod, Fit(before.node, before.slices, choices, 0, holds)))
                spend = quotas.spend_of(before.loads, ledger.node_info(before.node).gpus)
                in_quota = quotas.fits(spend, ledger.quotas.left_for(before.footprint))
                ledger.book(kept[-1].allocation)
                if not (in_quota and ledger.node_info(before.node).bears(before)):
                    return None
        return kept

    def _best(self, pod: PendingPod, headroom: Headroom | None) -> Fit | None:
        narrowed = self.request.preferred_gpus and on_gpus(pod, self.request.preferred_gpus)
        fit = self.search(narrowed, headroom).best() if narrowed else None
        return fit or self.search(pod, headroom).best()

    def _backtrack(
        self, pods: list[PendingPod], headroom: Headroom | None
    ) -> list[Placement] | None:
        ledger = self.ledger
        least = [0 if headroom is None else charges.least(ledger.nodes, p.shape) for p in pods]
        needed_from = list(itertools.accumulate(reversed(least), initial=0))[::-1]
        placements: list[Placement] = []
        options: list[Iterator[Fit]] = []
        savepoints: list[int] = []
        left, dead_ends = [headroom], 0
        while (at := len(placements)) < len(pods):
            if len(options) == at:
                own = (rest := left[-1]) and rest.less(needed_from[at + 1])
                options.append(self._alternatives(pods[at], own))
            if fit := next(options[-1], None):
                placements.append(self.placement(pods[at], fit))
                savepoints.append(ledger.savepoint())
                ledger.book(placements[-1].allocation)
                left.append(self.left_after(placements[-1].allocation, left[-1]))
                continue
            dead_ends += 1
            if not placements or dead_ends > _MOST_DEAD_ENDS or self.searches_left < 0:
                return None
            options.pop()
            ledger.restore(savepoints.pop())
            del placements[-1], left[-1]
        return placements

    def _alternatives(self, pod: PendingPod, headroom: Headroom | None) -> Iterator[Fit]:
        """Yields every way to place the pod, best first. The ledger must be the same at each."""
        # The first search is not kept, since a large gang would then keep thousands.
        if best := self._best(pod, headroom):
            yield best
            others = self.search(pod, headroom).fits(every_way=True)
            yield from (fit for fit in others if fit != best)


def on_gpus(pod: PendingPod, gpus: Iterable[str]) -> PendingPod | None:
    """The same pod, confined to these GPUs. None where it can use none of them."""
    rules, uuids = pod.shape.gpu_rules, frozenset(uuid.casefold() for uuid in gpus)
    if not (pod.shape.asks and (uuids := uuids & (rules.uuids or uuids))):
        return None
    replace = msgspec.structs.replace
    return replace(pod, shape=replace(pod.shape, gpu_rules=replace(rules, uuids=uuids)))


def _with_keys(holds: Iterable[ClaimHold], pod: PendingPod) -> tuple[ClaimHold, ...]:
    """A shape does not name the claims that are its pod's alone, and a successor has none yet."""
    keys = {each.name: each.key for each in pod.claim_refs}
    return tuple(hold._replace(key=keys.get(hold.name, f"{pod.uid} {hold.name}")) for hold in holds)


def _are_alike(pods: Sequence[PendingPod]) -> bool:
    return len({pod.shape.asks for pod in pods if pod.shape.asks}) <= 1


def in_order(pods: Sequence[PendingPod]) -> list[PendingPod]:
    """Puts the largest first, but pods that must be near others after those."""

    def key(pod: PendingPod) -> tuple[object, ...]:
        memory = sum(ask.gpus * ask.memory_on(TYPICAL_GPU_MIB) for ask in pod.shape.asks)
        cores = sum(ask.gpus * ask.cores for ask in pod.shape.asks)
        cpu = dict(pod.shape.footprint.resources).get("cpu", 0)
        return (
            pod.shape.follows,
            bool(pod.shape.required_affinity),
            -memory,
            -cores,
            -cpu,
            pod.order,
        )

    return sorted(pods, key=key)
