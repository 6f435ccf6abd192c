"""A second event loop, for work that must go on while the main one computes."""

import asyncio
import concurrent.futures
import contextlib
import sys
import threading
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop

# A thread waits this long for the GIL after each system call, and one request makes many. Nothing
# is interrupted while no other thread waits, so a busy main loop does not pay for a short interval.
_SWITCH_INTERVAL_S = 0.001
_TURN_EVERY_S = 1


@contextlib.asynccontextmanager
async def in_thread(name: str) -> AsyncIterator[Loop]:
    """Runs a new event loop in a thread of its own, until the block ends."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    loop, stop = uvloop.new_event_loop(), asyncio.Event()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stop.wait())

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop.set)
        await asyncio.to_thread(thread.join)


async def run_on(loop: Loop, job: Coroutine[Any, Any, T]) -> T:
    """Awaits a job on another thread's loop. If cancelled, it waits for the job to clean up."""
    ended = concurrent.futures.Future[asyncio.Task[T]]()
    task: asyncio.Task[T]

    def start() -> None:
        nonlocal task
        task = loop.create_task(job)
        task.add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(start)
    outcome = asyncio.wrap_future(ended)
    try:
        await asyncio.shield(outcome)
    except asyncio.CancelledError:
        loop.call_soon_threadsafe(lambda: task.cancel())
        await asyncio.shield(outcome)
        raise
    return outcome.result().result()


@contextlib.asynccontextmanager
async def enter_on(
    loop: Loop, context: contextlib.AbstractAsyncContextManager[T]
) -> AsyncIterator[T]:
    """Enters and leaves a context on another thread's loop."""
    stack = contextlib.AsyncExitStack()
    try:
        yield await run_on(loop, stack.enter_async_context(context))
    finally:
        await run_on(loop, stack.aclose())


class HangDetector:
    """Tells other threads when an event loop has had no turn for too long."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._last_turn = time.monotonic()

    async def run(self) -> None:
        """Run this on the loop that is to be watched."""
        while True:
            self._last_turn = time.monotonic()
            await asyncio.sleep(_TURN_EVERY_S)

    def problem(self) -> str | None:
        if time.monotonic() - self._last_turn < self._limit_s:
            return None
        return f"the main event loop has been stuck for over {self._limit_s:g} s"
