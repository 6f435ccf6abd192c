"""CPU, RAM, the pod count and every other resource of a Node."""

import functools
from collections.abc import Iterator

from vgpu_api.k8s import quantity
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.placement.filters.protocol import Query, Verdict


def check(ledger: Ledger, query: Query) -> Iterator[Verdict]:
    nodes = ledger.nodes
    for resource, amount in query.shape.footprint.resources:
        passing = nodes.free(resource) >= min(amount, quantity.LARGEST + 1)
        yield Verdict(short_of(resource), passing)


@functools.lru_cache(maxsize=256)
def short_of(resource: str) -> Reason:
    return Reason(
        "at the pod limit" if resource == "pods" else f"short of {resource}", ClusterEvent.ROOM
    )
