"""Writes and lifts the provisional marks, by which a leader knows a gang that was cut short."""

import logging
from collections.abc import Callable

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

ON_BINDING = "binding"

_POINTER = "/metadata/annotations/" + names.PROVISIONAL.replace("/", "~1")
_TEST_FAILED = 422


async def write(writer: Writer, member: Allocation, mark: str, wanted: Callable[[], bool]) -> None:
    metadata = {"uid": member.uid, "annotations": {names.PROVISIONAL: mark}}
    await _patch(writer, member, {"metadata": metadata}, "merge", wanted)


async def lift(writer: Writer, member: Allocation, wanted: Callable[[], bool]) -> None:
    """The write is refused where the pod has been marked anew, so it can safely arrive late."""
    steps = [
        {"op": "test", "path": "/metadata/uid", "value": member.uid},
        {"op": "test", "path": _POINTER, "value": member.mark},
        {"op": "remove", "path": _POINTER},
    ]
    await _patch(writer, member, steps, "json", wanted)


async def _patch(
    writer: Writer, member: Allocation, body: object, style: str, wanted: Callable[[], bool]
) -> None:
    path = f"{paths.pod(member.namespace, member.name)}/status"
    try:
        await writer.send(lambda: writer.kube.patch(path, body, style), wanted=wanted)
    except KubeError as error:
        if not error.is_outdated and error.status != _TEST_FAILED:
            log.warning("cannot change the mark of %s: %s", member.key, error)
