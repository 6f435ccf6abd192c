"""The GPUs that can be simulated. Sizes are from nvidia-smi on real cards."""

import re
from typing import NamedTuple

from vgpu_api.errors import InvalidError


class GpuModel(NamedTuple):
    """What a kind of GPU has and supports."""

    name: str
    total_mib: int | None
    reserved_mib: int = 0
    links: int = 0
    behind_switch: bool = False
    has_mig: bool = False
    has_ecc: bool = True
    remaps_rows: bool = True
    event_types: int | None = None  # Where a real card has told us.


MODELS = {
    "T4": GpuModel("Tesla T4", 15360, 448, remaps_rows=False),
    "V100-16GB": GpuModel("Tesla V100-SXM2-16GB", 16384, links=6, remaps_rows=False),
    "V100-32GB": GpuModel("Tesla V100-SXM2-32GB", 32768, links=6, remaps_rows=False),
    "A10": GpuModel("NVIDIA A10", 23028),
    "A100-40GB": GpuModel("NVIDIA A100-SXM4-40GB", 40960, 518, 12, True, True),
    "A100-80GB": GpuModel("NVIDIA A100-SXM4-80GB", 81920, 520, 12, True, True),
    "L4": GpuModel("NVIDIA L4", 23034),
    "L40S": GpuModel("NVIDIA L40S", 46068, 609),
    "H100-80GB": GpuModel("NVIDIA H100 80GB HBM3", 81559, 480, 18, True, True, event_types=0xFF9F),
    "H200": GpuModel("NVIDIA H200", 143771, 0, 18, True, True),
    "RTX-4090": GpuModel("NVIDIA GeForce RTX 4090", 24564, has_ecc=False, remaps_rows=False),
    "GB10": GpuModel("NVIDIA GB10", None, has_ecc=False, remaps_rows=False),
}


def named(text: str) -> GpuModel:
    """Takes any words of the NVML name that leave no doubt, in any case."""
    found = [key for key, model in MODELS.items() if set() < _words(text) <= _words(model.name)]
    if len(found) != 1:
        raise InvalidError(f"GPU model {text!r} is not one of {', '.join(found or MODELS)}")
    return MODELS[found[0]]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.casefold()))
