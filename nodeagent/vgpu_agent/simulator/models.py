"""The GPUs that can be simulated. Sizes are from nvidia-smi on real cards."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from vgpu_api.errors import InvalidError


class MigProfile(NamedTuple):
    """A size of MIG instance: its parts of the GPU's 7 of compute and 8 of memory, and its MiB."""

    compute: int
    memory: int
    mib: int


class GpuModel(NamedTuple):
    """What a kind of GPU has and supports."""

    name: str
    total_mib: int | None
    reserved_mib: int = 0
    links: int = 0
    behind_switch: bool = False
    profiles: Mapping[str, MigProfile] = {}
    has_ecc: bool = True
    remaps_rows: bool = True
    event_types: int | None = None  # Where a real card has told us.


def _profiles(*sizes: tuple[int, int]) -> dict[str, MigProfile]:
    """Each size is the GB in its name, which overstates it, and its MiB."""
    parts = (1, 1), (1, 2), (2, 2), (3, 4), (4, 4), (7, 8)
    return {
        f"{compute}g.{gb}gb": MigProfile(compute, memory, mib)
        for (compute, memory), (gb, mib) in zip(parts, sizes, strict=True)
    }


_A100_40 = _profiles((5, 4864), (10, 9856), (10, 9856), (20, 19968), (20, 19968), (40, 40192))
_A100_80 = _profiles((10, 9856), (20, 19968), (20, 19968), (40, 40192), (40, 40192), (80, 80384))
_H100 = _profiles((10, 9984), (20, 20096), (20, 20096), (40, 40448), (40, 40448), (80, 81024))
_H200 = _profiles((18, 16384), (35, 33024), (35, 33024), (71, 71168), (71, 71168), (141, 143360))

MODELS = {
    "T4": GpuModel("Tesla T4", 15360, 448, remaps_rows=False),
    "V100-16GB": GpuModel("Tesla V100-SXM2-16GB", 16384, links=6, remaps_rows=False),
    "V100-32GB": GpuModel("Tesla V100-SXM2-32GB", 32768, links=6, remaps_rows=False),
    "A10": GpuModel("NVIDIA A10", 23028),
    "A100-40GB": GpuModel("NVIDIA A100-SXM4-40GB", 40960, 518, 12, True, _A100_40),
    "A100-80GB": GpuModel("NVIDIA A100-SXM4-80GB", 81920, 520, 12, True, _A100_80),
    "L4": GpuModel("NVIDIA L4", 23034),
    "L40S": GpuModel("NVIDIA L40S", 46068, 609),
    "H100-80GB": GpuModel("NVIDIA H100 80GB HBM3", 81559, 480, 18, True, _H100, event_types=0xFF9F),
    "H200": GpuModel("NVIDIA H200", 143771, 0, 18, True, _H200),
    "RTX-4090": GpuModel("NVIDIA GeForce RTX 4090", 24564, has_ecc=False, remaps_rows=False),
    "GB10": GpuModel("NVIDIA GB10", None, has_ecc=False, remaps_rows=False),
}


MOST_INSTANCES = 7
MEMORY_PARTS = 8


def named(text: str) -> GpuModel:
    """Takes any words of the NVML name that leave no doubt, in any case."""
    found = [key for key, model in MODELS.items() if set() < _words(text) <= _words(model.name)]
    if len(found) != 1:
        raise InvalidError(f"GPU model {text!r} is not one of {', '.join(found or MODELS)}")
    return MODELS[found[0]]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.casefold()))
