"""What someone with rights in one namespace is shown.

They cannot read enough to run the planner, so all of it is what the operator has written down.
"""

from collections.abc import Iterator

from vgpu_api import slices, text
from vgpu_api.k8s.pods import Pod
from vgpu_api.slices import Slices
from vgpu_cli.views import printing, queue_use, reservations, verdicts
from vgpu_cli.views.printing import Report
from vgpu_cli.views.queue_use import QueueUse
from vgpu_cli.views.reservations import ReservationReport
from vgpu_cli.views.snapshot import Snapshot
from vgpu_cli.views.verdicts import Explanation
from vgpu_operator.core.model.allocations import Owner
from vgpu_operator.core.model.pods import Membership
from vgpu_operator.core.model.reasons import codes_in
from vgpu_operator.parsing.reservations import reservation
from vgpu_operator.watch.event_handlers import Pending

_NO_REASON = "Pending"


class PodReport(Report, kw_only=True):
    """One of the namespace's pods: where it is, or why it waits."""

    name: str
    queue: str
    state: str
    node: str = ""
    slices: Slices = {}
    message: str = ""


class NamespaceStatus(Report, kw_only=True):
    """All that `vgpu status` prints for a tenant."""

    namespace: str
    pods: list[PodReport]
    use: QueueUse
    reservations: list[ReservationReport]


def explain(cluster: Snapshot, pod: Pod) -> Explanation:
    """A pod with one of our reasons is ours, whichever scheduler it names."""
    condition = None if pod.spec.node_name or pod.finished else pod.status.condition("PodScheduled")
    if condition and (codes := codes_in(condition.message))[0]:
        return Explanation(
            pod=pod.key, result=codes[0], eviction=codes[1], message=condition.message
        )
    return verdicts.without_planning(cluster.handlers, pod) or Explanation(
        pod=pod.key,
        result=_NO_REASON,
        message="The operator has given no reason yet. If this lasts, ask an administrator to run "
        "vgpu doctor.",
    )


def status(cluster: Snapshot) -> NamespaceStatus:
    view = cluster.handlers.planner.view
    pods = [_waiting(cluster, each) for each in cluster.handlers.pending.values()]
    pods += (
        PodReport(
            name=each.name,
            queue=view.queue_charged_for(each),
            state="Bound" if each.is_charged else "Terminating",
            node=each.node,
            slices=each.slices,
        )
        for each in view.allocations.values()
        if each.owner is Owner.POD and each.counts.room
    )
    usual = view.queue_named_by(Membership(), cluster.namespace)
    listing = (q.name for q in view.queues.declared.values() if cluster.namespace in q.namespaces)
    use = queue_use.of(cluster, {usual, *listing, *(pod.queue for pod in pods if pod.queue)})
    shown = {queue.name for queue in use.queues}
    sources = cluster.policies.reservations.items.values()
    return NamespaceStatus(
        namespace=cluster.namespace,
        pods=sorted(pods, key=lambda pod: (bool(pod.node), pod.name)),
        use=use,
        reservations=reservations.of_statuses(
            (reservation(each), each.status) for each in sources if each.spec.queue in shown
        ),
    )


def _waiting(cluster: Snapshot, pending: Pending) -> PodReport:
    message = pending.condition.message if pending.condition else ""
    return PodReport(
        name=pending.subject.name,
        queue=cluster.handlers.planner.view.queue_of(pending.pod) if pending.pod else "",
        state=codes_in(message)[0] or _NO_REASON,
        message=message,
    )


def draw(status: NamespaceStatus) -> Iterator[str]:
    rows = [
        (pod.name, pod.queue or "-", pod.state, pod.node or "-", slices.describe(pod.slices))
        for pod in status.pods
    ]
    if rows:
        yield from printing.table([("POD", "QUEUE", "STATE", "NODE", "SLICES"), *rows])
    else:
        yield text.printable(
            f"No pod of namespace {status.namespace} has a slice or waits for one."
        )
    yield ""
    yield from queue_use.draw(status.use)
    if status.reservations:
        yield ""
        yield from reservations.draw(status.reservations)
    if rows and not (first := status.pods[0]).node:
        yield ""
        yield text.printable(f"{first.name}: {first.message or 'It has no reason yet.'}")
        yield f"For another pod: vgpu explain -n {status.namespace} POD"
