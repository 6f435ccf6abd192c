"""Movable pods, and the pods that their controllers make in their place."""

import copy

from tests.sharing.builders import member
from vgpu_api import names


def owned(name, *, kind="ReplicaSet", owner=None, **fields):
    pod = member(name, **fields)
    reference = {"apiVersion": "apps/v1", "kind": kind, "name": owner or name, "controller": True}
    pod["metadata"]["ownerReferences"] = [reference | {"uid": f"{kind}-{owner or name}"}]
    return pod


def movable(name, **fields):
    pod = owned(name, **fields)
    pod["metadata"]["annotations"][names.MOVABLE] = "true"
    return pod


def successor_of(pod, uid):
    """A StatefulSet gives it the same name. Any other is named by its UID."""
    old = copy.deepcopy(pod["metadata"])
    new = {key: old[key] for key in ("namespace", "labels", "annotations", "ownerReferences")}
    for key in names.SLICES, names.HOLD, names.PROVISIONAL, names.RESIZE, names.RESIZE_RECORD:
        new["annotations"].pop(key, None)
    new |= {"uid": uid, "name": old["name"] if is_stateful(pod) else uid}
    spec = {key: value for key, value in pod["spec"].items() if key != "nodeName"}
    return {"metadata": new, "spec": copy.deepcopy(spec)}


def is_stateful(pod):
    return pod["metadata"]["ownerReferences"][0]["kind"] == "StatefulSet"
