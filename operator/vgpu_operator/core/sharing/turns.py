"""Whose request is tried next."""

import heapq
import itertools
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from vgpu_operator.core.sharing.members import Claimant
from vgpu_operator.core.sharing.queues import Queue
from vgpu_operator.core.sharing.tenancy import Tenancy

_HALF_BOUND = "/"  # In place of a queue's name, for the gangs that go before all queues.

Rank = tuple[bool, float, str]


class Waiter(Protocol):
    claimant: Claimant

    @property
    def turn(self) -> tuple[int, int, str, str]: ...


W = TypeVar("W", bound=Waiter)


class Turns(Generic[W]):
    """Within a leaf, by `turn`. Between siblings, whichever would be least well off."""

    def __init__(self, tenancy: Tenancy, least_charge: Callable[[W], int]) -> None:
        self._tenancy = tenancy
        self._least_charge = least_charge
        self._heaps: dict[str, list[tuple[object, int, W]]] = {}
        self._tickets: dict[W, int] = {}
        self._serial = itertools.count()
        self._tree = tenancy.tree
        self._offers: dict[str, dict[str, tuple[Rank, W, int]]] = {}
        """By parent and child: the child's rank, its next waiter, and that one's least charge."""
        self._changed: set[str] = set()
        tenancy.followers.append(self._changed)

    def __contains__(self, waiter: W) -> bool:
        return waiter in self._tickets

    def put(self, waiter: W) -> None:
        """Also after its turn has changed."""
        ticket = self._tickets[waiter] = next(self._serial)
        heapq.heappush(self._heaps.setdefault(_leaf_of(waiter), []), (waiter.turn, ticket, waiter))
        self._changed.add(_leaf_of(waiter))

    def discard(self, waiter: W) -> None:
        if self._tickets.pop(waiter, None) is not None:
            self._changed.add(_leaf_of(waiter))

    def first(self) -> W | None:
        if half_bound := self._head(_HALF_BOUND):
            return half_bound
        if len(self._heaps) <= 1:
            return self._head(next(iter(self._heaps), ""))
        if self._tree is not self._tenancy.tree:
            self._tree = self._tenancy.tree
            self._offers.clear()
            self._changed.update(self._heaps)
        while self._changed:
            self._rerank(self._changed.pop())
        top = self._offers.get("", {}).values()
        return min(top, key=lambda offer: offer[0])[1] if top else None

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
        waiter = self._head(leaf)
        charge = self._least_charge(waiter) if waiter else 0
        for queue in self._tree.path(leaf):
            if below := self._offers.get(queue.name):
                _, waiter, charge = min(below.values(), key=lambda offer: offer[0])
            siblings = self._offers.setdefault(queue.parent, {})
            if waiter:
                siblings[queue.name] = (
                    _rank(queue, self._tenancy.used[queue.name] + charge),
                    waiter,
                    charge,
                )
            else:
                siblings.pop(queue.name, None)


def _leaf_of(waiter: Waiter) -> str:
    return _HALF_BOUND if waiter.claimant.half_bound else waiter.claimant.queue


def _rank(queue: Queue, total: int) -> Rank:
    if total <= queue.guaranteed:
        return False, total and total / queue.guaranteed, queue.name
    return True, (total - queue.guaranteed) / queue.weight, queue.name
