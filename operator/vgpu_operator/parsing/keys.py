"""The `vgpu.io/*` annotations and labels of a pod."""

import difflib
import re
from collections.abc import Iterator

from vgpu_api import mig, names
from vgpu_api.errors import InvalidError, UnsupportedError
from vgpu_api.k8s.objects import Metadata
from vgpu_api.k8s.pods import Pod
from vgpu_operator.core.model.pods import ANY_GPU, GpuRules
from vgpu_operator.parsing.dialects.key_table import NODE_POOL
from vgpu_operator.parsing.owners import Chain

_LISTS = {names.MODELS: 128, names.NOT_MODELS: 128, names.GPUS: 1024, names.NOT_GPUS: 1024}
"""The annotations that hold lists, with the most entries that each may have."""
_KNOWN = {
    "annotation": (
        *_LISTS,
        names.POOL,
        names.MIG,
        names.PLACEMENT,
        names.TOPOLOGY,
        names.ISOLATION,
        names.PRELOAD,
        names.MOVABLE,
        names.GANG_MIN,
        names.GANG_TOPOLOGY,
        names.GANG_TOPOLOGY_PREFERRED,
        names.GANG_SUCCEEDED,
        names.SLICES,
        names.HOLD,
        names.RESIZE,
        names.RESIZE_RECORD,
        names.PROVISIONAL,
        names.TAKEOVER,
        names.WOKEN,
        names.REPLACES_IDLE,
        names.ASKED,
    ),
    "label": (names.QUEUE, names.GANG, names.ADOPT),
    "resource": names.RESOURCES,
}
_LONGEST_ENTRY = 128
_GPU_RULES = frozenset([*_LISTS, names.POOL, *NODE_POOL])
_POOL = re.compile(r"([a-z0-9]([-a-z0-9_.]{0,61}[a-z0-9])?)?")


def gpu_rules(pod: Pod, owners: Chain = ()) -> GpuRules:
    own = pod.metadata
    if not owners and _GPU_RULES.isdisjoint(own.annotations) and _GPU_RULES.isdisjoint(own.labels):
        return ANY_GPU
    models, not_models, uuids, not_uuids = (_entries(pod, key) for key in _LISTS)
    return GpuRules(
        pool=_pool_of(pod, owners),
        models=models,
        not_models=not_models,
        uuids=frozenset(uuids),
        not_uuids=frozenset(not_uuids),
    )


def node_pool(source: Metadata) -> str:
    """The node pool that KAI's label names, which is our pool of that name."""
    given = source.annotations | source.labels
    return next((_pool(given[key], key) for key in NODE_POOL if given.get(key)), "")


def _pool_of(pod: Pod, owners: Chain) -> str:
    """KAI prefers the top owner's label to the pod's."""
    ours = _pool(pod.metadata.annotations.get(names.POOL, ""), f"annotation {names.POOL}")
    sources = (*(each.metadata for each in reversed(owners)), pod.metadata)
    theirs = next(filter(None, map(node_pool, sources)), "")
    if ours and theirs and ours != theirs:
        raise InvalidError(
            f"annotation {names.POOL} is {ours}, and its label {NODE_POOL[0]} {theirs}; keep one"
        )
    return ours or theirs


def _pool(value: str, source: str) -> str:
    """Pools are named in lower case, so a pod may write one in any."""
    if not _POOL.fullmatch(name := value.strip().casefold()):
        raise InvalidError(f"{source} is {value[:70]!r}; write the name of one pool")
    return name


def choice(pod: Pod, key: str, *allowed: str) -> str:
    """Returns which of the allowed words the annotation holds, in any case, or else "" if unset."""
    value = pod.metadata.annotations.get(key, "").strip().casefold()
    if value and value not in allowed:
        raise InvalidError(f"annotation {key} is {value[:40]!r}; write {' or '.join(allowed)}")
    return value


def instances(pod: Pod) -> str:
    """Returns the profile or the word that `vgpu.io/mig` holds, or else "" if unset."""
    value = pod.metadata.annotations.get(names.MIG, "").strip().casefold()
    if value in ("", mig.ANY, mig.NONE):
        return value
    if not (profile := mig.profile_in(value)):
        raise InvalidError(
            f"annotation {names.MIG} is {value[:40]!r}; write one profile such as 1g.10gb, or "
            f"{mig.ANY} or {mig.NONE}"
        )
    return profile


def preload(pod: Pod) -> bool:
    """Says whether the pod's containers with part of a GPU take HAMi-core's library."""
    return choice(pod, names.PRELOAD, "true", "false") != "false"


def is_movable(pod: Pod) -> bool:
    return choice(pod, names.MOVABLE, "true", "false") == "true"


def check_spelling(pod: Pod) -> None:
    """Refuses a key that is nearly one of ours, because it was meant as a constraint."""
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
    """Returns the key of ours that was probably meant, looking first among those of its kind."""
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
