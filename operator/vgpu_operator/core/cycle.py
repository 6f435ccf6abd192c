"""The scheduling cycle: take the next entry of the queue, attempt it, and act on the outcome."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vgpu_api.errors import located
from vgpu_operator.core.background import Background, Result, Task
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.decisions import Decisions, Unschedulable
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.reasons import ClusterEvent, Code, Diagnosis
from vgpu_operator.core.model.requests import Plan, Request, Requester
from vgpu_operator.core.moves.open_moves import OpenMoves
from vgpu_operator.core.nominations.fence import Fencing
from vgpu_operator.core.nominations.fences import Fences
from vgpu_operator.core.nominations.nominator import Nominator
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.queue import sieve
from vgpu_operator.core.queue.assumed_pods import AssumedPods
from vgpu_operator.core.queue.changed_nodes import ChangedNodes
from vgpu_operator.core.queue.cpu_backoff import CpuBackoff
from vgpu_operator.core.queue.hints import QueueingHints
from vgpu_operator.core.queue.scheduling_queue import Entry, SchedulingQueue
from vgpu_operator.core.reserved_attempt import attempt_of

_MOST_PODS_FOR_HEAD_START = 500  # A larger request would be overtaken all the same.
# A sieving comes once the failed attempts have cost about as much as it will.
_FAILURES_BEFORE_SIEVE = 16
_LOOKS_PER_ATTEMPT = 100


class _Outcome(NamedTuple):
    """What an attempt came to. A refusal may be left without a diagnosis for the moment."""

    plan: Plan | None = None
    diagnosis: Diagnosis | None = None
    is_over_limit: bool = False
    error: Exception | None = None


@dataclasses.dataclass(eq=False, kw_only=True)
class Cycle:
    """Tries the entries of the queue, one for each call."""

    cache: Cache
    policy: Policy
    queue: SchedulingQueue
    hints: QueueingHints
    cpu_backoff: CpuBackoff
    assumed: AssumedPods
    nominator: Nominator
    fences: Fences
    moves: OpenMoves
    background: Background
    decisions: Decisions
    plan_ids: Iterator[str]
    _in_background: dict[Entry, "_Try"] = dataclasses.field(default_factory=dict)
    _failures: int = 0  # Since the last sieving, or since no entry was active.

    def next_requester(self) -> Requester | None:
        self.hints.activate()
        entry = self.queue.active.first()
        return entry.requester if entry else None

    def try_active(self) -> bool:
        """Returns False where no entry is active."""
        self.hints.activate()
        if (entry := self.queue.active.first()) is None:
            self._failures = 0
            return False
        if self._failures >= _FAILURES_BEFORE_SIEVE + len(self.queue.active) / _LOOKS_PER_ATTEMPT:
            self.sieve()
            return True
        nodes = entry.hopeful_nodes
        if nodes is None or ChangedNodes(self.cache, nodes).may_help(entry):
            self._try(entry, deferred=False)
        else:
            self.queue.park(entry)  # An entry before it has taken the room.
        return True

    def sieve(self) -> None:
        """Refuses the active entries that plainly cannot fit, so that none waits behind them."""
        self.hints.activate()  # Or changes that it has seen would undo its work.
        self._failures = 0
        entries = (entry for entry in self.queue.active if entry not in self._in_background)
        refused = sieve.sure_refusals(self.cache, self.queue, entries, self.hints.could_evict)
        for entry, awaited in refused.items():
            self.queue.park(entry)
            self.hints.retry_on(entry, awaited)
            self.queue.defer(entry)

    def try_deferred(self) -> bool:
        """Putting a refusal into words costs several searches, so it waits for an idle moment."""
        if self.queue.deferred.first() is None:
            self.hints.defer_preemptors()
        if (entry := self.queue.deferred.first()) is None:
            return False
        self.queue.deferred.discard(entry)
        self._try(entry, deferred=True)
        return True

    def _try(self, entry: Entry, *, deferred: bool) -> None:
        if task := self._in_background.get(entry):
            task.is_outdated = True
            self.queue.park(entry)
            return
        if self.queue.split(entry) or not self.cpu_backoff.admits(entry, deferred=deferred):
            return
        self.policy.catch_up(self.cache.ledger.nodes)
        # A request that has failed before is likely to fail again, so it keeps no room from others.
        keeps_room = not self.queue.was_refused(entry)
        task = _Try(self, entry, entry.request, self.fences.as_seen_by(entry), deferred, keeps_room)
        self._run(task)

    def _run(self, task: "_Try") -> None:
        if not self.background.run(task, pods=len(task.request.pods)):
            task.diagnoses = True  # It is too costly to be made twice.
            self._in_background[task.entry] = task
            self.queue.park(task.entry)
            self.hints.retry_on(task.entry, ~ClusterEvent.NONE)

    def _finish(self, task: "_Try", result: Result[_Outcome]) -> None:
        entry, outcome, plan = task.entry, result.value, result.value.plan
        if self._in_background.pop(entry, None) and entry in self.queue.active:
            task.is_outdated = True
        if plan and plan.victims and not (result.is_fresh or task.draft):
            task.keep(plan.allocations)
            self._run(dataclasses.replace(task, draft=plan, keeps_room=True))
        elif plan:
            entry.diagnosis = None
            self.queue.activate(entry)  # The next pod of its class may fit too.
            self._carry_out(entry, plan, is_fresh=result.is_fresh and not task.draft)
        else:
            self._failures += 1
            self.cpu_backoff.failed(entry, result.cpu_s)
            self.queue.park(entry)
            if outcome.diagnosis and not entry.nominated:
                self._refuse(entry, outcome.diagnosis, outcome.error)
            else:
                self.hints.retry_on_anything(entry, over_limit=outcome.is_over_limit)
            if task.is_outdated or task.draft:
                self.queue.activate(entry)

    def _abandon(self, task: "_Try") -> None:
        del self._in_background[task.entry]
        self.queue.activate(task.entry)

    def _carry_out(self, entry: Entry, plan: Plan, *, is_fresh: bool) -> None:
        if entry.nominated:
            self.nominator.drop(self.nominator.by_pod[entry.pods[0].uid])
        elif fence := self.fences.starvation.fence_of(entry):
            self.fences.starvation.lift(fence)
        for pod in plan.request.pods:
            self.fences.starvation.forget(pod.uid)
        if plan.ready and is_fresh:
            self.assumed.assume(plan.placements, plan.request.requester)
        else:
            self.nominator.open(next(self.plan_ids), plan, is_fresh=is_fresh)
            self.moves.open(plan.victims)

    def _refuse(self, entry: Entry, diagnosis: Diagnosis, error: Exception | None) -> None:
        self.hints.refused(entry, diagnosis)
        self.hints.retry_at(entry, diagnosis.retry_at)
        # New numbers alone go only to the first pod, or each bind would rewrite every pod.
        news = {entry.pods[0].uid: entry.pods[0]} | entry.untold
        pods = news.values() if diagnosis.is_like(entry.told) else entry.pods
        self.decisions.append(Unschedulable(tuple(pods), diagnosis, error))
        entry.diagnosis, entry.told, entry.untold = diagnosis, diagnosis, {}


@dataclasses.dataclass(eq=False)
class _Try(Task[_Outcome]):
    """One attempt for one entry of the queue."""

    cycle: Cycle
    entry: Entry
    request: Request
    fencing: Fencing
    diagnoses: bool
    keeps_room: bool
    draft: Plan | None = None  # Its plan from a snapshot, which it now only has to reconsider.
    is_outdated: bool = False  # Something that could help it happened while it ran.

    def work(self, cache: Cache) -> _Outcome:
        try:
            attempt = attempt_of(cache, self.cycle.policy, self.request, self.fencing)
            if self.entry.nominated:
                return _Outcome(attempt.shortcut())
            if self.draft:
                return _Outcome(attempt.reconsider(self.draft))
            if attempt.plan:
                return _Outcome(attempt.plan)
            diagnosis = attempt.diagnose() if self.diagnoses else None
            return _Outcome(None, diagnosis, attempt.is_over_limit)
        except Exception as error:  # One odd pod must not stop the others.
            message = f"The planner failed on this pod: {located(error)}. Please report it."
            return _Outcome(diagnosis=Diagnosis(Code.INVALID, message), error=error)

    def has_head_start(self) -> bool:
        is_first_try = not (self.draft or self.entry.nominated or self.entry.told)
        return is_first_try and len(self.request.pods) <= _MOST_PODS_FOR_HEAD_START

    def is_wanted(self) -> bool:
        return self.entry.pods[:1] == self.request.pods[:1]

    def paused(self, snapshot: Cache) -> None:
        """Keeps the room that it has chosen so far, or the pods that overtake it would spoil it."""
        if self.keeps_room:
            self.keep(filter(None, (snapshot.on_trial(pod.uid) for pod in self.request.pods)))

    def keep(self, chosen: Iterable[Allocation]) -> None:
        live = self.cycle.cache
        for allocation in chosen:
            if not (
                (kept := live.allocations.get(allocation.uid)) and kept.slices is allocation.slices
            ):
                live.set(allocation.tentative(State.TRYING))

    def finish(self, result: Result[_Outcome]) -> None:
        if not result.value.plan:
            self._free_room()
        self.cycle._finish(self, result)

    def abandon(self) -> None:
        self._free_room()
        self.cycle._abandon(self)

    def _free_room(self) -> None:
        for pod in self.request.pods:
            self.cycle.cache.transition(pod.uid, State.TRYING, None)
