"""Holds room for the successor of each moved pod, and hands that over when the successor comes."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from vgpu_api.holds import HoldRecord
from vgpu_api.moves import MoveRecord
from vgpu_operator.core.cache import charges
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.moves import RecentMoves
from vgpu_operator.core.model.pods import Footprint, Membership, PendingPod
from vgpu_operator.core.model.requests import Plan, Request, Victim
from vgpu_operator.core.moves import successors
from vgpu_operator.core.nominations.nominator import LONGEST_GRACE_S, PATIENCE_S, Nominator
from vgpu_operator.core.queue.scheduling_queue import SchedulingQueue
from vgpu_operator.core.timers import Timers

_SPARED_S = 10  # An eviction that got no answer may have landed all the same.
_MOST_HANDOVERS = 16


@dataclasses.dataclass(eq=False)
class _Move:
    """One pod's move, from its plan until its successor is bound or has failed to come."""

    uid: str
    lineage: str
    held: Allocation
    is_recorded: bool = False  # Only then may the pod have been evicted.
    is_lost: bool = False  # The room is of no use any more.
    arrivals: dict[str, None] = dataclasses.field(default_factory=dict)
    """The UIDs of the pods of its lineage that have been seen waiting."""
    successor: str = ""
    handovers: int = 0


@dataclasses.dataclass(eq=False, kw_only=True)
class OpenMoves:
    """Has every move that is under way. A cluster with none pays nothing for this."""

    cache: Cache
    queue: SchedulingQueue
    nominator: Nominator
    timers: Timers
    waiting: Mapping[str, PendingPod]
    plan_id: Callable[[], str]
    on_end: Callable[[str], object]
    """It gets the node, whose record is then out of date."""
    _moves: dict[str, _Move] = dataclasses.field(default_factory=dict)
    """By the UID of the moved pod."""

    def open(self, victims: Iterable[Victim]) -> None:
        for pod, _, _, held in victims:
            if held and pod.successor and pod.uid not in self._moves:
                self._begin(_Move(pod.uid, pod.lineage, held))

    def recorded(self, victims: Iterable[Victim]) -> None:
        """Says that these pods may be evicted from now on."""
        for victim in victims:
            if (move := self._moves.get(victim.allocation.uid)) and not move.is_recorded:
                move.is_recorded = True
                self._count(self.timers.server_time())

    def resume(self, records: Mapping[str, Mapping[str, MoveRecord]]) -> None:
        """Holds again what the last leader held. `records` is by node."""
        now, cache = self.timers.server_time(), self.cache
        done = {each.replaces: each.started for each in cache.allocations.values() if each.replaces}
        cache.moves = RecentMoves(tuple(done.values()))
        for node, on_node in records.items():
            for uid, record in on_node.items():
                if uid not in done and uid not in self._moves:
                    held = _hold_of(cache, node, uid, record)
                    self._begin(_Move(uid, record.lineage, held, is_recorded=True))
                    self._count(now)

    def pod_pending(self, pod: PendingPod) -> None:
        for move in self._moves.values():
            if (pod.lineage, pod.namespace) == (move.lineage, move.held.namespace):
                move.arrivals[pod.uid] = None

    def catch_up(self) -> None:
        if self._moves:
            for move in list(self._moves.values()):
                self._review(move)

    def end_all(self) -> None:
        for move in list(self._moves.values()):
            self._end(move)

    def may_evict(self, uid: str) -> bool:
        """Whether the pod is still movable, and its successor could still have the room."""
        move, pod = self._moves.get(uid), self.cache.evicting.get(uid)
        if not (move and pod and move.held.uid in self.cache.allocations):
            return False
        request = successors.request_for(self.cache.queue_usage, pod)
        return bool(request and successors.placement_in(self.cache, move.held, request))

    def predecessor_of(self, uid: str) -> str:
        if not self._moves:
            return ""
        return next((move.uid for move in self._moves.values() if move.successor == uid), "")

    def supersedes(self, hold: HoldRecord) -> bool:
        """Whether this is only the nomination of a successor, which its move will make anew."""
        moves = (move for move in self._moves.values() if move.held.node == hold.node)
        return not hold.victims and any(hold.uid in move.arrivals for move in moves)

    def holds(self) -> Iterator[Allocation]:
        return (move.held for move in self._moves.values() if not move.is_lost)

    def records_on(self, node: str) -> dict[str, MoveRecord]:
        here = (m for m in self._moves.values() if m.held.node == node and not m.is_lost)
        return {move.uid: _record_of(move) for move in here}

    def _begin(self, move: _Move) -> None:
        if not self._moves:
            self.cache.listeners.append(self._allocation_changed)
        self._moves[move.uid] = move
        self.cache.set(move.held)
        self._set_deadline(move, self.cache.allocations.get(move.uid))
        self._count()
        for pod in self.waiting.values():
            if pod.lineage == move.lineage:
                self.pod_pending(pod)

    def _end(self, move: _Move) -> None:
        del self._moves[move.uid]
        if not self._moves:
            self.cache.listeners.remove(self._allocation_changed)
        self.cache.remove(move.held.uid)
        self.timers.cancel(move)
        self._count()
        self.on_end(move.held.node)

    def _count(self, *begun: float) -> None:
        self.cache.moves = RecentMoves(
            (*self.cache.moves.counted(self.timers.server_time()), *begun),
            sum(not move.is_recorded for move in self._moves.values()),
            frozenset(self._moves),
        )

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        move = before and self._moves.get(before.uid)
        if move and before and not (after and after.state is before.state):
            self._set_deadline(move, after)

    def _set_deadline(self, move: _Move, pod: Allocation | None) -> None:
        """Sets when the move is given up. While the pod is a victim, its nomination decides."""
        seconds = PATIENCE_S  # Some controllers replace a pod only once it has gone.
        if pod and pod.state is State.EVICTING:
            self.timers.cancel(move)
            return
        if pod and pod.state is State.BOUND:
            seconds = _SPARED_S if move.is_recorded else 0
        elif pod and pod.state is State.TERMINATING:
            seconds += min(pod.footprint.grace_s, LONGEST_GRACE_S)
        self.timers.after(seconds, move, functools.partial(self._end, move))

    def _review(self, move: _Move) -> None:
        allocations = self.cache.allocations
        if (successor := allocations.get(move.successor)) and successor.state is not State.TRYING:
            if successor.is_bound:
                self._end(move)
            return
        if (pod := allocations.get(move.uid)) and pod.state is State.BOUND:
            return
        # Until the pod is seen leaving, one that waits is only its sibling, and it may yet stay.
        is_leaving = move.is_recorded and not (pod and pod.state is State.EVICTING)
        if is_leaving and (uid := self._next_successor(move)):
            move.successor = uid
            move.is_lost = move.is_lost or not self._hand_over(move)
        elif not (move.is_lost or move.held.uid in allocations):
            move.is_lost = not self._hold_again(move)

    def _next_successor(self, move: _Move) -> str | None:
        """A waiting pod that no other move has. One that has had this room goes first."""
        taken = {other.successor for other in self._moves.values() if other is not move}
        queued = (uid for uid in (move.successor, *move.arrivals) if uid in self.queue.entry_of)
        return next((uid for uid in queued if uid not in taken), None)

    def _hand_over(self, move: _Move) -> bool:
        """The hold becomes the successor's nomination, with no moment between for anybody else."""
        entry, move.handovers = self.queue.entry_of[move.successor], move.handovers + 1
        request = Request([self.waiting[move.successor]], entry.requester)
        is_alone = len(entry.request.pods) == 1 and move.handovers <= _MOST_HANDOVERS
        placement = successors.placement_in(self.cache, move.held, request) if is_alone else None
        self.cache.remove(move.held.uid)
        if placement:
            self.nominator.open(self.plan_id(), Plan(request, [placement]), is_fresh=False)
        return placement is not None

    def _hold_again(self, move: _Move) -> bool:
        """Takes the room back after the successor was deleted, or its Binding was refused."""
        node = self.cache.future.node_info(move.held.node)
        node = node.without(lambda each: each.state is State.FENCED).with_allocation(move.held)
        if is_free := node.bears(move.held):
            self.cache.set(move.held)
        return is_free


def _record_of(move: _Move) -> MoveRecord:
    held = move.held
    return MoveRecord(
        pod=held.key,
        lineage=move.lineage,
        queue=held.queue,
        priority=held.membership.priority,
        containers=held.slices,
        loads=dict(held.loads),
        resources=dict(held.footprint.resources),
    )


def _hold_of(cache: Cache, node: str, uid: str, record: MoveRecord) -> Allocation:
    """Rebuilds the held room. Labels, ports and rules come from the moved pod, if it is there."""
    namespace, _, name = record.pod.partition("/")
    footprint = Footprint(namespace=namespace, resources=tuple(sorted(record.resources.items())))
    if (pod := cache.allocations.get(uid)) and pod.successor:
        footprint = pod.successor.footprint
    return Allocation(
        uid=successors.uid_of_hold(uid),
        name=name,
        owner=Owner.SUCCESSOR,
        state=State.PLANNED,
        node=node,
        footprint=footprint,
        slices=record.containers,
        loads=record.loads,
        membership=Membership(priority=record.priority),
        queue=record.queue,
        charge=charges.of_loads(record.loads, cache.ledger.node_info(node).gpus),
    ).tentative(State.PLANNED)
