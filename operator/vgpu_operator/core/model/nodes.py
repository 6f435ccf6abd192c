"""Nodes and their GPUs, as the planner sees them."""

from collections.abc import Mapping

import msgspec

from vgpu_api.k8s.objects import Taint
from vgpu_api.slices import Load
from vgpu_api.vgpunodes import DEFAULT_SLOTS, Enforcement, Instance, Topology

_DISPLAY_MIB = 1024  # What a display server or a monitoring tool may hold.


class Node(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """The fields of a Node that decide which pods it can take."""

    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    allocatable: Mapping[str, int] = {}
    features: tuple[str, ...] = ()
    created: str = ""
    boot_id: str = ""
    agent_is_down: bool = False  # Its agent has a pod, which is not ready.


class Gpu(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One GPU or MIG instance, as its node's VGPUNode describes it."""

    uuid: str
    index: int = 0
    model: str = ""
    memory_mib: int
    max_slice_mib: int = 0  # Set where memory is scaled, and so is more than the GPU has.
    foreign_mib: int = 0
    slots: int = DEFAULT_SLOTS
    cost: int = 1000  # What all of it is charged, in thousandths of a GPU.
    pool: str = ""  # That of its node.
    healthy: bool = True
    cordoned: bool = False
    cdi: bool = False  # Whether the agent hands it over as a CDI device.
    pcie_root: str = ""
    topology: Topology = Topology()
    mig: Instance | None = None

    @property
    def is_whole(self) -> bool:
        """Whether it is a GPU, or an instance that counts as one."""
        return self.mig is None or self.mig.counts_as_gpu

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

    def kind(self) -> "Gpu":
        """Only its size, its cost and its profile, which many have in common."""
        instance = self.mig and msgspec.structs.replace(self.mig, parent="", position=0)
        return Gpu(
            uuid="",
            memory_mib=self.size_mib,
            foreign_mib=self.foreign_mib if self.has_squatter else 0,
            cost=self.cost,
            mig=instance,
        )

    def free_mib(self, load: Load) -> int:
        """The largest slice that it can still take. Fully booked compute leaves no room at all."""
        if not self.healthy or self.cordoned or load.slots >= self.slots or load.cores >= 100:
            return 0
        return max(0, min(self.size_mib, self.memory_mib - load.memory_mib))


class Inventory(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What a node's VGPUNode says."""

    gpus: tuple[Gpu, ...] = ()
    has_instances: bool = False
    pool: str = ""
    enforcement: str = Enforcement.WATCHDOG
    awaits_cap: str = ""  # Why it has only the watchdog, where it should cap memory.
    claims: bool = False  # Whether its agent serves ResourceClaims.
    claims_reason: str = ""  # Why it does not.
    unknown_cordons: tuple[str, ...] = ()
    boot_id: str = ""  # The boot in which the agent wrote it. An older agent names none.
    problem: str = ""  # Why the VGPUNode cannot be used.
