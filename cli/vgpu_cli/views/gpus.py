"""Each GPU, with its health and the pods that share it."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import typer

from vgpu_api import text
from vgpu_api.errors import InvalidError
from vgpu_api.vgpunodes import Instance, VGPUNode
from vgpu_cli.views import printing, queues, reservations
from vgpu_cli.views.printing import Report
from vgpu_cli.views.queues import QueueReport
from vgpu_cli.views.reservations import ReservationReport
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.status import vgpunode_status
from vgpu_operator.watch.event_handlers import EventHandlers

_BAR = 10
_RESERVATION = "reservation"
_CLAIM = "claim"
_READY = typer.style("ready", fg="green")
_NOT_READY = typer.style("not ready", fg="red")


class Holder(Report, kw_only=True):
    """A pod that has part of a GPU, or for which a part is kept."""

    pod: str
    memory_mib: int = msgspec.field(name="memoryMiB")
    cores: int
    kept: str = ""
    """A "fence" or a "hold" for a pod that is not there yet, a "reservation", or a "claim"."""

    def by_size(self) -> tuple[int, str]:
        return -self.memory_mib, self.pod

    def __str__(self) -> str:
        if self.kept == _RESERVATION:
            return f"{self.kept} {self.pod}"
        amounts = f"{self.memory_mib} MiB" + (f", {self.cores}%" if self.cores else "")
        kind = f"{self.kept} " if self.kept == _CLAIM else self.kept and f"{self.kept} for "
        return f"{kind}{self.pod} ({amounts})"


class GpuReport(Report, kw_only=True):
    """One GPU. Its totals count only the pods that are bound."""

    index: int
    uuid: str
    model: str
    healthy: bool
    cordoned: bool
    reason: str
    memory_mib: int = msgspec.field(name="memoryMiB")
    booked_memory_mib: int = msgspec.field(name="bookedMemoryMiB")
    foreign_mib: int = msgspec.field(name="foreignMiB")
    booked_cores: int
    holders: list[Holder]
    kept_for: list[Holder]
    mig: Instance | None = None


class NodeReport(Report, kw_only=True):
    """One node with its GPUs."""

    name: str
    ready: bool
    reason: str
    model: str
    enforcement: str
    gpus: list[GpuReport]


class Status(Report, kw_only=True):
    """All that `vgpu status` prints."""

    nodes: list[NodeReport]
    queues: list[QueueReport]
    reservations: list[ReservationReport] = []
    waiting: list[str]


def report(handlers: EventHandlers, names: Sequence[str], namespace: str | None) -> Status:
    """`namespace` narrows the pods that are named. The totals are always whole."""
    for name in names:
        if name not in handlers.vgpunodes:
            raise InvalidError(f"there is no VGPUNode {name}; see kubectl get vgpunodes")
    nodes = [
        _node(handlers.planner.view.node(name), handlers.vgpunodes[name], namespace)
        for name in names or sorted(handlers.vgpunodes)
    ]
    waiting = (each.subject for each in handlers.pending.values())
    keys = sorted(pod.key for pod in waiting if namespace in (None, pod.namespace))
    view = handlers.planner.view
    return Status(
        nodes=nodes,
        queues=queues.report(view),
        reservations=reservations.report(view),
        waiting=keys,
    )


def holders_of(
    allocations: Iterable[Allocation], namespace: str | None = None
) -> dict[str, list[Holder]]:
    """By the GPU's UUID, the largest first."""
    by_gpu: dict[str, list[Holder]] = {}
    for each in allocations:
        if namespace in (None, each.namespace) or not each.namespace:
            pod, kept = each.key, _kept_by(each)
            for uuid, load in each.loads.items():
                holder = Holder(pod=pod, memory_mib=load.memory_mib, cores=load.cores, kept=kept)
                by_gpu.setdefault(uuid, []).append(holder)
    for holders in by_gpu.values():
        holders.sort(key=Holder.by_size)
    return by_gpu


