"""How close the GPUs of one container are to each other."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

from vgpu_api.vgpunodes import Topology
from vgpu_operator.core.model.nodes import Gpu

Place = tuple[int, Topology]
"""A GPU's index, and its links."""

LINKED = 100
"""The least closeness of two GPUs that NVLink joins. PCIe alone gives at most 50."""

_FARTHEST = 50
_SWITCH_LINKS = 18
_MOST_SETS = 512


def is_known(gpus: Iterable[Gpu]) -> bool:
    return any(gpu.topology != Topology() for gpu in gpus)


def has_nvlink(gpu: Gpu) -> bool:
    return gpu.topology.nvswitch or any(gpu.topology.nvlinks)


def closeness(gpus: Sequence[Gpu]) -> int:
    """That of the worst pair, which is what a collective operation waits for."""
    return _rating(_places(gpus))[0]


def best_sets(gpus: Sequence[Gpu], count: int, required: str) -> list[list[Gpu]]:
    """Closest first, and among equals in the order given. `required` is nvlink, numa or empty."""
    return [[gpus[at] for at in chosen] for chosen in _ranked(_places(gpus), count, required)]


def _places(gpus: Sequence[Gpu]) -> tuple[Place, ...]:
    return tuple((gpu.index, gpu.topology) for gpu in gpus)


@functools.lru_cache(maxsize=4096)
def _ranked(places: tuple[Place, ...], count: int, required: str) -> list[tuple[int, ...]]:
    positions = range(len(places))
    if math.comb(len(places), count) <= _MOST_SETS:
        sets = list(itertools.combinations(positions, count))
    else:
        sets = list(dict.fromkeys(_nearest(places, seed, count, required) for seed in positions))
    allowed = [each for each in sets if _meets([places[at] for at in each], required)]
    return sorted(allowed, key=lambda each: _rating([places[at] for at in each]), reverse=True)


def _nearest(places: Sequence[Place], seed: int, count: int, required: str) -> tuple[int, ...]:
    def nearness(at: int) -> tuple[bool, bool, int]:
        return (
            at == seed,
            _meets([places[seed], places[at]], required),
            _pair(places[seed], places[at]),
        )

    return tuple(sorted(sorted(range(len(places)), key=nearness, reverse=True)[:count]))


def _meets(places: Sequence[Place], required: str) -> bool:
    if required == "numa":
        # A machine that reports its links but no NUMA nodes has only one.
        known = all(links.numa_node is not None or links.pcie for _, links in places)
        return known and len({links.numa_node for _, links in places}) == 1
    return required != "nvlink" or _rating(places)[0] >= LINKED


def _rating(places: Sequence[Place]) -> tuple[int, int]:
    pairs = list(itertools.starmap(_pair, itertools.combinations(places, 2)))
    return min(pairs, default=0), sum(pairs)


def _pair(one: Place, other: Place) -> int:
    (_, links), (index, others) = one, other
    nvlinks = links.nvlinks[index] if index < len(links.nvlinks) else 0
    if links.nvswitch and others.nvswitch:
        nvlinks = _SWITCH_LINKS
    return (
        LINKED * nvlinks + _FARTHEST - (links.pcie[index] if index < len(links.pcie) else _FARTHEST)
    )
