"""How much useful work a node could still take, if pods keep coming as they have.

Space on a GPU is in whole percent, of whichever of memory and compute is scarcer.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vgpu_operator.core.columns import Numbers
from vgpu_operator.core.nodes import Gpu
from vgpu_operator.core.packing.mix import Demand
from vgpu_operator.core.pods import GpuRules

Floats = NDArray[np.float32]

WHOLE = 100
_OFFERS = 30


class Kind(NamedTuple):
    """A node counts as having only GPUs like its first."""

    model: str
    size_mib: int


class States(NamedTuple):
    """Some nodes, real or as they would be."""

    kind: Numbers
    worth: Floats
    empty_gpus: Floats
    cpu: Floats
    ram: Floats


class Forecast:
    def __init__(self, shares: dict[Demand, float], kinds: tuple[Kind, ...]) -> None:
        demands = sorted(shares, key=lambda demand: demand.gpus > 1)
        self.kinds = kinds
        self._singles = sum(demand.gpus == 1 for demand in demands)
        self._odds = np.array([shares[demand] for demand in demands], np.float32)
        self._count = np.array([demand.gpus for demand in demands], np.float32)
        self._per_cpu = 1 / np.array([demand.cpu or 1e-3 for demand in demands], np.float32)
        self._per_ram = 1 / np.array([demand.ram or 1e-3 for demand in demands], np.float32)
        by_size = {
            kind.size_mib: np.array([_share(d, kind.size_mib) for d in demands]) for kind in kinds
        }
        worths = {size: _worth_of_space(share, self._odds) for size, share in by_size.items()}
        self.worth = np.array([worths[kind.size_mib] for kind in kinds], np.float32)
        """By kind and free percent."""
        allowed = [[_allows(demand.rules, kind.model) for demand in demands] for kind in kinds]
        share = np.array([by_size[kind.size_mib] for kind in kinds])
        self._work = (share * self._count * allowed * (share <= WHOLE)).astype(np.float32)
        """By kind and demand, what one such pod would take. Zero where it cannot run."""
        self._weights = self._odds

    def weigh(self, cluster: States) -> None:
        """The less room a demand has left in the cluster, the more that room counts."""
        room = self._room(cluster).sum(axis=0) + self._work.max(axis=0)
        self._weights = self._odds * (cluster.worth.sum() + WHOLE) / np.maximum(room, 1)

    def value(self, states: States) -> Floats:
        value: Floats = states.worth + weighted(self._room(states), self._weights)
        return value

    def _room(self, states: States) -> Floats:
        """By node and demand."""
        pods = np.minimum(states.cpu[:, None] * self._per_cpu, states.ram[:, None] * self._per_ram)
        several = slice(self._singles, None)
        by_gpus = states.empty_gpus[:, None] / self._count[several]
        pods[:, several] = np.floor(np.minimum(pods[:, several], by_gpus) + 1e-4)
        room: Floats = pods * self._work[states.kind]
        singles = room[:, : self._singles]
        np.minimum(singles, states.worth[:, None], out=singles)
        return room


def weighted(table: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    """`table @ weights`, without the threads that BLAS would leave spinning on every core."""
    return np.asarray(np.einsum("ij,j->i", table, weights))


def _share(demand: Demand, size_mib: int) -> int:
    memory = demand.memory_percent or -(-WHOLE * demand.memory_mib // size_mib)
    return min(WHOLE + 1, max(memory, demand.cores))


@functools.lru_cache(maxsize=8192)
def _allows(rules: GpuRules, model: str) -> bool:
    return rules.allows(Gpu(uuid="", model=model, memory_mib=1))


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
