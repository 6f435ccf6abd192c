"""The tree of queues."""

from collections.abc import Iterator, Mapping

import msgspec

from vgpu_cli.views import printing
from vgpu_cli.views.printing import Report
from vgpu_operator.core.model.queue_tree import DEFAULT, ROOT, Queue
from vgpu_operator.core.view import View
from vgpu_operator.status import queue_status


class PoolReport(Report, kw_only=True):
    """What a queue has of one pool. The name is empty for the GPUs in no pool."""

    name: str
    used: str
    guaranteed: str
    limit: str


class QueueReport(Report, kw_only=True):
    """One queue, with what it uses."""

    name: str
    parent: str
    weight: float
    used: str
    guaranteed: str
    limit: str
    waiting: int
    valid: str
    reason: str
    pools: list[PoolReport] = []


def report(view: View) -> list[QueueReport]:
    """The list is empty where nobody has made a queue."""
    declared = view.queues.declared
    if declared == {DEFAULT: Queue(name=DEFAULT)}:
        return []
    return [
        of_status(declared[name], summary)
        for name, summary in sorted(queue_status.summaries(view).items())
    ]


def of_status(queue: Queue, status: Mapping[str, object]) -> QueueReport:
    own = {"name": queue.name, "parent": queue.parent, "weight": queue.weight}
    return msgspec.convert({**status, **own}, QueueReport)


def draw(queues: list[QueueReport]) -> Iterator[str]:
    below: dict[str, list[QueueReport]] = {}
    for queue in queues:
        below.setdefault(ROOT if queue.reason else queue.parent, []).append(queue)

    def rows(parent: str, indent: str) -> Iterator[tuple[str, ...]]:
        for each in below.get(parent, ()):
            branch, stem = ("└─ ", "   ") if each is below[parent][-1] else ("├─ ", "│  ")
            branch, stem = (branch, stem) if parent else ("", "")
            note = each.reason and f"invalid: {each.reason}"
            amounts = each.used, each.guaranteed, each.limit, f"{each.weight:g}", str(each.waiting)
            yield indent + branch + each.name, *amounts, note
            margin = indent + stem + ("│  " if each.name in below else "  ")
            for pool in each.pools:
                name = f"in pool {pool.name}" if pool.name else "in no pool"
                yield margin + name, pool.used, pool.guaranteed, pool.limit, "", "", ""
            yield from rows(each.name, indent + stem)

    header = ("QUEUE", "USED", "GUARANTEED", "LIMIT", "WEIGHT", "WAITING", "")
    yield from printing.table([header, *rows(ROOT, "")])
