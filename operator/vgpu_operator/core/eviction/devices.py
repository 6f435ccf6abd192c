"""On one node, the units to evict for one pod, chosen GPU by GPU."""

from collections.abc import Iterable

from vgpu_api.asks import Ask
from vgpu_api.slices import IDLE, Load
from vgpu_operator.core.hosts import Host
from vgpu_operator.core.nodes import Gpu
from vgpu_operator.core.pods import Booking, Shape
from vgpu_operator.core.sharing.units import Unit

Stakes = dict[Unit, list[Booking]]
"""What each unit has on the node."""


def stakes_on(host: Host, units: Iterable[Unit]) -> Stakes:
    """The cheapest first. Units that have already left the node are left out."""
    stakes = {
        unit: [host.bookings[each.uid] for each in unit.members if each.uid in host.bookings]
        for unit in sorted(units, key=lambda unit: (unit.lost, len(unit.members), unit.order))
    }
    return {unit: bookings for unit, bookings in stakes.items() if bookings}


def price_of(units: Iterable[Unit]) -> tuple[int, int, list[tuple[int, str, int]]]:
    units = list(units)
    pods = sum(len(unit.members) for unit in units)
    return sum(unit.lost for unit in units), pods, sorted(unit.order for unit in units)


def choose(host: Host, shape: Shape, stakes: Stakes) -> list[Unit] | None:
    """Enough for its largest container and its node resources, or None where all are too few."""
    chosen: list[Unit] = []
    if shape.asks:
        ask = shape.largest_ask
        on_gpu: dict[str, list[Unit]] = {}
        for unit, bookings in stakes.items():
            for uuid in {uuid for booking in bookings for uuid in booking.loads}:
                on_gpu.setdefault(uuid, []).append(unit)
        gpus = (gpu for gpu in host.gpus if shape.gpu_rules.allows(gpu))
        cleared = (_clear(host, gpu, ask, on_gpu.get(gpu.uuid, []), stakes) for gpu in gpus)
        options = sorted((units for units in cleared if units is not None), key=price_of)
        if len(options) < ask.gpus:
            return None
        chosen = list(dict.fromkeys(unit for units in options[: ask.gpus] for unit in units))
    return _with_resources(host, shape, chosen, stakes)


def _clear(host: Host, gpu: Gpu, ask: Ask, units: list[Unit], stakes: Stakes) -> list[Unit] | None:
    def is_enough(evicted: Iterable[Unit]) -> bool:
        load: Load = host.load(gpu)
        for booking in _bookings_of(evicted, stakes):
            load = load.plus(booking.loads.get(gpu.uuid, IDLE), -1)
        return gpu.admits(ask, load)

    if not is_enough(units):
        return None
    # Sparing the dearest first leaves the cheap ones, but one unit alone can still be cheaper.
    needed = list(units)
    for unit in reversed(units):
        if is_enough(fewer := [other for other in needed if other is not unit]):
            needed = fewer
    alone = [[unit] for unit in units if len(needed) > 1 and is_enough([unit])]
    return min([needed, *alone], key=price_of) if alone else needed


def _with_resources(
    host: Host, shape: Shape, chosen: list[Unit], stakes: Stakes
) -> list[Unit] | None:
    for resource, amount in shape.footprint.resources:
        if host.free(resource) >= amount:
            continue

        def freed_by(units: Iterable[Unit], resource: str = resource) -> int:
            bookings = _bookings_of(units, stakes)
            return sum(dict(each.footprint.resources).get(resource, 0) for each in bookings)

        helpful = (unit for unit in stakes if unit not in chosen and freed_by([unit]))
        while host.free(resource, less=freed_by(chosen)) < amount:
            if (unit := next(helpful, None)) is None:
                return None
            chosen.append(unit)
    return chosen


def _bookings_of(units: Iterable[Unit], stakes: Stakes) -> Iterable[Booking]:
    return {booking.uid: booking for unit in units for booking in stakes[unit]}.values()
