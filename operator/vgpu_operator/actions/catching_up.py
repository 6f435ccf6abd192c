"""Brings a new leader's view of the pods up to date, since its watches may lag."""

import logging
import secrets

import msgspec

from vgpu_api import names
from vgpu_api.client import listing, paths
from vgpu_api.client.failures import KubeError, retry_forever
from vgpu_api.client.watching import Watch
from vgpu_api.k8s.objects import Object
from vgpu_api.k8s.pods import Pod
from vgpu_operator.core.model.allocations import Owner, State
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

_LONGEST_LAG_S = 3


async def catch_up(writer: Writer, handlers: EventHandlers, bound_pods: Watch[Pod]) -> None:
    """Returns once the planner knows every pod that was bound before this call.

    In a large cluster a listing takes many seconds. So we annotate one bound pod of ours, and wait
    until the watch reports that: it has then reported all that came before.
    """
    version = await retry_forever(lambda: listing.version_if_large(writer.kube), "count the pods")
    if version != listing.NEWEST:
        if marked := await _mark(writer, _a_bound_pod(handlers)):
            if await bound_pods.reaches(marked, within_s=_LONGEST_LAG_S):
                return
        else:  # This write at least shows the API server's cache that it is up to date.
            marked = await _mark(writer, _a_pending_pod(handlers))
        version = marked or version
    await bound_pods.relist(version).wait()


async def list_waiting(writer: Writer, handlers: EventHandlers, fields: str) -> list[Pod]:
    """Returns every pod of ours that came before this call, and that still waits."""

    async def read() -> list[Pod]:
        if (version := await listing.version_if_large(writer.kube)) != listing.NEWEST:
            version = await _mark(writer, _a_bound_pod(handlers) or _a_pending_pod(handlers))
        pages = listing.pages(writer.kube, paths.PODS, Pod, {"fieldSelector": fields}, version)
        return [pod async for page in pages for pod in page.items or ()]

    waiting = await retry_forever(read, "list pending pods")
    return [pod for pod in waiting if pod.spec.scheduler_name in handlers.schedulers]


def _a_bound_pod(handlers: EventHandlers) -> str:
    placed = handlers.planner.view.allocations.values()
    ours = (each for each in placed if each.owner is Owner.POD and each.state is State.BOUND)
    return next((paths.pod(each.namespace, each.name) for each in ours), "")


def _a_pending_pod(handlers: EventHandlers) -> str:
    subjects = (each.subject for each in handlers.pending.values())
    return next((paths.pod(each.namespace, each.name) for each in subjects), "")


async def _mark(writer: Writer, pod: str) -> str:
    """Returns the version that the write has made, or else nothing."""
    if not pod:
        return ""
    mark = {names.TAKEOVER: secrets.token_hex(4)}
    await writer.permit()
    try:
        answer = await writer.kube.patch(f"{pod}/status", {"metadata": {"annotations": mark}})
    except KubeError as error:
        log.debug("cannot annotate %s: %s", pod, error)
        return ""
    written = msgspec.json.decode(answer, type=Object).metadata
    # A webhook may have removed it, and a write that changes nothing leaves the old version.
    return written.resource_version if mark.items() <= written.annotations.items() else ""
