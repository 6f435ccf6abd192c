"""The VGPUNode resource. crds/vgpunodes.yaml describes each field."""

import enum
from collections.abc import Iterable
from typing import Any

import msgspec

from vgpu_api.k8s.objects import Condition, Model, Object

DEFAULT_SLOTS = 20
HOT_PERCENT = 85  # From this measured load on, new slices go elsewhere if they can.
UNKNOWN_LIBRARY = "UnknownLibrary"  # A reason of the condition NotEnforcing.
RUNTIME_NOT_READY = "RuntimeNotReady"  # The type of a condition.
AGENT_UNAVAILABLE = "AgentUnavailable"  # The type of a condition.
# The operator evicts only on a report that has just changed, so a lasting one is repeated.
REPEAT_REPORT_S = 15


class Enforcement(enum.StrEnum):
    """The strongest way in which a node holds containers to their slices."""

    DRIVER = "driver"
    PRELOAD = "preload"
    WATCHDOG = "watchdog"


class Topology(Model, frozen=True):
    """How a GPU is connected to the others. The two lists have one entry for each GPU index."""

    numa_node: int | None = None
    nvswitch: bool = False
    nvlinks: tuple[int, ...] = ()
    pcie: tuple[int, ...] = ()


class Instance(Model, frozen=True, kw_only=True, omit_defaults=False):
    """What a MIG instance is of its GPU, which is its parent."""

    profile: str = ""
    parent: str = ""
    position: int = 0
    memory_percent: int = 100
    cores: int = 100
    share: float = 1.0
    counts_as_gpu: bool = msgspec.field(default=False, name="countsAsGPU")


class GpuStatus(Model, frozen=True, kw_only=True, omit_defaults=False):
    """One GPU, or one MIG instance, as its agent advertises it."""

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
    pcie_root: str = ""
    topology: Topology = Topology()
    mig: Instance | msgspec.UnsetType = msgspec.UNSET  # The API server would refuse a null.

    @property
    def number(self) -> str:
        """Its index. As in NVIDIA's tools, 0:1 is the second instance of GPU 0."""
        return f"{self.index}:{self.mig.position}" if self.mig else str(self.index)

    def is_among(self, names: Iterable[str | int]) -> bool:
        """People name a GPU by its number, or by its UUID in any case."""
        own = self.uuid.casefold(), self.number
        return any(_plain(name) in own or self.is_part_of(name) for name in names)

    def is_part_of(self, name: str | int) -> bool:
        """Whether it is an instance of the GPU that has this name."""
        return bool(self.mig and _plain(name) in (self.mig.parent.casefold(), str(self.index)))


def _plain(name: str | int) -> str:
    return str(name).strip().casefold()


class Violation(Model, frozen=True):
    """A slice pod that has been outside its slice for so long that it is to be evicted."""

    uid: str
    message: str
    seconds: int


class StrandedPod(Model, frozen=True):
    """A slice pod whose GPU has been gone for so long that its controller is to replace it."""

    uid: str
    message: str
    seconds: int


Report = Violation | StrandedPod
"""An agent's request that a pod be evicted."""


class ResizeReport(Model, frozen=True):
    """How far the agent has come with one revision of a pod's slices."""

    uid: str
    revision: int
    done: bool = False
    obstacle: str = ""


class LoadSample(Model, frozen=True, omit_defaults=False):
    """The measured load of each GPU that is not nearly idle, by UUID."""

    serial: int = 0
    percent: dict[str, int] = {}


class VGPUNodeSpec(Model, frozen=True):
    """What an administrator asks of a node."""

    cordoned_gpus: tuple[str, ...] = msgspec.field(default=(), name="cordonedGPUs")
    cleared_faults: tuple[str, ...] = ()


class AgentStatus(Model, frozen=True, omit_defaults=False):
    """The part of the status that the agent writes."""

    enforcement: str = ""
    simulated: bool = False
    driver_version: str = ""
    boot_id: str = msgspec.field(default="", name="bootID")
    pool: str = ""
    claims: bool = False
    claims_reason: str = ""  # Why it takes none.
    gpus: tuple[GpuStatus, ...] = ()
    conditions: tuple[Condition, ...] = ()
    violations: tuple[Violation, ...] = ()
    stranded_pods: tuple[StrandedPod, ...] = ()
    resizes: tuple[ResizeReport, ...] | None = None  # None where the agent cannot resize.
    load: LoadSample = msgspec.field(default_factory=LoadSample)

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Returns the names that are of no GPU here."""
        return [name for name in names if not any(gpu.is_among([name]) for gpu in self.gpus)]

    @property
    def reports(self) -> tuple[Report, ...]:
        return self.violations + self.stranded_pods

    @property
    def agent_unavailable(self) -> Condition | None:
        """Why the agent has closed its node: it is stopping, or the kubelet cannot reach it."""
        return next((each for each in self.conditions if each.type == AGENT_UNAVAILABLE), None)

    @property
    def missing_cap(self) -> Condition | None:
        """Why the node cannot cap memory, where it should. It then takes only whole GPUs."""
        if self.enforcement != Enforcement.WATCHDOG:
            return None
        failing = (c for c in self.conditions if c.type == "NotEnforcing" and c.status != "False")
        return next(failing, None)


class VGPUNodeStatus(AgentStatus, frozen=True):
    """The agent's report, and the usage that the operator adds."""

    usage: dict[str, Any] = {}

    @property
    def idle_after_seconds(self) -> list[int]:
        return list(self.usage.get("idleAfterSeconds", ()))


class VGPUNode(Object, frozen=True):
    """The GPUs of the Node that has the same name."""

    spec: VGPUNodeSpec = VGPUNodeSpec()
    status: VGPUNodeStatus = msgspec.field(default_factory=VGPUNodeStatus)
