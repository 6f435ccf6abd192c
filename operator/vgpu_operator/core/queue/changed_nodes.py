"""A quick look at the few nodes that have changed, which spares most requests a full search."""

import functools

from vgpu_api.asks import Ask
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model import gpu_fit
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.queue.scheduling_queue import Entry

MOST_LOOKS = 16  # With more changes at once, a full search is cheaper than a look at each.


class ChangedNodes:
    """Says whether some nodes may have room for an entry. It can be wrong only by saying yes."""

    def __init__(self, cache: Cache, names: frozenset[str]) -> None:
        self.names = names
        self._cache = cache

    def may_help(self, entry: Entry) -> bool:
        if len(self.names) > MOST_LOOKS:
            return True
        # What is nominated has room in the future already, and looks for room now.
        return any(map((self._now if entry.nominated else self._future).may_fit, entry.shapes))

    @functools.cached_property
    def _now(self) -> "_Nodes":
        return _Nodes([self._cache.ledger.node_info(name).settled for name in self.names])

    @functools.cached_property
    def _future(self) -> "_Nodes":
        nodes = map(self._cache.future.node_info, self.names)
        return _Nodes([node.without(lambda each: each.is_passable) for node in nodes])


class _Nodes:
    """A few nodes, with what has been found out about them for earlier shapes."""

    def __init__(self, nodes: list[NodeInfo]) -> None:
        self._nodes = nodes
        free = (gpu.free_mib(node.load(gpu)) for node in nodes for gpu in node.gpus)
        self._largest_mib = max(free, default=0)
        self._with_gpus_for: dict[tuple[Ask, ...], list[NodeInfo]] = {}

    def may_fit(self, shape: Shape) -> bool:
        if not self._nodes or any(ask.memory_mib > self._largest_mib for ask in shape.asks):
            return False
        if (nodes := self._with_gpus_for.get(shape.asks)) is None:
            nodes = [node for node in self._nodes if _has_gpus_for(node, shape.asks)]
            self._with_gpus_for[shape.asks] = nodes
        wanted = shape.footprint.resources
        return any(all(node.free(name) >= amount for name, amount in wanted) for node in nodes)


def _has_gpus_for(node: NodeInfo, asks: tuple[Ask, ...]) -> bool:
    return all(
        sum(gpu_fit.admits(gpu, node.load(gpu), ask) for gpu in node.gpus) >= ask.gpus
        for ask in asks
    )
