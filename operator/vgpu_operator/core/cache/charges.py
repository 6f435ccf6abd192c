"""What slices cost their queue, in thousandths of a GPU."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from vgpu_api import slices
from vgpu_api.asks import Ask
from vgpu_api.slices import Load
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model import gpu_fit
from vgpu_operator.core.model.columns import Mask, Numbers
from vgpu_operator.core.model.nodes import Gpu
from vgpu_operator.core.model.pods import PendingPod, Shape

Price = tuple[int, int]
"""A GPU's size in MiB, and the charge for all of it."""


def of_loads(loads: Mapping[str, Load], gpus: Iterable[Gpu]) -> int:
    """On a GPU that is not known, only the compute can be counted."""
    prices = {gpu.uuid: (gpu.size_mib, gpu.cost) for gpu in gpus if gpu.uuid in loads}
    return sum(
        _of_share(load.memory_mib, load.cores, prices.get(uuid, (0, 1000)))
        for uuid, load in loads.items()
    )


def least_of(nodes: NodeTable, pods: Sequence[PendingPod]) -> int:
    if len(pods) == 1:
        return least(nodes, pods[0].shape)
    shapes = collections.Counter(pod.shape.unlabelled for pod in pods)
    return sum(count * least(nodes, shape) for shape, count in shapes.items())


def least(nodes: NodeTable, shape: Shape, pool: str | None = None) -> int:
    """The smallest charge that any placement could have, or any on the nodes of one pool."""
    if not shape.asks:
        return 0
    if nodes.any_instances and (charge := _least_with_instances(nodes, shape, pool)):
        return charge
    return _least_at(_prices(nodes, shape, pool), shape.asks, shape.phases[0])


@functools.lru_cache(maxsize=4096)
def _least_at(prices: frozenset[Price], asks: tuple[Ask, ...], together: tuple[str, ...]) -> int:
    cheapest = [min(_of_ask(ask, price) for price in _holding(ask, prices)) for ask in asks]
    if len(cheapest) == 1:
        return cheapest[0]
    # Containers that share a GPU are charged for the larger of its two sums.
    lasting = [ask for ask in asks if ask.container in together]
    memory = sum(
        min(a.gpus * a.memory_on(size) * cost / size for size, cost in prices) for a in lasting
    )
    compute = sum(ask.gpus * ask.cores for ask in lasting) * min(cost for _, cost in prices) / 100
    return max(*cheapest, math.floor(memory), math.floor(compute))


def _least_with_instances(nodes: NodeTable, shape: Shape, pool: str | None) -> int:
    """Zero where no container could get a MIG instance."""

    def compute() -> int:
        kinds = nodes.kinds().values_at(_allowed(nodes, shape, pool).ravel())
        cheapest, unshared, has_instance = {}, set(), False
        for ask in shape.asks:
            gpus = [g for g in kinds if g and gpu_fit.memory_on(g, ask) <= g.size_mib]
            prices = (
                ask.gpus * g.cost if g.mig else _of_ask(ask, (g.size_mib, g.cost)) for g in gpus
            )
            cheapest[ask.container] = min(prices, default=0)
            has_instance |= any(gpu.mig for gpu in gpus)
            if all(gpu.mig for gpu in gpus):
                unshared.add(ask.container)
        together = sum(cheapest[name] for name in unshared.intersection(shape.phases[0]))
        return max(together, *cheapest.values()) if has_instance else 0

    return nodes.memo(("instance charge", shape.asks, shape.phases, shape.gpu_rules, pool), compute)


def least_of_total(nodes: NodeTable, memory_mib: int, percent: int) -> int:
    """The smallest charge for amounts that may be spread over any GPUs."""
    prices = _prices(nodes, Shape())
    share: float = min(slices.dominant_share(memory_mib, s, percent, c) for s, c in prices)
    return math.floor(share)


def costs(nodes: NodeTable) -> Numbers:
    return nodes.memo("costs", lambda: nodes.of_gpus(lambda gpu: gpu.cost))


def _prices(nodes: NodeTable, shape: Shape, pool: str | None = None) -> frozenset[Price]:
    def compute() -> frozenset[Price]:
        column = nodes.gpu_column("prices", lambda gpu: (gpu.size_mib, gpu.cost))
        allowed = _allowed(nodes, shape, pool)
        if nodes.any_instances and (ordinary := allowed & ~nodes.instances()).any():
            allowed = ordinary
        found = column.values_at(allowed.ravel())
        return frozenset([price for price in found if price and price[0]] or [(1, 1)])

    return nodes.memo(("prices", shape.gpu_rules, pool), compute)


def _allowed(nodes: NodeTable, shape: Shape, pool: str | None) -> Mask:
    return nodes.allowed_by(shape.gpu_rules) & (pool is None or nodes.in_pool(pool))


def _holding(ask: Ask, prices: frozenset[Price]) -> Iterable[Price]:
    return [price for price in prices if price[0] >= ask.memory_mib] or prices


def _of_ask(ask: Ask, price: Price) -> int:
    return ask.gpus * _of_share(ask.memory_on(price[0]), ask.cores, price)


def _of_share(memory_mib: int, cores: int, price: Price) -> int:
    size_mib, cost = price
    memory_mib = min(memory_mib, size_mib)
    share: float = slices.dominant_share(memory_mib, size_mib or 1, cores, cost)
    return math.ceil(share)
