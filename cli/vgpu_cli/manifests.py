"""Finds the pods and pod templates in a file of manifests."""

from collections.abc import Iterator
from typing import IO, Any

import msgspec
import yaml

from vgpu_api.errors import InvalidError

Body = dict[str, Any]

_LARGEST_FILE = 4 * 2**20
_MOST_VALUES = 1_000_000
_DEEPEST = 64


def pods_in(file: IO[bytes]) -> list[Body]:
    content = file.read(_LARGEST_FILE + 1)
    if len(content) > _LARGEST_FILE:
        raise InvalidError(f"{file.name} is over 4 MiB; pass only the manifests of pods")
    try:
        documents = list(yaml.safe_load_all(content))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InvalidError(f"{file.name} is not YAML or JSON: {error}") from None
    _check_size(documents, file.name)
    # Copying gives each use of a YAML anchor its own object.
    plain = msgspec.to_builtins(documents, str_keys=True)
    if not (pods := [pod for document in plain for pod in _search(document, {})]):
        raise InvalidError(f"{file.name} holds no Pod or pod template: nothing has spec.containers")
    return pods


def _check_size(documents: list[Any], name: str) -> None:
    """Anchors let a small file stand for a huge or endless one."""
    level, seen = documents, 0
    for _ in range(_DEEPEST):
        parents = [
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        ]
        if (seen := seen + sum(map(len, parents))) > _MOST_VALUES:
            break
        if not (level := [child for parent in parents for child in parent]):
            return
    raise InvalidError(f"{name} is nested over {_DEEPEST} deep or has over {_MOST_VALUES} values")


def _search(value: object, owner: Body) -> Iterator[Body]:
    """A template takes its name and namespace from the object that holds it."""
    if isinstance(value, list):
        for item in value:
            yield from _search(item, owner)
    elif isinstance(value, dict):
        metadata = value["metadata"] if isinstance(value.get("metadata"), dict) else {}
        own = {key: metadata[key] for key in ("name", "namespace") if metadata.get(key)}
        if isinstance(value.get("spec"), dict) and "containers" in value["spec"]:
            yield _without_nulls({"metadata": owner | metadata | own, "spec": value["spec"]})
        else:
            yield from _search(list(value.values()), owner | own)


def _without_nulls(value: Any) -> Any:
    """To Kubernetes, a key with nothing after it is not there."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
