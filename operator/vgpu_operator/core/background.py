"""Keeps long work from holding up short work.

Work first runs on the live cache. If it takes too long there, it is stopped, and starts again
on a snapshot. It then runs one short quantum at a time, between the planner's other steps.
"""

import contextvars
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import greenlet

from vgpu_operator.core import pacing
from vgpu_operator.core.cache.cache import Cache

T = TypeVar("T")

_FOREGROUND_S = 0.15
_MOST_PODS_IN_FOREGROUND = 200  # The work for more would only have to start again.
_HEAD_START_S = 0.25
_QUANTUM_S = 0.008
_BETWEEN_SHOWS_S = 0.1
_MOST_SNAPSHOTS = 4


class Result(NamedTuple, Generic[T]):
    """What a task's work returned, and the CPU time that it took."""

    value: T
    cpu_s: float
    is_fresh: bool  # False where the cache changed while the work ran on a snapshot.


class Task(Generic[T]):
    """Work that reads a cache and leaves it as it was, and what to do with the result."""

    def work(self, cache: Cache) -> T:
        raise NotImplementedError

    def finish(self, result: Result[T]) -> None:
        raise NotImplementedError

    def has_head_start(self) -> bool:
        """Whether later work should wait a little for it, so as to keep their order."""
        return False

    def is_wanted(self) -> bool:
        """It is asked before each quantum in the background."""
        return True

    def paused(self, snapshot: Cache) -> None:
        """It is called on a paused task before any other runs, and else now and then."""

    def abandon(self) -> None:
        """It is called in place of `finish` once the task is no longer wanted."""


class _TooLong(BaseException):
    """Stops work in the foreground. No handler of ordinary errors may catch it."""


class _Run:
    """One task in the background, with its snapshot and its own call stack."""

    def __init__(self, task: Task[Any], live: Cache, cpu_time: Callable[[], float]) -> None:
        self.task = task
        self.cpu_s = 0.0
        self._live = live
        self._cpu_time = cpu_time
        self._snapshot: Cache | None = None
        self._stack = greenlet.greenlet(self._work)
        self._quantum_ends = self._shown_at = 0.0

    def run_quantum(self) -> Result[Any] | None:
        """Returns the result once the work has ended."""
        began = self._cpu_time()
        self._snapshot = self._snapshot or self._live.snapshot()
        self._snapshot.catch_up_with(self._live)
        self._quantum_ends = self._cpu_time() + _QUANTUM_S
        self._stack.parent = greenlet.getcurrent()
        value = self._stack.switch(self._snapshot)
        self.cpu_s += self._cpu_time() - began
        if not self._stack.dead:
            if self.cpu_s > self._shown_at + _BETWEEN_SHOWS_S:
                self.show_progress()
            return None
        self._live.drop_snapshot(self._snapshot)
        return Result(value, self.cpu_s, self._snapshot.version == self._live.version)

    def show_progress(self) -> None:
        if self._snapshot and self._shown_at < self.cpu_s:
            self._shown_at = self.cpu_s
            self.task.paused(self._snapshot)

    def abandon(self) -> None:
        if self._snapshot:
            self._live.drop_snapshot(self._snapshot)
            self._stack.throw()  # Nothing else frees a paused stack.
        self.task.abandon()

    def _work(self, snapshot: Cache) -> Any:
        pacing.ON_CHECKPOINT.set(self._pause_if_due)
        return self.task.work(snapshot)

    def _pause_if_due(self) -> None:
        if self._cpu_time() > self._quantum_ends and self._stack.parent is not None:
            self._stack.parent.switch()


class Background:
    """Runs tasks, and shares the planner's time between the long ones and everything else."""

    def __init__(self, cache: Cache, cpu_time: Callable[[], float]) -> None:
        self._cache = cache
        self._cpu_time = cpu_time
        self._runs: list[_Run] = []
        self._foreground_ends = self._next_quantum_at = 0.0
        self._foreground = contextvars.Context()
        self._foreground.run(pacing.ON_CHECKPOINT.set, self._stop_if_due)

    def run(self, task: Task[Any], *, pods: int) -> bool:
        """Finishes a task about so many pods and returns True, unless it turns out to be long."""
        self._abandon_unwanted()
        self._show_progress()
        if pods <= _MOST_PODS_IN_FOREGROUND and self._run_in_foreground(task):
            return True
        self._runs.append(_Run(task, self._cache, self._cpu_time))
        return False

    def _run_in_foreground(self, task: Task[Any]) -> bool:
        began = self._cpu_time()
        self._foreground_ends = began + _FOREGROUND_S
        try:
            value = self._foreground.run(task.work, self._cache)
        except _TooLong:
            return False
        task.finish(Result(value, self._cpu_time() - began, is_fresh=True))
        return True

    @property
    def is_due(self) -> bool:
        """Whether a long task should go before the planner's other work."""
        if not self._runs:
            return False
        run = self._next()
        is_ahead = run.task.has_head_start() and run.cpu_s < _HEAD_START_S
        return is_ahead or self._cpu_time() >= self._next_quantum_at

    def run_quantum(self) -> bool:
        """Returns False where there is no long task."""
        if self._abandon_unwanted():
            return True
        if not self._runs:
            return False
        self._show_progress(but=(run := self._next()))
        if result := run.run_quantum():
            self._runs.remove(run)
            run.task.finish(result)
        self._next_quantum_at = self._cpu_time() + _QUANTUM_S
        return True

    def abandon_all(self) -> None:
        while self._runs:
            self._runs.pop().abandon()

    def _show_progress(self, but: _Run | None = None) -> None:
        for run in self._runs:
            if run is not but:
                run.show_progress()

    def _abandon_unwanted(self) -> bool:
        unwanted = [run for run in self._runs if not run.task.is_wanted()]
        for run in unwanted:
            self._runs.remove(run)
            run.abandon()
        return bool(unwanted)

    def _next(self) -> _Run:
        """The one that has had the least time, so that the shorter ones end first."""
        return min(self._runs[:_MOST_SNAPSHOTS], key=lambda run: run.cpu_s)

    def _stop_if_due(self) -> None:
        if self._cpu_time() > self._foreground_ends:
            raise _TooLong
