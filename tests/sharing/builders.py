"""Pods in queues and gangs."""

from tests.support import builders


def member(name, *, queue=None, gang=None, size=None, priority=0, spec=None, **limits):
    labels = {"vgpu.io/queue": queue, "vgpu.io/gang": gang, "app": name}
    return builders.pod(
        name,
        labels={key: value for key, value in labels.items() if value},
        annotations={"vgpu.io/gang-min": str(size)} if size else {},
        spec={"priority": priority, **(spec or {})},
        **limits,
    )


def gang_of(name, count, *, size=None, **fields):
    return [member(f"{name}{n}", gang=name, size=size or count, **fields) for n in range(count)]


def with_priority_class(manifest):
    """The API server takes a priority only by the name of a class."""
    if priority := manifest["spec"].pop("priority"):
        manifest["spec"]["priorityClassName"] = f"priority-{priority}"
    return manifest
