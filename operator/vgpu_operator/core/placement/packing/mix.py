"""The mix of requests seen so far, which stands in for those to come."""

import collections
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from vgpu_api import mig
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.pods import ANY_GPU, GpuRules, Shape

# Each one kept apart slows every placement. Pods that pin models compete for less, so need more.
_MOST_EXACT = 160
_MOST_ROUNDED = 48
_MOST_WITH_MODELS = 512
_MOST_MODELS = 16  # Each is matched against every kind of node. More count as no constraint.
_HALF_LIFE = 10_000  # In pods.
# Where requests are too varied to keep apart, they are rounded to this many steps a doubling.
_STEPS = (8, 3, 1, 0.5)


class Demand(NamedTuple):
    """The amounts that one kind of pod asks for."""

    cpu: int
    ram: int
    gpus: int
    memory_mib: int
    memory_percent: int
    cores: int
    models: tuple[str, ...] = ()
    not_models: tuple[str, ...] = ()

    @property
    def rules(self) -> GpuRules:
        return GpuRules(models=self.models, not_models=self.not_models)


def cpu_and_ram(pod: Shape | Allocation) -> tuple[int, int]:
    resources = dict(pod.footprint.resources)
    return resources.get("cpu", 0), resources.get("memory", 0)


def demand_of(pod: Shape | Allocation) -> Demand | None:
    """Returns None for a pod without GPUs, or with MIG instances, which nothing is packed into."""
    if (amounts := _held_by(pod) if isinstance(pod, Allocation) else _asked_by(pod)) is None:
        return None
    rules = pod.gpu_rules
    if len(rules.models + rules.not_models) > _MOST_MODELS:
        rules = ANY_GPU
    return Demand(*cpu_and_ram(pod), *amounts, rules.models, rules.not_models)


def _held_by(pod: Allocation) -> tuple[int, int, int, int] | None:
    if (load := max(pod.loads.values(), default=None)) is None or mig.is_instance(min(pod.loads)):
        return None
    memory = (0, 100) if load.cores == 100 else (load.memory_mib, 0)
    return len(pod.loads), *memory, load.cores


def _asked_by(pod: Shape) -> tuple[int, int, int, int] | None:
    if not pod.asks or pod.asks[0].needs_instance:
        return None
    ask = pod.largest_ask
    return ask.gpus, ask.memory_mib, ask.memory_percent, ask.cores


class Mix:
    """Counts the demands seen so far, at several roundings. Older ones count for less."""

    def __init__(self) -> None:
        self.seen = self._counted = 0
        self._uncounted = collections.deque[Demand](maxlen=_HALF_LIFE)
        """Of a flood, such as the bound pods at a start, only the last ones are counted."""
        self._counts = [
            collections.defaultdict[tuple[Any, ...], float](float) for _ in (1, *_STEPS)
        ]

    def add(self, demand: Demand) -> None:
        self._uncounted.append(demand)
        self.seen += 1

    def _count(self, demand: Demand) -> None:
        for counts, rounded in zip(self._counts, _roundings(demand), strict=True):
            counts[rounded] += 1
        self._counted += 1
        if self._counted % _HALF_LIFE == 0:
            for counts in self._counts:
                halved = {demand: count / 2 for demand, count in counts.items() if count >= 0.5}
                counts.clear()
                counts.update(halved)

    def shares(self) -> dict[Demand, float]:
        """Returns each demand's share, rounded no more than their number requires."""
        while self._uncounted:
            self._count(self._uncounted.popleft())
        coarsest = self._counts[-1]
        pinned = any(models or not_models for *_, models, not_models in coarsest)
        most = _MOST_WITH_MODELS if pinned else _MOST_EXACT
        if len(counts := self._counts[0]) > most:
            most = _MOST_WITH_MODELS if pinned else _MOST_ROUNDED
            counts = next((each for each in self._counts if len(each) <= most), coarsest)
        kept = sorted(counts, key=lambda demand: (-counts[demand], demand))[:most]
        total = sum(counts[demand] for demand in kept)
        return {Demand(*demand): counts[demand] / total for demand in kept}


def _roundings(demand: Demand) -> Iterator[tuple[Any, ...]]:
    """Yields its fields at each rounding. Plain tuples are quicker to make than Demands."""
    cpu, ram, gpus, mib, percent, cores, *models = demand
    if cores == 100:  # It takes the GPU whatever its memory, which rounding could make too large.
        mib, percent = 0, 100
    yield demand
    hosts = zip(_rounded(cpu), _rounded(ram), strict=True)
    amounts = zip(_rounded(mib, 2), _rounded_share(percent), _rounded_share(cores), strict=True)
    for host, amount in zip(hosts, amounts, strict=True):
        yield *host, gpus, *amount, *models


@functools.cache
def _rounded_share(percent: int) -> list[int]:
    return [100 if percent == 100 else min(99, each) for each in _rounded(percent, 2)]


@functools.lru_cache(maxsize=4096)
def _rounded(amount: int, finer: int = 1) -> list[int]:
    doublings = math.log2(amount or 1)
    return [amount and round(2 ** (round(doublings * finer * n) / (finer * n))) for n in _STEPS]
