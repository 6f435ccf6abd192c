"""The `vgpu.io/*` annotations and labels of a pod."""

import difflib
import re
from collections.abc import Iterator

from vgpu_api import names
from vgpu_api.errors import InvalidError, UnsupportedError
from vgpu_api.pods import Pod
from vgpu_operator.core.pods import ANY_GPU, GpuRules

_LISTS = {names.MODELS: 128, names.NOT_MODELS: 128, names.GPUS: 1024, names.NOT_GPUS: 1024}
"""With the most entries that each may have."""
_KNOWN = {
    "annotation": (
        *_LISTS,
        names.PLACEMENT,
        names.TOPOLOGY,
        names.ISOLATION,
        names.PRELOAD,
        names.GANG_MIN,
        names.SLICES,
        names.HOLD,
        names.PROVISIONAL,
        names.TAKEOVER,
        names.ASKED,
    ),
    "label": (names.QUEUE, names.GANG, names.ADOPT),
    "resource": names.RESOURCES,
}
_LONGEST_ENTRY = 128


def gpu_rules(pod: Pod) -> GpuRules:
    if not any(key in pod.metadata.annotations for key in _LISTS):
        return ANY_GPU
    models, not_models, uuids, not_uuids = (_entries(pod, key) for key in _LISTS)
    return GpuRules(
        models=models, not_models=not_models, uuids=frozenset(uuids), not_uuids=frozenset(not_uuids)
    )


def choice(pod: Pod, key: str, *allowed: str) -> str:
    """One of the allowed words, in any case, or empty."""
    value = pod.metadata.annotations.get(key, "").strip().casefold()
    if value and value not in allowed:
        raise InvalidError(f"annotation {key} is {value[:40]!r}; write {' or '.join(allowed)}")
    return value


def preload(pod: Pod) -> bool:
    """Whether its containers with part of a GPU take HAMi-core's library."""
    return choice(pod, names.PRELOAD, "true", "false") != "false"


def check_spelling(pod: Pod) -> None:
    """A key that is nearly one of ours was meant as a constraint, so it is never ignored."""
    for kind, key in _keys_of(pod):
        ours = key.casefold().startswith(names.PREFIX)
        if ours and key not in _KNOWN[kind] and (meant := _meant(kind, key)):
            raise UnsupportedError(f"{kind} {key} is unknown; did you mean {meant}?")


def _keys_of(pod: Pod) -> Iterator[tuple[str, str]]:
    yield from (("annotation", key) for key in pod.metadata.annotations)
    yield from (("label", key) for key in pod.metadata.labels)
    for container in pod.spec.all_containers:
        yield from (("resource", key) for key in container.requests)


def _meant(kind: str, key: str) -> str:
    word = key[len(names.PREFIX) :].casefold()
    for other in sorted(_KNOWN, key=lambda other: other != kind):
        words = [known.removeprefix(names.PREFIX) for known in _KNOWN[other]]
        for close in difflib.get_close_matches(word, words, n=1, cutoff=0.65):
            return f"the {other} {names.PREFIX}{close}"
    return f"one of {', '.join(names.RESOURCES)}" if kind == "resource" else ""


def _entries(pod: Pod, key: str) -> tuple[str, ...]:
    parts = re.split(r"[,;|\n]", pod.metadata.annotations.get(key, "").casefold())
    entries = tuple(filter(None, map(str.strip, parts)))
    if len(entries) > _LISTS[key]:
        raise InvalidError(f"annotation {key} has too many entries; keep {_LISTS[key]} at most")
    if any(len(entry) > _LONGEST_ENTRY for entry in entries):
        raise InvalidError(
            f"annotation {key} has an entry of over {_LONGEST_ENTRY} characters; put commas "
            "between entries"
        )
    return entries
