"""Whether a node can hold the pod to its slices as firmly as the two of them ask.

A MIG instance always can, so a node that falls short still offers those.
"""

from collections.abc import Callable, Iterator, Sequence

from vgpu_api import names
from vgpu_api.vgpunodes import Enforcement
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.nodes import Gpu, Inventory
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.model.reasons import Reason
from vgpu_operator.core.placement.filters.protocol import Verdict

NO_CAP_YET = Reason("unable to cap GPU memory yet, and so taking only whole GPUs")
NO_CAP = Reason("with only the watchdog, where it asks for hard isolation")
_NO_DRIVER = "without driver limits, which hard isolation needs"
NO_CAP_WITHOUT_LIBRARY = Reason(f'{_NO_DRIVER} beside {names.PRELOAD}: "false"')
NO_CAP_ON_SEVERAL = Reason(f"{_NO_DRIVER} for part of several GPUs")

_Test = Callable[[Inventory], bool]


def verdicts(nodes: NodeTable, shape: Shape) -> Iterator[Verdict]:
    """They are about ordinary GPUs."""
    for reason, test in _needs(shape):
        yield Verdict(reason, _nodes_where(nodes, test))


def usable(nodes: NodeTable, shape: Shape) -> Mask:
    """A GPU array, or a row of one where no node has an instance."""
    mask = nodes.everywhere()
    for verdict in verdicts(nodes, shape):
        mask &= verdict.passing
    return mask | nodes.instances() if nodes.any_instances else mask


def usable_on(node: NodeInfo, shape: Shape) -> Sequence[Gpu]:
    """The same for one node that has passed the filters."""
    inventory = node.inventory
    if inventory and inventory.has_instances and not suffices(inventory, shape):
        return [gpu for gpu in node.gpus if gpu.mig]
    return node.gpus


def suffices(inventory: Inventory, shape: Shape) -> bool:
    return all(test(inventory) for _, test in _needs(shape))


def capping(nodes: NodeTable, *, preload: bool) -> Mask:
    """The nodes that cap memory. `preload` says whether the library counts."""
    return _nodes_where(nodes, _caps if preload else _has_driver_limits)


def _needs(shape: Shape) -> Iterator[tuple[Reason, _Test]]:
    if shape.preload and shape.shares_gpus:
        yield NO_CAP_YET, _awaits_no_cap
    if not (shape.needs_memory_cap and shape.asks):
        return
    if not shape.preload:
        yield NO_CAP_WITHOUT_LIBRARY, _has_driver_limits
    elif any(ask.gpus > 1 and not ask.whole for ask in shape.asks):
        # HAMi-core mixes up the GPUs of a process that sets CUDA_VISIBLE_DEVICES.
        yield NO_CAP_ON_SEVERAL, _has_driver_limits
    else:
        yield NO_CAP, _caps


def _awaits_no_cap(inventory: Inventory) -> bool:
    return not inventory.awaits_cap


def _has_driver_limits(inventory: Inventory) -> bool:
    return inventory.enforcement == Enforcement.DRIVER


def _caps(inventory: Inventory) -> bool:
    return inventory.enforcement in (Enforcement.DRIVER, Enforcement.PRELOAD)


def _nodes_where(nodes: NodeTable, test: _Test) -> Mask:
    def compute() -> Mask:
        return nodes.only(n.name for n in nodes.node_infos if n.inventory and test(n.inventory))

    return nodes.memo(test, compute)
