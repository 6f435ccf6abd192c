"""The default policy: place each pod where the work that the node could still take drops least."""

import numpy as np

from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.columns import Column, Floats, Mask, Numbers, Scores
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.placement.packing import mix
from vgpu_operator.core.placement.packing.forecast import WHOLE, Forecast, Kind, States
from vgpu_operator.core.placement.packing.policy import Policy, Rating, shares_left

_LONGEST_BETWEEN_FORECASTS = 200  # In pods.
_CHURN_STEP = 1 / 500
_NO_GPUS = Kind("", 1, 0)


class RoomPolicy(Policy):
    """Learns the mix of requests, and rates each node by a forecast that is made from it."""

    most_nodes = 160

    def __init__(self) -> None:
        self._mix = mix.Mix()
        self._forecast: Forecast | None = None
        self._arrivals = self._placements = 0
        self._patience = 1
        self._churn = 0.0

    def saw(self, pod: Shape | Allocation) -> None:
        self._arrivals += 1
        if demand := mix.demand_of(pod):
            self._mix.add(demand)

    def placed(self) -> None:
        self._placements += 1
        self._churn *= 1 - _CHURN_STEP

    def left(self) -> None:
        self._churn = min(1, self._churn + _CHURN_STEP)

    def catch_up(self, nodes: NodeTable) -> None:
        kinds = tuple(_kinds(nodes).code_of)
        due = max(self._arrivals, self._placements) >= self._patience
        if (
            self._mix.seen
            and kinds
            and (due or not self._forecast or self._forecast.kinds != kinds)
        ):
            self._forecast = Forecast(self._mix.shares(), kinds, self._churn)
            self._forecast.weigh(_states(self._forecast, nodes, np.arange(nodes.size))[0])
            self._arrivals = self._placements = 0
            self._patience = min(_LONGEST_BETWEEN_FORECASTS, self._mix.seen // 2 + 1)

    def rate(self, nodes: NodeTable, shape: Shape, rows: Numbers, usable: Mask) -> Rating:
        forecast = self._forecast
        if forecast is None or len(forecast.kinds) != len(_kinds(nodes).code_of):
            return super().rate(nodes, shape, rows, usable)
        before, free, worth = _states(forecast, nodes, rows)
        cpu_and_ram = mix.cpu_and_ram(shape)
        if not shape.asks:
            return Rating(forecast.drops(before, *cpu_and_ram, 0, 0)[0])
        lost = worth - forecast.worth_of(before.kind, _percent(*shares_left(nodes, shape, rows)))
        order = np.where(usable, lost + free * 1e-4, np.inf)  # Among equals, the fullest GPU.
        empty, columns = free == WHOLE, np.arange(len(rows))
        if (count := shape.largest_ask.gpus) > 1:
            chosen = order.argsort(axis=0)[:count], columns
            losses = lost[chosen].sum(axis=0), empty[chosen].sum(axis=0)
            return Rating(forecast.drops(before, *cpu_and_ram, *losses)[0])
        # Only two GPUs can be best: the one that loses least, and the same among those in use.
        first, shared = order.argmin(axis=0), usable & ~empty
        second = np.where(shared.any(axis=0), np.where(shared, order, np.inf).argmin(axis=0), first)
        chosen = (first if (first == second).all() else np.array([first, second])), columns
        costs = forecast.drops(before, *cpu_and_ram, lost[chosen], empty[chosen])
        return Rating(costs.min(axis=0), np.where(costs[-1] <= costs[0], second, first))


def _kinds(nodes: NodeTable) -> Column[Kind]:
    return nodes.memo("node kinds", lambda: Column(map(_kind_of, nodes.node_infos)))


def _kind_of(node_info: NodeInfo) -> Kind:
    gpus = node_info.gpus
    return Kind(gpus[0].model, gpus[0].size_mib or 1, len(gpus)) if gpus else _NO_GPUS


def _states(forecast: Forecast, nodes: NodeTable, rows: Numbers) -> tuple[States, Numbers, Floats]:
    """Also returns the free percent of each GPU, and what that is worth."""
    total, free_mib, free_cores = nodes.amounts_of(rows)
    free, kind = _percent(free_mib / total, free_cores / 100), _kinds(nodes).codes[rows]
    worth = forecast.worth_of(kind, free)
    states = States(
        kind=kind,
        worth=worth.sum(axis=0),
        empty_gpus=(free == WHOLE).sum(axis=0, dtype=np.float32),
        cpu=nodes.free("cpu")[rows].astype(np.float32),
        ram=nodes.free("memory")[rows].astype(np.float32),
    )
    return states, free, worth


def _percent(memory: Scores | Floats, compute: Scores | Floats) -> Numbers:
    scarcer: Scores = np.minimum(memory, compute)
    return np.asarray(np.maximum(scarcer * WHOLE + 1e-3, 0), np.int64)
