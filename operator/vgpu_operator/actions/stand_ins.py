"""The manifest of a stand-in: a pod that no scheduler places, and that only an autoscaler reads."""

import hashlib
from collections.abc import Sequence

import msgspec

from vgpu_api import autoscaling
from vgpu_api.k8s import pods
from vgpu_api.k8s.objects import Body
from vgpu_api.k8s.selectors import LabelSelector, NodeSelector, NodeTerm
from vgpu_operator.core.model.pods import PodTerm
from vgpu_operator.core.model.scaling import StandIn

UNSCHEDULABLE = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "It asks the autoscaler for a node, for the pod that its annotation names.",
}

_TOLERATIONS = (pods.Toleration(autoscaling.STARTING.key, "Exists"),)
_RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def name_of(stand_in: StandIn) -> str:
    """A hash of the content, so that a new leader knows which of those it finds are right."""
    return f"stand-in-{hashlib.sha256(msgspec.json.encode(stand_in)).hexdigest()[:20]}"


def manifest_of(stand_in: StandIn) -> Body:
    amounts = {name: f"{n}m" if name == "cpu" else str(n) for name, n in stand_in.resources}
    affinity = pods.Affinity(
        pods.NodeAffinity(NodeSelector(tuple(map(NodeTerm, stand_in.node_terms)))),
        _pod_affinity(stand_in.affinity),
        _pod_affinity(stand_in.anti_affinity),
    )
    container = {
        "name": "stand-in",
        "image": "none",
        "imagePullPolicy": "Never",
        "resources": {"limits": amounts},
        "securityContext": _RESTRICTED,
    }
    return {
        "metadata": {
            "name": name_of(stand_in),
            "labels": {autoscaling.STAND_IN_GROUP: stand_in.group},
            "annotations": {autoscaling.STAND_IN_FOR: stand_in.key},
        },
        "spec": {
            "schedulerName": autoscaling.STAND_INS,
            "automountServiceAccountToken": False,
            "containers": [container],
            "affinity": msgspec.to_builtins(affinity),
            "tolerations": msgspec.to_builtins(stand_in.tolerations + _TOLERATIONS),
        },
    }


def _pod_affinity(terms: Sequence[PodTerm]) -> pods.PodAffinity:
    return pods.PodAffinity(tuple(map(_term_of, terms)))


def _term_of(term: PodTerm) -> pods.PodTerm:
    among = term.namespace_selector
    selects_nothing = any(each.operator == "In" and not each.values for each in term.selector)
    return pods.PodTerm(
        term.topology_key,
        None if selects_nothing else LabelSelector(match_expressions=term.selector),
        term.namespaces,
        None if among is None else LabelSelector(match_expressions=among),
    )
