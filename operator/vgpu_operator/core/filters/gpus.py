"""Whether each container, taken alone, finds enough GPUs with room."""

from collections.abc import Iterator

import numpy as np

from vgpu_api.asks import Ask
from vgpu_operator.core.columns import Floats, Mask, Numbers
from vgpu_operator.core.filters import enforcement
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.node_table import NodeTable
from vgpu_operator.core.pods import ANY_GPU, Shape
from vgpu_operator.core.refusals import Change, Refusal, Verdict

NOT_READY = Refusal("not ready for slices")
WRONG_GPUS = Refusal("without a GPU of an allowed model or UUID")
NO_ROOM = Refusal("without enough GPU room", Change.ROOM)
NOT_TOGETHER = Refusal("with GPU room for each container, but not for all at once", Change.ROOM)

_ALL = slice(None)


def check(ledger: Ledger, shape: Shape) -> Iterator[Verdict]:
    if not shape.asks:
        return
    nodes = ledger.nodes
    yield Verdict(NOT_READY, nodes.ready)
    if shape.gpu_rules != ANY_GPU:
        yield Verdict(WRONG_GPUS, enough(nodes.allowed_by(shape.gpu_rules), 1))
    yield from enforcement.verdicts(nodes, shape)
    for ask in shape.asks:
        yield Verdict(NO_ROOM, enough(admitting(nodes, shape, ask), ask.gpus))
    if len(shape.phases[0]) > 1:
        lasting = [ask for ask in shape.asks if ask.container in shape.phases[0]]
        memory = nodes.unbooked_mib.clip(0).sum(axis=0) >= sum(
            a.gpus * a.memory_mib for a in lasting
        )
        compute = nodes.free_cores.sum(axis=0) >= sum(ask.gpus * ask.cores for ask in lasting)
        yield Verdict(NOT_TOGETHER, memory & compute)


def enough(gpus: Mask, count: int) -> Mask:
    mask: Mask = gpus.sum(axis=0, dtype=np.int8) >= count
    return mask


def admitting(nodes: NodeTable, shape: Shape, ask: Ask, rows: Numbers | slice = _ALL) -> Mask:
    """`Gpu.admits` for every GPU at once."""
    wanted = memory_of(nodes, ask)
    mask: Mask = nodes.free_mib[:, rows] >= (wanted if isinstance(wanted, int) else wanted[:, rows])
    if ask.cores == 100:
        mask &= nodes.tenants[:, rows] == 0
    elif ask.cores:
        mask &= nodes.free_cores[:, rows] >= ask.cores
    if shape.gpu_rules != ANY_GPU:
        mask &= nodes.allowed_by(shape.gpu_rules)[:, rows]
    return mask


def memory_of(nodes: NodeTable, ask: Ask) -> int | Floats:
    def share() -> Floats:
        mib = nodes.total_mib.astype(np.int64) * ask.memory_percent // 100
        return np.maximum(mib, 1).astype(np.float32)

    return ask.memory_mib or nodes.memo(("percent", ask.memory_percent), share)
