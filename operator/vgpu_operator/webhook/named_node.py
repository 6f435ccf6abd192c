"""Has a pod with `nodeName` scheduled onto that node, because only a Binding carries slices."""

from vgpu_api.errors import InvalidError
from vgpu_api.k8s import pods
from vgpu_api.k8s.objects import Body

TOLERATION = {"operator": "Exists", "effect": "NoSchedule"}
"""A pod that names its node is stopped by no cordon, and by no taint of this effect."""

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def leave_to_scheduler(pod: Body) -> None:
    """Turns `nodeName` into node affinity, as the controller of DaemonSets does."""
    spec = pod["spec"]
    if not (node := spec.pop("nodeName", "")):
        return
    if pods.MIRROR in (pod["metadata"].get("annotations") or ()):
        raise InvalidError("a static pod is never scheduled, so it gets no slice; use a DaemonSet")
    spec["affinity"] = narrowed(spec.get("affinity") or {}, node)
    if TOLERATION not in spec.setdefault("tolerations", []):
        spec["tolerations"].append(dict(TOLERATION))


def narrowed(affinity: Body, node: str) -> Body:
    """Returns an affinity that also requires this node."""
    named = {"key": "metadata.name", "operator": "In", "values": [node]}
    of_nodes = affinity.get("nodeAffinity") or {}
    terms = [
        term
        if named in term.get("matchFields", ())
        else term | {"matchFields": [*term.get("matchFields", ()), named]}
        for term in (of_nodes.get(_REQUIRED) or {}).get("nodeSelectorTerms") or [{}]
    ]
    return affinity | {"nodeAffinity": of_nodes | {_REQUIRED: {"nodeSelectorTerms": terms}}}
