"""Keeps one namespace's costly failures from taking the planner's time from all the others."""

import functools
import math

from vgpu_operator.core.queue.scheduling_queue import Entry, SchedulingQueue
from vgpu_operator.core.timers import Timers

_COSTLY_S = 0.05
_BACKOFF_PER_SECOND = 5
_ALLOWANCE_S = 10  # Of backoff, before any is taken.

Account = tuple[str, bool]
"""A namespace's gangs, or its lone pods."""


class CpuBackoff:
    """Backs an account off in proportion to the CPU time that its failed attempts took."""

    def __init__(self, queue: SchedulingQueue, timers: Timers) -> None:
        self._queue = queue
        self._timers = timers
        self._paid_at: dict[Account, float] = {}
        self._backing_off: dict[Account, set[tuple[Entry, bool]]] = {}

    def admits(self, entry: Entry, *, deferred: bool) -> bool:
        """Where it says no, it puts the entry back where it came from once the backoff ends."""
        if not self._paid_at:
            return True
        account = _account_of(entry)
        if self._timers.now() >= (until := self._paid_at.get(account, -math.inf) - _ALLOWANCE_S):
            return True
        self._backing_off.setdefault(account, set()).add((entry, deferred))
        self._queue.park(entry)
        self._timers.at(until, (self, account), functools.partial(self._end_backoff, account))
        return False

    def failed(self, entry: Entry, cpu_s: float) -> None:
        if cpu_s > _COSTLY_S:
            now, account = self._timers.now(), _account_of(entry)
            self._paid_at = {each: at for each, at in self._paid_at.items() if at > now}
            self._paid_at[account] = self._paid_at.get(account, now) + _BACKOFF_PER_SECOND * cpu_s

    def _end_backoff(self, account: Account) -> None:
        for entry, deferred in self._backing_off.pop(account):
            if deferred:
                self._queue.defer(entry)
            else:
                self._queue.activate(entry)


def _account_of(entry: Entry) -> Account:
    return entry.pods[0].namespace, len(entry.request.pods) > 1
