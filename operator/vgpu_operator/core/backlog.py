"""The pods that wait, and whose turn it is."""

import bisect
import dataclasses
import heapq
import itertools
import operator
from collections.abc import Iterator

from vgpu_operator.core.pods import Pod, Shape
from vgpu_operator.core.refusals import Change, Wait

_TURN = operator.attrgetter("turn")


@dataclasses.dataclass(eq=False, slots=True)
class Line:
    """The pods of one shape, in turn. Where the first does not fit, none does."""

    shape: Shape
    pods: list[Pod] = dataclasses.field(default_factory=list)
    wait: Wait | None = None
    retry_on: Change = Change.NONE
    hopeful_nodes: frozenset[str] | None = None
    """The only nodes that may have gained room since it was refused. None for any node."""
    ticket: int | None = None
    """Names its live entry in the heap. None while it is parked."""


class Backlog:
    def __init__(self) -> None:
        self.pods: dict[str, Pod] = {}
        self._lines: dict[Shape, Line] = {}
        self._refused: dict[Line, None] = {}
        self._heap: list[tuple[object, int, Line]] = []
        self._tickets = itertools.count()

    def add(self, pod: Pod) -> Line:
        self.remove(pod.uid)
        self.pods[pod.uid] = pod
        line = self._lines.get(pod.shape) or self._lines.setdefault(pod.shape, Line(pod.shape))
        bisect.insort(line.pods, pod, key=_TURN)
        if line.pods[0] is pod and (line not in self._refused or line.ticket is not None):
            self._enqueue(line)
        return line

    def remove(self, uid: str) -> None:
        if (pod := self.pods.pop(uid, None)) is None:
            return
        line = self._lines[pod.shape]
        position = bisect.bisect_left(line.pods, pod.turn, key=_TURN)
        del line.pods[position]
        if not line.pods:
            del self._lines[pod.shape]
            self._refused.pop(line, None)
            line.ticket = None
        elif position == 0 and line.ticket is not None:
            self._enqueue(line)

    def first(self) -> Line | None:
        """The line whose turn it is. It stays first until it is parked or its first pod leaves."""
        while self._heap:
            _, ticket, line = self._heap[0]
            if line.ticket == ticket:
                return line
            heapq.heappop(self._heap)
        return None

    def park(self, line: Line) -> None:
        line.ticket, line.hopeful_nodes = None, frozenset()
        self._refused[line] = None

    def wake(self, line: Line, nodes: frozenset[str] | None = None) -> None:
        known = line.hopeful_nodes
        line.hopeful_nodes = None if nodes is None or known is None else known | nodes
        if line.ticket is None:
            self._enqueue(line)

    def refused(self) -> Iterator[Line]:
        """The lines that were refused at their last attempt, whether parked or woken."""
        return iter(self._refused)

    def _enqueue(self, line: Line) -> None:
        line.ticket = next(self._tickets)
        heapq.heappush(self._heap, (line.pods[0].turn, line.ticket, line))
