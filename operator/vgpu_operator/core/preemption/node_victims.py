"""Chooses, on one node and GPU by GPU, the units to evict for one pod."""

from collections.abc import Callable, Iterable

from vgpu_api.asks import Ask
from vgpu_api.slices import IDLE
from vgpu_operator.core.model import gpu_fit
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.nodes import Gpu
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.placement.filters import enforcement
from vgpu_operator.core.preemption.units import Unit

Stakes = dict[Unit, list[Allocation]]
"""What each unit has on the node."""


def stakes_on(node: NodeInfo, units: Iterable[Unit]) -> Stakes:
    """Puts the cheapest first, and leaves out the units that are no longer on the node."""
    stakes = {
        unit: [each for each in unit.members if each.uid in node.allocations]
        for unit in sorted(units, key=lambda unit: (unit.lost, len(unit.members), unit.order))
    }
    return {unit: allocations for unit, allocations in stakes.items() if allocations}


def price_of(units: Iterable[Unit]) -> tuple[int, int, list[tuple[object, ...]]]:
    """Sorts by the work that is lost, then by the number of pods, and then by age."""
    units = list(units)
    pods = sum(len(unit.members) for unit in units)
    return sum(unit.lost for unit in units), pods, sorted(unit.order for unit in units)


def spare(units: list[Unit], is_enough: Callable[[list[Unit]], bool]) -> list[Unit]:
    """Drops, from the last to the first, each unit that the rest are enough without."""
    needed = list(units)
    for unit in reversed(units):
        if is_enough(fewer := [other for other in needed if other is not unit]):
            needed = fewer
    return needed


def choose(node: NodeInfo, shape: Shape, stakes: Stakes) -> list[Unit] | None:
    """Frees enough for the largest container and the node's resources, or returns None."""
    chosen: list[Unit] = []
    if shape.asks:
        ask = shape.largest_ask
        on_gpu: dict[str, list[Unit]] = {}
        for unit, allocations in stakes.items():
            for uuid in {uuid for allocation in allocations for uuid in allocation.loads}:
                on_gpu.setdefault(uuid, []).append(unit)
        gpus = (gpu for gpu in enforcement.usable_on(node, shape) if shape.gpu_rules.allows(gpu))
        cleared = (_clear(node, gpu, ask, on_gpu.get(gpu.uuid, []), stakes) for gpu in gpus)
        options = sorted((units for units in cleared if units is not None), key=price_of)
        if len(options) < ask.gpus:
            return None
        chosen = list(dict.fromkeys(unit for units in options[: ask.gpus] for unit in units))
    return _with_resources(node, shape, chosen, stakes)


def _clear(
    node: NodeInfo, gpu: Gpu, ask: Ask, units: list[Unit], stakes: Stakes
) -> list[Unit] | None:
    def is_enough(evicted: Iterable[Unit]) -> bool:
        load = node.load(gpu)
        for allocation in _allocations_of(evicted, stakes):
            load = load.plus(allocation.loads.get(gpu.uuid, IDLE), -1)
        return gpu_fit.admits(gpu, load, ask)

    if not is_enough(units):
        return None
    # Sparing the dearest first leaves the cheap ones, but one unit alone can still be cheaper.
    needed = spare(units, is_enough)
    alone = [[unit] for unit in units if len(needed) > 1 and is_enough([unit])]
    return min([needed, *alone], key=price_of) if alone else needed


def _with_resources(
    node: NodeInfo, shape: Shape, chosen: list[Unit], stakes: Stakes
) -> list[Unit] | None:
    for resource, amount in shape.footprint.resources:
        if node.free(resource) >= amount:
            continue

        def freed_by(units: Iterable[Unit], resource: str = resource) -> int:
            allocations = _allocations_of(units, stakes)
            return sum(dict(each.footprint.resources).get(resource, 0) for each in allocations)

        helpful = (unit for unit in stakes if unit not in chosen and freed_by([unit]))
        while node.free(resource, less=freed_by(chosen)) < amount:
            if (unit := next(helpful, None)) is None:
                return None
            chosen.append(unit)
    return chosen


def _allocations_of(units: Iterable[Unit], stakes: Stakes) -> Iterable[Allocation]:
    return {each.uid: each for unit in units for each in stakes[unit]}.values()
