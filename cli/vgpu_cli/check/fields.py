"""Finds the fields that Kubernetes would refuse or drop, by the schema in its generated client."""

import difflib
import functools
import re
from collections.abc import Iterator
from typing import Any

from vgpu_cli import slim_client
from vgpu_cli.check import signs
from vgpu_cli.check.files import Manifest

WORKLOADS = {
    ("", "Pod"),
    ("", "PodTemplate"),
    ("", "ReplicationController"),
    ("apps", "DaemonSet"),
    ("apps", "Deployment"),
    ("apps", "ReplicaSet"),
    ("apps", "StatefulSet"),
    ("batch", "CronJob"),
    ("batch", "Job"),
}
_COLLECTION = re.compile(r"list\[(.*)\]|dict\(str, (.*)\)")
# The client types a quantity as text, though it may be a number.
_QUANTITIES = frozenset(["limits", "requests", "overhead", "sizeLimit", "divisor"])
_WHERE_GPUS_GO = "a GPU belongs in a container's resources.limits"
_SCALARS = {
    "str": (str, "must be text; put the value in quotes"),
    "int": (int, "must be a whole number, without quotes"),
    "bool": (bool, "must be true or false, without quotes"),
}


def problems_of_workload(source: Manifest) -> Iterator[str]:
    versions = {kind: f"{group}/v1".removeprefix("/") for group, kind in WORKLOADS}
    if versions.get(source.kind) == source.body["apiVersion"]:
        yield from problems(source.body, f"V1{source.kind}", "")
        return
    [meant] = difflib.get_close_matches(source.kind[:100], sorted(versions), n=1, cutoff=0)
    yield (
        f"Kubernetes has no kind {source.kind[:63]!r} in {str(source.body['apiVersion'])[:63]}; "
        f"did you mean {meant} in {versions[meant]}?"
    )


def problems(value: Any, model: str, path: str, *, extended: bool = False) -> Iterator[str]:
    """Yields what is wrong with a value of this model, such as V1Container.

    Another project's resource may have `extended` the model. There, an unknown field is a problem
    only if it is nearly a known one, or hides a GPU within a container.
    """
    if model in _SCALARS:
        kind, problem = _SCALARS[model]
        if type(value) is not kind and value is not None:
            yield f"{path} {problem}"
    elif collection := _COLLECTION.fullmatch(model):
        if not isinstance(value, list if collection[1] else dict):
            yield f"{path} must be {'a list' if collection[1] else 'a mapping'}; check its dashes"
            return
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            inner = collection[1] or collection[2]
            yield from problems(item, inner, f"{path}[{key}]", extended=extended)
    elif model[0].isupper() and not isinstance(value, dict):
        yield f"{path} must be a mapping; check its indentation"
    elif model[0].isupper():
        known = of(model)
        if model == "V1PodSpec" and not extended and signs.names_a_resource(value.get("resources")):
            yield f"{path}.resources is for the whole pod; {_WHERE_GPUS_GO}"
        for key, item in value.items():
            at = f"{path}.{key}" if path else key
            if key in known and not (known[key] == "str" and type(item) is str):
                yield from problems(item, known[key], at, extended=extended)
            elif key not in known and (cure := _cure(key, item, model, extended=extended)):
                yield f"{at} is unknown; {cure}"


def _cure(key: str, value: Any, model: str, *, extended: bool) -> str:
    known = {name.casefold(): name for name in of(model)}
    cutoff = 0.85 if extended else 0.75
    for close in difflib.get_close_matches(key[:100].casefold(), known, n=1, cutoff=cutoff):
        return f"did you mean {known[close]}?"
    within_container = model in ("V1Container", "V1ResourceRequirements")
    if (within_container or not extended) and signs.names_a_resource({key: value}):
        return _WHERE_GPUS_GO
    return "" if extended else "check its spelling and its indentation"


@functools.cache
def of(model: str) -> dict[str, str]:
    """Returns the model of each field, by the field's name."""
    generated = slim_client.model(model)
    fields = {generated.attribute_map[name]: kind for name, kind in generated.openapi_types.items()}
    loose = {name: fields[name].replace("str)", "object)") for name in _QUANTITIES & fields.keys()}
    loose = {name: "object" if kind == "str" else kind for name, kind in loose.items()}
    return fields | loose | ({"status": "object"} if "status" in fields else {})
