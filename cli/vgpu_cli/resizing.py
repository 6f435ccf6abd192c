"""Asks for another size of a running container, and waits for the answer."""

import asyncio
import contextlib
import enum
import functools
import urllib.parse
from collections.abc import Callable

import msgspec

from vgpu_api import names, resizes, slices
from vgpu_api.client import failures, paths
from vgpu_api.client.failures import Failure
from vgpu_api.client.kube import Kube
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.resizes import Sizes, Stage
from vgpu_operator.core.model.reasons import Code

_LOOK_EVERY_S = 0.25
_REFUSALS = Code.INVALID, Code.NEVER_FITS


class Outcome(enum.IntEnum):
    """How a resize stands. It is the command's exit code."""

    GRANTED = 0
    REFUSED = 1
    WAITING = 3


async def resize(
    kube: Kube,
    namespace: str,
    name: str,
    container: str | None,
    memory: str,
    *,
    say: Callable[[str], object],
    wait: bool = False,
    timeout_s: float | None = None,
) -> Outcome:
    """With `wait`, a reason to wait is no answer. Each new answer is said."""
    path = paths.pod(*(urllib.parse.quote(part, safe="") for part in (namespace, name)))
    ask = functools.partial(_ask, kube, path, container, memory)
    pod, sizes = await failures.retry(ask, lambda error: error.failure is Failure.CONFLICT)
    said = None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while True:
                answer = resizes.answer_of(pod)
                if answer and answer.is_to(sizes) and not _is_stale(answer.reason, pod, sizes):
                    if answer != said:
                        say(f"{pod.key}: {(said := answer).message}")
                    outcome = _outcome_of(answer.reason, pod, sizes)
                    if outcome is not Outcome.WAITING:
                        return outcome
                    if not wait and answer.reason != Stage.IN_PROGRESS:
                        break
                await asyncio.sleep(_LOOK_EVERY_S)
                pod = await _read_again(kube, path, pod, sizes)
    if said is None:
        say(f"{pod.key}: The operator has not answered; see vgpu doctor.")
    say(f"The request stands. Follow it with: vgpu explain {pod.key}")
    return Outcome.WAITING


async def _ask(kube: Kube, path: str, container: str | None, memory: str) -> tuple[Pod, Sizes]:
    if (pod := await kube.find(path, Pod)) is None:
        raise InvalidError("there is no such pod; check its name, and choose its namespace with -n")
    if pod.finished or pod.metadata.deletion_timestamp or not slices.of_pod(pod):
        raise InvalidError(f"pod {pod.key} is not running on a slice; see vgpu explain {pod.key}")
    able = resizes.resizable(pod)
    if container is None and len(able) > 1:
        raise InvalidError(f"pod {pod.key} has several slices; choose -c {' or -c '.join(able)}")
    name = container or next(iter(able), pod.spec.containers[0].name)
    sizes = {**_standing(pod), name: resizes.size_for(pod, name, memory)}
    noted = {names.RESIZE: resizes.encode(sizes)}
    metadata = {"resourceVersion": pod.metadata.resource_version, "annotations": noted}
    return msgspec.json.decode(await kube.patch(path, {"metadata": metadata}), type=Pod), sizes


def _standing(pod: Pod) -> Sizes:
    """What the pod asks already, less what was refused and would have the new size refused too."""
    try:
        sizes, answer = resizes.wanted_by(pod), resizes.answer_of(pod)
    except InvalidError:
        return {}
    is_refused = answer and answer.is_to(sizes) and answer.reason in _REFUSALS
    return resizes.record_of(pod).shrinking if is_refused else sizes


async def _read_again(kube: Kube, path: str, before: Pod, sizes: Sizes) -> Pod:
    pod = await failures.retry(lambda: kube.find(path, Pod))
    if pod is None or pod.metadata.uid != before.metadata.uid or pod.finished:
        raise InvalidError(f"pod {before.key} has ended")
    if resizes.wanted_by(pod) != sizes:
        raise InvalidError(f"somebody has changed {names.RESIZE} meanwhile; ask again")
    return pod


def _is_booked(pod: Pod, sizes: Sizes) -> bool:
    held = slices.of_pod(pod)
    exact = all(each.memory_mib == sizes[name] for name in sizes for each in held.get(name, ()))
    return exact and not resizes.record_of(pod).shrinking


def _is_stale(reason: str, pod: Pod, sizes: Sizes) -> bool:
    """The same sizes may have been asked for before, and others since."""
    return reason == Stage.RESIZED and not _is_booked(pod, sizes)


def _outcome_of(reason: str, pod: Pod, sizes: Sizes) -> Outcome:
    if reason in _REFUSALS:
        return Outcome.REFUSED
    is_granted = reason in (Stage.RESIZED, Stage.OLD_AGENT) and _is_booked(pod, sizes)
    return Outcome.GRANTED if is_granted else Outcome.WAITING
