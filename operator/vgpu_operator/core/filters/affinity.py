"""Pod affinity and anti-affinity: the pod's own, and that of the pods already booked."""

from collections.abc import Iterator

import numpy as np

from vgpu_operator.core.columns import Mask, Numbers, Scores
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.pods import PodTerm, Shape
from vgpu_operator.core.refusals import Change, Refusal, Verdict

TOO_FAR = Refusal("away from the pods that its affinity requires", Change.PODS)
TOO_NEAR = Refusal("near pods that its anti-affinity avoids", Change.PODS)
UNWANTED = Refusal("near pods whose anti-affinity avoids it", Change.PODS)


def check(ledger: Ledger, shape: Shape) -> Iterator[Verdict]:
    if shape.attracts:
        yield Verdict(TOO_FAR, _attracted(ledger, shape))
    for term in shape.footprint.repels:
        yield Verdict(TOO_NEAR, _nearby(ledger, term, ledger.pods.count(term)) == 0)
    for term in ledger.terms_selecting(shape.footprint):
        if not term.weight:
            yield Verdict(UNWANTED, _nearby(ledger, term, ledger.pods.count_holders(term)) == 0)


def prefer(ledger: Ledger, shape: Shape) -> Iterator[tuple[int, Scores]]:
    counts = [(term, ledger.pods.count(term)) for term in shape.footprint.leanings]
    theirs = (term for term in ledger.terms_selecting(shape.footprint) if term.weight)
    counts += [(term, ledger.pods.count_holders(term)) for term in theirs]
    if counts:
        yield (
            2,
            np.sum([term.weight * _nearby(ledger, term, pods) for term, pods in counts], axis=0),
        )


def _attracted(ledger: Ledger, shape: Shape) -> Mask:
    """As in kube-scheduler, only a pod that meets all of the terms counts for any of them."""
    pods = ledger.pods.count(*shape.attracts)
    near = np.array([_nearby(ledger, term, pods) > 0 for term in shape.attracts])
    if not near.any() and all(ledger.selects(term, shape.footprint) for term in shape.attracts):
        # The first of a group that attracts itself may start anywhere.
        near = np.array([ledger.nodes.has_label(term.topology_key) for term in shape.attracts])
    return np.asarray(near.all(axis=0))


def _nearby(ledger: Ledger, term: PodTerm, pods: Numbers) -> Scores:
    """For each node, the pods in its domain. A node without the label is in none."""
    nodes = ledger.nodes
    return nodes.label(term.topology_key).sum_by_value(pods * nodes.has_label(term.topology_key))
