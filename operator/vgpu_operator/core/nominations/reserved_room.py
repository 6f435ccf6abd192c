"""Reserved GPUs in the ledger, and which requests may set them aside."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from vgpu_api.slices import Load
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import Footprint
from vgpu_operator.core.model.requests import Request
from vgpu_operator.core.model.reservations import RESERVED, Booking, Place, Reservation
from vgpu_operator.core.nominations.borrowers import Borrowers, Protection


class Lot(NamedTuple):
    """The GPUs of one node that the same reservations have, one after another.

    Its allocation lies on top of the pods that are there, as a fence does.
    """

    allocation: Allocation
    reservations: tuple[Reservation, ...]

    def is_used_by(self, pod: Allocation) -> bool:
        return pod.node == self.allocation.node and not pod.loads.keys().isdisjoint(
            self.allocation.loads
        )


def lots_of(bookings: Iterable[Booking], nodes: Mapping[str, NodeInfo]) -> Iterator[Lot]:
    holders: dict[Place, tuple[Reservation, ...]] = collections.defaultdict(tuple)
    for booking in sorted(bookings, key=lambda each: each.reservation.start):
        for place in booking.places:
            holders[place] += (booking.reservation,)
    alike: dict[tuple[str, tuple[Reservation, ...]], set[str]] = collections.defaultdict(set)
    for (node, uuid), reservations in sorted(holders.items()):
        alike[node, reservations].add(uuid)
    for (node, reservations), uuids in alike.items():
        name = ", ".join(each.name for each in reservations)
        allocation = Allocation(
            uid=f"{Owner.RESERVATION.name} {name} {node}",
            name=name,
            owner=Owner.RESERVATION,
            state=State.FENCED,
            node=node,
            footprint=Footprint(namespace="", resources=((RESERVED, len(uuids)),)),
            loads={g.uuid: Load(g.memory_mib, 100, 1) for g in nodes[node].gpus if g.uuid in uuids},
        )
        yield Lot(allocation, reservations)


class Refusal(NamedTuple):
    """A reservation that keeps a request from a lot, and why it lends it none."""

    lot: Lot
    reservation: Reservation
    protection: Protection | None  # None where it has started.


class Access(NamedTuple):
    """The reserved room as one request sees it."""

    own: Sequence[str] = ()  # The UIDs of the allocations that it may set aside in any case.
    lent: Sequence[Refusal] = ()  # These refusals hold only if a guarantee would cover it.
    closed: Sequence[Refusal] = ()
    preferred_gpus: frozenset[str] = frozenset()

    @property
    def usable(self) -> list[str]:
        return [*self.own, *(each.lot.allocation.uid for each in self.lent)]


class ReservedRoom(NamedTuple):
    """All the reserved GPUs at one moment."""

    lots: Sequence[Lot]
    now: float

    def access_for(self, cache: Cache, request: Request) -> Access:
        borrowers, queue = Borrowers(cache, self.now), request.requester.queue
        reservations = {each for lot in self.lots for each in lot.reservations}
        refusals = {
            each: borrowers.protection_of(request, each)
            for each in reservations
            if not borrowers.owns(queue, each)
        }
        own, lent, closed, preferred = list[str](), [], [], set[str]()
        for lot in self.lots:
            others = [each for each in lot.reservations if each in refusals]
            first = lot.reservations[0]
            # A later reservation of the same GPUs cannot keep the owner from its own.
            if first not in refusals and first.is_active(self.now):
                own += [lot.allocation.uid, *_fences_of_others(cache, lot, first)]
                preferred.update(lot.allocation.loads)
            elif not others:
                own.append(lot.allocation.uid)
            elif refuser := next(filter(refusals.get, others), None):
                why = None if refuser.is_active(self.now) else refusals[refuser]
                closed.append(Refusal(lot, refuser, why))
            else:
                lent.append(Refusal(lot, others[0], Protection.COVERED))
        return Access(own, lent, closed, frozenset(preferred))


def _fences_of_others(cache: Cache, lot: Lot, reservation: Reservation) -> Iterator[str]:
    """Yields the fences that other queues built on the lot's GPUs while those were lent."""
    for each in cache.ledger.node_info(lot.allocation.node).allocations.values():
        if (
            each.owner in (Owner.STARVED_POD, Owner.REPLACEMENT, Owner.GROWTH)
            and lot.is_used_by(each)
            and not cache.queue_usage.tree.is_under(each.queue, reservation.queue)
        ):
            yield each.uid
