"""Orders the nodes that fit: cool GPUs, the pod's own wishes, a memory cap, NVLink, packing."""

from collections.abc import Iterator

import numpy as np

from vgpu_operator.core import packing, topology
from vgpu_operator.core.columns import Mask, Scores
from vgpu_operator.core.filters import affinity, gpus, node_rules, spread
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.node_table import NodeTable
from vgpu_operator.core.pods import Shape

PREFERENCES = (node_rules.prefer, affinity.prefer, spread.prefer)

# Each outweighs all those below it.
_COST_OF_HEAT = 1e10
_COST_OF_PREFERENCES = 1e7
_COST_OF_NO_CAP = 100
_COST_OF_NO_NVLINK = 20
PACKING_RANGE = 10


def costs_of(ledger: Ledger, shape: Shape, candidates: Mask) -> Scores:
    costs = packing.cost_of_nodes(ledger.nodes, shape)
    for prefer in PREFERENCES:
        for weight, scores in prefer(ledger, shape):
            if span := np.ptp(scores[candidates]):
                costs = costs - scores * (weight * _COST_OF_PREFERENCES / span)
    return costs + _cost_of_gpus(ledger.nodes, shape) if shape.asks else costs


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


def cheapest_first(costs: Scores, candidates: Mask) -> Iterator[int]:
    rows = np.flatnonzero(candidates)
    costs = costs[rows]
    yield int(rows[costs.argmin()])  # Nearly always the only one needed, so the sort can wait.
    yield from rows[costs.argsort(kind="stable")[1:]].tolist()
