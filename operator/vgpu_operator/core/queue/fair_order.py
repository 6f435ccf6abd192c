"""Whose request is tried next."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Protocol, TypeVar

from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.prospects import Prospects
from vgpu_operator.core.model.queue_tree import NO_POOL, Queue
from vgpu_operator.core.model.requests import Requester

_PARTLY_BOUND = "/"  # In place of a queue's name, for the gangs that go before all queues.
_FEW = 64

Rank = tuple[bool, float, str]


class Waiter(Protocol):
    """Anything that waits for its turn."""

    requester: Requester

    @property
    def order(self) -> tuple[int, int, str, str]: ...


W = TypeVar("W", bound=Waiter)


class FairOrder(Generic[W]):
    """Has a line for each pool. A waiter stands in that of every pool that it could use."""

    def __init__(self, usage: QueueUsage, prospects: Callable[[W], Prospects]) -> None:
        self._usage = usage
        self._prospects = prospects
        self._lines: dict[str, _Line[W]] = {}
        self._lines_of: dict[W, list[_Line[W]]] = {}
        self._unsorted: dict[W, None] = {}
        """Finding a waiter's pools takes a search, so it is left until somebody wants the first."""
        self._layout: object = None
        self._changed: set[str] = set()
        usage.followers.append(self._changed)

    def __contains__(self, waiter: W) -> bool:
        return waiter in self._lines_of

    def __iter__(self) -> Iterator[W]:
        """In no particular order."""
        return iter(self._lines_of)

    def __len__(self) -> int:
        return len(self._lines_of)

    def put(self, waiter: W) -> None:
        """Adds a waiter, or takes note that its order has changed."""
        self.discard(waiter)
        self._lines_of[waiter], self._unsorted[waiter] = [], None

    def discard(self, waiter: W) -> None:
        self._unsorted.pop(waiter, None)
        for line in self._lines_of.pop(waiter, ()):
            line.discard(waiter)

    def first(self) -> W | None:
        self._follow_layout()
        while self._unsorted:
            self._line_up(self._unsorted.popitem()[0])
        for line in self._lines.values():
            line.changed |= self._changed
        self._changed.clear()
        if len(self._lines) == 1:
            return self._lines[NO_POOL].first()
        firsts = [first for line in self._lines.values() if (first := line.first())]
        return min(firsts, key=lambda waiter: self._precedence(waiter, firsts), default=None)

    def _line_up(self, waiter: W) -> None:
        pools: Iterable[str] = (NO_POOL,)
        if len(self._lines) > 1 and not waiter.requester.partly_bound:
            pools = self._prospects(waiter).least or pools
        self._lines_of[waiter] = [self._lines[pool] for pool in pools]
        for line in self._lines_of[waiter]:
            line.put(waiter)

    def _precedence(self, waiter: W, firsts: list[W]) -> tuple[object, ...]:
        """Who is first in all of its lines passes nobody. After that, all GPUs count as one."""
        is_passing = firsts.count(waiter) < len(self._lines_of[waiter])
        ranks = [
            _rank(queue, self._usage.used[queue.name], queue.guaranteed_in_all)
            for queue in reversed(self._usage.tree.path(waiter.requester.queue))
        ]
        return not waiter.requester.partly_bound, is_passing, ranks, waiter.order

    def _follow_layout(self) -> None:
        if self._layout is not self._usage.layout:
            self._layout = self._usage.layout
            pools = self._usage.tree.pools
            self._lines = {pool: _Line(self._usage, pool, self._prospects) for pool in pools}
            self._unsorted = dict.fromkeys(self._lines_of)


class _Line(Generic[W]):
    """Orders one pool's waiters by `order` within a leaf, and siblings the least well off first."""

    def __init__(self, usage: QueueUsage, pool: str, prospects: Callable[[W], Prospects]) -> None:
        self.changed: set[str] = set()
        """The leaves that are to be ranked again."""
        self._usage = usage
        self._pool = pool
        self._prospects = prospects
        self._heaps: dict[str, list[tuple[object, int, W]]] = {}
        self._tickets: dict[W, int] = {}
        self._serial = itertools.count()
        self._discarded = 0
        self._tree = usage.tree
        self._offers: dict[str, dict[str, tuple[Rank, W, int]]] = {}
        """By parent and child: the child's rank, its next waiter, and that one's least charge.

        No two ranks are equal, so the offers sort by those alone.
        """

    def put(self, waiter: W) -> None:
        ticket = self._tickets[waiter] = next(self._serial)
        heapq.heappush(self._heaps.setdefault(_leaf_of(waiter), []), (waiter.order, ticket, waiter))
        self.changed.add(_leaf_of(waiter))

    def discard(self, waiter: W) -> None:
        del self._tickets[waiter]
        self.changed.add(_leaf_of(waiter))
        self._discarded += 1
        if self._discarded > len(self._tickets) + _FEW:  # Popping them one by one is far slower.
            self._discarded = 0
            for heap in self._heaps.values():
                heap[:] = [each for each in heap if self._tickets.get(each[2]) == each[1]]
                heapq.heapify(heap)

    def first(self) -> W | None:
        if partly_bound := self._head(_PARTLY_BOUND):
            return partly_bound
        if len(self._heaps) <= 1:
            return self._head(next(iter(self._heaps), ""))
        if self._tree is not self._usage.tree:
            self._tree = self._usage.tree
            self._offers.clear()
            self.changed.update(self._heaps)
        while self.changed:
            self._rerank(self.changed.pop())
        top = self._offers.get("", {}).values()
        return min(top)[1] if top else None

    def _head(self, leaf: str) -> W | None:
        heap = self._heaps.get(leaf)
        while heap:
            _, ticket, waiter = heap[0]
            if self._tickets.get(waiter) == ticket:
                return waiter
            heapq.heappop(heap)
        self._heaps.pop(leaf, None)
        return None

    def _rerank(self, leaf: str) -> None:
        waiter, pool = self._head(leaf), self._pool
        charge = self._prospects(waiter).charge_in(pool) if waiter else 0
        for queue in self._tree.path(leaf):
            if below := self._offers.get(queue.name):
                _, waiter, charge = min(below.values())
            siblings = self._offers.setdefault(queue.parent, {})
            if waiter:
                total = self._usage.used_in(queue.name, pool) + charge
                siblings[queue.name] = (
                    _rank(queue, total, queue.guaranteed_in(pool)),
                    waiter,
                    charge,
                )
            else:
                siblings.pop(queue.name, None)


def _leaf_of(waiter: Waiter) -> str:
    return _PARTLY_BOUND if waiter.requester.partly_bound else waiter.requester.queue


def _rank(queue: Queue, total: int, guaranteed: int) -> Rank:
    if total <= guaranteed:
        return False, total and total / guaranteed, queue.name
    return True, (total - guaranteed) / queue.weight, queue.name
