"""Decides which refused pods a change could help, so that the others cost nothing."""

import collections
import itertools

from vgpu_api.asks import Ask
from vgpu_operator.core.backlog import Backlog, Line
from vgpu_operator.core.hosts import Host
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.pods import Footprint, Shape
from vgpu_operator.core.refusals import Change, Wait

# With more changes than this at once, a full search is cheaper than a look at each.
_MOST_LOOKS = 16


class Room:
    """A quick look at some nodes. It can be wrong only by saying yes."""

    def __init__(self, ledger: Ledger, nodes: frozenset[str]) -> None:
        self.nodes = nodes
        self._hosts = [ledger.host(name) for name in itertools.islice(nodes, _MOST_LOOKS)]
        free = (gpu.free_mib(host.load(gpu)) for host in self._hosts for gpu in host.gpus)
        self._largest_mib = max(free, default=0)
        self._with_gpus_for: dict[tuple[Ask, ...], list[Host]] = {}

    def may_fit(self, shape: Shape) -> bool:
        if len(self.nodes) > _MOST_LOOKS:
            return True
        if any(ask.memory_mib > self._largest_mib for ask in shape.asks):
            return False
        if (hosts := self._with_gpus_for.get(shape.asks)) is None:
            hosts = [host for host in self._hosts if _has_gpus_for(host, shape.asks)]
            self._with_gpus_for[shape.asks] = hosts
        wanted = shape.footprint.resources
        return any(all(host.free(name) >= amount for name, amount in wanted) for host in hosts)


class Wakeups:
    """Collects changes, and acts on them together."""

    def __init__(self, ledger: Ledger, backlog: Backlog) -> None:
        self._ledger = ledger
        self._backlog = backlog
        self._altered: set[str] = set()
        self._roomier: set[str] = set()
        self._pods: set[Footprint] = set()
        self._anywhere = Change.NONE
        self._unexplained = collections.OrderedDict[Line, None]()
        self._awaited = Change.NONE

    def node_changed(self, name: str) -> None:
        self._altered.add(name)

    def pod_came(self, pod: Footprint) -> None:
        if Change.PODS in self._awaited:
            self._pods.add(pod)

    def pod_left(self, pod: Footprint, node: str) -> None:
        self._roomier.add(node)
        self.pod_came(pod)
        if pod.claims:
            self._anywhere |= Change.STORAGE

    def changed(self, change: Change) -> None:
        self._anywhere |= change

    def refused(self, line: Line, wait: Wait | None) -> None:
        """Until its reason is known, any change of a kind that concerns it may help."""
        concerns = ~Change.NONE if line.shape.footprint.claims else ~Change.STORAGE
        line.retry_on = wait.retry_on if wait else concerns
        self._awaited |= line.retry_on
        if wait is None:
            self._unexplained[line] = None

    def wake(self) -> None:
        if not (self._altered or self._roomier or self._pods or self._anywhere):
            return
        altered = Room(self._ledger, frozenset(self._altered))
        roomier = Room(self._ledger, altered.nodes | self._roomier)
        self._awaited = Change.NONE
        for line in self._backlog.refused():
            self._awaited |= line.retry_on
            room = roomier if Change.ROOM in line.retry_on else altered
            if self._helps_anywhere(line):
                self._backlog.wake(line)
            elif room.may_fit(line.shape):
                self._backlog.wake(line, room.nodes)
            if altered.nodes:
                self._unexplained[line] = None
        self._altered, self._roomier, self._pods, self._anywhere = set(), set(), set(), Change.NONE

    def next_unexplained(self) -> Line | None:
        """A line that has no reason yet, or whose reason may no longer be true."""
        while self._unexplained:
            line, _ = self._unexplained.popitem(last=False)
            if line.pods:
                return line
        return None

    def _helps_anywhere(self, line: Line) -> bool:
        if line.retry_on & self._anywhere:
            return True
        if Change.PODS not in line.retry_on:
            return False
        shape, selects = line.shape, self._ledger.selects
        terms = [*shape.attracts, *shape.footprint.repels, *(each.term for each in shape.spreads)]
        if self._altered or len(self._pods) > _MOST_LOOKS:
            return True
        return any(
            any(selects(term, pod) for term in terms)
            or any(selects(term, shape.footprint) for term in pod.repels)
            for pod in self._pods
        )


def _has_gpus_for(host: Host, asks: tuple[Ask, ...]) -> bool:
    return all(
        sum(gpu.admits(ask, host.load(gpu)) for gpu in host.gpus) >= ask.gpus for ask in asks
    )