def _kept_by(allocation: Allocation) -> str:
    if not allocation.is_tentative:
        return _CLAIM if allocation.owner is Owner.GPU_CLAIM else ""
    if allocation.owner is Owner.RESERVATION:
        return _RESERVATION
    return "fence" if allocation.state is State.FENCED else "hold"


def _node(node: NodeInfo, source: VGPUNode, namespace: str | None) -> NodeReport:
    node_info = node.settled
    reasons = {gpu.uuid: gpu.reason for gpu in source.status.gpus}
    holders = holders_of(node_info.allocations.values(), namespace)
    kept_for = holders_of((a for a in node.allocations.values() if a.is_tentative), namespace)
    gpus = [
        GpuReport(
            index=gpu.index,
            uuid=gpu.uuid,
            model=gpu.model,
            mig=gpu.mig,
            healthy=gpu.healthy,
            cordoned=gpu.cordoned,
            reason=reasons[gpu.uuid],
            memory_mib=gpu.memory_mib,
            booked_memory_mib=load.memory_mib,
            foreign_mib=gpu.foreign_mib,
            booked_cores=load.cores,
            holders=holders.get(gpu.uuid, []),
            kept_for=kept_for.get(gpu.uuid, []),
        )
        for gpu, load in zip(node_info.gpus, map(node_info.load, node_info.gpus), strict=True)
    ]
    return NodeReport(
        name=node_info.name,
        ready=not node_info.unready,
        reason=vgpunode_status.reason_of(node_info, source.status),
        model=vgpunode_status.model_of(node_info, source.status),
        enforcement=source.status.enforcement,
        gpus=gpus,
    )


def draw(status: Status) -> Iterator[str]:
    if not status.nodes:
        yield "No VGPUNodes. The agent runs on nodes labelled vgpu.io/enabled=true."
    for node in status.nodes:
        state = _READY if node.ready else _NOT_READY
        facts = text.printable(", ".join(filter(None, (node.model, node.enforcement, node.reason))))
        yield f"{typer.style(node.name, bold=True)}  {state}  {facts}"
        if node.gpus:
            yield from printing.table(list(_rows(node.gpus)), indent="  ")
        yield ""
    if status.queues:
        yield from queues.draw(status.queues)
        yield ""
    if status.reservations:
        yield from reservations.draw(status.reservations)
        yield ""
    if status.waiting:
        named = ", ".join(status.waiting[:5]) + (", ..." if len(status.waiting) > 5 else "")
        yield f"{text.count(len(status.waiting), 'pod')} waiting: {named}"
        yield f"To see why: vgpu explain {status.waiting[0]}"


def _rows(gpus: list[GpuReport]) -> Iterator[tuple[str, ...]]:
    yield "GPU", "HEALTH", "MEMORY (MiB)", "COMPUTE", "PODS"
    for gpu in gpus:
        holders = list(map(str, gpu.holders + gpu.kept_for))
        if gpu.foreign_mib:
            holders.append(f"outside any slice ({gpu.foreign_mib} MiB)")
        health = "unhealthy" if not gpu.healthy else "cordoned" if gpu.cordoned else "healthy"
        name = f"{gpu.index}:{gpu.mig.position} {gpu.mig.profile}" if gpu.mig else str(gpu.index)
        memory, compute = _gauges(gpu.booked_memory_mib, gpu.memory_mib, gpu.booked_cores)
        yield name, health, memory, compute, holders[0] if holders else "-"
        for holder in holders[1:]:
            yield "", "", "", "", holder


@functools.cache
def _gauges(booked_mib: int, memory_mib: int, cores: int) -> tuple[str, str]:
    memory = f"{_bar(booked_mib, memory_mib)} {booked_mib}/{memory_mib}"
    return memory, f"{_bar(cores, 100)} {cores}%"


def _bar(part: int, whole: int) -> str:
    filled = min(_BAR, -(-_BAR * part // (whole or 1)))
    return "█" * filled + "░" * (_BAR - filled)
