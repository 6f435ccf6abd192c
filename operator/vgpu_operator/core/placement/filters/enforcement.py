"""Whether a node can hold the pod to its slices as firmly as the two of them ask."""

from collections.abc import Iterator

from vgpu_api import names
from vgpu_api.vgpunodes import Enforcement
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.model.reasons import Reason
from vgpu_operator.core.placement.filters.protocol import Verdict

NO_CAP_YET = Reason("unable to cap GPU memory yet, and so taking only whole GPUs")
NO_CAP = Reason("with only the watchdog, where it asks for hard isolation")
_NO_DRIVER = "without driver limits, which hard isolation needs"
NO_CAP_WITHOUT_LIBRARY = Reason(f'{_NO_DRIVER} beside {names.PRELOAD}: "false"')
NO_CAP_ON_SEVERAL = Reason(f"{_NO_DRIVER} for part of several GPUs")


def verdicts(nodes: NodeTable, shape: Shape) -> Iterator[Verdict]:
    if shape.preload and shape.shares_gpus:
        yield Verdict(NO_CAP_YET, _not_awaiting_a_cap(nodes))
    if not (shape.needs_memory_cap and shape.asks):
        return
    if not shape.preload:
        yield Verdict(NO_CAP_WITHOUT_LIBRARY, capping(nodes, preload=False))
    elif any(ask.gpus > 1 and not ask.whole for ask in shape.asks):
        # HAMi-core mixes up the GPUs of a process that sets CUDA_VISIBLE_DEVICES.
        yield Verdict(NO_CAP_ON_SEVERAL, capping(nodes, preload=False))
    else:
        yield Verdict(NO_CAP, capping(nodes, preload=True))


def passing(nodes: NodeTable, shape: Shape) -> Mask:
    mask = nodes.everywhere()
    for verdict in verdicts(nodes, shape):
        mask &= verdict.passing
    return mask


def capping(nodes: NodeTable, *, preload: bool) -> Mask:
    """The nodes that cap memory. `preload` says whether the library counts."""
    levels = (Enforcement.DRIVER, Enforcement.PRELOAD) if preload else (Enforcement.DRIVER,)

    def compute() -> Mask:
        inventories = ((each.name, each.inventory) for each in nodes.node_infos)
        return nodes.only(name for name, it in inventories if it and it.enforcement in levels)

    return nodes.memo(("capping", preload), compute)


def _not_awaiting_a_cap(nodes: NodeTable) -> Mask:
    def compute() -> Mask:
        return ~nodes.only(
            h.name for h in nodes.node_infos if h.inventory and h.inventory.awaits_cap
        )

    return nodes.memo("not awaiting a cap", compute)
