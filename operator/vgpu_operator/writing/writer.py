"""Sends the writes that carry out decisions."""

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable
from typing import TypeVar

from vgpu_api.client import failures
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube

T = TypeVar("T")

_MOST_IN_FLIGHT = 32
_MOST_OF_ONE_SHARE = 6


class Writer:
    """Lets a write go only with a permit, and sends it again after a failure that passes."""

    def __init__(self, kube: Kube, permit: Callable[[], Awaitable[None]]) -> None:
        """`permit` returns once the rate limit and the Lease allow one more write."""
        self.kube = kube
        self.permit = permit
        self._in_flight = asyncio.Semaphore(_MOST_IN_FLIGHT)
        self._share: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()

    def share(self) -> "Writer":
        """Returns a writer for one plan, so that a huge plan leaves room for all other writes."""
        part = copy.copy(self)
        part._share = asyncio.Semaphore(_MOST_OF_ONE_SHARE)
        return part

    async def send(
        self,
        write: Callable[[], Awaitable[T]],
        *,
        wanted: Callable[[], bool] = lambda: True,
        retry_if: Callable[[KubeError], bool] = failures.is_retryable,
    ) -> T | None:
        """`wanted` is asked right before each try. Returns None once it says no."""

        async def try_once() -> T | None:
            async with self._share, self._in_flight:
                await self.permit()
                return await write() if wanted() else None

        return await failures.retry(try_once, retry_if)
