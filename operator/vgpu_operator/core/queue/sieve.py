"""Finds, at a glance, the requests that are sure to be refused, however their sizes differ."""

import functools
from collections.abc import Callable, Hashable, Iterable

import msgspec

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.model.reasons import ClusterEvent
from vgpu_operator.core.model.requests import Requester
from vgpu_operator.core.placement.filters import gpus, node_rules
from vgpu_operator.core.queue.scheduling_queue import Entry, SchedulingQueue

_MOST_KINDS = 256  # Each costs a look at every node.


def sure_refusals(
    cache: Cache,
    queue: SchedulingQueue,
    entries: Iterable[Entry],
    could_evict: Callable[[Requester], bool],
) -> dict[Entry, ClusterEvent]:
    """Returns those whose attempt would fail now, each with what it waits for."""

    @functools.cache
    def makes_room(requester: Requester) -> bool:
        return requester.may_evict and (bool(cache.movable) or could_evict(requester))

    headroom, refused = functools.cache(cache.queue_usage.headroom), {}
    ledger = cache.future if cache.leaving else cache.ledger
    with ledger.without([uid for uid, each in ledger.allocations.items() if each.is_passable]):
        free, vacant = _Bounds(ledger.nodes), _Bounds(cache.vacant.nodes)
        for entry in entries:
            shape, requester = entry.pods[0].shape, entry.requester
            if entry.nominated or shape.resource_claims or not shape.asks:
                continue
            if makes_room(requester):
                if vacant.rule_out(shape):
                    refused[entry] = ClusterEvent.NONE  # Only a change to a node can help.
            elif (left := headroom(requester)) and queue.prospects(entry).exceed(left):
                refused[entry] = ClusterEvent.QUOTA
            elif free.rule_out(shape):
                refused[entry] = ClusterEvent.ROOM
    return refused


class _Bounds:
    """The most that any node has free for each kind of pod."""

    def __init__(self, nodes: NodeTable) -> None:
        self._nodes = nodes
        self._by_kind: dict[Hashable, _Most] = {}

    def rule_out(self, shape: Shape) -> bool:
        ask = shape.largest_ask
        kind = shape.node_rules, shape.gpu_rules, ask.gpus, ask.cores, ask.memory_percent, ask.mig
        if (most := self._by_kind.get(kind)) is None:
            if len(self._by_kind) >= _MOST_KINDS:
                return False
            most = self._by_kind[kind] = _Most(self._nodes, shape)
        return max(1, ask.memory_mib) > most.gpu_mib or any(
            amount > most.of(resource) for resource, amount in shape.footprint.resources
        )


class _Most:
    """The most that is free where a pod would fit, were it to ask for next to no memory."""

    def __init__(self, nodes: NodeTable, shape: Shape) -> None:
        ask, rules = shape.largest_ask, shape.node_rules
        least = msgspec.structs.replace(ask, memory_mib=min(1, ask.memory_mib))
        usable = gpus.admitting(nodes, shape, least)
        rows = node_rules.selected(nodes, rules) & node_rules.tolerated(nodes, rules)
        rows &= gpus.enough(usable, ask.gpus)
        self.gpu_mib = int((nodes.free_mib * (usable & rows)).max(initial=0))
        self.of = functools.cache(lambda resource: int(nodes.free(resource)[rows].max(initial=0)))
