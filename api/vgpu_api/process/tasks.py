"""Small helpers for long-running tasks."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Collection, Coroutine, Iterator
from typing import Any


async def race(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs the jobs until one returns or raises, then cancels the others."""
    await first_of([asyncio.create_task(job) for job in jobs])


async def first_of(tasks: Collection[asyncio.Task[Any]]) -> None:
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()


def set_on_signal(stop: asyncio.Event) -> asyncio.Event:
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def wait_for(event: asyncio.Event, at_most_s: float | None) -> None:
    """Waits until the event is set or the time is up, and leaves the event clear."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(at_most_s):
            await event.wait()
    event.clear()


def backoff(first_s: float = 0.1, longest_s: float = 5.0) -> Iterator[float]:
    while True:
        yield first_s
        first_s = min(2 * first_s, longest_s)


class Changes:
    """Wakes any number of followers. Changes that come while one is busy wake it once."""

    def __init__(self) -> None:
        self._followers: set[asyncio.Event] = set()

    def notify(self) -> None:
        for follower in self._followers:
            follower.set()

    async def follow(self, *, at_least_every_s: float | None = None) -> AsyncIterator[None]:
        """Yields at once, and then after each change."""
        self._followers.add(changed := asyncio.Event())
        try:
            while True:
                yield
                await wait_for(changed, at_least_every_s)
        finally:
            self._followers.remove(changed)
