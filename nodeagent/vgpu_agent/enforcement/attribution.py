"""Finds the container of each process on a GPU, and adds up what each container uses."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

from vgpu_agent.enforcement import cgroups, shared_region
from vgpu_agent.gpus.cards import Process, Reading
from vgpu_agent.host import Host
from vgpu_agent.slices.checkpoint import PodContainer
from vgpu_api.k8s.pods import Pod
from vgpu_api.slices import Slice, Slices


@dataclasses.dataclass
class ContainerUsage:
    """One container's processes on one GPU."""

    pod: Pod
    container: str
    gpu: str
    slice: Slice | None
    ours: bool  # Whether its pod has slices at all.
    pids: list[int] = dataclasses.field(default_factory=list)
    memory_mib: int = 0
    compute_percent: int = 0
    works: bool | None = None
    capped: int = 0
    """How many of the processes run under HAMi-core's cap. Counted only while over the slice."""
    is_pooled: bool = False  # Its memory and processes are those of all that share its claim.


@dataclasses.dataclass
class MeasuredUsage:
    """What one poll found on all GPUs, by container."""

    uses: list[ContainerUsage] = dataclasses.field(default_factory=list)
    foreign_mib: dict[str, int] = dataclasses.field(default_factory=dict)
    """The memory held outside any slice, for each GPU whose processes NVML listed."""
    ownerless: dict[str, list[Process]] = dataclasses.field(default_factory=dict)
    """By GPU, the processes that may be any pod's."""


def measure(
    readings: Mapping[str, Reading],
    pods: Iterable[Pod],
    slices_of: Callable[[Pod], Slices],
    host: Host,
) -> MeasuredUsage:
    pods = list(pods)
    owners = cgroups.owners_by_id(pods)
    busy = any(reading.processes for reading in readings.values())
    held = {pod.metadata.uid: slices_of(pod) for pod in pods} if busy else {}
    measured = MeasuredUsage()
    for gpu, reading in readings.items():
        if reading.processes is None:
            continue
        uses: dict[tuple[str, str], ContainerUsage] = {}
        foreign_mib = unknown_mib = 0
        for process in reading.processes:
            owner = cgroups.owner_of(process.pid, owners, host)
            if isinstance(owner, PodContainer):
                uid = owner.pod.metadata.uid
                own = next((s for s in held[uid].get(owner.container, ()) if s.gpu == gpu), None)
                use = uses.setdefault(
                    (uid, owner.container), ContainerUsage(*owner, gpu, own, bool(held[uid]))
                )
                use.pids.append(process.pid)
                use.memory_mib += process.memory_mib or 0
                use.compute_percent += process.compute_percent
                use.works = use.works or process.works
            elif owner.is_foreign:
                foreign_mib += process.memory_mib or 0
            else:
                unknown_mib += process.memory_mib or 0
                measured.ownerless.setdefault(gpu, []).append(process)
        for use in uses.values():
            if use.slice and use.memory_mib > use.slice.memory_mib:
                use.capped = sum(shared_region.is_open_in(pid, host) for pid in use.pids)
        measured.uses += uses.values()
        foreign_mib += sum(use.memory_mib for use in uses.values() if not use.slice)
        # Memory of unknown owners may lie in the parts of slices that nobody is seen to use.
        used_mib = sum(use.memory_mib for use in uses.values() if use.slice)
        unused_mib = max(0, _booked_on(gpu, held.values()) - used_mib)
        measured.foreign_mib[gpu] = foreign_mib + max(0, unknown_mib - unused_mib)
    return measured


def pooled(uses: Sequence[ContainerUsage], host: Host) -> Sequence[ContainerUsage]:
    """Where sharers exceed their slice, gives the total to those above an equal part of it."""
    if len(uses) == 1 or (held := uses[0].slice) is None:
        return uses
    pids, mib = [pid for use in uses for pid in use.pids], sum(use.memory_mib for use in uses)
    if mib <= held.memory_mib:
        return uses
    capped = sum(shared_region.is_open_in(pid, host) for pid in pids)
    return [
        dataclasses.replace(use, pids=pids, memory_mib=mib, capped=capped, is_pooled=True)
        for use in uses
        if use.memory_mib * len(uses) > held.memory_mib
    ]


def _booked_on(gpu: str, pods: Iterable[Slices]) -> int:
    containers = (slices for pod in pods for slices in pod.values())
    return sum(each.memory_mib for slices in containers for each in slices if each.gpu == gpu)
