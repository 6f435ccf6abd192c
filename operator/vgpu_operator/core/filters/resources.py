"""CPU, RAM, the pod count and every other resource of a Node."""

import functools
from collections.abc import Iterator

from vgpu_api import quantity
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.pods import Shape
from vgpu_operator.core.refusals import Change, Refusal, Verdict


def check(ledger: Ledger, shape: Shape) -> Iterator[Verdict]:
    nodes = ledger.nodes
    for resource, amount in shape.footprint.resources:
        passing = nodes.free(resource) >= min(amount, quantity.LARGEST + 1)
        yield Verdict(short_of(resource), passing)


@functools.lru_cache(maxsize=256)
def short_of(resource: str) -> Refusal:
    return Refusal(
        "at the pod limit" if resource == "pods" else f"short of {resource}", Change.ROOM
    )
