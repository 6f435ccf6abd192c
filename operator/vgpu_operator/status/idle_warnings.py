"""Warns a pod when it has been idle for its queue's `idleAfter`, and always before its eviction."""

import functools
import logging

from vgpu_api import names
from vgpu_api.client.events import Event, Subject
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s import duration
from vgpu_operator.core.decisions import WarnIdle
from vgpu_operator.writing.outbox import Lane, Outbox
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)


class IdleWarnings:
    """Sends the warnings through the outbox, and lets an eviction fetch its own ahead of that."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._unsent: dict[str, Event] = {}

    def warn(self, decision: WarnIdle) -> None:
        pod, period = decision.pod, duration.text(decision.idle_after_s)
        unless = "it, or another pod of its gang," if pod.membership.gang else "it"
        message = (
            f"Its GPUs have done no work for it for {period}, the idleAfter of queue {pod.queue}. "
            f"Until {unless} works again, it is evicted as soon as a waiting pod needs its room."
        )
        log.info("idle %s: %s", pod.key, message)
        subject = Subject("Pod", pod.namespace, pod.name, pod.uid)
        self._unsent[pod.uid] = Event(subject, "Idle", message)
        self._outbox.put(Lane.WARNINGS, (self, pod.uid), functools.partial(self._job, pod.uid))

    async def hurry(self, uid: str, writer: Writer) -> None:
        """Returns once the pod has had its warning, if one is due."""
        if event := self._unsent.pop(uid, None):
            try:
                await writer.send(lambda: event.post(writer.kube, names.SCHEDULER))
            except KubeError as error:  # As under a quota on events, which must shield nobody.
                log.warning("cannot warn %s: %s", event.subject.key, error)

    async def _job(self, uid: str) -> None:
        await self._outbox.permit()
        if event := self._unsent.get(uid):
            try:
                await event.post(self._outbox.kube, names.SCHEDULER)
            except KubeError as error:
                if error.retryable:
                    raise
                log.warning("cannot warn %s: %s", event.subject.key, error)
            self._unsent.pop(uid, None)
