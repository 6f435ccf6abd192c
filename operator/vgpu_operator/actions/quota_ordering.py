"""Carries out the order in which incomplete gangs get their namespace's ResourceQuotas."""

import asyncio
import functools
import logging
import secrets
import time
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping
from typing import Any

from vgpu_api import names, quota_marks
from vgpu_api.client import paths
from vgpu_api.client.events import Event, Subject
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s.objects import Owner
from vgpu_api.k8s.policies import ResourceQuota
from vgpu_operator import metrics
from vgpu_operator.actions import evicting
from vgpu_operator.core.model.reasons import Rule
from vgpu_operator.core.quota_order.arbiter import Arbiter, Ruling
from vgpu_operator.core.quota_order.contenders import Consumer
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

_Write = Coroutine[Any, Any, None]

REVIEW_EVERY_S = 0.5

_PAUSE_PER_SECOND = 50
_WAKEABLE = {
    ("batch/v1", "Job"): "jobs",
    ("apps/v1", "ReplicaSet"): "replicasets",
    ("apps/v1", "StatefulSet"): "statefulsets",
}


class QuotaOrdering:
    """Reviews the namespaces that have a quota and an incomplete gang, for one term as leader.

    A write that fails is not sent again. The next review asks for it anew, if it is still wanted.
    """

    def __init__(
        self, writer: Writer, handlers: EventHandlers, post: Callable[[Event], object]
    ) -> None:
        self._writer = writer.share()
        self._planner = handlers.planner
        self._pods = handlers.gang_pods
        self._post = post
        self._arbiters: dict[str, Arbiter] = {}
        self._writing: dict[str, asyncio.Task[None]] = {}
        """By namespace, so that one whose writes hang holds up no other."""
        self._notes: Mapping[str, str] | None = None
        self._complained_of: set[str] = set()

    async def run(self) -> None:
        try:
            while True:
                began = time.thread_time()
                self._review()
                pause_s = _PAUSE_PER_SECOND * (time.thread_time() - began)
                await asyncio.sleep(max(REVIEW_EVERY_S, pause_s))
        finally:
            for writes in self._writing.values():
                writes.cancel()

    def _review(self) -> None:
        now, notes = asyncio.get_running_loop().time(), dict[str, str]()
        for namespace in [name for name, writes in self._writing.items() if writes.done()]:
            self._writing.pop(namespace).result()
        for namespace, contest in self._pods.contests({*self._arbiters, *self._pods.marked}):
            arbiter = self._arbiters.setdefault(namespace, Arbiter())
            try:
                ruling = arbiter.review(*contest, now)
            except Exception:  # One odd namespace must not stop the others.
                log.exception("cannot order the gangs of %s for its quota", namespace)
                ruling = Ruling({}, {})
            notes |= ruling.notes
            if namespace not in self._writing and (writes := self._writes(namespace, ruling)):
                self._writing[namespace] = asyncio.create_task(self._send(namespace, writes))
            if arbiter.is_idle:
                del self._arbiters[namespace]
                self._complained_of.discard(namespace)
        if notes != self._notes:
            self._notes = notes
            self._planner.set_gang_notes(notes)

    def _writes(self, namespace: str, ruling: Ruling) -> list[_Write]:
        writes = [
            self._mark(quota, marks)
            for quota in self._pods.quotas.get(namespace, ())
            if (marks := quota_marks.encode(ruling.marks.get(quota.metadata.name, ())))
            != quota.metadata.annotations.get(names.QUOTA_ORDER)
        ]
        # A victim's controller makes it again at once, so the webhooks must know the marks first.
        is_known = not writes or namespace in self._complained_of
        if is_known and (ruling.victims or ruling.woken):
            self._arbiters[namespace].carried_out(ruling)
            if woken := ruling.woken:
                writes += self._wakes(namespace, woken.fullest.gang, woken.controllers)
            writes += map(self._evict, ruling.victims)
        return writes

    async def _mark(self, quota: ResourceQuota, marks: str | None) -> None:
        metadata = quota.metadata
        path = f"{paths.NAMESPACES}/{metadata.namespace}/resourcequotas/{metadata.name}"
        await self._annotate(path, metadata.uid, names.QUOTA_ORDER, marks)

    def _wakes(self, namespace: str, gang: str, owners: Collection[Owner]) -> Iterator[_Write]:
        """Annotates a pod of each controller to wake it, or else the controller, if we may."""
        pods = {pod.controller: pod.source.metadata for pod in self._pods.of_gang(namespace, gang)}
        for owner in owners:
            if pod := pods.get(owner):
                path, uid = paths.pod(namespace, pod.name), pod.uid
            elif plural := _WAKEABLE.get((owner.api_version, owner.kind)):
                path = f"/apis/{owner.api_version}/namespaces/{namespace}/{plural}/{owner.name}"
                uid = owner.uid
            else:
                continue
            yield self._annotate(path, uid, names.WOKEN, secrets.token_hex(4))

    async def _annotate(self, path: str, uid: str, key: str, value: str | None) -> None:
        patch = {"metadata": {"uid": uid, "annotations": {key: value}}}
        write = functools.partial(self._writer.kube.patch, f"{path}/status", patch)
        await self._writer.send(write, retry_if=lambda error: False)

    async def _evict(self, victim: Consumer) -> None:
        if (pod := self._pods.by_uid.get(victim.uid)) is None:
            return
        subject = Subject.of("Pod", pod.source)
        if await self._writer.send(
            functools.partial(evicting.evict_waiting, self._writer, subject),
            wanted=lambda: self._planner.view.state_of(victim.uid) is None,
            retry_if=lambda error: False,
        ):
            metrics.EVICTIONS.labels(Rule.QUOTA_ORDER).inc()
            why = "its gang cannot start yet, and it used up a ResourceQuota that others can use"
            fields = {"decision": "evicted", "pod": subject.key}
            log.info("evicted %s: %s", subject.key, why, extra=fields)
            self._post(Event(subject, "Evicted", f"Evicted while waiting, because {why}."))

    async def _send(self, namespace: str, writes: list[_Write]) -> None:
        await asyncio.gather(*(self._or_complain(namespace, each) for each in writes))

    async def _or_complain(self, namespace: str, write: _Write) -> None:
        try:
            await write
        except KubeError as error:
            if not (error.is_outdated or error.retryable or namespace in self._complained_of):
                self._complained_of.add(namespace)
                log.warning("cannot order the gangs of %s for its quota: %s", namespace, error)
