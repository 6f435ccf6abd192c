"""A waiting pod's rules, put so that they hold for a stand-in, which has no labels or volumes."""

import hashlib
import itertools
from collections.abc import Iterator

from vgpu_api import autoscaling
from vgpu_api.k8s import selectors, storage
from vgpu_api.k8s.selectors import NodeSelector, Requirement, Requirements
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.pod_table import ATTRACTING
from vgpu_operator.core.model.pods import PendingPod, PodTerm, Shape
from vgpu_operator.core.model.scaling import HOSTNAME
from vgpu_operator.core.placement.filters import spread
from vgpu_operator.core.placement.filters.protocol import Query

_MOST_TERMS = 32


def node_terms(ledger: Ledger, shape: Shape, domain: Requirements) -> list[Requirements]:
    """The new nodes that would do. There is no term for a pod that names its node."""
    common = (*shape.node_rules.selector, *domain, *_spread_over_zones(ledger, shape))
    choices = [_terms_of(shape.node_rules.affinity.required), *_reach_of_volumes(ledger, shape)]
    choices += (_terms_of(need.node_selector) for need in shape.resource_claims)
    ways = itertools.islice(itertools.product(*choices), _MOST_TERMS)
    return [tuple(itertools.chain(common, *way)) for way in ways]


def group_of(pod: PendingPod) -> str:
    """Stand-ins are peers if their pods are of one gang, or have the same rules about others.

    Labels would not do, since those of a StatefulSet's or an Indexed Job's pods all differ.
    """
    shape = pod.shape
    own = pod.membership.gang or f"{pod.namespace} {shape.required_terms} {shape.footprint.ports}"
    return hashlib.sha256(own.encode()).hexdigest()[:16]


def affinity(ledger: Ledger, pod: PendingPod, domain_key: str) -> tuple[PodTerm, ...]:
    """The stand-in's required affinity. A term that only the pod's peers can meet names those.

    `domain_key` is the label whose value its gang must share, and has yet to choose.
    """
    terms = pod.shape.required_affinity
    is_first = (
        terms
        and all(ledger.selects(term, pod.shape.footprint) for term in terms)
        and not ledger.pods.count(terms, ATTRACTING).any()
    )
    if is_first:
        terms = tuple(_peers(pod, term.topology_key) for term in terms)
    return (*terms, _peers(pod, domain_key)) if domain_key else terms


def anti_affinity(ledger: Ledger, pod: PendingPod) -> tuple[PodTerm, ...]:
    """The pod's terms, and one against its peers wherever they must keep apart."""
    own = pod.shape.footprint
    keys = {term.topology_key for term in own.anti_affinity if ledger.selects(term, own)}
    if own.ports:
        keys.add(HOSTNAME)
    return *own.anti_affinity, *(_peers(pod, key) for key in sorted(keys))


def _peers(pod: PendingPod, key: str) -> PodTerm:
    selector = selectors.equal_to({autoscaling.STAND_IN_GROUP: group_of(pod)})
    return PodTerm(topology_key=key, selector=selector, namespaces=(autoscaling.STAND_INS,))


def _terms_of(selector: NodeSelector | None) -> list[Requirements]:
    if selector is None:
        return [()]
    return [
        term.match_expressions
        for term in selector.node_selector_terms or ()
        if (term.match_expressions or term.match_fields)
        and all(field.operator == "NotIn" for field in term.match_fields)
    ]


def _reach_of_volumes(ledger: Ledger, shape: Shape) -> Iterator[list[Requirements]]:
    known = ledger.storage
    for claim in filter(None, (known.claims.get(use.key) for use in shape.footprint.claims)):
        if volume := known.volumes.get(claim.spec.volume_name):
            yield _terms_of(volume.spec.node_affinity.required)
        elif (kind := known.classes.get(storage.class_of(claim))) and kind.allowed_topologies:
            yield [
                tuple(
                    Requirement(each.key, "In", each.values) for each in t.match_label_expressions
                )
                for t in kind.allowed_topologies
            ]


def _spread_over_zones(ledger: Ledger, shape: Shape) -> Iterator[Requirement]:
    """Rules out the domains that are too full already. A new node is a domain of its own."""
    required = [each.term.topology_key for each in shape.spreads if each.required]
    verdicts = list(spread.check(ledger, Query(shape))) if required and ledger.nodes.size else []
    skews = (verdict for verdict in verdicts if verdict.reason.retry_on)
    for key, verdict in zip(required, skews, strict=False):
        if key != HOSTNAME:
            yield Requirement(key, "Exists")
            if full := sorted(filter(None, ledger.nodes.label(key).values_at(~verdict.passing))):
                yield Requirement(key, "NotIn", tuple(full))
