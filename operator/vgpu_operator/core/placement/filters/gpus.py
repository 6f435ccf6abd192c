"""Whether each container, taken alone, finds enough GPUs with room."""

from collections.abc import Iterator

import numpy as np

from vgpu_api import names
from vgpu_api.asks import Ask
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model import gpu_fit
from vgpu_operator.core.model.columns import Floats, Mask, Numbers
from vgpu_operator.core.model.gpu_fit import Room
from vgpu_operator.core.model.pods import ANY_GPU, Shape
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.placement.filters import enforcement
from vgpu_operator.core.placement.filters.protocol import Query, Verdict

NOT_READY = Reason("not ready for slices")
WRONG_GPUS = Reason("without a GPU of an allowed model or UUID")
NO_INSTANCE = Reason(f"without the MIG instance that {names.MIG} asks for")
ONLY_INSTANCES = Reason("with only MIG instances that do not suit it")
NO_ROOM = Reason("without enough GPU room", ClusterEvent.ROOM)
NOT_TOGETHER = Reason(
    "with GPU room for each container, but not for all at once", ClusterEvent.ROOM
)

_ALL = slice(None)


def check(ledger: Ledger, query: Query) -> Iterator[Verdict]:
    shape, nodes = query.shape, ledger.nodes
    if not shape.asks:
        return
    yield Verdict(NOT_READY, nodes.ready)
    if shape.gpu_rules != ANY_GPU:
        if pool := shape.gpu_rules.pool:
            yield Verdict(Reason(f"outside pool {pool}"), nodes.in_pool(pool))
        yield Verdict(WRONG_GPUS, enough(nodes.allowed_by(shape.gpu_rules), 1))
    if nodes.any_instances or shape.asks[0].needs_instance:
        yield from _with_instances(nodes, shape)
    else:
        yield from enforcement.verdicts(nodes, shape)
        for ask in shape.asks:
            yield Verdict(NO_ROOM, enough(admitting(nodes, shape, ask), ask.gpus))
    if len(shape.phases[0]) > 1:
        lasting = [ask for ask in shape.asks if ask.container in shape.phases[0]]
        memory = sum(ask.gpus * ask.memory_mib for ask in lasting)
        cores = sum(ask.gpus * ask.cores for ask in lasting)
        has_memory = nodes.unbooked_mib.clip(0).sum(axis=0) >= memory
        yield Verdict(NOT_TOGETHER, has_memory & (nodes.free_cores.sum(axis=0) >= cores))


def _with_instances(nodes: NodeTable, shape: Shape) -> Iterator[Verdict]:
    has_instances = nodes.everywhere()
    for ask in shape.asks:
        suited = suiting(nodes, shape, ask)
        yield Verdict(NO_INSTANCE if ask.needs_instance else ONLY_INSTANCES, enough(suited, 1))
        has_instances &= enough(suited & nodes.instances(), ask.gpus)
    for reason, passing in enforcement.verdicts(nodes, shape):
        yield Verdict(reason, passing | has_instances)
    usable = enforcement.usable(nodes, shape)
    for ask in shape.asks:
        yield Verdict(NO_ROOM, enough(admitting(nodes, shape, ask) & usable, ask.gpus))


def suiting(nodes: NodeTable, shape: Shape, ask: Ask) -> Mask:
    """The GPUs of a kind that one container may have, whatever room they have left."""
    return nodes.allowed_by(shape.gpu_rules) & (memory_of(nodes, ask) < gpu_fit.UNSUITED)


def enough(gpus: Mask, count: int) -> Mask:
    mask: Mask = np.add.reduce(gpus.view(np.int8), axis=0, dtype=np.int8) >= count
    return mask


def admitting(nodes: NodeTable, shape: Shape, ask: Ask, rows: Numbers | slice = _ALL) -> Mask:
    """The GPUs that can take one container of the pod."""
    wanted = memory_of(nodes, ask)
    room = Room(nodes.free_mib[:, rows], nodes.free_cores[:, rows], nodes.tenants[:, rows])
    mask: Mask = room.admits(ask, wanted if isinstance(wanted, int) else wanted[:, rows])
    if shape.gpu_rules != ANY_GPU:
        mask &= nodes.allowed_by(shape.gpu_rules)[:, rows]
    return mask


def memory_of(nodes: NodeTable, ask: Ask) -> int | Floats:
    def share() -> Floats:
        mib = nodes.total_mib.astype(np.int64) * ask.memory_percent // 100
        return np.maximum(mib, 1).astype(np.float32)

    if nodes.any_instances or ask.needs_instance:
        return nodes.by_kind(gpu_fit.memory_on, ask)
    return ask.memory_mib or nodes.memo(("percent", ask.memory_percent), share)
