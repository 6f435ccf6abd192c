"""Topology spread constraints."""

from collections.abc import Iterator

import numpy as np

from vgpu_operator.core.columns import Mask, Scores
from vgpu_operator.core.filters import node_rules
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.pods import Shape, Spread
from vgpu_operator.core.refusals import Change, Refusal, Verdict


def check(ledger: Ledger, shape: Shape) -> Iterator[Verdict]:
    for spread in shape.spreads:
        if not spread.required:
            continue
        key = spread.term.topology_key
        eligible, pods = _census(ledger, shape, spread)
        domains = np.count_nonzero(np.bincount(ledger.nodes.label(key).codes[eligible]))
        fewest = pods[eligible].min() if domains >= spread.min_domains else 0
        skew = pods + ledger.selects(spread.term, shape.footprint) - fewest
        yield Verdict(Refusal(f"without the label {key}"), ledger.nodes.has_label(key))
        yield Verdict(
            Refusal(f"too full for its spread over {key}", Change.PODS), skew <= spread.max_skew
        )


def prefer(ledger: Ledger, shape: Shape) -> Iterator[tuple[int, Scores]]:
    for spread in shape.spreads:
        if not spread.required:
            _, pods = _census(ledger, shape, spread)
            labelled = ledger.nodes.has_label(spread.term.topology_key)
            yield 2, -np.where(labelled, pods, pods.max() + 1)


def _census(ledger: Ledger, shape: Shape, spread: Spread) -> tuple[Mask, Scores]:
    """The nodes that take part, and for each node the selected pods on those of its domain."""
    nodes = ledger.nodes
    eligible = nodes.everywhere()
    for sibling in shape.spreads:
        if sibling.required == spread.required:
            eligible &= nodes.has_label(sibling.term.topology_key)
    if spread.honours_affinity:
        eligible &= node_rules.selected(nodes, shape.node_rules)
    if spread.honours_taints:
        eligible &= node_rules.tolerated(nodes, shape.node_rules)
    if not spread.term.selector:  # Unlike elsewhere, an empty selector counts no pods.
        return eligible, np.zeros(nodes.size)
    pods = ledger.pods.count(spread.term, terminating=False) * eligible
    return eligible, nodes.label(spread.term.topology_key).sum_by_value(pods)
