"""One budget for all writes, in which binds go first."""

import asyncio
import time

from vgpu_operator.cluster import metrics


class Throttle:
    """A token bucket. A bind may run it into debt, and a report takes only what is there."""

    def __init__(self, qps: float, burst: int) -> None:
        self._qps = qps
        self._burst = burst
        self._tokens = float(burst)
        self._counted_at = time.monotonic()

    async def admit_bind(self) -> None:
        self._tokens = self._refill() - 1
        if self._tokens < 0:
            await _pause(-self._tokens / self._qps, "bind")

    async def admit_report(self) -> None:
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
