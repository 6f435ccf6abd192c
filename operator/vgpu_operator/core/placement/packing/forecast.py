"""How much useful work a node could still take, if pods keep coming as they have.

Space on a GPU is in whole percent, of whichever of memory and compute is scarcer.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vgpu_api import slices
from vgpu_operator.core.model.columns import Floats, Numbers, Scores
from vgpu_operator.core.placement.packing.mix import Demand

WHOLE = 100
_OFFERS = 30
# Under churn, small pods refill every node unless room for several GPUs counts this much more.
_DRAINING = 10


class Kind(NamedTuple):
    """A kind of node. A node counts as having only GPUs like its first."""

    model: str
    size_mib: int
    gpus: int


class States(NamedTuple):
    """Some nodes, real or as they would be."""

    kind: Numbers
    worth: Floats
    empty_gpus: Floats
    cpu: Floats
    ram: Floats


class Forecast:
    """What the free space on each kind of node is worth, given one mix of demands."""

    def __init__(self, shares: dict[Demand, float], kinds: tuple[Kind, ...], churn: float) -> None:
        """`churn` is 0 where no pod leaves, and 1 where as many leave as come."""
        self._churn = churn
        demands = sorted(shares, key=lambda demand: demand.gpus > 1)
        self.kinds = kinds
        self._singles = sum(demand.gpus == 1 for demand in demands)
        self._odds = np.array([shares[demand] for demand in demands], np.float32)
        count, cpu, ram = np.array([(d.gpus, d.cpu, d.ram) for d in demands], np.float32).T
        self._count = count[self._singles :, None, None]
        self._per_cpu, self._per_ram = 1 / np.maximum([cpu, ram], 1e-3)[:, :, None, None]
        sizes = {kind.size_mib for kind in kinds}
        by_size = {size: np.array([_share(d, size) for d in demands]) for size in sizes}
        worths = {size: _worth_of_space(share, self._odds) for size, share in by_size.items()}
        self._worth = np.array([worths[kind.size_mib] for kind in kinds], np.float32)
        """By kind and free percent."""
        rules = [demand.rules for demand in demands]
        allowed = [[each.allows_model(kind.model) for each in rules] for kind in kinds]
        enough = count <= np.array([[kind.gpus] for kind in kinds])
        share = np.array([by_size[kind.size_mib] for kind in kinds])
        self._work = (share * count * allowed * enough * (share <= WHOLE)).T.astype(
            np.float32, order="C"
        )
        """By demand and kind, what one such pod would take. Zero where it cannot run."""
        self._weights = self._odds

    def worth_of(self, kind: Numbers, free_percent: Numbers) -> Floats:
        return self._worth.take(kind * (WHOLE + 1) + free_percent)

    def weigh(self, cluster: States) -> None:
        """The less room a demand has left in the cluster, the more that room counts."""
        kind, *amounts = cluster
        room = self._room(kind, np.array(amounts)[:, None])[:, 0].sum(axis=1)
        room += self._work.max(axis=1)
        self._weights = self._odds * (cluster.worth.sum() + WHOLE) / np.maximum(room, 1)
        self._weights[self._singles :] *= 1 + _DRAINING * self._churn

    def drops(
        self, before: States, cpu: int, ram: int, worth: ArrayLike, empty_gpus: ArrayLike
    ) -> Scores:
        """By option and node, how far the node's value falls if it loses these amounts."""
        kind, *amounts = before
        options = len(worth) if isinstance(worth, np.ndarray) and worth.ndim == 2 else 1
        states = np.array(amounts)[:, None].repeat(1 + options, axis=1)
        for amount, loss in zip(states[:, 1:], (worth, empty_gpus, cpu, ram), strict=True):
            amount -= loss
        value = states[0] + np.einsum("d,don->on", self._weights, self._room(kind, states))
        return np.asarray(value[0] - value[1:], np.float64)

    def _room(self, kind: Numbers, states: Floats) -> Floats:
        """By demand, option and node."""
        worth, empty_gpus, cpu, ram = states
        room: Floats = np.minimum(self._per_cpu * cpu, self._per_ram * ram)
        singles, several = room[: self._singles], room[self._singles :]
        part, whole = np.modf(np.minimum(several, empty_gpus / self._count) + 1e-4)
        several[:] = whole + self._churn * part * part * part  # The rest may yet come free.
        room *= self._work.take(kind, axis=1)[:, None]
        np.minimum(singles, worth, out=singles)
        return room


def weighted(table: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    """`table @ weights`, without the threads that BLAS would leave spinning on every core."""
    return np.asarray(np.einsum("ij,j->i", table, weights))


def _share(demand: Demand, size_mib: int) -> int:
    memory = (
        (demand.memory_percent, 100) if demand.memory_percent else (demand.memory_mib, size_mib)
    )
    return min(WHOLE + 1, math.ceil(slices.dominant_share(*memory, demand.cores, WHOLE)))


def _worth_of_space(shares: Numbers, odds: Floats) -> Floats:
    """For each amount of free space, the expected fill from some offers that may be declined."""
    sizes, alike = np.unique(shares, return_inverse=True)
    chance = np.bincount(alike, odds)
    left = np.arange(WHOLE + 1)[:, None] - sizes
    gain, left = np.where(left >= 0, sizes, -WHOLE), left.clip(0)
    worth = np.zeros(WHOLE + 1)
    for _ in range(_OFFERS):
        worth = weighted(np.maximum(worth[:, None], gain + worth[left]), chance)
    return worth.astype(np.float32)
