"""Keeps the Job controller from counting an eviction as a failure.

It counts only pods that have its finalizer, and removes that itself before it deletes a surplus
pod. We do the same, and call such a pod untracked. The same write labels the pod, so that any
leader can find it and put the finalizer back if no eviction follows.
"""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.events import Subject
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import TIMEOUT_S, Kube
from vgpu_api.client.watching import BY_UID, Store
from vgpu_api.k8s.jobs import CONTROLLER_UID, TRACKING_FINALIZER, Job, JobPod
from vgpu_api.k8s.objects import Body
from vgpu_api.process import tasks
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

_EVICTION_S = TIMEOUT_S  # By then, an eviction that was on its way has landed or been given up.


async def read(kube: Kube, subject: Subject) -> JobPod | None:
    """Returns None where the pod has gone, even if another has its name."""
    pod = await kube.find(paths.pod(subject.namespace, subject.name), JobPod)
    return pod if pod and pod.metadata.uid == subject.uid else None


def is_untracked(pod: JobPod) -> bool:
    """The label holds the UID, so that it means nothing on a copy of the pod."""
    return pod.metadata.labels.get(names.UNTRACKED) == pod.metadata.uid


async def job_to_spare(kube: Kube, pod: JobPod) -> Job | None:
    """Returns the pod's Job, unless it would not count the eviction or has a rule for that."""
    is_running = not (pod.finished or pod.metadata.deletion_timestamp)
    is_tracked = is_running and TRACKING_FINALIZER in pod.metadata.finalizers
    if pod.job is None or not (is_tracked or is_untracked(pod)):
        return None
    job = await kube.find(paths.job(pod.metadata.namespace, pod.job.name), Job)
    if job is None or job.metadata.uid != pod.job.uid or job.has_rule_for_disruptions:
        return None
    return job


async def untrack(writer: Writer, pod: JobPod, *, if_unchanged: bool = True) -> JobPod:
    """Removes the finalizer, and returns the pod as it is then."""
    change = {
        "$deleteFromPrimitiveList/finalizers": [TRACKING_FINALIZER],
        "labels": {names.UNTRACKED: pod.metadata.uid},
    }
    return await _patch(writer, pod, change, if_unchanged=if_unchanged)


async def track_again(writer: Writer, subject: Subject) -> None:
    """Undoes `untrack` for a pod that still runs, or that has succeeded and must be counted."""
    pod = await read(writer.kube, subject)
    if pod and _lacks_finalizer(pod):
        change = {"finalizers": [TRACKING_FINALIZER], "labels": {names.UNTRACKED: None}}
        await _patch(writer, pod, change, if_unchanged=True)


async def disown(writer: Writer, pod: JobPod) -> None:
    """Takes an evicted pod out of its Job. A FailJob rule judges even untracked pods."""
    await _patch(writer, pod, {"labels": {CONTROLLER_UID: None}}, if_unchanged=False)


def _lacks_finalizer(pod: JobPod) -> bool:
    """Whether to put it back. Not on a failed pod, which a peer's eviction may have crashed."""
    is_over = pod.metadata.deletion_timestamp or pod.status.phase == "Failed"
    return is_untracked(pod) and pod.job is not None and not is_over


async def _patch(writer: Writer, pod: JobPod, change: Body, *, if_unchanged: bool) -> JobPod:
    """Goes through `status`, so that we need no right to change the spec of any pod."""
    version = {"resourceVersion": pod.metadata.resource_version} if if_unchanged else {}
    path = f"{paths.pod(pod.metadata.namespace, pod.metadata.name)}/status"
    patch = {"metadata": {"uid": pod.metadata.uid, **version, **change}}
    await writer.permit()
    return msgspec.json.decode(await writer.kube.patch(path, patch, "strategic-merge"), type=JobPod)


class FinalizerRepair:
    """Gives the finalizer back to pods that a crash, an outage or a dropped plan left untracked."""

    def __init__(self, writer: Writer, is_victim: Callable[[str], bool]) -> None:
        """`is_victim` says by UID whether this leader is still about to evict a pod."""
        self._writer = writer
        self._is_victim = is_victim
        self._changed = asyncio.Event()
        self._pods = Store(
            writer.kube,
            paths.PODS,
            JobPod,
            labels=names.UNTRACKED,
            key=BY_UID,
            notify=self._changed.set,
        )

    async def run(self) -> None:
        await tasks.race(self._pods.run(), self._repair())

    async def _repair(self) -> None:
        while True:
            suspects = [uid for uid, pod in self._pods.items.items() if _lacks_finalizer(pod)]
            if not suspects:
                await tasks.wait_for(self._changed, None)
                continue
            await asyncio.sleep(_EVICTION_S)
            for uid in suspects:
                pod = self._pods.items.get(uid)
                if pod and _lacks_finalizer(pod) and not self._is_victim(uid):
                    await self._track_again(pod)

    async def _track_again(self, pod: JobPod) -> None:
        try:
            await track_again(self._writer, Subject.of("Pod", pod))
        except KubeError as error:
            if not error.is_outdated:
                log.warning("cannot give %s its Job's finalizer back yet: %s", pod.key, error)
