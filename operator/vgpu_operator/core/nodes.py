"""Nodes and their GPUs, as the planner sees them."""

from collections.abc import Mapping

import msgspec

from vgpu_api.asks import Ask
from vgpu_api.objects import Taint
from vgpu_api.slices import Load
from vgpu_api.vgpunodes import DEFAULT_SLOTS, Enforcement, Topology

_DISPLAY_MIB = 1024  # What a display server or a monitoring tool may hold.


class Node(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    allocatable: Mapping[str, int] = {}
    features: tuple[str, ...] = ()


class Gpu(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    uuid: str
    index: int = 0
    model: str = ""
    memory_mib: int
    max_slice_mib: int = 0  # Set where memory is scaled, and so is more than the GPU has.
    foreign_mib: int = 0
    slots: int = DEFAULT_SLOTS
    cost: int = 1000  # What all of it is charged, in thousandths of a GPU.
    healthy: bool = True
    cordoned: bool = False
    cdi: bool = False  # Whether the agent hands it over as a CDI device.
    topology: Topology = Topology()

    @property
    def size_mib(self) -> int:
        """What 100 percent of it is."""
        return min(self.max_slice_mib, self.memory_mib) or self.memory_mib

    @property
    def in_service(self) -> bool:
        return self.healthy and not self.cordoned and self.slots > 0

    @property
    def has_squatter(self) -> bool:
        """Whether so much is held outside any slice that nobody can have the GPU to themselves."""
        return self.foreign_mib > _DISPLAY_MIB

    def free_mib(self, load: Load) -> int:
        """The largest slice that it can still take. Fully booked compute leaves no room at all."""
        if not self.healthy or self.cordoned or load.slots >= self.slots or load.cores >= 100:
            return 0
        return max(0, min(self.size_mib, self.memory_mib - load.memory_mib))

    def admits(self, ask: Ask, load: Load) -> bool:
        return (
            ask.memory_on(self.size_mib) <= self.free_mib(load)
            and load.cores + ask.cores <= 100
            and (ask.cores < 100 or not (load.slots or self.has_squatter))
        )


class Inventory(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What a node's VGPUNode says."""

    gpus: tuple[Gpu, ...] = ()
    enforcement: str = Enforcement.WATCHDOG
    awaits_cap: str = ""  # Why it has only the watchdog, where it should cap memory.
    unknown_cordons: tuple[str, ...] = ()
    problem: str = ""  # Why the VGPUNode cannot be used.
