"""What the planner makes of one pod, node by node."""

import collections
from collections.abc import Iterable, Iterator

from vgpu_api import names, resizes, slices, text
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import pods
from vgpu_api.slices import Slices
from vgpu_cli.views import gpus, printing, queue_use
from vgpu_cli.views.gpus import Holder
from vgpu_cli.views.printing import Report
from vgpu_cli.views.queue_use import QueueUse
from vgpu_cli.views.snapshot import Snapshot
from vgpu_cli.views.workloads import WorkloadReport
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import PendingPod, Shape
from vgpu_operator.core.model.reasons import ClusterEvent, Code, Diagnosis, Eviction
from vgpu_operator.core.model.requests import Plan, eviction_of
from vgpu_operator.watch.event_handlers import EventHandlers

_NODES_PER_CAUSE = 10
_HOLDERS_PER_NODE = 4


class NodeReport(Report, kw_only=True):
    """Whether one node can take the pod, and who is in its way there."""

    name: str
    fits: bool
    cause: str = ""
    message: str
    holders: list[Holder] = []


class Explanation(Report, kw_only=True):
    """All that `vgpu explain` prints for one pod."""

    pod: str
    result: str
    message: str
    node: str = ""
    slices: Slices = {}
    resize: str = ""
    eviction: str = ""
    victims: list[str] = []
    why: dict[str, str] = {}  # By victim, while the plan is not yet made.
    evicted_for: str = ""
    withheld: str = ""  # What the message leaves out, since it is in another namespace.
    ahead: int | None = None  # How many requests go first.
    queue: str = ""
    use: QueueUse | None = None
    workload: WorkloadReport | None = None
    by_label: dict[str, dict[str, int]] = {}
    warnings: list[str] = []
    nodes: list[NodeReport] = []


def of_pods(cluster: Snapshot, sources: Iterable[pods.Pod]) -> Iterator[Explanation]:
    """A gang is planned once, and the nodes are judged once for each shape in it."""
    handlers, view = cluster.handlers, cluster.handlers.planner.view
    foreseen: dict[str, Plan | Diagnosis] = {}
    nodes: dict[tuple[str, Shape], list[NodeReport]] = {}
    for pod in sources:
        if (report := without_planning(handlers, pod)) is None:
            uid = pod.metadata.uid
            handlers.planner.pod_pending(waiting := _as_pending(handlers, pod))
            if (first := view.first_in_turn_with(uid)) not in foreseen:
                foreseen[first] = view.foresee(waiting)
            report = _outcome(pod.key, uid, foreseen[first])
            if view.is_queued(uid):
                if (kind := (first, waiting.shape)) not in nodes:
                    nodes[kind] = list(_node_reports(cluster, waiting, foreseen[first]))
                report.nodes = nodes[kind]
        yield report


def without_planning(handlers: EventHandlers, pod: pods.Pod) -> Explanation | None:
    """Returns None for a pod that waits for the planner."""

    def answer(result: str, message: str) -> Explanation:
        return Explanation(pod=pod.key, result=result, message=message)

    view, uid = handlers.planner.view, pod.metadata.uid
    if pod.finished:
        return answer("Finished", f"It has {pod.status.phase.lower()}, and holds nothing.")
    if view.is_placed(uid):
        allocation = view.allocations[uid]
        report = answer("Bound", f"Bound to {_place(allocation.node, allocation.slices)}")
        report.node, report.slices = allocation.node, allocation.slices
        report.resize = _resize_of(pod)
        return report
    if pod.spec.scheduler_name not in handlers.schedulers:
        other = pod.spec.scheduler_name or names.DEFAULT_SCHEDULER
        cure = (
            "If it asks for a slice, the webhook missed it: run vgpu doctor, and see that its "
            "namespace is adopted."
            if other == names.DEFAULT_SCHEDULER
            else "If we answer to that, give --scheduler-alias."
        )
        return answer("NotOurs", f"It is left to {other}. {cure}")
    if pod.spec.scheduling_gates:
        return answer("Gated", "It waits for its spec.schedulingGates to be removed.")
    try:
        _as_pending(handlers, pod)
    except InvalidError as error:
        return answer(Code.INVALID, f"Cannot be placed as written: {error}")
    return None


def _as_pending(handlers: EventHandlers, pod: pods.Pod) -> PendingPod:
    pending = handlers.parse_waiting(
        pod, handlers.owners.of_pending(pod, handlers.pending_pod) or ()
    )
    assert pending  # A snapshot has read the devices.
    return pending


