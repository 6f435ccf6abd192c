"""Tells each pod's author what was decided: in the log, in its condition and in an event."""

import functools
import logging

from vgpu_api import names, slices
from vgpu_api.client import events, paths
from vgpu_api.client.events import Event, Subject
from vgpu_api.k8s.objects import Condition
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.reasons import Code, Diagnosis, Eviction
from vgpu_operator.status.idle_warnings import IdleWarnings
from vgpu_operator.watch.event_handlers import EventHandlers, Listener
from vgpu_operator.writing.outbox import Lane, Outbox

log = logging.getLogger(__name__)


class PodStatus(Listener):
    """Keeps the diagnosis of each pending pod, and writes it where the pod does not have it."""

    def __init__(self, handlers: EventHandlers, outbox: Outbox) -> None:
        self.diagnoses: dict[str, Diagnosis] = {}
        self.idle_warnings = IdleWarnings(outbox)
        self._handlers = handlers
        self._outbox = outbox
        self._announced: dict[str, Diagnosis] = {}
        self._written_over: dict[str, str] = {}

    def bound(self, allocation: Allocation) -> None:
        where = allocation.node
        if allocation.slices:
            where += f" with {slices.describe(allocation.slices)}"
        fields = {"pod": allocation.key, "node": allocation.node, "slices": allocation.slices}
        log.info("bound %s to %s", allocation.key, where, extra={"decision": "bound", **fields})
        subject = Subject("Pod", allocation.namespace, allocation.name, allocation.uid)
        self._outbox.post(Event(subject, "Scheduled", f"Bound to {where}", warning=False))
        if (topology := allocation.membership.topology) and topology.caveat:
            node = self._handlers.planner.view.node(allocation.node).node
            if node and topology.preferred and topology.preferred not in node.labels:
                self._outbox.post(Event(subject, "LevelTakenAsLabel", topology.caveat))

    def placed(self, uid: str) -> None:
        self.diagnoses.pop(uid, None)

    def waiting(self, uid: str, diagnosis: Diagnosis) -> None:
        if uid in self._handlers.pending:
            self.diagnoses[uid] = diagnosis
            self._outbox.put(Lane.CONDITIONS, uid, functools.partial(self._write, uid))
            self._log(uid, diagnosis)

    def pod_seen(self, uid: str, diagnosis: Diagnosis | None) -> None:
        if diagnosis := diagnosis or self.diagnoses.get(uid):
            self.waiting(uid, diagnosis)

    def pod_stopped_waiting(self, uid: str) -> None:
        for by_pod in self.diagnoses, self._announced, self._written_over:
            by_pod.pop(uid, None)
        self._outbox.cancel(Lane.CONDITIONS, uid)

    def warn(self, event: Event) -> None:
        self._outbox.warn(event)

    def post(self, event: Event) -> None:
        self._outbox.post(event)

    def _log(self, uid: str, diagnosis: Diagnosis) -> None:
        """Writes one line and one event for each new kind of reason."""
        if diagnosis.is_like(self._announced.get(uid)):
            return
        self._announced[uid] = diagnosis
        pending = self._handlers.pending[uid]
        fields = {"decision": "waiting", "pod": pending.subject.key, "reason": diagnosis.code.value}
        withheld = diagnosis.withheld and f" In other namespaces: {diagnosis.withheld}."
        log.info("waiting %s: %s%s", pending.subject.key, diagnosis.text, withheld, extra=fields)
        if pending.condition != self._condition(uid):  # Else an earlier leader has said it.
            self._outbox.post(event_of(pending.subject, diagnosis))

    async def _write(self, uid: str) -> None:
        if not self._is_behind(uid):
            return
        await self._outbox.permit()
        if not self._is_behind(uid):
            return
        pending, condition = self._handlers.pending[uid], self._condition(uid)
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
        annotations: dict[str, str | None] = {}
        if self._has_stale_hold(uid):
            annotations[names.HOLD] = patch["status"]["nominatedNodeName"] = None
        if self.diagnoses[uid].eviction is Eviction.REPLACES_IDLE:
            annotations[names.REPLACES_IDLE] = "true"
        if annotations:
            patch["metadata"]["annotations"] = annotations
        path = paths.pod(pending.subject.namespace, pending.subject.name)
        await self._outbox.kube.patch(f"{path}/status", patch, "strategic-merge")
        if uid in self._handlers.pending:
            self._written_over[uid] = pending.version

    def _is_behind(self, uid: str) -> bool:
        pending, diagnosis = self._handlers.pending.get(uid), self.diagnoses.get(uid)
        return bool(
            pending
            and diagnosis
            and (pending.condition != self._condition(uid) or self._has_stale_hold(uid))
            and pending.version != self._written_over.get(uid)
        )

    def _condition(self, uid: str) -> Condition:
        """An autoscaler adds a node for an Unschedulable pod. If we steer it, a stand-in asks."""
        pod, diagnosis = self._handlers.pending[uid].pod, self.diagnoses[uid]
        asks_itself = not (self._handlers.planner.autoscaling and pod and pod.shape.asks)
        reason = "Unschedulable" if diagnosis.lacks_a_node and asks_itself else diagnosis.code.value
        return Condition("PodScheduled", "False", reason, diagnosis.text)

    def _has_stale_hold(self, uid: str) -> bool:
        state = self._handlers.planner.view.state_of(uid)
        return self._handlers.pending[uid].nominated and state in (None, State.TRYING)


def event_of(pod: Subject, diagnosis: Diagnosis) -> Event:
    failed = diagnosis.code is not Code.PROVISIONING
    reason = "FailedScheduling" if failed else diagnosis.code.value
    return Event(pod, reason, diagnosis.text, warning=failed)
