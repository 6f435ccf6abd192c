"""Pod affinity and anti-affinity: the pod's own, and that of the pods already booked."""

from collections.abc import Iterator

import numpy as np

from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.pod_table import ATTRACTING, REPELLING
from vgpu_operator.core.model.columns import Mask, Numbers, Scores
from vgpu_operator.core.model.pods import PodTerm, Shape
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.placement.filters.protocol import Query, Verdict

TOO_FAR = Reason("away from the pods that its affinity requires", ClusterEvent.PODS)
TOO_NEAR = Reason("near pods that its anti-affinity avoids", ClusterEvent.PODS)
UNWANTED = Reason("near pods whose anti-affinity avoids it", ClusterEvent.PODS)


def check(ledger: Ledger, query: Query) -> Iterator[Verdict]:
    shape = query.shape
    if shape.required_affinity:
        yield Verdict(TOO_FAR, _attracted(ledger, shape))
    for term in shape.footprint.anti_affinity:
        pods = ledger.pods.count((term,), REPELLING)
        yield Verdict(TOO_NEAR, _nearby(ledger, term, pods) == 0)
    for term in ledger.terms_selecting(shape.footprint):
        if not term.weight:
            pods = ledger.pods.count_having(term, REPELLING)
            yield Verdict(UNWANTED, _nearby(ledger, term, pods) == 0)


def prefer(ledger: Ledger, shape: Shape) -> Iterator[tuple[int, Scores]]:
    own = shape.footprint.preferred_terms
    counts = [(term, ledger.pods.count((term,), _states_for(term))) for term in own]
    theirs = (term for term in ledger.terms_selecting(shape.footprint) if term.weight)
    counts += [(term, ledger.pods.count_having(term, _states_for(term))) for term in theirs]
    if counts:
        scores = [term.weight * _nearby(ledger, term, pods) for term, pods in counts]
        yield 2, np.sum(scores, axis=0)


def _states_for(preferred: PodTerm) -> Mask:
    return ATTRACTING if preferred.weight > 0 else REPELLING


def _attracted(ledger: Ledger, shape: Shape) -> Mask:
    """As in kube-scheduler, only a pod that meets all of the terms counts for any of them."""
    terms = shape.required_affinity

    def near(states: Mask) -> Mask:
        pods = ledger.pods.count(terms, states)
        return np.array([_nearby(ledger, term, pods) > 0 for term in terms])

    by_term = near(ATTRACTING)
    if not by_term.any() and all(ledger.selects(term, shape.footprint) for term in terms):
        # The first of a group that attracts itself may start anywhere, but it must not spoil the
        # place of another that is nominated.
        by_term = near(REPELLING)
        if not by_term.any():
            by_term = np.array([ledger.nodes.has_label(term.topology_key) for term in terms])
    return np.asarray(by_term.all(axis=0))


def _nearby(ledger: Ledger, term: PodTerm, pods: Numbers) -> Scores:
    """For each node, the pods in its domain. A node without the label is in none."""
    nodes = ledger.nodes
    return nodes.label(term.topology_key).sum_by_value(pods * nodes.has_label(term.topology_key))
