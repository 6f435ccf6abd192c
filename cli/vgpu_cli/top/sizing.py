"""The size that would do for a container, going by its peaks."""

from collections.abc import Iterable

from vgpu_api.slices import Slice
from vgpu_api.vgpuactivities import SliceActivity

_MARGIN_PERCENT = 20  # Polls miss short spikes.
_STEP_MIB = 256
_STEP_CORES = 5


def enough(held: tuple[Slice, ...], used: list[SliceActivity]) -> tuple[int | None, int | None]:
    """The memory and the compute for each of its GPUs. None for what is not measured now."""
    memory = (None if each.memory_mib is None else each.peak_memory_mib for each in used)
    cores = (None if each.cores is None else each.peak_cores for each in used)
    return (
        _above(memory, _STEP_MIB, at_most=max(each.memory_mib for each in held)),
        _above(cores, _STEP_CORES, at_most=max(each.cores for each in held)),
    )


def cut_to(held: tuple[Slice, ...], memory_mib: int | None, cores: int | None) -> tuple[Slice, ...]:
    return tuple(
        Slice(s.gpu, min(s.memory_mib, memory_mib or s.memory_mib), min(s.cores, cores or s.cores))
        for s in held
    )


def _above(peaks: Iterable[int | None], step: int, *, at_most: int) -> int | None:
    highest = 0
    for peak in peaks:
        if peak is None:
            return None
        highest = max(highest, peak)
    steps = -(-highest * (100 + _MARGIN_PERCENT) // (100 * step))
    return min(at_most, max(1, steps) * step)
