"""Reads a pod's rules about other pods.

Terms past the limit are dropped. Only another scheduler's pod has any, as ours would be refused.
"""

from vgpu_api.k8s import pods, selectors
from vgpu_api.k8s.selectors import LabelSelector, Requirement, Requirements
from vgpu_operator.core.model.pods import PodTerm, Spread
from vgpu_operator.parsing.limits import MOST_POD_TERMS

_NOTHING = (Requirement("nothing", "In", ()),)


def required(pod: pods.Pod, affinity: pods.PodAffinity) -> tuple[PodTerm, ...]:
    return tuple(_term(pod, term, 0) for term in affinity.required[:MOST_POD_TERMS])


def preferred_terms(pod: pods.Pod) -> tuple[PodTerm, ...]:
    affinity = pod.spec.affinity
    return tuple(
        _term(pod, each.pod_affinity_term, sign * each.weight)
        for sign, side in ((1, affinity.pod_affinity), (-1, affinity.pod_anti_affinity))
        for each in side.preferred[:MOST_POD_TERMS]
    )


def spread(pod: pods.Pod, constraint: pods.SpreadConstraint) -> Spread:
    labels = pod.metadata.labels
    same = {key: labels[key] for key in constraint.match_label_keys if key in labels}
    return Spread(
        term=PodTerm(
            topology_key=constraint.topology_key,
            selector=_selector(constraint.label_selector) + selectors.equal_to(same),
            namespaces=(pod.metadata.namespace,),
        ),
        max_skew=constraint.max_skew,
        required=constraint.when_unsatisfiable == "DoNotSchedule",
        min_domains=constraint.min_domains,
        honours_affinity=constraint.node_affinity_policy == "Honor",
        honours_taints=constraint.node_taints_policy == "Honor",
    )


def _term(pod: pods.Pod, term: pods.PodTerm, weight: int) -> PodTerm:
    # The API server has already merged matchLabelKeys and mismatchLabelKeys into the selector.
    others = term.namespace_selector
    return PodTerm(
        topology_key=term.topology_key,
        selector=_selector(term.label_selector),
        namespaces=term.namespaces if term.namespaces or others else (pod.metadata.namespace,),
        namespace_selector=others.requirements if others else None,
        weight=weight,
    )


def _selector(selector: LabelSelector | None) -> Requirements:
    return selector.requirements if selector else _NOTHING
