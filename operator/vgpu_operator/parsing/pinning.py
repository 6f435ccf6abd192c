"""Keeps `envFrom` from widening a slice.

`envFrom` overrides the variables that the agent hands over, and the webhook cannot see inside it.
But `env` overrides `envFrom`, so such a container gets the agent's variables in its `env` too.
Those that depend on its slices read annotations of the pod, which its Binding fills in.
"""

from collections.abc import Collection, Sequence

from vgpu_api import names, variables
from vgpu_api.asks import Ask
from vgpu_api.k8s.objects import Body
from vgpu_api.slices import Slice, Slices
from vgpu_operator.core.model.nodes import Gpu
from vgpu_operator.core.model.pods import PendingPod


def _handed_over(slices: Sequence[Slice], *, whole: bool, by_cdi: bool = False) -> dict[str, str]:
    library = {} if whole else variables.of_library(slices)
    return variables.of_slices(slices, by_cdi=by_cdi) | library


CONSTANTS = dict(
    _handed_over([Slice("a", 1, 1)], whole=False).items()
    & _handed_over([Slice("b", 2, 2)], whole=False).items()
)
"""The variables that are the same whatever the slices."""


def pin(container: Body, ask: Ask) -> None:
    """Adds our entries to the container's `env`.

    The container's own entries are kept, so the caller must have checked them.
    """
    own = {entry["name"] for entry in container.get("env", ())}
    if added := [entry for entry in _entries(container, ask) if entry["name"] not in own]:
        container["env"] = [*container.get("env", ()), *added]


def drop_stale(container: Body, ask: Ask | None) -> None:
    """Removes those of our entries that do not suit the container.

    A copy of a pod may have other names or limits than the pod that we wrote them for.
    """
    if any(map(reads_our_annotation, container.get("env", ()))):
        fresh = _entries(container, ask) if ask else []
        container["env"] = [
            entry for entry in container["env"] if entry in fresh or not reads_our_annotation(entry)
        ]


def reads_our_annotation(entry: Body) -> bool:
    match entry:
        case {"name": name, "valueFrom": {"fieldRef": {"fieldPath": str(path)}}}:
            return path.endswith(f"{names.PINNED}{name}']")
    return False


def annotations(pod: PendingPod, slices: Slices, gpus: Collection[Gpu]) -> dict[str, str]:
    """Returns the annotations that our entries read, for a Binding to a node with these GPUs."""
    noted = {}
    for ask in pod.shape.asks:
        if ask.container in pod.with_env_from:
            held = slices[ask.container]
            by_cdi = {each.gpu for each in held} <= {gpu.uuid for gpu in gpus if gpu.cdi}
            for name, value in _handed_over(held, whole=ask.whole, by_cdi=by_cdi).items():
                if name not in CONSTANTS:
                    noted[_key(ask.container, name)] = value
    return noted


def _entries(container: Body, ask: Ask) -> list[Body]:
    if not container.get("envFrom"):
        return []
    any_slices = [Slice("", 1)] * ask.gpus
    return [_entry(ask.container, name) for name in _handed_over(any_slices, whole=ask.whole)]


def _entry(container: str, name: str) -> Body:
    if name in CONSTANTS:
        return {"name": name, "value": CONSTANTS[name]}
    # With the API server's default spelt out, the entry comes back as we wrote it.
    field = {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{_key(container, name)}']"}
    return {"name": name, "valueFrom": {"fieldRef": field}}


def _key(container: str, variable: str) -> str:
    """A container's name can fill the 63 characters after the slash, so it goes before it."""
    return f"{container}{names.PINNED}{variable}"
