"""Lets a pod's manifest be applied again, although admission rewrote fields that cannot change.

Only a value that admission would have rewritten in this way is put back. Any other change to such
a field stays, and the API server refuses it as usual.
"""

from collections.abc import Collection

import msgspec

from vgpu_api import asked, names
from vgpu_api.k8s import pods, quantity
from vgpu_api.k8s.objects import Body, Quantities
from vgpu_operator.parsing import container_env
from vgpu_operator.webhook import defaulting, named_node

_REWRITTEN = ("schedulerName", "nodeName", "affinity", "tolerations")


def restore(pod: Body, old: Body, *, tolerated: Collection[str]) -> None:
    """Changes the update in place."""
    spec, stored = pod["spec"], old["spec"]
    record = asked.of_pod(msgspec.convert(old, pods.Pod))
    written = names.DEFAULT_SCHEDULER, *([record.scheduler_name] if record else ())
    if stored.get("schedulerName") == names.SCHEDULER and spec.get("schedulerName") in written:
        spec["schedulerName"] = names.SCHEDULER
    _restore_node(spec, stored)
    _restore_tolerations(spec, stored, tolerated)
    before = {each["name"]: each for each in defaulting.containers_of(stored)}
    for container in defaulting.containers_of(spec):
        if was := before.get(container["name"]):
            _restore_resources(container, was, record.containers if record else {})
            _restore_env(container, was)


def disown(pod: Body, written: Body) -> None:
    """Takes the fields that we rewrote out of `managedFields`.

    A server-side apply would otherwise conflict with the `kubectl create` or the client-side apply
    that made the pod, before we are asked. Nobody applies the pods of a controller.
    """
    if pod["metadata"].get("ownerReferences"):
        return
    changed = [key for key in _REWRITTEN if pod["spec"].get(key) != written["spec"].get(key)]
    for entry in pod["metadata"].get("managedFields") or ():
        if entry.get("operation") == "Update":
            for key in changed:
                entry.get("fieldsV1", {}).get("f:spec", {}).pop(f"f:{key}", None)


def _restore_node(spec: Body, stored: Body) -> None:
    node = spec.get("nodeName")
    if node and named_node.narrowed(spec.get("affinity") or {}, node) == stored.get("affinity"):
        spec["affinity"] = stored["affinity"]
        if not stored.get("nodeName"):  # It still waits.
            del spec["nodeName"]


def _restore_tolerations(spec: Body, stored: Body, tolerated: Collection[str]) -> None:
    """An apply replaces the whole list."""
    ours = [named_node.TOLERATION, *map(defaulting.toleration_of, tolerated)]
    now, before = spec.get("tolerations", []), stored.get("tolerations", [])
    if missing := [each for each in before if each in ours and each not in now]:
        whole = now + missing
        is_same = len(whole) == len(before) and all(each in whole for each in before)
        spec["tolerations"] = before if is_same else whole


def _restore_resources(container: Body, was: Body, recorded: dict[str, Quantities]) -> None:
    """Foreign resources can have been removed, and memory rounded up."""
    foreign = recorded.get(container["name"], {})
    for side in "limits", "requests":
        now, before = (each.get("resources", {}).get(side, {}) for each in (container, was))
        for name in foreign.keys() & now.keys() - before.keys():
            if quantity.parse(now[name]) == quantity.parse(foreign[name]):
                del now[name]
        if names.MEMORY in now.keys() & before.keys():
            rounded = defaulting.whole_memory(now[names.MEMORY])
            if quantity.parse(rounded) == quantity.parse(before[names.MEMORY]):
                now[names.MEMORY] = before[names.MEMORY]


def _restore_env(container: Body, was: Body) -> None:
    now, before = (
        [entry for entry in each.get("env", ()) if entry["name"] != names.ENV_VISIBLE_DEVICES]
        for each in (container, was)
    )
    if now == before and container_env.is_hidden(was):
        container["env"] = was["env"]
