"""Tells each pod's author what was decided: in the log, in its condition and in an event."""

import functools
import logging

from vgpu_api import events, names, paths, slices
from vgpu_api.events import Event, Subject
from vgpu_api.objects import Condition
from vgpu_operator.cluster.intake import Intake, Listener
from vgpu_operator.cluster.outbox import Lane, Outbox
from vgpu_operator.core.pods import Booking
from vgpu_operator.core.refusals import Code, Wait

log = logging.getLogger(__name__)


class PodReports(Listener):
    def __init__(self, intake: Intake, outbox: Outbox) -> None:
        self.waits: dict[str, Wait] = {}
        self._intake = intake
        self._outbox = outbox
        self._announced: dict[str, Wait] = {}
        self._written_over: dict[str, str] = {}

    def bound(self, booking: Booking) -> None:
        where = booking.node
        if booking.slices:
            where += f" with {slices.describe(booking.slices)}"
        fields = {"pod": booking.key, "node": booking.node, "slices": booking.slices}
        log.info("bound %s to %s", booking.key, where, extra={"decision": "bound", **fields})
        subject = Subject("Pod", booking.footprint.namespace, booking.name, booking.uid)
        self._outbox.post(Event(subject, "Scheduled", f"Bound to {where}", warning=False))

    def placed(self, uid: str) -> None:
        self.waits.pop(uid, None)

    def waiting(self, uid: str, wait: Wait) -> None:
        if uid in self._intake.pending:
            self.waits[uid] = wait
            self._outbox.put(Lane.CONDITIONS, uid, functools.partial(self._write, uid))
            self._log(uid, wait)

    def pod_seen(self, uid: str, wait: Wait | None) -> None:
        if wait := wait or self.waits.get(uid):
            self.waiting(uid, wait)

    def pod_stopped_waiting(self, uid: str) -> None:
        for by_pod in self.waits, self._announced, self._written_over:
            by_pod.pop(uid, None)
        self._outbox.cancel(Lane.CONDITIONS, uid)

    def warn(self, event: Event) -> None:
        log.warning("%s %s: %s", event.subject.kind, event.subject.key, event.message)
        self._outbox.post(event)

    def _log(self, uid: str, wait: Wait) -> None:
        """One line and one event for each new kind of reason."""
        if wait.is_like(self._announced.get(uid)):
            return
        self._announced[uid] = wait
        pending = self._intake.pending[uid]
        fields = {"decision": "waiting", "pod": pending.subject.key, "reason": wait.code.value}
        log.info("waiting %s: %s", pending.subject.key, wait.text, extra=fields)
        if pending.condition != _condition(wait):  # Else an earlier leader has said it.
            failed = wait.code is not Code.PROVISIONING
            reason = "FailedScheduling" if failed else wait.code.value
            self._outbox.post(Event(pending.subject, reason, wait.text, warning=failed))

    async def _write(self, uid: str) -> None:
        if not self._is_behind(uid):
            return
        await self._outbox.turn()
        if not self._is_behind(uid):
            return
        pending, condition = self._intake.pending[uid], _condition(self.waits[uid])
        fields = {"type": condition.type, "status": condition.status, "reason": condition.reason}
        fields["message"] = condition.message
        if not pending.condition:
            fields["lastTransitionTime"] = events.now()
        # With the version, this write cannot land on a pod that was bound in the meantime.
        # When it conflicts, the watch brings the newer pod, and we come back here.
        patch: dict[str, dict[str, object]] = {
            "metadata": {"resourceVersion": pending.version},
            "status": {"conditions": [fields]},
        }
        if self._has_stale_hold(uid):
            patch["metadata"]["annotations"] = {names.HOLD: None}
            patch["status"]["nominatedNodeName"] = None
        path = paths.pod(pending.subject.namespace, pending.subject.name)
        await self._outbox.kube.patch(f"{path}/status", patch, "strategic-merge")
        if uid in self._intake.pending:
            self._written_over[uid] = pending.version

    def _is_behind(self, uid: str) -> bool:
        pending, wait = self._intake.pending.get(uid), self.waits.get(uid)
        return bool(
            pending
            and wait
            and (pending.condition != _condition(wait) or self._has_stale_hold(uid))
            and pending.version != self._written_over.get(uid)
        )

    def _has_stale_hold(self, uid: str) -> bool:
        return (
            self._intake.pending[uid].nominated and uid not in self._intake.planner.ledger.bookings
        )


def _condition(wait: Wait) -> Condition:
    # An autoscaler adds a node for an Unschedulable pod, and this one has its node.
    reason = "Provisioning" if wait.code is Code.PROVISIONING else "Unschedulable"
    return Condition("PodScheduled", "False", reason, wait.text)
