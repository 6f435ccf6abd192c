"""The requests that can be tried, and whose turn it is."""

import bisect
import dataclasses
import operator
from collections.abc import Hashable, Iterator, Sequence

from vgpu_operator.core.books import Books
from vgpu_operator.core.pods import Pod
from vgpu_operator.core.refusals import Change, Wait
from vgpu_operator.core.sharing import charges
from vgpu_operator.core.sharing.members import Claimant
from vgpu_operator.core.sharing.turns import Turns

_TURN = operator.attrgetter("turn")


@dataclasses.dataclass(eq=False, slots=True)
class Line:
    """A gang's core, or else like pods in turn: where the first does not fit, none does."""

    key: Hashable
    claimant: Claimant
    together: bool
    pods: list[Pod] = dataclasses.field(default_factory=list)
    wait: Wait | None = None
    retry_on: Change = Change.NONE
    hopeful_nodes: frozenset[str] | None = None
    """The only nodes that may have gained room since it was refused. None for any node."""

    @property
    def request(self) -> Sequence[Pod]:
        return self.pods if self.together else self.pods[:1]

    @property
    def turn(self) -> tuple[int, int, str, str]:
        return -self.claimant.priority, *self.pods[0].turn


class Backlog:
    def __init__(self, books: Books) -> None:
        self.line_of: dict[str, Line] = {}
        self.urgent = Turns(books.tenancy, self.least_charge)
        self.idle = Turns(books.tenancy, self.least_charge)
        """Lines to look at when nothing is urgent: for their reason, or for new victims."""
        self._books = books
        self._pods: dict[str, Pod] = {}
        self._lines: dict[Hashable, Line] = {}
        self._refused: dict[Line, None] = {}

    def least_charge(self, line: Line) -> int:
        nodes = self._books.ledger.nodes
        return sum(charges.least(nodes, pod.shape) for pod in line.request)

    def add(self, pod: Pod, claimant: Claimant) -> Wait | None:
        """Returns the wait that a newcomer shares with its line, if that has one."""
        key = (pod.shape, claimant)
        if self._pods.get(pod.uid) == pod and self.line_of[pod.uid].key == key:
            return None
        self.remove(pod.uid)
        line = self._lines.get(key) or self._lines.setdefault(key, Line(key, claimant, False))
        self._pods[pod.uid], self.line_of[pod.uid] = pod, line
        bisect.insort(line.pods, pod, key=_TURN)
        if line.pods[0] is pod:
            self._requeue(line)
        return line.wait

    def add_core(self, pods: Sequence[Pod], claimant: Claimant) -> None:
        pods = sorted(pods, key=_TURN)
        known = self._lines.get(claimant.gang)
        if known and (known.pods, known.claimant) == (pods, claimant):
            return
        for pod in [*(known.pods if known else ()), *pods]:
            self.remove(pod.uid)
        line = self._lines[claimant.gang] = Line(claimant.gang, claimant, True, pods)
        for pod in pods:
            self._pods[pod.uid], self.line_of[pod.uid] = pod, line
        self._requeue(line)

    def remove(self, uid: str) -> None:
        """A core goes whole."""
        if (line := self.line_of.get(uid)) is None:
            return
        start = (
            0 if line.together else bisect.bisect_left(line.pods, self._pods[uid].turn, key=_TURN)
        )
        gone = slice(start, None if line.together else start + 1)
        for pod in line.pods[gone]:
            del self._pods[pod.uid], self.line_of[pod.uid]
        line.pods = [] if line.together else line.pods
        del line.pods[gone]
        if not line.pods:
            del self._lines[line.key]
            self._refused.pop(line, None)
            self.urgent.discard(line)
            self.idle.discard(line)
        elif start == 0:
            self._requeue(line)

    def park(self, line: Line) -> None:
        line.hopeful_nodes = frozenset()
        self.urgent.discard(line)
        self._refused[line] = None

    def wake(self, line: Line, nodes: frozenset[str] | None = None) -> None:
        known = line.hopeful_nodes
        line.hopeful_nodes = None if nodes is None or known is None else known | nodes
        if line not in self.urgent:
            self.urgent.put(line)

    def revisit(self, line: Line) -> None:
        if line not in self.idle:
            self.idle.put(line)

    def refused(self) -> Iterator[Line]:
        """The lines that have been refused, whether they are parked or woken."""
        return iter(self._refused)

    @property
    def has_refused(self) -> bool:
        return bool(self._refused)

    def _requeue(self, line: Line) -> None:
        if line not in self._refused or line in self.urgent:
            self.urgent.put(line)
        if line in self.idle:
            self.idle.put(line)
