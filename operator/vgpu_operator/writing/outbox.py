"""Writes that only report something. They are coalesced."""

import asyncio
import collections
import enum
import logging
from collections.abc import Awaitable, Callable, Hashable

from vgpu_api import names
from vgpu_api.client.events import Event
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.process import tasks

log = logging.getLogger(__name__)

Job = Callable[[], Awaitable[object]]

_LONGEST_LANE = 200_000
_NAMESPACE_IS_GOING = "because it is being terminated"  # It then takes no events.


class Lane(enum.Enum):
    """A kind of report. The lanes take turns, so that a flood in one holds up no other."""

    CONDITIONS = enum.auto()
    EVICTIONS = enum.auto()
    USAGE = enum.auto()
    WARNINGS = enum.auto()
    NOTICES = enum.auto()


class Outbox:
    """Jobs that report something. A newer job replaces an older one with the same key."""

    def __init__(self, kube: Kube, permit: Callable[[], Awaitable[None]], workers: int = 4) -> None:
        """`permit` returns once the rate limit and the Lease allow one more write."""
        self.kube = kube
        self.permit = permit
        self._workers = workers
        self._lanes = {lane: collections.OrderedDict[Hashable, Job]() for lane in Lane}
        self._rotation = collections.deque(self._lanes.values())
        self._filled = asyncio.Event()

    def put(self, lane: Lane, key: Hashable, job: Job) -> None:
        """A job must await `permit` before it writes."""
        jobs = self._lanes[lane]
        jobs[key] = job
        if len(jobs) > _LONGEST_LANE:
            jobs.popitem(last=False)
        self._filled.set()

    def cancel(self, lane: Lane, key: Hashable) -> None:
        self._lanes[lane].pop(key, None)

    def post(self, event: Event) -> None:
        async def job() -> None:
            await self.permit()
            await event.post(self.kube, names.SCHEDULER)

        self.put(
            Lane.WARNINGS if event.warning else Lane.NOTICES, (event.subject, event.reason), job
        )

    def warn(self, event: Event) -> None:
        log.warning("%s %s: %s", event.subject.kind, event.subject.key, event.message)
        self.post(event)

    def patch_status(self, path: str, status: object) -> None:
        async def job() -> None:
            await self.permit()
            await self.kube.patch(path, {"status": status})

        self.put(Lane.USAGE, path, job)

    @property
    def is_empty(self) -> bool:
        return not any(self._rotation)

    async def run(self) -> None:
        """For one term as leader. A standby would keep old notices for ever, or post them late."""
        try:
            await tasks.race(*(self._work() for _ in range(self._workers)))
        finally:
            self._lanes[Lane.NOTICES].clear()

    async def _work(self) -> None:
        while True:
            while self.is_empty:
                self._filled.clear()
                await self._filled.wait()
            self._rotation.rotate()
            if jobs := self._rotation[0]:
                key, job = jobs.popitem(last=False)
                try:
                    await job()
                    await asyncio.sleep(0)  # A job that finds nothing to write never yields.
                except KubeError as error:
                    if error.retryable:
                        jobs.setdefault(key, job)
                        await asyncio.sleep(max(1, error.retry_after_s))
                    elif not (error.is_outdated or _NAMESPACE_IS_GOING in str(error)):
                        log.warning("the API server refused a report: %s", error)
