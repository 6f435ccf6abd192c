"""Each GPU, with its health and the pods that share it."""

from collections.abc import Iterator, Sequence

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
from vgpu_operator.core.model.nodes import Gpu
from vgpu_operator.status import vgpunode_status
from vgpu_operator.watch.event_handlers import EventHandlers

_BAR = 10
_RESERVATION = "reservation"
_CLAIM = "claim"


class Holder(Report, kw_only=True):
    """A pod that has part of a GPU, or for which a part is kept."""

    pod: str
    memory_mib: int = msgspec.field(name="memoryMiB")
    cores: int
    kept: str = ""
    """A "fence" or a "hold" for a pod that is not there yet, a "reservation", or a "claim"."""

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


def holders_of(node: NodeInfo, gpu: Gpu, namespace: str | None = None) -> list[Holder]:
    holders = (
        Holder(pod=each.key, memory_mib=load.memory_mib, cores=load.cores, kept=_kept_by(each))
        for each in node.allocations.values()
        if (load := each.loads.get(gpu.uuid))
        and (namespace in (None, each.namespace) or not each.namespace)
    )
    return sorted(holders, key=lambda holder: (-holder.memory_mib, holder.pod))


def _kept_by(allocation: Allocation) -> str:
    if not allocation.is_tentative:
        return _CLAIM if allocation.owner is Owner.GPU_CLAIM else ""
    if allocation.owner is Owner.RESERVATION:
        return _RESERVATION
    return "fence" if allocation.state is State.FENCED else "hold"


def _node(node: NodeInfo, source: VGPUNode, namespace: str | None) -> NodeReport:
    node_info = node.settled
    summary = vgpunode_status.summary(node_info, source.status)
    reasons = {gpu.uuid: gpu.reason for gpu in source.status.gpus}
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
            booked_memory_mib=node_info.load(gpu).memory_mib,
            foreign_mib=gpu.foreign_mib,
            booked_cores=node_info.load(gpu).cores,
            holders=holders_of(node_info, gpu, namespace),
            kept_for=[each for each in holders_of(node, gpu, namespace) if each.kept],
        )
        for gpu in node_info.gpus
    ]
    return NodeReport(
        name=node_info.name,
        ready=not node_info.unready,
        reason=summary["reason"],
        model=summary["model"],
        enforcement=source.status.enforcement,
        gpus=gpus,
    )


def draw(status: Status) -> Iterator[str]:
    if not status.nodes:
        yield "No VGPUNodes. The agent runs on nodes labelled vgpu.io/enabled=true."
    for node in status.nodes:
        state = (
            typer.style("ready", fg="green") if node.ready else typer.style("not ready", fg="red")
        )
        facts = text.printable(", ".join(filter(None, (node.model, node.enforcement, node.reason))))
        yield f"{typer.style(node.name, bold=True)}  {state}  {facts}"
        if node.gpus:
            header = ("GPU", "HEALTH", "MEMORY (MiB)", "COMPUTE", "PODS")
            yield from printing.table(
                [header, *(r for gpu in node.gpus for r in _rows(gpu))], indent="  "
            )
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


def _rows(gpu: GpuReport) -> Iterator[tuple[str, ...]]:
    holders = [str(holder) for holder in (*gpu.holders, *gpu.kept_for)]
    if gpu.foreign_mib:
        holders.append(f"outside any slice ({gpu.foreign_mib} MiB)")
    health = "unhealthy" if not gpu.healthy else "cordoned" if gpu.cordoned else "healthy"
    memory = (
        f"{_bar(gpu.booked_memory_mib, gpu.memory_mib)} {gpu.booked_memory_mib}/{gpu.memory_mib}"
    )
    compute = f"{_bar(gpu.booked_cores, 100)} {gpu.booked_cores}%"
    name = f"{gpu.index}:{gpu.mig.position} {gpu.mig.profile}" if gpu.mig else str(gpu.index)
    yield name, health, memory, compute, holders[0] if holders else "-"
    for holder in holders[1:]:
        yield "", "", "", "", holder


def _bar(part: int, whole: int) -> str:
    filled = min(_BAR, -(-_BAR * part // (whole or 1)))
    return "█" * filled + "░" * (_BAR - filled)