def _resize_of(pod: pods.Pod) -> str:
    if answer := resizes.answer_of(pod):
        return answer.message
    is_asked = pod.metadata.annotations.get(names.RESIZE, "").strip()
    return "The operator has not answered yet." if is_asked else ""


def _outcome(key: str, uid: str, outcome: Plan | Diagnosis) -> Explanation:
    if isinstance(outcome, Diagnosis):
        return Explanation(
            pod=key,
            result=outcome.code,
            message=outcome.text,
            eviction=outcome.eviction or "",
            withheld=outcome.withheld,
        )
    own = next(placement.allocation for placement in outcome.placements if placement.pod.uid == uid)
    victims = [victim.allocation.key for victim in outcome.victims]
    when = "now" if outcome.ready else "once terminating pods have gone"
    if victims:
        verb = "moving" if eviction_of(outcome.victims) is Eviction.MOVES else "evicting"
        when = f"by {verb} {text.count(len(victims), 'pod')}"
    if len(outcome.placements) > 1:
        when += f", with {len(outcome.placements) - 1} more of its gang"
    return Explanation(
        pod=key,
        result="Fits",
        message=f"Fits {when}, best on {_place(own.node, own.slices)}",
        node=own.node,
        slices=own.slices,
        eviction=eviction_of(outcome.victims),
        victims=victims,
        why={each.allocation.key: f"by {each.rule}: {each.why}" for each in outcome.victims},
    )


def count_by(report: Explanation, handlers: EventHandlers, label: str) -> None:
    for verdict in report.nodes:
        node = handlers.planner.view.node(verdict.name).node
        counts = report.by_label.setdefault((node and node.labels.get(label)) or "<none>", {})
        counts[verdict.cause or "fits"] = counts.get(verdict.cause or "fits", 0) + 1


def _node_reports(
    cluster: Snapshot, pod: PendingPod, outcome: Plan | Diagnosis
) -> Iterator[NodeReport]:
    counts = collections.Counter[str]()
    for verdict in cluster.handlers.planner.view.verdicts(pod, outcome):
        node, reason = verdict
        cause = reason.text if reason else ""
        report = NodeReport(name=node.name, fits=not reason, cause=cause, message="")
        counts[cause] += 1
        if counts[cause] <= _NODES_PER_CAUSE or not cluster.is_for_text:
            report.message = verdict.message_for(pod.shape)
            if reason and ClusterEvent.ROOM in reason.retry_on:
                report.holders = _holders(node)
        yield report


def _holders(node_info: NodeInfo) -> list[Holder]:
    totals: dict[tuple[str, str], Holder] = {}
    by_gpu = gpus.holders_of(node_info.allocations.values())
    for holder in (holder for gpu in node_info.gpus for holder in by_gpu.get(gpu.uuid, ())):
        if (total := totals.setdefault((holder.pod, holder.kept), holder)) is not holder:
            total.memory_mib += holder.memory_mib
            total.cores += holder.cores
    return sorted(totals.values(), key=Holder.by_size)


def _place(node: str, held: Slices) -> str:
    return f"{node} with {slices.describe(held)}" if held else node


def draw(report: Explanation) -> Iterator[str]:
    if report.workload:
        yield from report.workload.lines()
    yield text.printable(f"{report.pod}: {report.message}" if report.pod else report.message)
    if report.resize:
        yield text.printable(f"Resize: {report.resize}")
    yield from (text.printable(f"Warning: {warning}") for warning in report.warnings)
    verb = "Moves" if report.eviction == Eviction.MOVES else "Evicts"
    for victim in report.victims:
        yield ", ".join(filter(None, (f"{verb} {victim}", report.why.get(victim))))
    if report.evicted_for:
        yield f"It is being evicted for {report.evicted_for}."
    if report.withheld:
        yield f"In other namespaces: {report.withheld}"
    if report.ahead is not None:
        yield f"Requests that go first: {report.ahead}"
    if report.use and (lines := list(queue_use.draw(report.use))):
        yield from ("", *lines)
    yield from _draw_nodes(report)


def _draw_nodes(report: Explanation) -> Iterator[str]:
    if report.by_label:
        yield ""
        counts = sorted(report.by_label.items())
        yield from printing.table(
            [
                ("LABEL", "NODES", "VERDICT"),
                *(
                    (value, str(n), cause)
                    for value, causes in counts
                    for cause, n in causes.items()
                ),
            ]
        )
        return
    by_cause: dict[str, list[NodeReport]] = {}
    for verdict in report.nodes:
        by_cause.setdefault(verdict.cause, []).append(verdict)
    rows = [("NODE", "VERDICT FOR THIS POD ALONE", "HELD BY")]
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
    return text.some(list(map(str, holders)), _HOLDERS_PER_NODE)
