"""Evicts a pod through the Eviction API, at no cost to the retries of its Job."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator

from vgpu_api.client import paths
from vgpu_api.client.events import Subject
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.jobs import TRACKING_FINALIZER
from vgpu_operator.actions import job_tracking
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

Permit = Callable[[], Awaitable[None]]

_TRIES_IF_UNCHANGED = 2


async def _at_once() -> None:
    pass


async def evict(
    kube: Kube,
    pod: Subject,
    *,
    dry_run: bool = False,
    to_blame: bool = False,
    permit: Permit = _at_once,
    wanted: Callable[[], bool] = lambda: True,
) -> bool:
    """Returns False where the pod has gone or finished. Raises KubeError where it may not go.

    A Job counts the eviction as a failure only where the pod is `to_blame`. Sparing it takes
    several requests, so `permit` is awaited before each write, and `wanted` asked before the last.
    """
    if dry_run:
        return await _request(kube, pod, dry_run=True)
    writer = Writer(kube, permit)
    if to_blame:
        await permit()
        return await _request(kube, pod)
    for _ in range(_TRIES_IF_UNCHANGED):
        try:
            return await _evict_untracked(writer, pod, wanted, if_unchanged=True)
        except KubeError as error:
            if error.failure is not Failure.CONFLICT:
                raise
    # A pod must not escape by changing all the time.
    return await _evict_untracked(writer, pod, wanted, if_unchanged=False)


async def evict_waiting(writer: Writer, subject: Subject) -> bool:
    """Evicts a pod only if it has no node. Having never run, it is spared every rule of its Job."""
    pod = await job_tracking.read(writer.kube, subject)
    if pod is None or pod.spec.node_name:
        return False
    if TRACKING_FINALIZER in pod.metadata.finalizers:
        pod = await job_tracking.untrack(writer, pod)
    await writer.permit()
    # If this fails, FinalizerRepair gives the finalizer back.
    return await _request(writer.kube, subject, version=pod.metadata.resource_version)


async def prepare(kube: Kube, pod: Subject, *, permit: Permit = _at_once) -> None:
    """Call this for all of a gang before evicting any, since one's end can crash the others."""
    try:
        current = await job_tracking.read(kube, pod)
        if current and await job_tracking.job_to_spare(kube, current):
            await job_tracking.untrack(Writer(kube, permit), current)
    except KubeError as error:
        # Overload passes. Anything else is left to `evict`, so that it delays no other pod.
        if error.failure is Failure.BUSY:
            raise


async def _evict_untracked(
    writer: Writer, subject: Subject, wanted: Callable[[], bool], *, if_unchanged: bool
) -> bool:
    """With `if_unchanged`, the eviction names the version that lost its finalizer.

    So it is refused if the pod has succeeded since, or has got its finalizer back.
    """
    kube, job, version = writer.kube, None, ""
    if (pod := await job_tracking.read(kube, subject)) is None:
        return False
    if pod.finished:
        await job_tracking.track_again(writer, subject)
        return False
    with _unless_refused(subject):
        job = await job_tracking.job_to_spare(kube, pod)
    try:
        if job and not job_tracking.is_untracked(pod):
            await _request(kube, subject, dry_run=True)  # A pod that may not go stays untouched.
            with _unless_refused(subject):
                pod = await job_tracking.untrack(writer, pod, if_unchanged=if_unchanged)
        if if_unchanged and job_tracking.is_untracked(pod):
            version = pod.metadata.resource_version
        await writer.permit()
        if not wanted():
            raise KubeError(412, "the eviction is no longer needed")
        evicted = await _request(kube, subject, version=version)
    except KubeError as error:
        if job and not (version and error.failure is Failure.CONFLICT):
            with contextlib.suppress(KubeError):  # FinalizerRepair then does it.
                await job_tracking.track_again(writer, subject)
        raise
    if evicted and job and job.fails_if_a_pod_is_killed:
        with _unless_refused(subject):
            await job_tracking.disown(writer, pod)
    return evicted


@contextlib.contextmanager
def _unless_refused(pod: Subject) -> Iterator[None]:
    """Lets the eviction go ahead where we may not spare the Job, since a guarantee comes first."""
    try:
        yield
    except KubeError as error:
        if error.failure in (Failure.REFUSED, Failure.WEBHOOK_DOWN):
            log.warning("the Job of %s may count its eviction as a failure: %s", pod.key, error)
        elif error.failure is not Failure.NOT_FOUND:
            raise


async def _request(kube: Kube, pod: Subject, *, dry_run: bool = False, version: str = "") -> bool:
    preconditions = {"uid": pod.uid} | ({"resourceVersion": version} if version else {})
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": preconditions, "dryRun": ["All"] if dry_run else []},
    }
    try:
        await kube.post(f"{paths.pod(pod.namespace, pod.name)}/eviction", eviction)
    except KubeError as error:
        # A conflict is another pod of the same name, or a pod or budget that changed meanwhile.
        if error.failure is Failure.NOT_FOUND or (
            error.failure is Failure.CONFLICT and "UID" in str(error)
        ):
            return False
        raise
    return True
