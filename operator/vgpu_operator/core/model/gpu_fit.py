"""The one rule for whether a slice fits a GPU. It takes numbers, or arrays of many GPUs."""

from typing import Any, NamedTuple

from vgpu_api import mig
from vgpu_api.asks import MAX_MEMORY_MIB, Ask
from vgpu_api.slices import Load, Slice
from vgpu_api.vgpunodes import Instance
from vgpu_operator.core.model.nodes import Gpu

UNSUITED = 2 * MAX_MEMORY_MIB
"""What an ask comes to on a GPU that it must not have, so that it never fits there."""


class Room(NamedTuple):
    """What is free on a GPU. Each field is a number, or an array with one for each GPU."""

    memory_mib: Any
    cores: Any
    tenants: Any  # The containers there, and one more for a process outside any slice.

    def fits(self, memory_mib: Any, cores: int, *, alone: bool) -> Any:
        """Fully booked compute leaves no room, even for a slice that asks for none."""
        enough = (self.memory_mib >= memory_mib) & (self.cores >= (cores or 1))
        return enough & (self.tenants <= 0) if alone else enough

    def admits(self, ask: Ask, memory_mib: Any) -> Any:
        """`memory_mib` is what the ask comes to on these GPUs."""
        return self.fits(memory_mib, ask.cores, alone=ask.cores == 100)


def room_on(gpu: Gpu, load: Load) -> Room:
    return Room(gpu.free_mib(load), 100 - load.cores, load.slots + gpu.has_squatter)


def admits(gpu: Gpu, load: Load, ask: Ask) -> bool:
    return bool(room_on(gpu, load).admits(ask, memory_on(gpu, ask)))


def memory_on(gpu: Gpu, ask: Ask) -> int:
    """What the ask takes of a GPU. Of a MIG instance, that is all."""
    if gpu.mig is None:
        return UNSUITED if ask.mig and ask.needs_instance else ask.memory_on(gpu.size_mib)
    is_large_enough = gpu.size_mib >= max(1, ask.memory_mib) and not gpu.has_squatter
    return gpu.size_mib if is_large_enough and _suits(gpu.mig, ask) else UNSUITED


def slice_of(gpu: Gpu, ask: Ask) -> Slice:
    return Slice(gpu.uuid, memory_on(gpu, ask), 100 if gpu.mig else ask.cores)


def _suits(instance: Instance, ask: Ask) -> bool:
    """Percentages are of the instance's GPU. Few programs can use two instances."""
    covers = instance.memory_percent >= ask.memory_percent and instance.cores >= ask.cores
    if ask.mig not in ("", mig.ANY):
        return ask.mig == instance.profile and (ask.whole or covers)
    if ask.gpus > 1 and not ask.mig:
        return False
    if ask.whole:
        return instance.counts_as_gpu or (bool(ask.mig) and instance.cores == 100)
    return covers


def bears(gpu: Gpu, others: Load, own: Load, *, alone: bool) -> bool:
    """Whether all that one pod's containers take of a GPU fits beside the other pods."""
    # Where memory is scaled, several containers can take more than the largest slice.
    room = room_on(gpu, others)._replace(memory_mib=gpu.memory_mib - others.memory_mib)
    has_slots = gpu.in_service and others.slots + own.slots <= gpu.slots
    return has_slots and bool(room.fits(own.memory_mib, own.cores, alone=alone))
