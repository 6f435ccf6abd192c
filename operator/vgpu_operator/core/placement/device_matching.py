"""Gives each of several requests its own devices, within the constraints between them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from vgpu_api.k8s.resource_claims import DeviceId
from vgpu_operator.core import pacing
from vgpu_operator.core.model.devices import Offer

# The values of several constraints multiply. After this many choices, a node is given up.
_MOST_TRIES = 500


class Demand(NamedTuple):
    """How many devices one request needs, and those that it could have, the best first."""

    number: int
    offers: Sequence[Offer]


class Tie(NamedTuple):
    """The demands, by position, whose devices must share an attribute's value."""

    attribute: str
    demands: frozenset[int]
    value: Hashable = None  # It is set where a GPU has decided it.


def solve(demands: Sequence[Demand], ties: Sequence[Tie]) -> list[list[DeviceId]] | None:
    """Returns the devices of each demand, or None where there is no way."""
    tries = iter(range(_MOST_TRIES))

    def narrow(demands: Sequence[Demand], ties: Sequence[Tie]) -> list[list[DeviceId]] | None:
        pacing.checkpoint()
        if next(tries, None) is None or (found := _matching(demands)) is None:
            return None
        if not ties:
            return found
        tie, *rest = ties
        offered = (offer.attribute(tie.attribute) for offer in demands[min(tie.demands)].offers)
        values = [tie.value] if tie.value else dict.fromkeys(filter(None, offered))
        return next(
            filter(None, (narrow(_tied(demands, tie, each), rest) for each in values)), None
        )

    return narrow(demands, sorted(ties, key=lambda tie: not tie.value))


def _tied(demands: Sequence[Demand], tie: Tie, value: Hashable) -> list[Demand]:
    return [
        Demand(count, [each for each in offers if each.attribute(tie.attribute) == value])
        if at in tie.demands
        else Demand(count, offers)
        for at, (count, offers) in enumerate(demands)
    ]


def _matching(demands: Sequence[Demand]) -> list[list[DeviceId]] | None:
    """A bipartite matching: a demand takes another's device if that one can get a new one."""
    owners: dict[DeviceId, int] = {}

    def serve(at: int, asked: set[int]) -> bool:
        asked.add(at)
        wanted = [offer.id for offer in demands[at].offers]
        device = next((each for each in wanted if each not in owners), None) or next(
            (each for each in wanted if owners[each] not in asked and serve(owners[each], asked)),
            None,
        )
        if device:
            owners[device] = at
        return device is not None

    wants = (at for at, demand in enumerate(demands) for _ in range(demand.number))
    return _by_demand(owners, len(demands)) if all(serve(at, set()) for at in wants) else None


def _by_demand(owners: Mapping[DeviceId, int], count: int) -> list[list[DeviceId]]:
    devices: list[list[DeviceId]] = [[] for _ in range(count)]
    for device, at in owners.items():
        devices[at].append(device)
    return devices
