"""Keeps each reservation's GPUs in the ledger, and clears them in time for its start."""

import math
from collections.abc import Callable, Iterable, Iterator

from vgpu_api.errors import located
from vgpu_operator.core.cache import charges
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.decisions import Decisions, Disband
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.reasons import Rule
from vgpu_operator.core.model.requests import Victim
from vgpu_operator.core.model.reservations import (
    Booking,
    Lack,
    Occupancy,
    Phase,
    Place,
    Reservation,
    Shortage,
)
from vgpu_operator.core.nominations import reserved_room, reserving
from vgpu_operator.core.nominations.borrowers import Borrowers, Loan, Protection
from vgpu_operator.core.nominations.nominator import Nominator
from vgpu_operator.core.nominations.reserved_room import Lot, ReservedRoom
from vgpu_operator.core.nominations.reserving import Reserving
from vgpu_operator.core.preemption.disruptions import Disruptions
from vgpu_operator.core.timers import Timers

PATIENCE_S = 60  # For a node that is not ready, since an agent's restart should move nothing.

_PAUSE_S = 1
_PAUSE_PER_SECOND = 20
_LONGEST_PAUSE_S = 30  # The server's clock may be set, and some protections lapse without an event.


class Reservations:
    """Reviews all the reservations when one changes or something is due, and soon after any event.

    Each review works their allocations out anew, so no failure can leave one behind.
    """

    def __init__(
        self,
        cache: Cache,
        *,
        nominator: Nominator,
        timers: Timers,
        decisions: Decisions,
        cpu_time: Callable[[], float],
        on_review: Callable[[set[str]], None],
    ) -> None:
        """`on_review` gets the nodes on which the room has changed hands."""
        self.bookings: dict[str, Booking] = {}
        """By name, as of the last review."""
        self.is_due = False
        self.lots: list[Lot] = []
        self._cache = cache
        self._nominator = nominator
        self._timers = timers
        self._decisions = decisions
        self._now = timers.server_time
        self._cpu_time = cpu_time
        self._on_review = on_review
        self._declared: dict[str, Reservation] = {}
        self._holders: set[tuple[str, str, str, frozenset[str], bool]] = set()
        self._troubled_since: dict[str, float] = {}
        self._pause_ends = -math.inf

    def room(self) -> ReservedRoom | None:
        return ReservedRoom(self.lots, self._now()) if self.lots else None

    def declare(self, reservations: Iterable[Reservation]) -> None:
        declared = {each.name: each for each in reservations}
        if declared != self._declared:
            self._declared, self.is_due = declared, True

    def hurry(self) -> None:
        """Has them reviewed before anything else is decided."""
        self.is_due |= bool(self._declared)

    def doubt(self, node: str = "") -> None:
        """Says that the cluster has changed. A change to a reserved node cannot wait."""
        if not self._declared:
            return
        if any(lot.allocation.node == node for lot in self.lots):
            self.hurry()
        else:
            self._timers.at(self._pause_ends, self.doubt, self.hurry)

    def forget(self) -> None:
        """Leaves only what is recorded in the cluster, from which the next review starts."""
        self.bookings = {}
        self.hurry()
        self._troubled_since.clear()
        self._place(self._now())

    def is_current(self, version: str) -> bool:
        now = self._now()
        return any(each.version == version and now < each.end for each in self._declared.values())

    def review(self) -> None:
        began, now = self._cpu_time(), self._now()
        borrowers = Borrowers(self._cache, now)
        self._choose(borrowers)
        changed = self._place(now)
        times = [now + _LONGEST_PAUSE_S, *(t + PATIENCE_S for t in self._troubled_since.values())]
        for booking in self.bookings.values():
            times += booking.reservation.start, booking.reservation.end
            times += self._clear(booking, now)
        self.is_due = False
        pause_s = max(_PAUSE_S, _PAUSE_PER_SECOND * (self._cpu_time() - began))
        self._pause_ends = self._timers.now() + pause_s
        self._follow(any(now < each.end for each in self._declared.values()))
        if self._allocation_changed in self._cache.listeners:
            self._timers.at_server_time(min(t for t in times if t > now), self, self.hurry)
        self._on_review(changed)

    def occupancies(self) -> Iterator[Occupancy]:
        now = self._now()
        for booking in self.bookings.values():
            reservation, used, lent = booking.reservation, 0, 0
            for is_own, charge in self._use_of(booking):
                used, lent = used + charge * is_own, lent + charge * (not is_own)
            if reservation.end <= now and not reservation.problem:
                phase = Phase.ENDED
            elif booking.shortage:
                phase = Phase.SHORT
            elif now < reservation.start:
                phase = Phase.SCHEDULED
            else:
                phase = Phase.CLEARING if lent else Phase.ACTIVE
            yield Occupancy(booking, phase, used, lent)

    def _choose(self, borrowers: Borrowers) -> None:
        """Lets each keep its GPUs before any takes more. An edited one displaces no other."""
        held = {name: self._held_by(each) for name, each in self._declared.items()}
        order = sorted(self._declared.values(), key=lambda each: (each.created, each.name))
        live = [each for each in order if borrowers.now < each.end and not each.problem]
        nodes = map(self._cache.ledger.node_info, {p.node for ps in held.values() for p in ps})
        self._troubled_since = {
            node.name: self._troubled_since.get(node.name, borrowers.now)
            for node in filter(reserving.is_in_trouble, nodes)
        }

        def is_lost(node: NodeInfo) -> bool:
            return self._troubled_since.get(node.name, math.inf) + PATIENCE_S <= borrowers.now

        bookings = {
            each.name: Booking(each, shortage=Shortage(Lack.INVALID, each.problem))
            if each.problem
            else Booking(each)
            for each in order
        }
        for each in sorted(live, key=self._is_edited):
            choice = Reserving(self._cache, borrowers, each, bookings.values())
            bookings[each.name] = choice.keep(held[each.name], is_lost)
        self.bookings = bookings
        self._shield(borrowers.now)
        for each in sorted(live, key=lambda each: not bookings[each.name].places):
            bookings[each.name] = self._completed(bookings[each.name], borrowers)

    def _completed(self, kept: Booking, borrowers: Borrowers) -> Booking:
        try:
            return self._choice_of(kept.reservation, borrowers).complete(kept)
        except Exception as error:  # One odd reservation must stop neither the others nor any pod.
            message = f"The planner failed on this reservation: {located(error)}. Please report it."
            return Booking(kept.reservation, shortage=Shortage(Lack.INVALID, message))

    def _choice_of(self, reservation: Reservation, borrowers: Borrowers) -> Reserving:
        others = (each for each in self.bookings.values() if each.reservation is not reservation)
        return Reserving(self._cache, borrowers, reservation, others)

    def _held_by(self, reservation: Reservation) -> frozenset[Place]:
        known = self.bookings.get(reservation.name)
        is_same = known and known.reservation.uid == reservation.uid
        return known.places if known and is_same else reservation.recorded

    def _is_edited(self, reservation: Reservation) -> bool:
        known = self.bookings.get(reservation.name)
        return known.reservation.version != reservation.version if known else reservation.is_edited

    def _place(self, now: float) -> set[str]:
        """Brings the ledger in line with the bookings. Returns the nodes that that changes."""
        lots = list(reserved_room.lots_of(self.bookings.values(), self._cache.ledger.node_infos))
        for uid in {lot.allocation.uid for lot in self.lots} - {lot.allocation.uid for lot in lots}:
            self._cache.remove(uid)
        for lot in lots:
            self._cache.set(lot.allocation)
        self._shield(now)
        before, self.lots = self._holders, lots
        self._holders = {
            (lot.node, each.name, each.version, frozenset(lot.loads), each.is_active(now))
            for lot, reservations in lots
            for each in reservations
        }
        return {node for node, *_ in before ^ self._holders}

    def _shield(self, now: float) -> None:
        """Tells the queues' usage which GPUs are reserved now, so that nobody reclaims there."""
        active = (each for each in self.bookings.values() if each.reservation.is_active(now))
        self._cache.queue_usage.set_reserved(
            {place: (b.reservation.queue, b.reservation.end) for b in active for place in b.places}
        )

    def _clear(self, booking: Booking, now: float) -> Iterator[float]:
        """Evicts the borrowers whose time has come, and yields the times of the others."""
        reservation, cache = booking.reservation, self._cache
        if not booking.places:
            return
        loans = self._choice_of(reservation, Borrowers(cache, now)).loans(booking)
        # As with any plan, the record comes first, so that a new leader evicts nobody else.
        may_evict = booking.places <= reservation.recorded
        may_evict &= cache.queue_usage.tree.is_valid(reservation.queue)
        for loan in sorted(set(loans), key=lambda each: (-len(each.unit.members), each.unit.order)):
            if loan.due <= now or loan.protection:
                self._drop_nominations(loan, booking)
            if now < loan.due:
                yield loan.due
            elif may_evict and loan.protection in (None, Protection.BUDGET):
                self._evict(loan, reservation)

    def _drop_nominations(self, loan: Loan, booking: Booking) -> None:
        for member in loan.unit.members:
            if (nomination := self._nominator.by_pod.get(member.uid)) and (
                not loan.protection or any((member.node, u) in booking.places for u in member.loads)
            ):
                self._nominator.drop(nomination)

    def _evict(self, loan: Loan, reservation: Reservation) -> None:
        cache = self._cache
        current = filter(None, (cache.allocations.get(each.uid) for each in loan.unit.members))
        members = [each for each in current if each.counts.future]
        if not members or any(each.state is not State.BOUND for each in members):
            return  # Its Binding is on its way, and its arrival brings another review.
        if loan.protection and not Disruptions.left_in(cache).allow(members):
            return
        why = f"reservation {reservation.name} keeps this room for queue {reservation.queue}"
        for member in members:
            cache.transition(member.uid, State.BOUND, State.EVICTING)
        victims = tuple(Victim(each, Rule.RESERVATION, why) for each in members)
        self._decisions.append(Disband(victims, reservation.version))

    def _use_of(self, booking: Booking) -> Iterator[tuple[bool, int]]:
        """For each pod on its GPUs: whether it is the owner's, and its charge for those."""
        usage = self._cache.queue_usage
        for name, uuids in booking.by_node.items():
            node = self._cache.ledger.node_info(name)
            for pod in node.settled.allocations.values():
                if loads := {uuid: load for uuid, load in pod.loads.items() if uuid in uuids}:
                    queue = usage.members.get(pod.uid, pod).queue
                    queue = queue or usage.queue_of(pod.membership, pod.namespace)
                    is_own = usage.tree.is_under(queue, booking.reservation.queue)
                    yield is_own, charges.of_loads(loads, node.gpus)

    def _follow(self, is_needed: bool) -> None:
        """Listens to the cache only while there are reservations, so others pay nothing."""
        listeners = self._cache.listeners
        if is_needed and self._allocation_changed not in listeners:
            listeners.append(self._allocation_changed)
        elif not is_needed and self._allocation_changed in listeners:
            listeners.remove(self._allocation_changed)

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        if (latest := after or before) and latest.owner is not Owner.RESERVATION:
            self.doubt()
