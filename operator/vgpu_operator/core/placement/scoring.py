"""Orders the nodes that fit: cool GPUs, its wishes, a cap, unshared GPUs, NVLink, age, packing."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from vgpu_api import autoscaling
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model import gpu_links
from vgpu_operator.core.model.columns import Mask, Numbers, Scores
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.placement import instances
from vgpu_operator.core.placement.filters import affinity, enforcement, gpus, node_rules, spread
from vgpu_operator.core.placement.packing.policy import Policy, SpreadPolicy

PREFERENCES = (node_rules.prefer, affinity.prefer, spread.prefer)

# Each outweighs all those below it.
_COST_OF_HEAT = 1e10
_COST_OF_PREFERENCES = 1e7
_COST_OF_NO_CAP = 100
_COST_OF_SHARING_WITH_GANG = 50
_COST_OF_NO_NVLINK = 20
_COST_OF_A_RANK, _MOST_RANKS = 2, 9
_COST_OF_YOUTH = 1.2  # For each of the age groups.
_AGE_GROUPS = 7
PACKING_RANGE = 10
_SORTED_FOR_EACH_RATED = 8

_SPREAD = SpreadPolicy()


class Score(NamedTuple):
    """How good one node is for one pod. A lower cost is better."""

    row: int
    cost: float
    gpu: int | None = None  # The position of the GPU that the policy would take.


class Scoring:
    """The scores of the nodes that passed the filters."""

    def __init__(
        self,
        ledger: Ledger,
        shape: Shape,
        policy: Policy,
        candidates: Mask,
        shunned: Mask | None = None,
    ) -> None:
        """`shunned` has the GPUs that the pod takes only where it must."""
        nodes = ledger.nodes
        self._rows = rows = candidates.nonzero()[0]
        self._costs = costs = np.zeros(len(rows))
        for prefer in PREFERENCES:
            for weight, scores in prefer(ledger, shape):
                if span := np.ptp(scores := scores[rows]):
                    costs -= (scores - scores.max()) * (weight * _COST_OF_PREFERENCES / span)
        passed_over = None
        if shape.asks:
            costs += _cost_of_gpus(nodes, shape)[rows]
            if nodes.any_instances:
                more, passed_over = _among_instances(nodes, shape, rows)
                costs += more
        states = nodes.state
        if shunned is not None:
            others = gpus.admitting(nodes, shape, shape.largest_ask) & ~shunned
            costs += _COST_OF_SHARING_WITH_GANG * ~gpus.enough(others, shape.largest_ask.gpus)[rows]
            states = states + (1 << np.arange(nodes.width)) @ shunned
        policy = _SPREAD if shape.spreads_gpus and shape.asks else policy
        rated = (costs < costs.min() + 1).nonzero()[0]
        if policy.sees_only_room(shape):
            rated = rated[_unlike(states[rows[rated]], policy.most_nodes)]
        # Packing adds up to 1, and then ties go to the node with the least idle GPU.
        packing = np.full(len(rows), 1.1)
        self._gpus = np.full(len(rows), -1)
        avoided = nodes.hot if nodes.any_hot else None, shunned, passed_over
        packing[rated], self._gpus[rated] = _packing(nodes, policy, shape, rows[rated], avoided)
        costs += packing + nodes.idle_gpus[rows] * np.float64(1e-8)

    def __iter__(self) -> Iterator[Score]:
        """Yields the cheapest first."""
        yield self._at(int(self._costs.argmin()))  # Nearly always enough, so the sort can wait.
        yield from map(self._at, self._costs.argsort(kind="stable")[1:].tolist())

    def _at(self, index: int) -> Score:
        gpu = int(self._gpus[index])
        return Score(int(self._rows[index]), float(self._costs[index]), None if gpu < 0 else gpu)


def _unlike(states: Numbers, most: int) -> Numbers:
    """Returns one position for each different state, or an even sample of those."""
    unlike_the_last = _sample(_changes_in(states), _SORTED_FOR_EACH_RATED * most)
    states = states[unlike_the_last]
    order = states.argsort(kind="stable")
    firsts = order[_changes_in(states[order])]
    firsts.sort()
    return _sample(unlike_the_last[firsts], most)


def _changes_in(numbers: Numbers) -> Numbers:
    """The first position, and each that differs from the one before it."""
    differs = np.empty(len(numbers), np.bool_)
    differs[0], differs[1:] = True, numbers[1:] != numbers[:-1]
    return differs.nonzero()[0]


def _sample(numbers: Numbers, most: int) -> Numbers:
    return numbers[:: -(-len(numbers) // most)]


def _packing(
    nodes: NodeTable, policy: Policy, shape: Shape, rows: Numbers, avoided: Iterable[Mask | None]
) -> tuple[Scores, Numbers | int]:
    """The policy's costs, from 0 to 1, and its choice of GPU."""
    usable = np.zeros((nodes.width, len(rows)), np.bool_)
    if shape.asks:
        usable = gpus.admitting(nodes, shape, shape.largest_ask, rows)
        for mask in avoided:
            if mask is not None:
                others = usable & ~mask[:, rows]
                usable = np.where(gpus.enough(others, shape.largest_ask.gpus), others, usable)
    costs, chosen = policy.rate(nodes, shape, rows, usable)
    costs = costs - costs.min()
    return (costs / (costs.max() or 1)).round(6), -1 if chosen is None else chosen


