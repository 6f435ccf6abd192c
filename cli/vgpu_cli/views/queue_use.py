"""What some queues use, as far as the reader may know."""

from collections.abc import Collection, Iterator

from vgpu_api import text
from vgpu_api.client import paths
from vgpu_cli.views import queues
from vgpu_cli.views.printing import Report
from vgpu_cli.views.queues import QueueReport
from vgpu_cli.views.snapshot import Snapshot
from vgpu_operator.core.model import queue_tree


class QueueUse(Report, kw_only=True):
    """Some queues with those above them. For a tenant, also the GPUs that its own pods use."""

    queues: list[QueueReport] = []
    by_namespace: dict[str, str] = {}
    may_read_queues: bool = True


def of(cluster: Snapshot, names: Collection[str]) -> QueueUse:
    view = cluster.handlers.planner.view
    shown = {queue.name for name in names for queue in view.queues.path(name)}
    if cluster.is_whole:
        return QueueUse(queues=[each for each in queues.report(view) if each.name in shown])
    return QueueUse(
        queues=[
            queues.of_status(view.queues.declared[name], source.status)
            for name, source in sorted(cluster.policies.queues.items.items())
            if name in shown and source.status
        ],
        by_namespace={name: queue_tree.gpus(view.used_by(name)) for name in sorted(names)},
        may_read_queues=paths.VGPUQUEUES not in cluster.unread,
    )


def draw(use: QueueUse) -> Iterator[str]:
    if use.queues:
        yield from queues.draw(use.queues)
    if use.by_namespace:
        amounts = ", ".join(f"{gpus} in queue {name}" for name, gpus in use.by_namespace.items())
        yield text.printable(f"GPUs used by this namespace: {amounts}")
    if not use.may_read_queues:
        yield "For a queue's whole use, guarantee and limit, ask for the ClusterRole vgpu-viewer."
