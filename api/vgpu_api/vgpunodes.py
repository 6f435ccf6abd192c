"""The VGPUNode resource. crds/vgpunodes.yaml describes each field."""

import enum
from typing import Any

import msgspec

from vgpu_api.objects import Condition, Model, Object

DEFAULT_SLOTS = 20
HOT_PERCENT = 85  # From this measured load on, new slices go elsewhere if they can.
UNKNOWN_LIBRARY = "UnknownLibrary"  # A reason of the condition NotEnforcing.


class Enforcement(enum.StrEnum):
    DRIVER = "driver"
    PRELOAD = "preload"
    WATCHDOG = "watchdog"


class Topology(Model, frozen=True):
    """The two lists have one entry for each GPU index."""

    numa_node: int | None = None
    nvswitch: bool = False
    nvlinks: tuple[int, ...] = ()
    pcie: tuple[int, ...] = ()


class GpuStatus(Model, frozen=True, kw_only=True, omit_defaults=False):
    uuid: str
    index: int = 0
    model: str = ""
    memory_mib: int = msgspec.field(name="memoryMiB")
    max_slice_mib: int = msgspec.field(default=0, name="maxSliceMiB")
    foreign_mib: int = msgspec.field(default=0, name="foreignMiB")
    slots: int = DEFAULT_SLOTS
    cost: float = 1.0
    healthy: bool
    reason: str = ""
    fault: str = ""
    cdi: bool = False
    topology: Topology = Topology()


class Violation(Model, frozen=True):
    """A slice pod that has been outside its slice for so long that it is to be evicted."""

    uid: str
    message: str
    seconds: int


class LoadSample(Model, frozen=True, omit_defaults=False):
    serial: int = 0
    percent: dict[str, int] = {}


class VGPUNodeSpec(Model, frozen=True):
    cordoned_gpus: tuple[str, ...] = msgspec.field(default=(), name="cordonedGPUs")
    cleared_faults: tuple[str, ...] = ()


class AgentStatus(Model, frozen=True, omit_defaults=False):
    """The part of the status that the agent writes."""

    enforcement: str = ""
    simulated: bool = False
    driver_version: str = ""
    gpus: tuple[GpuStatus, ...] = ()
    conditions: tuple[Condition, ...] = ()
    violations: tuple[Violation, ...] = ()
    load: LoadSample = msgspec.field(default_factory=LoadSample)

    @property
    def missing_cap(self) -> Condition | None:
        """Why the node cannot cap memory, where it should. It then takes only whole GPUs."""
        for condition in self.conditions if self.enforcement == Enforcement.WATCHDOG else ():
            if condition.type == "NotEnforcing" and condition.status != "False":
                return condition
        return None


class VGPUNodeStatus(AgentStatus, frozen=True):
    usage: dict[str, Any] = {}


class VGPUNode(Object, frozen=True):
    spec: VGPUNodeSpec = VGPUNodeSpec()
    status: VGPUNodeStatus = msgspec.field(default_factory=VGPUNodeStatus)
