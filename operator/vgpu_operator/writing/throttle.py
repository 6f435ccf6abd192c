"""One rate limit for all writes, in which binds go first."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from vgpu_operator import metrics

# While pods are being bound flat out, each reporter still makes one write in this time.
_LONGEST_YIELD_S = 0.5


class Throttle:
    """A token bucket. A bind may run it into debt, and a report takes only what is there."""

    def __init__(self, qps: float, burst: int) -> None:
        self._qps = qps
        self._burst = burst
        self._tokens = float(burst)
        self._counted_at = time.monotonic()
        self._binds_in_flight = 0
        self._lull = asyncio.Event()

    @contextlib.contextmanager
    def binding(self) -> Iterator[None]:
        """Reports wait for a lull, so that a busy API server spends its time on binds."""
        self._binds_in_flight += 1
        self._lull.clear()
        try:
            yield
        finally:
            self._binds_in_flight -= 1
            if not self._binds_in_flight:
                self._lull.set()

    async def admit_bind(self) -> None:
        self._tokens = self._refill() - 1
        if self._tokens < 0:
            await _pause(-self._tokens / self._qps, "bind")

    async def admit_report(self) -> None:
        if self._binds_in_flight:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_YIELD_S):
                    while self._binds_in_flight:
                        await self._lull.wait()
        while self._refill() < 1:
            await _pause((1 - self._tokens) / self._qps, "report")
        self._tokens -= 1

    def _refill(self) -> float:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._counted_at) * self._qps)
        self._counted_at = now
        return self._tokens


async def _pause(seconds: float, write: str) -> None:
    metrics.THROTTLED.labels(write).inc(seconds)
    await asyncio.sleep(seconds)
