"""Pods in queues and gangs."""

from tests.support import builders

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
MARKS = {
    "volcano": {"volcano.sh/preemptable": "false"},
    "kai": {"kai.scheduler/preemptibility": "non-preemptible"},
    "koordinator": {"quota.scheduling.koordinator.sh/preemptible": "false"},
}


def member(name, *, queue=None, gang=None, size=None, priority=0, mark=None, spec=None, **limits):
    labels = {"vgpu.io/queue": queue, "vgpu.io/gang": gang, "app": name} | MARKS.get(mark, {})
    return builders.pod(
        name,
        labels={key: value for key, value in labels.items() if value},
        annotations={"vgpu.io/gang-min": str(size)} if size else {},
        spec={"priority": priority, **(spec or {})},
        **limits,
    )


def gang_of(name, count, *, size=None, **fields):
    return [member(f"{name}{n}", gang=name, size=size or count, **fields) for n in range(count)]


def annotated(manifests, keys):
    for manifest in manifests:
        manifest["metadata"]["annotations"] |= keys
    return manifests


def apart(key, value, topology_key="kubernetes.io/hostname"):
    """The spec of a pod that must not be near pods with this label."""
    return {"affinity": {"podAntiAffinity": {REQUIRED: [term(key, value, topology_key)]}}}


def near(key, value, topology_key):
    return {"affinity": {"podAffinity": {REQUIRED: [term(key, value, topology_key)]}}}


def spread(key, value, topology_key):
    even = {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    return {"topologySpreadConstraints": [term(key, value, topology_key) | even]}


def term(key, value, topology_key):
    return {"labelSelector": {"matchLabels": {key: value}}, "topologyKey": topology_key}


def indexed_gang(name, count, **fields):
    """One pod to a node, each with labels of its own, as an Indexed Job makes them."""
    return gang_of(name, count, spec=apart("vgpu.io/gang", name), **fields)


def with_priority_class(manifest):
    """The API server takes a priority only by the name of a class."""
    if priority := manifest["spec"].pop("priority"):
        manifest["spec"]["priorityClassName"] = f"priority-{priority}"
    return manifest
