"""Keeps a stream of small pods from starving a large one.

A fence is a booking for the starved request on top of the pods that are there. Newcomers get only
what is left beside both, so the room drains. A fence evicts nothing, and is charged to nobody.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import msgspec

from vgpu_operator.core.backlog import Backlog, Line
from vgpu_operator.core.books import Books
from vgpu_operator.core.eviction.greedy import Greedy
from vgpu_operator.core.placing import Effort
from vgpu_operator.core.pods import Booking, Footprint, Pod
from vgpu_operator.core.refusals import Code, Wait
from vgpu_operator.core.sharing.entitlement import Entitlement
from vgpu_operator.core.sharing.members import Claimant, State
from vgpu_operator.core.sharing.units import Bucket, members_of

PHANTOM = "fence/"
STARVED_AFTER_S = 300
LIFETIME_S = 1800

_FOR_CAPACITY = (Code.NO_CAPACITY, Code.FRAGMENTED, Code.FENCED)
_SEARCHES = 5000


@dataclasses.dataclass(frozen=True)
class Fence:
    claimant: Claimant
    uids: frozenset[str]
    charge: int
    awaited: frozenset[str]
    expires: float

    @property
    def phantoms(self) -> list[str]:
        return [PHANTOM + uid for uid in self.uids]


class Fences:
    def __init__(self, books: Books, backlog: Backlog, release: Callable[[str], object]) -> None:
        self.by_queue: dict[str, Fence] = {}
        """One for each top-level queue."""
        self.due = math.inf
        self._books = books
        self._backlog = backlog
        self._release = release
        self._waiting_since: dict[str, float] = {}
        self._outlasted: dict[str, frozenset[str]] = {}
        """By waiting pod, the running ones for which its last fence waited in vain."""

    def phantoms(self) -> list[str]:
        return [uid for fence in self.by_queue.values() for uid in fence.phantoms]

    def open_to(
        self, pods: Sequence[Pod], entitlement: Callable[[], Entitlement]
    ) -> tuple[list[str], list[str]]:
        """The phantoms of the request's own fence, and of those whose request it could evict."""
        own: list[str] = []
        passable: list[str] = []
        for fence in self.by_queue.values():
            if pods[0].uid in fence.uids:
                own += fence.phantoms
            elif entitlement().could_take_from(fence.claimant, fence.charge):
                passable += fence.phantoms
        return own, passable

    def waits(self, pods: Collection[Pod], wait: Wait, now: float) -> None:
        for pod in pods:
            if wait.code in _FOR_CAPACITY:
                self.due = min(
                    self.due, self._waiting_since.setdefault(pod.uid, now) + STARVED_AFTER_S
                )
            else:
                self.forget(pod.uid)

    def forget(self, uid: str) -> None:
        if self._waiting_since.pop(uid, None) is not None:
            self._outlasted.pop(uid, None)
            for queue, fence in list(self.by_queue.items()):
                if uid in fence.uids:
                    self._lift(queue)

    def node_changed(self, name: str) -> None:
        """What a fence keeps may no longer be of use to its request."""
        bookings = self._books.ledger.host(name).bookings
        for queue, fence in list(self.by_queue.items()):
            if any(uid in bookings for uid in fence.phantoms):
                self._lift(queue)

    def review(self, now: float) -> None:
        """Builds at most one fence. Call it again while `due` has passed."""
        for queue, fence in list(self.by_queue.items()):
            if now >= fence.expires:
                self._lift(queue)
                for uid in fence.uids:
                    self._waiting_since[uid] = now
                    self._outlasted[uid] = fence.awaited
        times = [fence.expires for fence in self.by_queue.values()]
        starved = []
        for line in self._backlog.refused():
            since = self._waiting_since.get(line.pods[0].uid)
            if since is not None and self._top_of(line) not in self.by_queue:
                times.append(since + STARVED_AFTER_S)
                starved += [line] if now >= times[-1] else []
        self.due = min(times, default=math.inf)
        if starved:
            self._build(
                min(
                    starved,
                    key=lambda line: (self._waiting_since[line.pods[0].uid], line.pods[0].turn),
                ),
                now,
            )

    def _build(self, line: Line, now: float) -> None:
        books, first = self._books, line.pods[0].uid
        outlasted = self._outlasted.pop(first, frozenset())
        units = [
            unit
            for leaf in books.tenancy.by_leaf
            for unit in books.units.of_leaf(leaf)
            if not any(m.uid in outlasted or m.state is State.HELD for m in unit.members)
            and not (line.claimant.gang and unit.members[0].tenure.gang == line.claimant.gang)
        ]
        future = books.future
        with future.trial():
            greedy = Greedy(future, iter([[Bucket(0, units)]]), effort=Effort(_SEARCHES))
            seats = greedy.seat_all(line.request, None)
        if seats is None:
            # It tries again if some pods were left out for now. Otherwise it needs a change.
            self._waiting_since[first] = now
            states = {member.state for member in books.tenancy.members.values()}
            if not (outlasted or states & {State.HELD, State.BINDING}):
                del self._waiting_since[first]
            return
        for pod in line.request:
            self._waiting_since.setdefault(pod.uid, now)
        for seat in seats:
            books.add(_phantom_of(seat.booking))
        self.by_queue[self._top_of(line)] = Fence(
            claimant=line.claimant,
            uids=frozenset(seat.pod.uid for seat in seats),
            charge=sum(seat.charge for seat in seats),
            awaited=frozenset(member.uid for member in members_of(greedy.victims)),
            expires=now + LIFETIME_S,
        )

    def _lift(self, queue: str) -> None:
        for uid in self.by_queue.pop(queue).phantoms:
            self._release(uid)
        self.due = -math.inf

    def _top_of(self, line: Line) -> str:
        return self._books.tenancy.tree.path(line.claimant.queue)[-1].name


def _phantom_of(booking: Booking) -> Booking:
    """It takes room, but is nobody's neighbour."""
    footprint = Footprint(
        namespace="", resources=booking.footprint.resources, ports=booking.footprint.ports
    )
    return msgspec.structs.replace(
        booking, uid=PHANTOM + booking.uid, footprint=footprint, volume_choices=(), tentative=True
    )