def _among_instances(nodes: NodeTable, shape: Shape, rows: Numbers) -> tuple[Scores, Mask]:
    """What each row costs by the best rank there, and the GPUs of a worse one."""
    ranks = instances.ranks(nodes, shape)
    best = ranks.min(axis=0)
    places = np.unique(best[rows], return_inverse=True)[1].clip(max=_MOST_RANKS)
    costs = places * np.float64(_COST_OF_A_RANK)
    if shape.shares_gpus:  # The node's cap is nothing to an instance, so its rank alone counts.
        has_cap = enforcement.capping(nodes, preload=shape.preload)
        costs -= _COST_OF_NO_CAP * (~has_cap & (best < instances.ORDINARY))[rows]
        costs += _COST_OF_NO_CAP * (has_cap & (best > instances.ORDINARY))[rows]
    return costs, ranks > best


def _cost_of_youth(nodes: NodeTable) -> Scores:
    """Slices fill fixed nodes first, and then the oldest autoscaled ones. So the newest drain."""

    def compute() -> Scores:
        rows, all_nodes = np.flatnonzero(nodes.has_label(autoscaling.TEMPLATE)), nodes.nodes()
        oldest_first = sorted(rows.tolist(), key=lambda row: all_nodes[row].created)
        costs = np.zeros(nodes.size)
        costs[oldest_first] = 1 + np.arange(len(rows)) * _AGE_GROUPS // (len(rows) or 1)
        return costs * _COST_OF_YOUTH

    return nodes.memo("youth", compute)


def _cost_of_gpus(nodes: NodeTable, shape: Shape) -> Scores:
    shares = shape.shares_gpus
    several = any(ask.gpus > 1 for ask in shape.asks)

    def lasting() -> Scores:
        costs = np.zeros(nodes.size) if shape.spreads_gpus else _cost_of_youth(nodes).copy()
        if shares:
            costs[~enforcement.capping(nodes, preload=shape.preload)] += _COST_OF_NO_CAP
        if several:
            costs[~gpus.enough(nodes.gpus_where(gpu_links.has_nvlink), 2)] += _COST_OF_NO_NVLINK
        return costs

    costs = nodes.memo(("gpu costs", shares, several, shape.preload, shape.spreads_gpus), lasting)
    if not nodes.any_hot:
        return costs
    cool = gpus.admitting(nodes, shape, shape.largest_ask) & ~nodes.hot
    return costs + _COST_OF_HEAT * ~gpus.enough(cool, shape.largest_ask.gpus)
