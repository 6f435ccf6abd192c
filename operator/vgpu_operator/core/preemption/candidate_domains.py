"""In which domains evicting could make room for a gang, for all domains at once."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from vgpu_api import names
from vgpu_operator.core import pacing
from vgpu_operator.core.model.columns import Floats, Mask, Numbers, Scores
from vgpu_operator.core.placement import capacity
from vgpu_operator.core.placement.demand import Batch, by_domain
from vgpu_operator.core.placement.domains import Domains
from vgpu_operator.core.preemption.candidate_nodes import Freeable
from vgpu_operator.core.preemption.units import Bucket, Unit, members_of

_COST_OF_A_POD = 0.01  # Beside a charge, so that it only breaks ties.
_MOST_TIERS_AT_ONCE = 16


class Candidate(NamedTuple):
    """A domain, with a unit of the earliest tier at which it could hold the request."""

    value: str
    unit: Unit
    loss: float  # An estimate of the work that would be lost.


class CandidateDomains:
    """Suggests the domains in which to look for victims. It may suggest too many, never too few."""

    def __init__(self, domains: Domains, key: str) -> None:
        self._domains = domains
        self._key = key
        self._nodes = nodes = domains.ledger.nodes.copy()
        self._column = nodes.label(key)
        self._admitted: list[Freeable] = []
        self._freed = np.zeros((3, nodes.width, nodes.size), np.float32)
        self._requests = [capacity.least_requests(batch.shapes) for batch in domains.demand.batches]
        for requests in self._requests:
            for name in names.RESOURCES:  # The GPUs are counted one by one.
                requests.pop(name, None)
        self._free: dict[str, tuple[int, Numbers]] = {}

    def ranked(self, tiers: Iterable[list[Bucket]], among: Mask) -> Iterator[Candidate]:
        """Yields them by tier, and then by the work that would seem to be lost."""
        left, stride = among.copy(), 1
        filled = filter(None, ([bucket for bucket in tier if bucket.units] for tier in tiers))
        while left.any() and (some := list(itertools.islice(filled, stride))):
            yield from self._opened_by(some, left)
            stride = min(2 * stride, _MOST_TIERS_AT_ONCE)

    def _opened_by(self, tiers: list[list[Bucket]], left: Mask) -> Iterator[Candidate]:
        """Admits the tiers, and takes the domains that they open out of `left`.

        Most tiers open none, so it counts after all of them, and bisects only where they did.
        """
        pacing.checkpoint()
        before = len(self._admitted), self._freed.copy(), dict(self._free)
        for bucket in itertools.chain.from_iterable(tiers):
            self._admitted.append(freeable := Freeable.of(self._nodes, bucket))
            freeable.add_to(self._freed)
        demand = self._domains.demand
        on_nodes = np.array(list(map(self._on_nodes, demand.batches, self._requests)))
        if not (opened := left & demand.fits(by_domain(self._column, on_nodes))).any():
            return
        if half := len(tiers) // 2:
            admitted, self._freed, self._free = before
            del self._admitted[admitted:]
            yield from self._opened_by(tiers[:half], left)
            yield from self._opened_by(tiers[half:], left)
            return
        left &= ~opened
        losses, values = self._losses(), self._domains.values(self._key)
        for loss, value in sorted((losses[at], values[at]) for at in np.flatnonzero(opened)):
            yield Candidate(str(value), tiers[0][0].units[0], loss)

    def _on_nodes(self, batch: Batch, requests: dict[str, int]) -> Numbers:
        nodes, shape = self._nodes, batch.shapes[0]
        most = np.minimum(batch.allowed, len(batch.shapes))
        if shape.asks:
            slices = capacity.on_gpus(nodes, shape, self._freed)
            most = np.minimum(most, capacity.by_gpus(shape, slices))
        for resource, amount in requests.items():
            # Adding up what the victims have is slow, so that waits until the resource is short.
            if (capacity.by_resources(nodes, {resource: amount}, nodes.free) < most).any():
                freed = capacity.by_resources(nodes, {resource: amount}, self._free_without_victims)
                most = np.minimum(most, freed)
        return most

    def _free_without_victims(self, resource: str) -> Numbers:
        seen, free = self._free.get(resource) or (0, self._nodes.free(resource))
        free = free.copy()
        for freeable in self._admitted[seen:]:
            for member in pacing.paced(members_of(freeable.units)):
                if (row := self._nodes.row_of.get(member.node)) is not None:
                    free[row] += dict(member.footprint.resources).get(resource, 0)
        self._free[resource] = len(self._admitted), free
        return free

    def _losses(self) -> Scores:
        """An estimate for each domain: it takes the cheapest places until all batches fit."""
        demand, codes = self._domains.demand, self._column.codes
        lacking, costs = (demand.needed - demand.room(self._column)).clip(0), self._cost_of_gpus()
        losses = np.zeros(len(self._column.code_of))
        for batch, lacks in zip(demand.batches, lacking, strict=True):
            if not (shape := batch.shapes[0]).asks:
                continue
            before = capacity.on_gpus(self._nodes, shape)
            after = capacity.on_gpus(self._nodes, shape, self._freed)
            gain: Floats | Numbers = (after - before) * (batch.allowed > 0)
            cost = costs * (gain > 0)
            if shape.largest_ask.gpus > 1:  # Such a pod needs its GPUs on one node.
                gain = capacity.by_gpus(shape, after) - capacity.by_gpus(shape, before)
                gain, cost = gain * (batch.allowed > 0), cost.sum(axis=0)
            at = gain > 0
            losses += _cheapest(np.broadcast_to(codes, at.shape)[at], gain[at], cost[at], lacks)
        return losses.round(3)

    def _cost_of_gpus(self) -> Scores:
        """The work lost by clearing each GPU. A unit goes whole, so each domain bears all of it."""
        nodes, count = self._nodes, len(self._column.code_of)
        places, *_, lost = np.hstack([each.cells for each in self._admitted])
        firsts = itertools.accumulate((len(each.units) for each in self._admitted), initial=0)
        units = np.hstack([e.owners + at for e, at in zip(self._admitted, firsts, strict=False)])
        parts = units * count + self._column.codes[places % nodes.size]
        _, part, sizes = np.unique(parts, return_inverse=True, return_counts=True)
        costs = np.bincount(places, lost / sizes[part] + _COST_OF_A_POD, nodes.width * nodes.size)
        return costs.astype(np.float64).reshape(nodes.width, nodes.size)


def _cheapest(domains: Numbers, gains: Floats | Numbers, costs: Scores, wanted: Scores) -> Scores:
    """For each domain, the cost of the gain that it wants, at the best rates that it has."""
    rates = costs / gains
    order = np.lexsort((rates, domains))
    domains, rates, amounts = domains[order], rates[order], gains[order].astype(np.float64)
    before = amounts.cumsum() - amounts
    before -= before[np.searchsorted(domains, domains)]
    taken = (wanted[domains] - before).clip(0, amounts)
    return np.bincount(domains, taken * rates, len(wanted)).astype(np.float64)
