"""The annotation `vgpu.io/asked`: what a pod said before it was translated."""

import functools
from typing import Literal

import msgspec

from vgpu_api import names
from vgpu_api.k8s.objects import Quantities
from vgpu_api.k8s.pods import Pod

_LONGEST_CACHED = 4096


class Record(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """What a translated pod's author wrote for another project."""

    v: Literal[1]
    dialects: list[str]
    scheduler_name: str
    containers: dict[str, Quantities]
    annotations: dict[str, str]
    first_container: str = ""  # The author's, where annotations hold the request.
    defaults: dict[str, list[str]] = {}  # By container, the resources that gave way to its own.


def encode(record: Record) -> str:
    return msgspec.json.encode(record).decode()


def of_pod(pod: Pod) -> Record | None:
    """Returns None for a pod that was not translated, or whose record cannot be read."""
    text = pod.metadata.annotations.get(names.ASKED)
    return _decode(text) if text else None


def foreign_resources(pod: Pod) -> tuple[str, ...]:
    """Returns the other projects' resources that a translated pod still has beside ours.

    A kubelet ignores them as long as its Node does not list them.
    """
    if not (text := pod.metadata.annotations.get(names.ASKED)):
        return ()
    recorded, _ = _summary(text)
    named = (name for each in pod.spec.all_containers for name in each.requests)
    return tuple(sorted(recorded.intersection(named)))


def scheduler_of(pod: Pod) -> str:
    """Returns the scheduler that a translated pod's author named, or else nothing."""
    text = pod.metadata.annotations.get(names.ASKED)
    return _summary(text)[1] if text else ""


def _decode(text: str) -> Record | None:
    try:
        return msgspec.json.decode(text, type=Record)
    except (ValueError, RecursionError):
        return None


def _summary(text: str) -> tuple[frozenset[str], str]:
    """Returns the foreign resources and the scheduler."""
    return _cached_summary(text) if len(text) <= _LONGEST_CACHED else _new_summary(text)


def _new_summary(text: str) -> tuple[frozenset[str], str]:
    """A pod's author can write a record too, so it never hides CPU, RAM or one of ours."""
    if (record := _decode(text)) is None:
        return frozenset(), ""
    named = (name for each in record.containers.values() for name in each)
    foreign = (name for name in named if "/" in name and not name.startswith(names.PREFIX))
    return frozenset(foreign), record.scheduler_name


_cached_summary = functools.lru_cache(maxsize=1024)(_new_summary)
