"""Rules out the nodes whose GPUs would cost more than the queue has left."""

from collections.abc import Iterator

import numpy as np

from vgpu_api import slices
from vgpu_operator.core.cache import charges
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.placement.filters import gpus
from vgpu_operator.core.placement.filters.protocol import Query, Verdict

TOO_DEAR = Reason(
    "where it would cost more than its queue has left", ClusterEvent.QUOTA | ClusterEvent.ROOM
)
POOL_USED_UP = Reason("in a pool where its queue has too little left", ClusterEvent.QUOTA)


def check(ledger: Ledger, query: Query) -> Iterator[Verdict]:
    """This is only a first sieve, with a margin for rounding. The assignment counts exactly."""
    shape, headroom = query.shape, query.headroom
    if headroom is None or not shape.asks:
        return
    nodes, ask = ledger.nodes, shape.largest_ask
    costs = charges.costs(nodes)
    least_left = headroom.total
    if headroom.pools:
        yield Verdict(POOL_USED_UP, open_nodes(nodes, headroom))
        least_left = min((left for left in map(headroom.on, headroom.pools) if left > 0), default=0)
    if ask.gpus * nodes.memo("dearest", lambda: costs.max(initial=0)) > least_left:
        memory = gpus.memory_of(nodes, ask)
        charge = slices.dominant_share(memory, nodes.total_mib, ask.cores, costs, np.maximum)
        cheapest = np.where(gpus.admitting(nodes, shape, ask), charge, np.inf).min(axis=0)
        yield Verdict(TOO_DEAR, cheapest * ask.gpus <= nodes.pools().map(headroom.on) + 1)


def open_nodes(nodes: NodeTable, headroom: Headroom | None) -> Mask:
    """The nodes of the pools in which anything is left."""
    if headroom is None or not headroom.pools:
        return nodes.everywhere()
    return nodes.pools().where(lambda pool: headroom.on(pool) > 0)
