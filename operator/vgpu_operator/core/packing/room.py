"""The default policy: place each pod where the work that the node could still take drops least."""

import numpy as np

from vgpu_operator.core.columns import Column, Mask, Numbers, Scores
from vgpu_operator.core.node_table import NodeTable
from vgpu_operator.core.packing import mix
from vgpu_operator.core.packing.forecast import WHOLE, Floats, Forecast, Kind, States
from vgpu_operator.core.packing.policy import Policy, Rating, shares_left
from vgpu_operator.core.pods import Booking, Shape

_LONGEST_BETWEEN_FORECASTS = 200  # In pods.
_NO_GPUS = Kind("", 1)


class Room(Policy):
    def __init__(self) -> None:
        self._mix = mix.Mix()
        self._forecast: Forecast | None = None
        self._arrivals = self._placements = 0
        self._patience = 1

    def saw(self, pod: Shape | Booking) -> None:
        self._arrivals += 1
        if demand := mix.demand_of(pod):
            self._mix.add(demand)

    def placed(self) -> None:
        self._placements += 1

    def catch_up(self, nodes: NodeTable) -> None:
        kinds = tuple(_kinds(nodes).code_of)
        due = max(self._arrivals, self._placements) >= self._patience
        if (
            self._mix.seen
            and kinds
            and (due or not self._forecast or self._forecast.kinds != kinds)
        ):
            self._forecast = Forecast(self._mix.shares(), kinds)
            self._forecast.weigh(_states(self._forecast, nodes, np.arange(nodes.size))[0])
            self._arrivals = self._placements = 0
            self._patience = min(_LONGEST_BETWEEN_FORECASTS, self._mix.seen // 2 + 1)

    def rate(self, nodes: NodeTable, shape: Shape, rows: Numbers, usable: Mask) -> Rating:
        forecast = self._forecast
        if forecast is None or len(forecast.kinds) != len(_kinds(nodes).code_of):
            return super().rate(nodes, shape, rows, usable)
        before, free = _states(forecast, nodes, rows)
        taken = dict(shape.footprint.resources)
        after = before._replace(
            cpu=before.cpu - taken.get("cpu", 0), ram=before.ram - taken.get("memory", 0)
        )
        value = forecast.value(before)
        if not shape.asks:
            return Rating(np.subtract(value, forecast.value(after), dtype=np.float64))

        def drop(lost_worth: Floats, lost_empty: Mask | Numbers) -> Scores:
            left = after._replace(
                worth=before.worth - lost_worth,
                empty_gpus=before.empty_gpus - lost_empty.astype(np.float32),
            )
            return np.subtract(value, forecast.value(left), dtype=np.float64)

        worth, columns = forecast.worth, np.arange(len(rows))
        lost = (
            worth[before.kind, free]
            - worth[before.kind, _percent(*shares_left(nodes, shape, rows))]
        )
        order = np.where(usable, lost + free * 1e-4, np.inf)  # Among equals, the fullest GPU.
        empty = free == WHOLE
        if (count := shape.largest_ask.gpus) > 1:
            chosen = order.argsort(axis=0)[:count], columns
            return Rating(drop(lost[chosen].sum(axis=0), empty[chosen].sum(axis=0)))
        # Only two GPUs can be best: the one that loses least, and the same among those in use.
        first = order.argmin(axis=0)
        costs = drop(lost[first, columns], empty[first, columns])
        second = np.where(empty, np.inf, order).argmin(axis=0)
        differs = usable[second, columns] & empty[first, columns] & ~empty[second, columns]
        if differs.any():
            others = np.where(differs, drop(lost[second, columns], empty[second, columns]), np.inf)
            return Rating(np.minimum(costs, others), np.where(others <= costs, second, first))
        return Rating(costs, first)


def _kinds(nodes: NodeTable) -> Column[Kind]:
    def kinds() -> Column[Kind]:
        firsts = (host.gpus[:1] for host in nodes.hosts)
        return Column(
            Kind(gpus[0].model, gpus[0].size_mib or 1) if gpus else _NO_GPUS for gpus in firsts
        )

    return nodes.memo("node kinds", kinds)


def _states(forecast: Forecast, nodes: NodeTable, rows: Numbers) -> tuple[States, Numbers]:
    """With the free percent of each GPU."""
    free = _percent(
        nodes.free_mib[:, rows] / nodes.total_mib[:, rows], nodes.free_cores[:, rows] / 100
    )
    kind = _kinds(nodes).codes[rows]
    states = States(
        kind=kind,
        worth=forecast.worth[kind, free].sum(axis=0),
        empty_gpus=(free == WHOLE).sum(axis=0, dtype=np.float32),
        cpu=nodes.free("cpu")[rows].astype(np.float32),
        ram=nodes.free("memory")[rows].astype(np.float32),
    )
    return states, free


def _percent(memory: Scores | Floats, compute: Scores | Floats) -> Numbers:
    scarcer: Scores = np.minimum(memory, compute)
    return np.asarray(np.maximum(scarcer * WHOLE + 1e-3, 0), np.int64)
