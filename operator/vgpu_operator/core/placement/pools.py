"""Which pools a request could use, and in which order it tries them."""

import collections
from collections.abc import Iterator, Sequence

from vgpu_operator.core.cache import charges
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.pods import PendingPod, Shape
from vgpu_operator.core.model.prospects import Prospects
from vgpu_operator.core.model.queue_tree import NO_POOL
from vgpu_operator.core.model.requests import Requester
from vgpu_operator.core.placement.filters.protocol import Query
from vgpu_operator.core.placement.packing.policy import BEST_FIT
from vgpu_operator.core.placement.search import Search


def prospects_of(cache: Cache, pods: Sequence[PendingPod]) -> Prospects:
    if not cache.queue_usage.tree.has_pools:
        return Prospects([(1, {NO_POOL: charges.least_of(cache.ledger.nodes, pods)})])
    shapes = collections.Counter(pod.shape.alone for pod in pods if pod.shape.asks)
    return Prospects((count, _least_by_pool(cache, shape)) for shape, count in shapes.items())


def preferences(
    usage: QueueUsage, requester: Requester, prospects: Prospects, headroom: Headroom | None
) -> Iterator[Headroom]:
    """Yields the parts of its headroom to try, and at last all of it.

    First comes its own guarantee, then that of each queue above, and then what it can borrow.
    Within each, a gang tries one pool before several, beginning with one that it is in already.
    """
    allowed, tried = headroom or Headroom.unlimited(usage.tree.pools), []
    guarantees = (
        allowed.within((pool, usage.owed(queue, pool)) for pool in prospects.least)
        for queue in usage.tree.path(requester.queue)
    )
    home = usage.charges_of(usage.gang(requester.gang))
    whole = [pool for pool in prospects.whole if prospects.can_span or pool in home]
    whole.sort(key=lambda pool: (-home[pool], prospects.charge_in(pool)))
    for level in *guarantees, allowed:
        for part in map(prospects.usable, (*(level.only([pool]) for pool in whole), level)):
            if part not in tried and not prospects.exceed(part):
                tried.append(part)
                yield part


def _least_by_pool(cache: Cache, shape: Shape) -> dict[str, int]:
    """A pool counts where one of its nodes could take the pod when empty."""
    nodes, tree = cache.ledger.nodes, cache.queue_usage.tree

    def compute() -> dict[str, int]:
        possible, least = Search(cache.vacant, Query(shape), BEST_FIT).passing(), dict[str, int]()
        for name in nodes.pools().values_at(possible):
            charge, pool = charges.least(nodes, shape, name), tree.pool_for(name)
            least[pool] = min(charge, least.get(pool, charge))
        return least or {NO_POOL: charges.least(nodes, shape)}

    return nodes.memo(("least", shape, tree.pools), compute)
