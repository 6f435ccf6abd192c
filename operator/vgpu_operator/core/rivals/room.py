"""Where another scheduler would find room for a pod, and whether ours leaves it any."""

import collections
from collections.abc import Iterable

from vgpu_api import names
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import Footprint, Shape
from vgpu_operator.core.placement.filters import (
    affinity,
    gpus,
    node_rules,
    ports,
    resources,
    spread,
    volumes,
)
from vgpu_operator.core.placement.filters.protocol import Filter, Query, Verdict

_OF_KUBE_SCHEDULER: tuple[Filter, ...] = (
    node_rules.check,
    resources.check,
    ports.check,
    affinity.check,
    spread.check,
    volumes.check,
)


def fitting(ledger: Ledger, shape: Shape) -> Mask:
    """The nodes that kube-scheduler would find feasible, or a few more."""
    return _passing(ledger, shape, *_OF_KUBE_SCHEDULER)


def suitable(vacant: Ledger, shape: Shape) -> Mask:
    """The nodes that would take the pod if they were empty and in good order."""
    return vacant.nodes.memo(
        ("suitable", shape),
        lambda: _passing(vacant, shape, node_rules.check, gpus.check, resources.check),
    )


def closed(ledger: Ledger, shape: Shape) -> Mask:
    """The nodes that refuse the pod for a reason that holds for every scheduler's pods alike."""
    mask = ~_passing(ledger, shape, node_rules.check, ports.check)
    for resource, amount in shape.footprint.resources:
        if resource not in names.RESOURCES:
            mask |= ledger.nodes.free(resource) < amount
    return mask


def is_too_small(node: NodeInfo, more: Iterable[tuple[Footprint, int]] = ()) -> bool:
    """Whether the node lacks room for its allocations and so many more pods of each kind."""
    needed = collections.Counter(node.used)
    taken = [
        {(port.protocol, port.port) for port in each.footprint.ports}
        for each in node.allocations.values()
    ]
    for footprint, count in more:
        needed.update({resource: count * amount for resource, amount in footprint.resources})
        taken.append({(port.protocol, port.port) for port in footprint.ports})
    allocatable = node.node.allocatable if node.node else {}
    return sum(map(len, taken)) > len(set().union(*taken)) or any(
        amount > allocatable[resource]
        for resource, amount in needed.items()
        if resource in allocatable and resource not in names.RESOURCES
    )


def _passing(ledger: Ledger, shape: Shape, *filters: Filter) -> Mask:
    mask, query = ledger.nodes.everywhere(), Query(shape)
    for check in filters:
        for answer in check(ledger, query):
            if isinstance(answer, Verdict):
                mask &= answer.passing
        if not mask.any():
            break
    return mask
