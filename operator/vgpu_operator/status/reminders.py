"""Repeats each waiting pod's event, since the API server drops an event after an hour."""

import asyncio
import datetime
import logging
from collections.abc import Mapping

from vgpu_api import names
from vgpu_api.client.failures import KubeError
from vgpu_operator.core.model.reasons import Diagnosis
from vgpu_operator.status.pod_status import event_of
from vgpu_operator.watch.event_handlers import Pending
from vgpu_operator.writing.outbox import Outbox

log = logging.getLogger(__name__)

REPEAT_AFTER_S = 1800
LOOK_EVERY_S = 60
_BETWEEN_EVENTS_S = 0.05


class Reminders:
    """Repeats the events of waiting pods, one at a time, for one term as leader.

    It does not know what an earlier leader has repeated, so it begins with every pod that is old.
    """

    def __init__(
        self, pending: Mapping[str, Pending], diagnoses: Mapping[str, Diagnosis], outbox: Outbox
    ) -> None:
        self._pending = pending
        self._diagnoses = diagnoses
        self._outbox = outbox
        self._now = outbox.kube.clock.now
        self._told_at: dict[str, float] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            for uid in self._due():
                await self._wait_for_turn()
                await self._repeat(uid)

    def _due(self) -> list[str]:
        """The pod whose event is the oldest is first."""
        told_at = self._told_at = {
            uid: self._told_at.get(uid) or _created(self._pending[uid]) for uid in self._diagnoses
        }
        latest = self._now() - REPEAT_AFTER_S
        return sorted((uid for uid in told_at if told_at[uid] <= latest), key=told_at.__getitem__)

    async def _wait_for_turn(self) -> None:
        await asyncio.sleep(_BETWEEN_EVENTS_S)
        while not self._outbox.is_empty:
            await asyncio.sleep(_BETWEEN_EVENTS_S)
        await self._outbox.permit()

    async def _repeat(self, uid: str) -> None:
        if (diagnosis := self._diagnoses.get(uid)) is None:
            return
        event = event_of(self._pending[uid].subject, diagnosis)
        try:
            await event.post(self._outbox.kube, names.SCHEDULER)
        except KubeError as error:
            log.debug("cannot repeat the event of %s: %s", event.subject.key, error)
            if error.retryable:  # It stays due.
                await asyncio.sleep(max(1, error.retry_after_s))
                return
        self._told_at[uid] = self._now()


def _created(pod: Pending) -> float:
    return datetime.datetime.fromisoformat(pod.created).timestamp()
