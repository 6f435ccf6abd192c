"""Orders the nodes that fit: cool GPUs, the pod's own wishes, a memory cap, NVLink, packing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vgpu_operator.core import topology
from vgpu_operator.core.columns import Mask, Numbers, Scores
from vgpu_operator.core.filters import affinity, gpus, node_rules, spread
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.node_table import NodeTable
from vgpu_operator.core.packing.policy import Spread
from vgpu_operator.core.pods import Shape

PREFERENCES = (node_rules.prefer, affinity.prefer, spread.prefer)

# Each outweighs all those below it.
_COST_OF_HEAT = 1e10
_COST_OF_PREFERENCES = 1e7
_COST_OF_NO_CAP = 100
_COST_OF_NO_NVLINK = 20
PACKING_RANGE = 10

_SPREAD = Spread()


class Candidate(NamedTuple):
    row: int
    cost: float
    gpu: int | None = None  # The position of the GPU that the policy would take.


class Ranking:
    def __init__(self, ledger: Ledger, shape: Shape, candidates: Mask) -> None:
        nodes = ledger.nodes
        self._rows = rows = np.flatnonzero(candidates)
        self._gpus, self._costs = _packing(ledger, shape, rows)
        for prefer in PREFERENCES:
            for weight, scores in prefer(ledger, shape):
                if span := np.ptp(scores := scores[rows]):
                    self._costs -= (scores - scores.max()) * (weight * _COST_OF_PREFERENCES / span)
        if shape.asks:
            self._costs += _cost_of_gpus(nodes, shape)[rows]

    def __iter__(self) -> Iterator[Candidate]:
        """The cheapest first."""
        yield self._at(int(self._costs.argmin()))  # Nearly always enough, so the sort can wait.
        yield from map(self._at, self._costs.argsort(kind="stable")[1:].tolist())

    def _at(self, index: int) -> Candidate:
        gpu = None if self._gpus is None else int(self._gpus[index])
        return Candidate(int(self._rows[index]), float(self._costs[index]), gpu)


def _packing(ledger: Ledger, shape: Shape, rows: Numbers) -> tuple[Numbers | None, Scores]:
    """The policy's costs, from 0 to 1. Ties go to the node with least idle GPU."""
    nodes = ledger.nodes
    policy = _SPREAD if shape.spreads_gpus and shape.asks else ledger.policy
    asked = rows
    alike: Numbers | slice = slice(None)
    if policy.sees_only_room and not (nodes.any_hot or shape.gpu_rules.names_gpus):
        _, firsts, alike = np.unique(nodes.state[rows], return_index=True, return_inverse=True)
        asked = rows[firsts]
    usable = np.zeros((nodes.width, len(asked)), np.bool_)
    if shape.asks:
        usable = gpus.admitting(nodes, shape, shape.largest_ask, asked)
        if nodes.any_hot:
            cool = usable & ~nodes.hot[:, asked]
            usable = np.where(gpus.enough(cool, shape.largest_ask.gpus), cool, usable)
    costs, chosen = policy.rate(nodes, shape, asked, usable)
    costs = costs - costs.min()
    scaled = (costs / (costs.max() or 1)).round(6) + nodes.idle_gpus[asked] * np.float64(1e-8)
    return None if chosen is None else chosen[alike], scaled[alike]


def _cost_of_gpus(nodes: NodeTable, shape: Shape) -> Scores:
    shares = not all(ask.whole for ask in shape.asks)
    several = any(ask.gpus > 1 for ask in shape.asks)

    def lasting() -> Scores:
        costs = np.zeros(nodes.size)
        if shares:
            costs[~gpus.capping(nodes)] += _COST_OF_NO_CAP
        if several:
            costs[~gpus.enough(nodes.gpus_where(topology.has_nvlink), 2)] += _COST_OF_NO_NVLINK
        return costs

    costs = nodes.memo(("gpu costs", shares, several), lasting)
    if not nodes.any_hot:
        return costs
    cool = gpus.admitting(nodes, shape, shape.largest_ask) & ~nodes.hot
    return costs + _COST_OF_HEAT * ~gpus.enough(cool, shape.largest_ask.gpus)
