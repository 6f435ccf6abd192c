"""Keeps a gang that requires it in one domain: the nodes that share a label's value.

The first member to be booked fixes the domain. So no plan can span two, however it was made, and
a new leader needs no record but the bound pods.
"""

import collections
from collections.abc import Iterator

from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.allocations import Owner, State
from vgpu_operator.core.model.reasons import Reason
from vgpu_operator.core.placement.filters.protocol import Query, Verdict

OUTSIDE = Reason("outside the domain of its gang")


def check(ledger: Ledger, query: Query) -> Iterator[Verdict]:
    if key := query.domain_key:
        nodes = ledger.nodes
        yield Verdict(Reason(f"without the label {key}"), nodes.has_label(key))
        is_chosen = any(each.key == key for each in query.node_selector)
        if not is_chosen and (taken := domains_of(ledger, query.gang, key)):
            yield Verdict(OUTSIDE, nodes.label(key).among([home_among(taken)]))
    if selector := query.node_selector:
        nodes = ledger.nodes
        yield Verdict(OUTSIDE, nodes.memo(("domain", selector), lambda: nodes.matching(selector)))


def domains_of(ledger: Ledger, gang: str, key: str) -> collections.Counter[str | None]:
    """How many of its members are in each domain. A victim counts, since it may yet be spared."""
    nodes = (
        ledger.node_infos[member.node].node
        for member in ledger.by_gang[gang].values()
        if State.PLANNED <= member.state <= State.EVICTING and member.owner is Owner.POD
    )
    return collections.Counter(node.labels.get(key) if node else None for node in nodes)


def home_among(taken: collections.Counter[str | None]) -> str | None:
    """Members are in several domains only if their nodes were relabelled. The most then win."""
    return min(taken, key=lambda value: (value is None, -taken[value], value))
