"""Facts about one physical GPU, or one MIG instance."""

import msgspec

from vgpu_api.vgpunodes import Instance, Topology


class InstanceIds(msgspec.Struct, frozen=True):
    """The driver's numbers for a MIG instance, which its events and its device nodes go by."""

    gpu_instance: int
    compute_instance: int


class Card(msgspec.Struct, frozen=True, kw_only=True):
    """The lasting facts about a GPU. A MIG instance has its GPU's index, model and minor."""

    uuid: str
    index: int
    model: str
    memory_mib: int | None  # Less what the driver reserves. None where NVML reports no size.
    minor: int | None = None
    mig: bool = False  # It is in MIG mode, so only its instances can be used.
    topology: Topology = Topology()
    pcie_root: str = ""
    instance: Instance | None = None
    ids: InstanceIds | None = None

    @property
    def parent(self) -> str:
        return self.instance.parent if self.instance else ""


class Process(msgspec.Struct, frozen=True):
    """A process that NVML lists on a GPU."""

    pid: int
    memory_mib: int | None
    compute_percent: int = 0
    works: bool | None = None  # Whether any engine has worked for it since the last poll.


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    """One look at a GPU. None stands for what NVML would not say."""

    trouble: str = ""
    remap_pending: bool = False
    needs_no_recovery: bool = False  # True only on the driver's own word.
    used_mib: int | None = None
    compute_percent: int | None = None
    processes: tuple[Process, ...] | None = None
    has_stray_work: bool = False  # It has worked for a process that is not listed.
