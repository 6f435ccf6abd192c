"""Each GPU, with its health and the pods that share it."""

from collections.abc import Iterator, Sequence

import msgspec
import typer

from vgpu_api import text
from vgpu_api.errors import InvalidError
from vgpu_api.vgpunodes import VGPUNode
from vgpu_cli.views import printing, queues
from vgpu_cli.views.printing import Report
from vgpu_cli.views.queues import QueueReport
from vgpu_operator.cluster import usage
from vgpu_operator.cluster.intake import Intake
from vgpu_operator.core.hosts import Host
from vgpu_operator.core.nodes import Gpu

_BAR = 10


class Holder(Report, kw_only=True):
    pod: str
    memory_mib: int = msgspec.field(name="memoryMiB")
    cores: int

    def __str__(self) -> str:
        return f"{self.pod} ({self.memory_mib} MiB" + (f", {self.cores}%)" if self.cores else ")")


class GpuReport(Report, kw_only=True):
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


class NodeReport(Report, kw_only=True):
    name: str
    ready: bool
    reason: str
    model: str
    enforcement: str
    gpus: list[GpuReport]


class Status(Report, kw_only=True):
    nodes: list[NodeReport]
    queues: list[QueueReport]
    waiting: list[str]


def report(intake: Intake, names: Sequence[str], namespace: str | None) -> Status:
    """`namespace` narrows the pods that are named. The totals are always whole."""
    for name in names:
        if name not in intake.vgpunodes:
            raise InvalidError(f"there is no VGPUNode {name}; see kubectl get vgpunodes")
    nodes = [
        _node(intake.planner.ledger.host(name).settled, intake.vgpunodes[name], namespace)
        for name in names or sorted(intake.vgpunodes)
    ]
    waiting = (each.subject for each in intake.pending.values())
    keys = sorted(pod.key for pod in waiting if namespace in (None, pod.namespace))
    return Status(nodes=nodes, queues=queues.report(intake.planner), waiting=keys)


def holders_of(host: Host, gpu: Gpu, namespace: str | None = None) -> list[Holder]:
    holders = (
        Holder(pod=booking.key, memory_mib=load.memory_mib, cores=load.cores)
        for booking in host.bookings.values()
        if (load := booking.loads.get(gpu.uuid))
        and namespace in (None, booking.footprint.namespace)
    )
    return sorted(holders, key=lambda holder: (-holder.memory_mib, holder.pod))


def _node(host: Host, source: VGPUNode, namespace: str | None) -> NodeReport:
    summary = usage.summary(host, source.status)
    reasons = {gpu.uuid: gpu.reason for gpu in source.status.gpus}
    gpus = [
        GpuReport(
            index=gpu.index,
            uuid=gpu.uuid,
            model=gpu.model,
            healthy=gpu.healthy,
            cordoned=gpu.cordoned,
            reason=reasons[gpu.uuid],
            memory_mib=gpu.memory_mib,
            booked_memory_mib=host.load(gpu).memory_mib,
            foreign_mib=gpu.foreign_mib,
            booked_cores=host.load(gpu).cores,
            holders=holders_of(host, gpu, namespace),
        )
        for gpu in host.gpus
    ]
    return NodeReport(
        name=host.name,
        ready=not host.unready,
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
    if status.waiting:
        named = ", ".join(status.waiting[:5]) + (", ..." if len(status.waiting) > 5 else "")
        yield f"{text.count(len(status.waiting), 'pod')} waiting: {named}"
        yield f"To see why: vgpu explain {status.waiting[0]}"


def _rows(gpu: GpuReport) -> Iterator[tuple[str, ...]]:
    holders = [str(holder) for holder in gpu.holders]
    if gpu.foreign_mib:
        holders.append(f"outside any slice ({gpu.foreign_mib} MiB)")
    health = "unhealthy" if not gpu.healthy else "cordoned" if gpu.cordoned else "healthy"
    memory = (
        f"{_bar(gpu.booked_memory_mib, gpu.memory_mib)} {gpu.booked_memory_mib}/{gpu.memory_mib}"
    )
    compute = f"{_bar(gpu.booked_cores, 100)} {gpu.booked_cores}%"
    yield str(gpu.index), health, memory, compute, holders[0] if holders else "-"
    for holder in holders[1:]:
        yield "", "", "", "", holder


def _bar(part: int, whole: int) -> str:
    filled = min(_BAR, -(-_BAR * part // (whole or 1)))
    return "█" * filled + "░" * (_BAR - filled)
