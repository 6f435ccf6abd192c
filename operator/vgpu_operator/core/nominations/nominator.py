"""Holds room for the requests that wait for other pods to leave, and binds them when it is free."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from vgpu_operator.core.background import Background, Result, Task
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.decisions import Decisions, Nominate
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.requests import Placement, Plan
from vgpu_operator.core.nominations import rechecking
from vgpu_operator.core.queue.assumed_pods import AssumedPods
from vgpu_operator.core.queue.hints import QueueingHints
from vgpu_operator.core.queue.pre_enqueue import PreEnqueue
from vgpu_operator.core.queue.scheduling_queue import Entry, SchedulingQueue
from vgpu_operator.core.timers import Timers

PATIENCE_S = 120  # After the grace periods of the pods that it waits for.
LONGEST_GRACE_S = 3600  # A victim chooses its own, which must not hold up a request for ever.


@dataclasses.dataclass(eq=False)
class Nomination:
    """A plan whose room is held, and how far it has come. Users know it as a hold."""

    decision: Nominate
    plan: Plan
    entry: Entry
    nodes: frozenset[str]
    awaited: set[str]  # Its victims that are still there.
    blockers: frozenset[str] = frozenset()  # The pods that were leaving its nodes at its start.
    doubted: set[str] = dataclasses.field(default_factory=set)  # The nodes to check again.
    passed: list[Placement] | None = None  # It was found ready, apart from the doubted nodes.
    announced: bool = False
    may_have_evicted: bool = False  # Whether this leader has begun to evict for it.
    in_review: bool = False

    @functools.cached_property
    def pods(self) -> dict[str, PendingPod]:
        return {pod.uid: pod for pod in self.plan.request.pods}


class Nominator:
    """Has every nomination, and reviews each after any change that could finish or spoil it."""

    def __init__(
        self,
        cache: Cache,
        *,
        queue: SchedulingQueue,
        hints: QueueingHints,
        pre_enqueue: PreEnqueue,
        assumed: AssumedPods,
        background: Background,
        timers: Timers,
        decisions: Decisions,
    ) -> None:
        self.by_id: dict[str, Nomination] = {}
        self.by_pod: dict[str, Nomination] = {}
        self._cache = cache
        self._queue = queue
        self._hints = hints
        self._pre_enqueue = pre_enqueue
        self._assumed = assumed
        self._background = background
        self._timers = timers
        self._decisions = decisions
        self._by_node: dict[str, set[Nomination]] = {}
        self._by_victim: dict[str, Nomination] = {}
        self._unreviewed: set[Nomination] = set()
        self._stalled: set[Nomination] = set()
        """Their own nodes are clear, so a pod elsewhere is in their way."""
        cache.listeners.append(self._allocation_changed)

    def open(self, name: str, plan: Plan, *, is_fresh: bool, is_recorded: bool = False) -> None:
        """Holds the plan's room. One from an old snapshot is announced only after a review."""
        for victim in plan.victims:
            if other := self.by_pod.get(victim.allocation.uid):
                self.drop(other)
        victims = tuple(
            victim
            for victim in plan.victims
            if self._cache.transition(victim.allocation.uid, State.BOUND, State.EVICTING)
        )
        for pod, allocation in plan.placements:
            self._pre_enqueue.remove(pod.uid)
            self._cache.set(allocation.tentative(State.NOMINATED if is_recorded else State.PLANNED))
        nomination = Nomination(
            Nominate(name, tuple(plan.placements), victims, is_recorded),
            plan,
            self._queue.add_nominated(plan.request),
            nodes=frozenset(allocation.node for allocation in plan.allocations),
            awaited={victim.allocation.uid for victim in victims},
        )
        self._hints.retry_on_anything(nomination.entry)
        self._index(nomination)
        self._set_deadline(nomination)
        self._unreviewed.add(nomination)
        if is_fresh:
            self._announce(nomination)
        else:
            nomination.doubted |= nomination.nodes
            self._queue.activate(nomination.entry)  # Room may have come free meanwhile.

    def recorded(self, nomination: Nomination) -> None:
        """Says that the cluster has its record. From now on it may evict, and be a victim."""
        nomination.may_have_evicted = True
        for allocation in nomination.plan.allocations:
            self._cache.transition(allocation.uid, State.PLANNED, State.NOMINATED)

    def drop(self, nomination: Nomination) -> None:
        """Has its pods wait again. Its victims are spared here only if no eviction has begun."""
        if not self._is_open(nomination):
            return
        self._close(nomination)
        for pod, _ in nomination.plan.placements:
            self._cache.remove(pod.uid)
            self._pre_enqueue.add(pod)
        if not nomination.may_have_evicted:
            self.spare(victim.allocation.uid for victim in nomination.decision.victims)

    def drop_where(self, test: Callable[[Nomination], bool]) -> None:
        for nomination in list(filter(test, self.by_id.values())):
            self.drop(nomination)

    def spare(self, uids: Iterable[str]) -> None:
        """Takes back victims that are not going to be evicted after all."""
        spared = [uid for uid in uids if self._cache.transition(uid, State.EVICTING, State.BOUND)]
        for uid in spared:
            if nomination := self._by_victim.get(uid):
                self.drop(nomination)
        if spared:
            self.doubt_all()  # They take back their quota as well as their room.

    def doubt(self, node: str) -> None:
        """Says that a change may have spoilt the nominations on this node."""
        for nomination in self._by_node.get(node, ()):
            nomination.doubted.add(node)
            self._unreviewed.add(nomination)

    def doubt_all(self) -> None:
        for node in self._by_node:
            self.doubt(node)

    def review_next(self) -> bool:
        """Binds, drops or keeps the oldest that needs a look. Returns False where none does."""
        if not (due := [each for each in self._unreviewed if not each.in_review]):
            return False
        nomination = min(due, key=lambda each: each.decision.id)
        self._unreviewed.remove(nomination)
        doubted, nomination.doubted = nomination.doubted, set()
        is_ripe = not nomination.awaited and rechecking.has_room(self._cache, nomination.plan)
        passed, nomination.passed = nomination.passed, None
        if not (is_ripe and passed) and (is_ripe or not self._is_waiting_for_pods(nomination)):
            doubted |= nomination.nodes
        if doubted:
            nomination.in_review = True
            review = _Review(self, nomination, doubted, is_ripe, passed)
            self._background.run(review, pods=len(doubted))
        return True

    def _reviewed(self, nomination: Nomination, finding: "_Finding") -> None:
        plan, nomination.in_review = nomination.plan, False
        if finding.ready and nomination.doubted:  # These nodes changed during the review.
            nomination.passed = finding.ready
        elif finding.ready and rechecking.has_room(self._cache, plan):
            self._close(nomination)
            self._assumed.assume(finding.ready, plan.request.requester)
        elif not (finding.is_sound and rechecking.may_use_queue(self._cache, plan)):
            self.drop(nomination)
        else:
            self._announce(nomination)
            if not self._is_waiting_for_pods(nomination):
                self._stalled.add(nomination)

    def _announce(self, nomination: Nomination) -> None:
        if not nomination.announced:
            nomination.announced = True
            self._decisions.append(nomination.decision)

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        if not self.by_id:
            return
        if before and not (after and after.counts.room):
            if nomination := self._by_victim.pop(before.uid, None):
                nomination.awaited.remove(before.uid)
                self._unreviewed.add(nomination)
            self._unreviewed.update(self._by_node.get(before.node, ()), self._stalled)
        elif after and after.is_bound and not (before and before.takes_same_room(after)):
            self.doubt(after.node)  # It is a pod that we did not place, or one that has changed.

    def _set_deadline(self, nomination: Nomination) -> None:
        nomination.blockers = frozenset(self._leaving(nomination.nodes)).union(nomination.awaited)
        graces = (self._cache.allocations[uid].footprint.grace_s for uid in nomination.blockers)
        seconds = min(max(graces, default=0), LONGEST_GRACE_S) + PATIENCE_S
        self._timers.after(seconds, nomination, functools.partial(self._expire, nomination))

    def _expire(self, nomination: Nomination) -> None:
        """Plans stop counting on the room of the pods that should have left long ago."""
        self.drop(nomination)
        for uid in nomination.blockers - self._by_victim.keys():
            self._cache.transition(uid, State.EVICTING, State.BOUND)
            self._cache.transition(uid, State.TERMINATING, State.STUCK)
            self._cache.transition(uid, State.RELEASING, State.CLAIMED)
        self.doubt_all()

    def _is_waiting_for_pods(self, nomination: Nomination) -> bool:
        return bool(nomination.awaited) or any(self._leaving(nomination.nodes))

    def _leaving(self, nodes: Iterable[str]) -> Iterable[str]:
        there = (uid for name in nodes for uid in self._cache.ledger.node_info(name).allocations)
        return (uid for uid in there if uid in self._cache.leaving)

    def _is_open(self, nomination: Nomination) -> bool:
        return self.by_id.get(nomination.decision.id) is nomination

    def _index(self, nomination: Nomination) -> None:
        self.by_id[nomination.decision.id] = nomination
        self.by_pod |= dict.fromkeys(nomination.pods, nomination)
        self._by_victim |= dict.fromkeys(nomination.awaited, nomination)
        for node in nomination.nodes:
            self._by_node.setdefault(node, set()).add(nomination)

    def _close(self, nomination: Nomination) -> None:
        del self.by_id[nomination.decision.id]
        for uid in nomination.pods:
            del self.by_pod[uid]
        for uid in nomination.awaited:
            del self._by_victim[uid]
        for node in nomination.nodes:
            self._by_node[node].remove(nomination)
            if not self._by_node[node]:
                del self._by_node[node]
        self._unreviewed.discard(nomination)
        self._stalled.discard(nomination)
        self._queue.discard(nomination.entry)
        self._timers.cancel(nomination)


class _Finding(NamedTuple):
    """What a review found. `ready` has the placements, where they can be bound now."""

    ready: list[Placement] | None
    is_sound: bool


@dataclasses.dataclass
class _Review(Task[_Finding]):
    """Runs the filters again for one nomination."""

    nominator: Nominator
    nomination: Nomination
    nodes: Collection[str]
    is_ripe: bool
    passed: list[Placement] | None

    def work(self, cache: Cache) -> _Finding:
        plan = self.nomination.plan
        if self.is_ripe and self.passed:
            is_sound = rechecking.is_sound(cache, plan, self.nodes)
            return _Finding(self.passed if is_sound else None, is_sound)
        ready = rechecking.fits_now(cache, plan) if self.is_ripe else None
        return _Finding(ready, bool(ready) or rechecking.is_sound(cache, plan, self.nodes))

    def is_wanted(self) -> bool:
        return self.nominator._is_open(self.nomination)

    def finish(self, result: Result[_Finding]) -> None:
        self.nominator._reviewed(self.nomination, result.value)

    def abandon(self) -> None:
        self.nomination.in_review = False
