"""What the planner makes of one pod, node by node."""

from collections.abc import Iterator

import msgspec
import numpy as np

from vgpu_api import names, pods, slices, text
from vgpu_api.errors import InvalidError
from vgpu_api.slices import Slices
from vgpu_cli.manifests import Body
from vgpu_cli.views import gpus, printing
from vgpu_cli.views.gpus import Holder
from vgpu_cli.views.printing import Report
from vgpu_cli.views.snapshot import Snapshot
from vgpu_operator.core import explanation
from vgpu_operator.core.hosts import Host
from vgpu_operator.core.planner import Planner
from vgpu_operator.core.refusals import Change, Code
from vgpu_operator.core.search import Search
from vgpu_operator.parsing import admission
from vgpu_operator.parsing import pods as parse_pods

_NODES_PER_CAUSE = 10
_HOLDERS_PER_NODE = 4


class NodeVerdict(Report, kw_only=True):
    name: str
    fits: bool
    cause: str = ""
    message: str
    holders: list[Holder] = []


class Explanation(Report, kw_only=True):
    pod: str
    result: str
    message: str
    node: str = ""
    slices: Slices = {}
    warnings: list[str] = []
    nodes: list[NodeVerdict] = []


def of_draft(cluster: Snapshot, body: Body) -> Explanation:
    """A manifest first goes through the webhook's code, as it would on being submitted."""
    metadata = body["metadata"] = {"name": "unnamed", "namespace": cluster.namespace} | body[
        "metadata"
    ]
    key = f"{metadata['namespace']}/{metadata['name']}"
    try:
        msgspec.convert(body, pods.Pod)
        warnings = admission.admit(body)
    except (InvalidError, msgspec.ValidationError) as error:
        return Explanation(pod=key, result=Code.INVALID, message=f"Would be refused: {error}")
    report = of_pod(cluster.intake.planner, msgspec.convert(body, pods.Pod))
    report.warnings = warnings
    return report


def of_pod(planner: Planner, pod: pods.Pod) -> Explanation:
    def answer(result: str, message: str) -> Explanation:
        return Explanation(pod=pod.key, result=result, message=message)

    if booking := planner.ledger.bookings.get(pod.metadata.uid):
        report = answer("Bound", f"Bound to {_place(booking.node, booking.slices)}")
        report.node, report.slices = booking.node, booking.slices
        return report
    if pod.finished:
        return answer("Finished", f"It has {pod.status.phase.lower()}, and holds nothing.")
    if pod.spec.scheduler_name != names.SCHEDULER:
        other = pod.spec.scheduler_name or "default-scheduler"
        return answer("NotOurs", f"It is left to {other}. For a slice, ask for {names.GPU}.")
    if pod.spec.scheduling_gates:
        return answer("Gated", "It waits for its spec.schedulingGates to be removed.")
    try:
        search = Search(planner.ledger, parse_pods.waiting(pod).shape)
    except InvalidError as error:
        return answer(Code.INVALID, f"Cannot be placed as written: {error}")
    return _searched(pod.key, search, planner)


def _searched(key: str, search: Search, planner: Planner) -> Explanation:
    nodes = [NodeVerdict(name=fit.node, fits=True, message="fits") for fit in search.fits()]
    table = search.ledger.nodes
    for refusal, rows in reversed(search.refusals().items()):
        for row in np.flatnonzero(rows):
            host = table.hosts[row]
            verdict = NodeVerdict(
                name=host.name,
                fits=False,
                cause=refusal.text,
                message=explanation.describe_node(search, refusal, host),
                holders=_holders(host) if Change.ROOM in refusal.retry_on else [],
            )
            nodes.append(verdict)
    if best := search.best():
        message = f"Fits now, best on {_place(best.node, best.slices)}"
        return Explanation(
            pod=key, result="Fits", message=message, node=best.node, slices=best.slices, nodes=nodes
        )
    wait = explanation.explain(search, planner.vacant)
    return Explanation(pod=key, result=wait.code, message=wait.message, nodes=nodes)


def _holders(host: Host) -> list[Holder]:
    totals: dict[str, Holder] = {}
    for holder in (holder for gpu in host.gpus for holder in gpus.holders_of(host, gpu)):
        total = totals.setdefault(holder.pod, Holder(pod=holder.pod, memory_mib=0, cores=0))
        total.memory_mib += holder.memory_mib
        total.cores += holder.cores
    return sorted(totals.values(), key=lambda holder: (-holder.memory_mib, holder.pod))


def _place(node: str, held: Slices) -> str:
    return f"{node} with {slices.describe(held)}" if held else node


def draw(report: Explanation) -> Iterator[str]:
    yield text.printable(f"{report.pod}: {report.message}")
    yield from (text.printable(f"Warning: {warning}") for warning in report.warnings)
    by_cause: dict[str, list[NodeVerdict]] = {}
    for verdict in report.nodes:
        by_cause.setdefault(verdict.cause, []).append(verdict)
    rows = [("NODE", "VERDICT", "HELD BY")]
    for cause, verdicts in by_cause.items():
        rows += [
            (each.name, each.message, _some(each.holders)) for each in verdicts[:_NODES_PER_CAUSE]
        ]
        if (more := len(verdicts) - _NODES_PER_CAUSE) > 0:
            rows.append((f"{more} more", cause or "fits", "(-o yaml lists all)"))
    if report.nodes:
        yield ""
        yield from printing.table(rows)


def _some(holders: list[Holder]) -> str:
    more = len(holders) - _HOLDERS_PER_NODE
    return ", ".join(map(str, holders[:_HOLDERS_PER_NODE])) + (
        f" and {more} more" if more > 0 else ""
    )
