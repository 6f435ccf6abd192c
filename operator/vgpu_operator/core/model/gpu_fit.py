"""The one rule for whether a slice fits a GPU. It takes numbers, or arrays of many GPUs."""

from typing import Any, NamedTuple

from vgpu_api.asks import Ask
from vgpu_api.slices import Load
from vgpu_operator.core.model.nodes import Gpu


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
    return bool(room_on(gpu, load).admits(ask, ask.memory_on(gpu.size_mib)))


def bears(gpu: Gpu, others: Load, own: Load, *, alone: bool) -> bool:
    """Whether all that one pod's containers take of a GPU fits beside the other pods."""
    # Where memory is scaled, several containers can take more than the largest slice.
    room = room_on(gpu, others)._replace(memory_mib=gpu.memory_mib - others.memory_mib)
    has_slots = gpu.in_service and others.slots + own.slots <= gpu.slots
    return has_slots and bool(room.fits(own.memory_mib, own.cores, alone=alone))
