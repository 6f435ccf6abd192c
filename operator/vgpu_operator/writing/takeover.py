"""Voids the Bindings, allocations and resizes that a deposed leader may still have on their way.

No Lease can stop a request that has left, or a process that froze just before sending it. But
each names the version of its pod or its claim, so any write to that has it refused.
"""

import asyncio
import functools
import itertools
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import Failure, KubeError, retry_forever
from vgpu_api.k8s.objects import Body
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.resource_claims import claim_names
from vgpu_operator.writing import claim_patches
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

_Patch = Callable[[str, Body], Awaitable[object]]

_WORKERS = 32
_TRIES_AFTER_SERVER_ERRORS = 8


async def void_bindings(writer: Writer, *, fields: str, schedulers: Collection[str]) -> None:
    """`fields` selects the waiting pods. Those that get bound meanwhile are in the next listing."""
    waiting = await retry_forever(
        lambda: writer.kube.list(paths.PODS, Pod, {"fieldSelector": fields}), "list pending pods"
    )
    ours = [pod for pod in waiting if pod.spec.scheduler_name in schedulers]
    await void_writes(writer, ours)
    claims = ((pod.metadata.namespace, name) for pod in ours for name in claim_names(pod).values())
    named = {paths.resource_claim(home, name) for home, name in claims if name}
    await _touch_all(writer, functools.partial(claim_patches.send, writer.kube), named)


async def void_writes(writer: Writer, pods: Iterable[Pod]) -> None:
    own = (paths.pod(pod.metadata.namespace, pod.metadata.name) for pod in pods)
    await _touch_all(writer, writer.kube.patch, (f"{path}/status" for path in own))


async def _touch_all(writer: Writer, send: _Patch, objects: Iterable[str]) -> None:
    shared = iter(objects)

    async def touch_each() -> None:
        for path in shared:
            await _touch(writer, send, path)

    await asyncio.gather(*(touch_each() for _ in range(_WORKERS)))


async def _touch(writer: Writer, send: _Patch, path: str) -> None:
    # A write that changes nothing would leave the version as it is.
    patch = {"metadata": {"annotations": {names.TAKEOVER: secrets.token_hex(4)}}}
    server_errors = itertools.count(1)

    def is_worth_another_try(error: KubeError) -> bool:
        """A 500 may be an election in etcd. But one pod must not keep all the others waiting."""
        if error.failure is Failure.WEBHOOK_DOWN:
            return False
        if error.status == 500:
            return next(server_errors) < _TRIES_AFTER_SERVER_ERRORS
        return error.retryable

    try:
        await writer.send(lambda: send(path, patch), retry_if=is_worth_another_try)
    except KubeError as error:
        if error.failure is not Failure.NOT_FOUND:
            log.warning("cannot void earlier writes to %s: %s", path, error)
