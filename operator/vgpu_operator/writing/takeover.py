"""Voids the Bindings, allocations and resizes that a deposed leader may still have on their way.

No Lease can stop a request that has left, or a process that froze just before sending it. But
each names the version of its pod or its claim, so any write to that has it refused.
"""

import asyncio
import functools
import itertools
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterable

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.k8s import timestamp
from vgpu_api.k8s.objects import Body
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.resource_claims import claim_names
from vgpu_operator.writing import claim_patches
from vgpu_operator.writing.intents import Record
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

_Patch = Callable[[str, Body], Awaitable[object]]

_WORKERS = 32
_TRIES_AFTER_SERVER_ERRORS = 8


async def void(
    writer: Writer, record: Record | None, waiting: Callable[[], Awaitable[Iterable[Pod]]]
) -> None:
    """With no record, it voids the writes to all the waiting pods and their claims."""
    pods, claims = (set(record.pods), set(record.claims)) if record else (set(), set())
    if record is None or record.created_before:
        for pod in await waiting():
            if _is_covered(pod, record):
                pods.add(pod.key)
                named = filter(None, claim_names(pod).values())
                claims.update(f"{pod.metadata.namespace}/{name}" for name in named)
    await void_pods(writer, pods)
    await touch_claims(writer, claims)


async def touch_claims(writer: Writer, keys: Iterable[str]) -> None:
    claim_paths = (paths.resource_claim(*_split(key)) for key in keys)
    await _touch_all(writer, functools.partial(claim_patches.send, writer.kube), claim_paths)


async def void_pods(writer: Writer, keys: Iterable[str]) -> None:
    statuses = (f"{paths.pod(*_split(key))}/status" for key in keys)
    await _touch_all(writer, writer.kube.patch, statuses)


def _is_covered(pod: Pod, record: Record | None) -> bool:
    created = pod.metadata.creation_timestamp or ""
    return record is None or created < timestamp.text(record.created_before)


def _split(key: str) -> tuple[str, str]:
    namespace, _, name = key.partition("/")
    return namespace, name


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
            log.warning("cannot annotate %s: %s", path, error)
