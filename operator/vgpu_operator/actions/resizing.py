"""Writes resizes onto their pods, and the answers to them."""

import asyncio
import functools
import logging

import msgspec

from vgpu_api import names, resizes, slices
from vgpu_api.client import events, paths
from vgpu_api.client.events import Event, Subject
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s.pods import Pod
from vgpu_api.resizes import Answer, Stage
from vgpu_operator.core.decisions import Resize, ResizeAnswered
from vgpu_operator.watch.resized_pods import ResizedPod, ResizedPods
from vgpu_operator.writing.intents import Intent, Intents
from vgpu_operator.writing.outbox import Lane, Outbox
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)


class Resizer:
    """Carries out the planner's decisions about resizes, for one term as leader."""

    def __init__(self, writer: Writer, intents: Intents, outbox: Outbox, pods: ResizedPods) -> None:
        self.left_loose_ends = False
        """Whether it was stopped with a write still on its way."""
        self._writer = writer.share()
        self._intents = intents
        self._outbox = outbox
        self._pods = pods.by_uid
        self._tasks: set[asyncio.Task[None]] = set()

    def resize(self, decision: Resize) -> None:
        if pod := self._current(decision):
            task = asyncio.create_task(self._write(pod, decision))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def answer(self, decision: ResizeAnswered) -> None:
        key = resizes.CONDITION, decision.uid
        if pod := self._lacking(decision):
            job = functools.partial(self._tell, pod.source, decision)
            self._outbox.put(Lane.CONDITIONS, key, job)
        else:
            self._outbox.cancel(Lane.CONDITIONS, key)

    def stop(self) -> None:
        for task in self._tasks:
            self.left_loose_ends = True
            task.cancel()

    def _current(self, decision: Resize) -> ResizedPod | None:
        pod = self._pods.get(decision.after.uid)
        return pod if pod and pod.wish.version == decision.version else None

    def _lacking(self, decision: ResizeAnswered) -> ResizedPod | None:
        pod = self._pods.get(decision.uid)
        return pod if pod and resizes.answer_of(pod.source) != decision.answer else None

    async def _write(self, pod: ResizedPod, decision: Resize) -> None:
        """Goes on until it lands or the pod changes, since only then is a growth's fate known."""
        after, subject = decision.after, Subject.of("Pod", pod.source)
        noted = {names.RESIZE_RECORD: msgspec.json.encode(decision.record).decode()}
        # Where a pod has claims, the annotation and the ledger do not list the same names.
        before = pod.assignment.containers
        if before != (held := {name: after.slices.get(name, before[name]) for name in before}):
            assignment = msgspec.structs.replace(
                pod.assignment, containers=held, charge=after.charge
            )
            noted[names.SLICES] = slices.encode(assignment)
        patch = {"metadata": {"resourceVersion": decision.version, "annotations": noted}}
        complaints = set[str]()

        def goes_on(error: KubeError) -> bool:
            if not (error.retryable or error.is_outdated or str(error) in complaints):
                complaints.add(str(error))
                self._outbox.warn(Event(subject, "ResizeFailed", f"{error}; trying again"))
            return not error.is_outdated

        async with self._intents.declared(Intent(pods=[after.key])):
            try:
                written = await self._writer.send(
                    lambda: self._writer.kube.patch(_status_of(pod.source), patch),
                    wanted=lambda: self._current(decision) is not None,
                    retry_if=goes_on,
                )
            except KubeError:
                return  # The watch brings the newer pod, and the planner decides again.
        if written is not None and names.SLICES in noted:
            where = slices.describe(after.slices)
            fields = {"pod": after.key, "node": after.node, "slices": after.slices}
            log.info("resized %s to %s", after.key, where, extra={"decision": "resized", **fields})
            self._outbox.post(Event(subject, "Resized", f"Resized to {where}", warning=False))

    async def _tell(self, source: Pod, decision: ResizeAnswered) -> None:
        """Sets the condition. It names the pod's version, so it cannot replace a newer answer."""
        await self._outbox.permit()
        patch = {
            "metadata": {"resourceVersion": source.metadata.resource_version},
            "status": {"conditions": [_condition(decision.answer)]},
        }
        await self._outbox.kube.patch(_status_of(source), patch, "strategic-merge")
        if (answer := decision.answer) and _is_new_obstacle(answer, resizes.answer_of(source)):
            self._outbox.post(Event(Subject.of("Pod", source), "NotResized", answer.message))


def _is_new_obstacle(answer: Answer, before: Answer | None) -> bool:
    """Such an answer needs an event, since `kubectl describe` shows no condition's message."""
    if answer.reason in (Stage.RESIZED, Stage.IN_PROGRESS):
        return False
    return before is None or (before.reason, before.about) != (answer.reason, answer.about)


def _status_of(pod: Pod) -> str:
    return f"{paths.pod(pod.metadata.namespace, pod.metadata.name)}/status"


def _condition(answer: Answer | None) -> dict[str, str]:
    if answer is None:
        return {"type": resizes.CONDITION, "$patch": "delete"}
    status = str(answer.reason == Stage.RESIZED)
    return {
        "type": resizes.CONDITION,
        "status": status,
        "lastTransitionTime": events.now(),
        **answer._asdict(),
    }
