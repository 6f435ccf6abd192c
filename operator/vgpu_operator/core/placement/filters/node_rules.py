"""Node selectors, node affinity, taints, cordons, declared features and foreign resources."""

from collections.abc import Iterator

import numpy as np

from vgpu_api.k8s.objects import Taint
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.columns import Mask, Scores
from vgpu_operator.core.model.pods import NodeRules, Shape
from vgpu_operator.core.model.reasons import Reason
from vgpu_operator.core.placement.filters.protocol import Query, Verdict

CORDONED = Reason("cordoned")
TAINTED = Reason("tainted")
NOT_SELECTED = Reason("outside its node selector or node affinity")

_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")
_HARD = ("NoSchedule", "NoExecute")


def check(ledger: Ledger, query: Query) -> list[Verdict]:
    nodes, rules = ledger.nodes, query.shape.node_rules

    def compute() -> list[Verdict]:
        cordoned = nodes.memo(
            "cordons", lambda: np.array([n.cordoned for n in nodes.nodes()], bool)
        )
        verdicts = (
            Verdict(CORDONED, ~cordoned | _tolerates(rules, _CORDON)),
            Verdict(TAINTED, tolerated(nodes, rules)),
            Verdict(NOT_SELECTED, selected(nodes, rules)),
            *(_declaring(nodes, feature) for feature in rules.features),
            *(_not_listing(nodes, resource) for resource in rules.foreign_resources),
        )
        return [verdict for verdict in verdicts if not verdict.passing.all()]

    return nodes.memo(("rules", rules), compute)


def prefer(ledger: Ledger, shape: Shape) -> Iterator[tuple[int, Scores]]:
    nodes, rules = ledger.nodes, shape.node_rules

    def compute() -> list[tuple[int, Scores]]:
        soft = nodes.taints().map(lambda each: -len(_untolerated(rules, each, "PreferNoSchedule")))
        liked = np.zeros(nodes.size)
        for term in rules.affinity.preferred:
            liked += term.weight * nodes.matching_term(term.preference)
        return [(weight, scores) for weight, scores in ((3, soft), (2, liked)) if scores.any()]

    yield from nodes.memo(("preferences", rules), compute)


def selected(nodes: NodeTable, rules: NodeRules) -> Mask:
    return nodes.memo(
        ("selected", rules),
        lambda: nodes.matching(rules.selector) & nodes.selected_by(rules.affinity.required),
    )


def tolerated(nodes: NodeTable, rules: NodeRules) -> Mask:
    return nodes.memo(
        ("tolerated", rules.tolerations),
        lambda: nodes.taints().where(lambda taints: not blocking(rules, taints)),
    )


def blocking(rules: NodeRules, taints: tuple[Taint, ...]) -> list[Taint]:
    return _untolerated(rules, taints, *_HARD)


def _declaring(nodes: NodeTable, feature: str) -> Verdict:
    def compute() -> Verdict:
        passing = np.array([feature in node.features for node in nodes.nodes()], bool)
        return Verdict(Reason(f"without {feature} in status.declaredFeatures"), passing)

    return nodes.memo(("feature", feature), compute)


def _not_listing(nodes: NodeTable, resource: str) -> Verdict:
    """A kubelet fails the pod for a resource that its Node lists, even where that is at zero."""

    def compute() -> Verdict:
        passing = np.array([resource not in node.allocatable for node in nodes.nodes()], bool)
        cure = "our agent removes it about 5 minutes after its plugin has left"
        return Verdict(Reason(f"still listing {resource} ({cure})"), passing)

    return nodes.memo(("foreign", resource), compute)


def _untolerated(rules: NodeRules, taints: tuple[Taint, ...], *effects: str) -> list[Taint]:
    return [taint for taint in taints if taint.effect in effects and not _tolerates(rules, taint)]


def _tolerates(rules: NodeRules, taint: Taint) -> bool:
    return any(toleration.tolerates(taint) for toleration in rules.tolerations)
