"""Records in the Lease, ahead of time, what the leader may write that takes room.

Whoever takes over then has only that to void, however many pods wait.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence, Sized
from typing import NamedTuple

import msgspec

from vgpu_api.k8s.objects import Model
from vgpu_api.process import tasks

_FEW_WAITING = 500  # A new leader writes to so many pods in about a second.
_AHEAD_S = 4
_RECORD_EVERY_S = 1.5  # Each record renews the Lease, and so takes the place of a plain renewal.
_MOST_UNRECORDED = 128
_LONGEST_TEXT = 200_000  # An object's annotations can have 256 KiB.


class Intent(NamedTuple):
    """Writes that take room. Pods and claims are named as NAMESPACE/NAME."""

    pods: Sequence[str] = ()
    claims: Sequence[str] = ()
    created: float = math.inf  # When the youngest of its pods was. Only for pods that wait.


class Record(Model, frozen=True):
    """All that a leader may be writing to."""

    pods: frozenset[str]
    claims: frozenset[str]
    created_before: int
    """Besides those, every waiting pod with an earlier timestamp, and its claims."""


def record_in(text: str) -> Record | None:
    """None says that the leader may be writing to anything."""
    try:
        return msgspec.json.decode(text, type=Record)
    except msgspec.DecodeError:
        return None


class Intents:
    """Lets writes begin only once the Lease covers them, for one term as leader.

    While few pods wait, the record covers them all, and those of the next seconds, so no write
    has to wait. Otherwise it names each pod, and the pods that are placed together share a write.
    """

    def __init__(
        self,
        publish: Callable[[str], Awaitable[None]],
        waiting: Sized,
        server_clock: Callable[[], float],
    ) -> None:
        """`publish` returns once the Lease has the text. A wrong clock costs only time."""
        self._publish = publish
        self._waiting = waiting
        self._server_clock = server_clock
        self._open: dict[object, Intent] = {}
        self._created_before = 0
        self._unrecorded = 0
        self._is_asked = asyncio.Event()
        self._next_record = asyncio.Event()

    @contextlib.asynccontextmanager
    async def declared(self, intent: Intent) -> AsyncIterator[None]:
        """Leave the block only when none of the writes can still land."""
        self._open[key := object()] = intent
        if intent.created >= self._created_before:
            self._unrecorded += 1
            await self.record()
            self._unrecorded -= 1
        yield
        del self._open[key]  # Not after a cancellation, which leaves a write's fate unknown.

    @property
    def is_behind(self) -> bool:
        return self._unrecorded >= _MOST_UNRECORDED

    async def record(self) -> None:
        """Returns once the Lease has all that is declared. The first call replaces what it had."""
        self._is_asked.set()
        await self._next_record.wait()

    async def run(self) -> None:
        await tasks.wait_for(self._is_asked, None)
        while True:
            recorded, self._next_record = self._next_record, asyncio.Event()
            are_few = len(self._waiting) <= _FEW_WAITING
            before = int(self._server_clock() + _AHEAD_S) if are_few else 0
            # Until the answer comes, the Lease may have either record.
            self._created_before = min(self._created_before, before)
            await self._publish(self._text(before))
            self._created_before = before
            recorded.set()
            await tasks.wait_for(self._is_asked, _RECORD_EVERY_S)

    def _text(self, created_before: int) -> str:
        pods = frozenset(pod for intent in self._open.values() for pod in intent.pods)
        claims = frozenset(claim for intent in self._open.values() for claim in intent.claims)
        text = msgspec.json.encode(Record(pods, claims, created_before)).decode()
        return text if len(text) <= _LONGEST_TEXT else ""
