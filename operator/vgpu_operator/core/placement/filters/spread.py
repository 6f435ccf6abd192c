"""Topology spread constraints."""

from collections.abc import Iterator

import numpy as np

from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.pod_table import FILLING, SKEWING
from vgpu_operator.core.model.columns import Mask, Numbers, Scores
from vgpu_operator.core.model.pods import Shape, Spread
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.placement.filters import node_rules
from vgpu_operator.core.placement.filters.protocol import Query, Verdict


def check(ledger: Ledger, query: Query) -> Iterator[Verdict]:
    shape = query.shape
    for spread in shape.spreads:
        if not spread.required:
            continue
        key, eligible = spread.term.topology_key, _eligible(ledger, shape, spread)
        domains = ledger.nodes.label(key).codes
        here = _in_domain(ledger, spread, eligible, SKEWING)
        skew = here + ledger.selects(spread.term, shape.footprint)
        if np.count_nonzero(np.bincount(domains[eligible])) >= spread.min_domains:
            # A nominated pod may yet go elsewhere, so it never raises another domain's count.
            settled = _in_domain(ledger, spread, eligible, FILLING)
            skew -= np.minimum(here, _fewest_elsewhere(settled, domains, eligible))
        too_full = Reason(f"too full for its spread over {key}", ClusterEvent.PODS)
        yield Verdict(Reason(f"without the label {key}"), ledger.nodes.has_label(key))
        yield Verdict(too_full, skew <= spread.max_skew)


def prefer(ledger: Ledger, shape: Shape) -> Iterator[tuple[int, Scores]]:
    for spread in shape.spreads:
        if not spread.required:
            pods = _in_domain(ledger, spread, _eligible(ledger, shape, spread), SKEWING)
            labelled = ledger.nodes.has_label(spread.term.topology_key)
            yield 2, -np.where(labelled, pods, pods.max() + 1)


def _eligible(ledger: Ledger, shape: Shape, spread: Spread) -> Mask:
    """The nodes whose pods are counted."""
    nodes = ledger.nodes
    eligible = nodes.everywhere()
    for sibling in shape.spreads:
        if sibling.required == spread.required:
            eligible &= nodes.has_label(sibling.term.topology_key)
    if spread.honours_affinity:
        eligible &= node_rules.selected(nodes, shape.node_rules)
    if spread.honours_taints:
        eligible &= node_rules.tolerated(nodes, shape.node_rules)
    return eligible


def _in_domain(ledger: Ledger, spread: Spread, eligible: Mask, states: Mask) -> Scores:
    """For each node, the selected pods on the eligible nodes of its domain."""
    if not spread.term.selector:  # Unlike elsewhere, an empty selector counts no pods.
        return np.zeros(ledger.nodes.size)
    pods = ledger.pods.count((spread.term,), states) * eligible
    return ledger.nodes.label(spread.term.topology_key).sum_by_value(pods)


def _fewest_elsewhere(pods: Scores, domains: Numbers, eligible: Mask) -> Scores:
    """For each node, the lowest count of any domain but its own."""
    counts = np.where(eligible, pods, np.inf)
    in_lowest = domains == domains[counts.argmin()]
    fewest: Scores = np.where(in_lowest, counts[~in_lowest].min(initial=np.inf), counts.min())
    return fewest
