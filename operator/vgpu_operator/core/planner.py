"""The planner's only door: events go in, frozen decisions come out, and reports read `view`."""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Concatenate, ParamSpec

from vgpu_api import names
from vgpu_api.autoscaling import OFF, Autoscaling
from vgpu_api.fences import FenceRecord
from vgpu_api.holds import HoldRecord
from vgpu_api.k8s.objects import Object
from vgpu_api.moves import MoveRecord
from vgpu_api.vgpunodes import ResizeReport
from vgpu_operator.core.background import Background
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.claim_holders import ClaimHolders
from vgpu_operator.core.cycle import Cycle
from vgpu_operator.core.decisions import (
    Bind,
    Busy,
    Decision,
    Decisions,
    Disband,
    Nominate,
    Resize,
    Unschedulable,
)
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.devices import Offers
from vgpu_operator.core.model.gangs import Group
from vgpu_operator.core.model.nodes import Inventory, Node
from vgpu_operator.core.model.pods import Labels, PendingPod
from vgpu_operator.core.model.policies import Cap, Pdb
from vgpu_operator.core.model.queue_tree import Queue
from vgpu_operator.core.model.reasons import ClusterEvent, Code
from vgpu_operator.core.model.reservations import Reservation
from vgpu_operator.core.model.resizes import Limit, Wish
from vgpu_operator.core.model.resource_claims import AllocatedClaim
from vgpu_operator.core.model.rivals import Bars, Permit, Rival
from vgpu_operator.core.model.scaling import Outlook
from vgpu_operator.core.moves.open_moves import OpenMoves
from vgpu_operator.core.nominations import recovery
from vgpu_operator.core.nominations.fences import Fences
from vgpu_operator.core.nominations.growth_fences import GrowthFences
from vgpu_operator.core.nominations.idle_work import IdleWork
from vgpu_operator.core.nominations.nominator import Nominator
from vgpu_operator.core.nominations.replacements import Replacements
from vgpu_operator.core.nominations.reservations import Reservations
from vgpu_operator.core.nominations.starvation import Starvation
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.placement.packing.room import RoomPolicy
from vgpu_operator.core.queue.assumed_pods import AssumedPods
from vgpu_operator.core.queue.cpu_backoff import CpuBackoff
from vgpu_operator.core.queue.hints import QueueingHints
from vgpu_operator.core.queue.idle_replacements import IdleReplacements
from vgpu_operator.core.queue.partial_gangs import PartialGangs
from vgpu_operator.core.queue.pre_enqueue import PreEnqueue
from vgpu_operator.core.queue.scheduling_queue import SchedulingQueue
from vgpu_operator.core.resizing.resizes import Resizes
from vgpu_operator.core.rivals.barring import Barring
from vgpu_operator.core.rivals.rivals import Rivals
from vgpu_operator.core.rivals.turns import Turns
from vgpu_operator.core.scaling.scaler import Scaler
from vgpu_operator.core.timers import Timers
from vgpu_operator.core.view import View

P = ParamSpec("P")

_LOAD_LIFE_S = 180
_UNEVICTABLE_S = 60


def _event(
    method: Callable[Concatenate["Planner", P], None],
) -> Callable[Concatenate["Planner", P], None]:
    """Marks a method that takes in an event. Any event may leave `step` something to do."""

    @functools.wraps(method)
    def take_in(planner: "Planner", /, *args: P.args, **kwargs: P.kwargs) -> None:
        method(planner, *args, **kwargs)
        planner._wake()

    return take_in


class Planner:
    """Takes in what happens in the cluster, and decides, one request at a time, who goes where."""

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        clock: Callable[[], float] = lambda: 0,
        server_clock: Callable[[], float] = lambda: 0,
        cpu_time: Callable[[], float] = lambda: 0,
        autoscaling: Autoscaling = OFF,
    ) -> None:
        self.autoscaling = autoscaling
        self._wake: Callable[[], object] = lambda: None
        self._changed_nodes: set[str] = set()
        self._policy = policy = policy or RoomPolicy()
        self._timers = timers = Timers(clock, server_clock)
        self._decisions = decisions = Decisions()
        self._cache = cache = Cache(timers)
        self._background = background = Background(cache, cpu_time)
        self._queue = queue = SchedulingQueue(cache)
        self._hints = QueueingHints(cache, queue, timers)
        self._partial_gangs = PartialGangs(cache, timers, decisions)
        self._pre_enqueue = PreEnqueue(cache, queue, self._partial_gangs, timers, decisions)
        self._assumed = AssumedPods(cache, self._pre_enqueue, timers, decisions)
        self._nominator = Nominator(
            cache,
            queue=queue,
            hints=self._hints,
            pre_enqueue=self._pre_enqueue,
            assumed=self._assumed,
            background=background,
            timers=timers,
            decisions=decisions,
        )
        self._idle_work = IdleWork(
            cache=cache,
            hints=self._hints,
            pre_enqueue=self._pre_enqueue,
            nominator=self._nominator,
            timers=timers,
            decisions=decisions,
        )
        self._idle_replacements = IdleReplacements(cache, self._pre_enqueue, timers)
        self._reservations = reservations = Reservations(
            cache,
            nominator=self._nominator,
            timers=timers,
            decisions=decisions,
            cpu_time=cpu_time,
            on_review=self._reservations_reviewed,
        )
        self._starvation = Starvation(cache, queue, policy, background, timers, reservations.room)
        replacements, growths = Replacements(cache, timers), GrowthFences(cache, timers)
        self._fences = Fences(cache, self._starvation, replacements, reservations, growths)
        self._resizes = Resizes(cache, growths, reservations.room, timers, decisions)
        self._claim_holders = ClaimHolders(cache, self._observe)
        self._moves = OpenMoves(
            cache=cache,
            queue=queue,
            nominator=self._nominator,
            timers=timers,
            waiting=self._pre_enqueue.pods,
            plan_id=lambda: next(self._cycle.plan_ids),
            on_end=lambda node: self._changed_nodes.add(node),
        )
        self._cycle: Cycle = Cycle(
            cache=cache,
            policy=policy,
            queue=queue,
            hints=self._hints,
            cpu_backoff=CpuBackoff(queue, timers),
            assumed=self._assumed,
            nominator=self._nominator,
            fences=self._fences,
            moves=self._moves,
            background=background,
            decisions=decisions,
            plan_ids=recovery.plan_ids([], ""),
        )
        self._rivals = Rivals(cache, timers)
        self._barring = Barring(
            cache,
            rivals=self._rivals,
            queue=queue,
            nominator=self._nominator,
            fences=self._fences,
            moves=self._moves,
            timers=timers,
        )
        self._turns = Turns(
            cache,
            assumed=self._assumed,
            rivals=self._rivals,
            barring=self._barring,
            starvation=self._starvation,
            timers=timers,
        )
        self._scaler = Scaler(
            settings=autoscaling,
            cache=cache,
            policy=policy,
            queue=queue,
            fences=self._fences,
            background=background,
            timers=timers,
        )
        self._chores = collections.deque([self._starvation.review, self._cycle.try_deferred])
        self.view = View(
            _cache=cache,
            _policy=policy,
            _queue=queue,
            _pre_enqueue=self._pre_enqueue,
            _partial_gangs=self._partial_gangs,
            _nominator=self._nominator,
            _fences=self._fences,
            _moves=self._moves,
            _barring=self._barring,
            _catch_up=self._catch_up,
        )
        cache.listeners.append(self._allocation_changed)

    # What the watches report.

    @_event
    def set_node(self, name: str, node: Node | None) -> None:
        if node and self.autoscaling:
            node = self._scaler.closed_while_starting(node)
        if self._cache.set_node(name, node):
            self._node_changed(name)

    @_event
    def set_inventory(self, name: str, inventory: Inventory | None) -> None:
        self._changed_nodes.add(name)
        usage, before = self._cache.queue_usage, self._cache.queue_usage.pool_at(name)
        if self._cache.set_inventory(name, inventory):
            self._node_changed(name)
            if usage.pool_at(name) != before and self._cache.ledger.node_info(name).allocations:
                self._shares_changed()

    @_event
    def set_load(self, name: str, percent: Mapping[str, float]) -> None:
        """`percent` is the measured load by GPU. It is forgotten unless it is renewed."""
        self._cache.set_measured(name, percent)
        if percent:
            forget = functools.partial(self._cache.set_measured, name, {})
            self._timers.after(_LOAD_LIFE_S, (self.set_load, name), forget)

    @_event
    def set_idle(self, node: str, idle_s: Mapping[str, int], life_s: float) -> None:
        """`idle_s` is how long each pod has been idle, by UID. It is forgotten after `life_s`."""
        self._idle_work.reported(node, idle_s, life_s)

    @_event
    def set_namespace(self, name: str, labels: Labels) -> None:
        before = self._cache.ledger.namespaces.get(name, {})
        if labels != before:
            self._cache.set_namespace(name, labels)
            self._hints.changed(ClusterEvent.PODS)
        if labels.get(names.QUEUE) != before.get(names.QUEUE):
            self._cache.context_changed()
            self._pre_enqueue.queues_changed()
            self._nominator.doubt_all()

    @_event
    def set_storage(self, kind: type[Object], key: str, item: Object | None) -> None:
        self._cache.set_storage(kind, key, item)
        self._hints.changed(ClusterEvent.STORAGE)

    @_event
    def set_offers(self, node: str, offers: Offers | None) -> None:
        """`offers` has the devices that other drivers publish for the node."""
        self._cache.set_offers(node, offers)
        self._node_changed(node)

    @_event
    def set_allocated_claim(self, key: str, claim: AllocatedClaim | None) -> None:
        self._claim_holders.set_claim(key, claim)

    @_event
    def set_queues(self, queues: Iterable[Queue]) -> None:
        usage, before = self._cache.queue_usage, self._cache.queue_usage.tree
        if usage.set_queues(queues):
            if before.has_idle_after or usage.tree.has_idle_after:
                self._changed_nodes.update(self._cache.ledger.node_infos)
                self._idle_work.review_all()
            self._pre_enqueue.queues_changed()
            self._shares_changed()

    @_event
    def set_reservations(self, reservations: Iterable[Reservation]) -> None:
        self._reservations.declare(reservations)

    @_event
    def set_groups(self, groups: Mapping[str, Group]) -> None:
        if groups != self._cache.queue_usage.groups:
            self._cache.queue_usage.groups = groups
            self._cache.context_changed()
            self._pre_enqueue.groups_changed()

    @_event
    def set_priority_classes(self, values: Mapping[str, int]) -> None:
        if values != self._cache.queue_usage.classes:
            self._cache.queue_usage.classes = values
            self._cache.context_changed()
            self._pre_enqueue.queues_changed()

    @_event
    def set_gang_notes(self, notes: Mapping[str, str]) -> None:
        """`notes` says, by gang, what a ResourceQuota has to do with its missing pods."""
        self._pre_enqueue.set_notes(notes)

    @_event
    def set_pdbs(self, pdbs: Mapping[str, Pdb]) -> None:
        if pdbs != self._cache.pdbs:
            self._cache.pdbs = pdbs
            self._reservations.doubt()
            self._hints.rules_changed()

    @_event
    def set_caps(self, caps: Mapping[str, Sequence[Cap]]) -> None:
        """`caps` has the GPU keys of the ResourceQuotas, by namespace."""
        before = self._cache.ledger.quotas.caps
        if changed := {ns for ns in caps.keys() | before.keys() if caps.get(ns) != before.get(ns)}:
            self._cache.set_caps(caps)
            self._nominator.doubt_all()
            self._hints.quotas_changed(changed)
            self._resizes.retry_all()

    @_event
    def set_limit_ranges(self, limits: Mapping[str, Sequence[Limit]]) -> None:
        """`limits` is by namespace."""
        self._resizes.set_limits(limits)

    @_event
    def set_resize_reports(self, node: str, reports: Iterable[ResizeReport] | None) -> None:
        """None says that the node's agent cannot resize."""
        self._resizes.set_reports(node, reports)

    @_event
    def pod_pending(self, pod: PendingPod) -> None:
        pod = self._idle_replacements.marked(self._pre_enqueue.as_grouped(pod))
        if (nomination := self._nominator.by_pod.get(pod.uid)) and nomination.pods[pod.uid] != pod:
            self._nominator.drop(nomination)
        known = self._cache.allocations.get(pod.uid)
        if pod.uid in self._assumed.pods or (known and known.state is State.ASSUMED):
            self._assumed.pods[pod.uid] = pod
        elif known is None or known.state is State.TRYING:
            if pod.uid not in self._pre_enqueue.pods:
                self._policy.saw(pod.shape)
            self._pre_enqueue.add(pod)
            self._moves.pod_pending(pod)

    @_event
    def pod_withdrawn(self, uid: str) -> None:
        """The pod no longer waits. It may have been bound, so it stays assumed if it is."""
        self._withdraw(uid)

    @_event
    def pod_seen(self, allocation: Allocation, wish: Wish | None = None) -> None:
        """Takes in any scheduler's pod that is on a node, or a gang's pod that has succeeded."""
        self._withdraw(allocation.uid)
        if allocation.uid not in self._cache.allocations and allocation.counts.room:
            self._policy.saw(allocation)
        if allocation.resource_claims:
            self._claim_holders.pod_seen(allocation, wish)
        else:
            self._observe(allocation, wish)

    @_event
    def bound_pod_gone(self, uid: str) -> None:
        """The pod has finished or is deleted. One that has succeeded still counts in its gang."""
        self._withdraw(uid)
        if (known := self._cache.allocations.get(uid)) and known.state is not State.SUCCEEDED:
            self._cache.remove(uid)

    @_event
    def succeeded_pod_gone(self, uid: str) -> None:
        if (known := self._cache.allocations.get(uid)) and known.state is State.SUCCEEDED:
            self._pre_enqueue.collected.add(known)

    # Other schedulers.

    @_event
    def rival_seen(self, rival: Rival) -> None:
        self._rivals.add(rival)

    def rival_gone(self, uid: str) -> None:
        if uid in self._rivals.by_uid:  # Every other scheduler's pod ends its wait this way.
            self._rivals.leave(uid)
            self._wake()

    def permit(self, decision: Bind) -> Permit:
        """Says whether these Bindings can be sent without meeting another scheduler's."""
        return self._turns.permit(decision)

    def wanted_bars(self) -> Bars:
        return self._turns.bars()

    def bars_written(self, bars: Bars | None) -> None:
        """None says that the API server cannot be made to refuse Bindings."""
        self._barring.written(bars)

    # An autoscaler.

    @_event
    def review_scale(self, on_done: Callable[[Outlook | None], object]) -> None:
        """A long review ends in a later `step`. `on_done` gets None if it is abandoned."""
        self._catch_up()
        self._scaler.review(on_done)

    # What became of a decision.

    @_event
    def bind_failed(self, uid: str, backoff_s: float = 0) -> None:
        self._assumed.forget(uid, backoff_s)

    @_event
    def nomination_recorded(self, name: str) -> None:
        if nomination := self._nominator.by_id.get(name):
            self._nominator.recorded(nomination)
            self._idle_replacements.expect(nomination.decision.records())
            self._moves.recorded(nomination.decision.victims)

    @_event
    def nomination_failed(self, name: str) -> None:
        if nomination := self._nominator.by_id.get(name):
            self._nominator.drop(nomination)

    @_event
    def eviction_refused(self, uid: str) -> None:
        """For a while the pod is no victim, whatever we know of its disruption budgets."""

        def lapse() -> None:
            self._cache.unevictable -= {uid}
            self._reservations.doubt()
            self._hints.rules_changed()

        self._cache.unevictable |= {uid}
        self._hints.rules_changed()
        self._timers.after(_UNEVICTABLE_S, (self.eviction_refused, uid), lapse)

    @_event
    def victims_spared(self, uids: Iterable[str]) -> None:
        self._nominator.spare(uids)

    # Leading.

    def begin_term(
        self,
        holds: Sequence[HoldRecord] = (),
        fences: Mapping[str, Sequence[FenceRecord]] = {},
        moves: Mapping[str, Mapping[str, MoveRecord]] = {},
        *,
        term: str = "",
        wake: Callable[[], object] = lambda: None,
    ) -> None:
        """Takes up what the last leader recorded. No other term may have the same name.

        `wake` is called after each event, since `step` may then have something to do.
        """
        self._wake = wake
        self._cycle.plan_ids = recovery.plan_ids(holds, term)
        self._pre_enqueue.collected.resume()
        self._pre_enqueue.groups_changed()
        self._reservations.forget()
        self._claim_holders.catch_up()
        self._cache.catch_up()
        self._idle_work.review_all()
        self._catch_up()
        self._moves.resume(moves)
        holds = [each for each in holds if not self._moves.supersedes(each)]
        for name, plan in recovery.plans_in(holds, self._cache, self._queue):
            self._nominator.open(name, plan, is_fresh=True, is_recorded=True)
        self._idle_replacements.resume(holds, self.view.waiting_pods())
        self._fences.resume(fences)
        self._reservations.hurry()  # A recorded plan may be for GPUs that are reserved.
        self._changed_nodes.update(fences)

    def warm_up(self) -> None:
        """Does what the first pod of a term would have to wait for. Only a leader needs it."""
        self._cycle.sieve()
        self._policy.catch_up(self._cache.ledger.nodes)

    def end_term(self) -> None:
        """Forgets what only a leader knows. Whoever leads next reads the records."""
        self._background.abandon_all()
        self._nominator.drop_where(lambda nomination: True)
        self._nominator.spare(list(self._cache.evicting))
        self._pre_enqueue.forget_history()
        self._resizes.forget_writes()
        self._moves.end_all()
        self._fences.lift_all()

    def stand_by(self) -> None:
        """Takes the place of `step` between terms, or the notes of changes would pile up."""
        self._timers.run_due()
        self._claim_holders.catch_up()
        self._pre_enqueue.collected.forget_all()
        self._cache.queue_usage.changed_gangs.clear()  # `begin_term` looks at every gang.
        self._fences.lift_all()
        self._hints.activate()

    @property
    def due(self) -> float:
        """When `step` may next have something to do, if no event comes."""
        return self._timers.due

    def step(self) -> Decision | None:
        """Does a short piece of work. Returns None where nothing is left to decide."""
        self._catch_up()
        if self._timers.run_due():
            self._catch_up()
        if decision := self._next_decision():
            return decision
        if self._work():
            return self._next_decision() or Busy()
        self._policy.catch_up(self._cache.ledger.nodes)  # The next pod then need not wait for it.
        return None

    def take_changed_nodes(self) -> set[str]:
        """Returns the nodes whose state may have changed since the last call."""
        changed, self._changed_nodes = self._changed_nodes, set()
        return changed

    def _work(self) -> bool:
        if self._nominator.review_next():
            return True
        if self._background.is_due:
            return self._background.run_quantum()
        if self._resizes.has_work and self._resizes.work(self._cycle.next_requester()):
            return True
        if self._cycle.try_active():
            return True
        self._chores.rotate()  # They take turns, so that neither can starve the other.
        return any(chore() for chore in self._chores) or self._background.run_quantum()

    def _catch_up(self) -> None:
        self._claim_holders.catch_up()
        self._cache.catch_up()
        self._idle_work.catch_up()
        if self._reservations.is_due:
            self._reservations.review()
        self._fences.replacements.catch_up()
        while short := self._pre_enqueue.catch_up():
            self._nominator.drop_where(lambda each: each.plan.request.requester.gang in short)
        self._moves.catch_up()

    def _next_decision(self) -> Decision | None:
        """Events may have overtaken a decision since it was made."""
        while self._decisions:
            match decision := self._decisions.popleft():
                case Unschedulable(pods, diagnosis):
                    if pods := tuple(pod for pod in pods if pod.uid in self._pre_enqueue.pods):
                        self._starvation.diagnosed(pods, diagnosis)
                        return decision._replace(pods=pods)
                case Disband(victims):
                    if left := tuple(
                        v for v in victims if v.allocation.uid in self._cache.evicting
                    ):
                        return decision._replace(victims=left)
                case Resize() if not self._resizes.is_sent(decision):
                    pass
                case Nominate(name) if name not in self._nominator.by_id:
                    pass
                case _:
                    return decision
        return None

    def _observe(self, allocation: Allocation, wish: Wish | None) -> None:
        self._cache.observe(self._resizes.seen(allocation, wish) if wish else allocation)

    def _withdraw(self, uid: str) -> None:
        if nomination := self._nominator.by_pod.get(uid):
            self._nominator.drop(nomination)
        self._pre_enqueue.remove(uid)
        self._assumed.pods.pop(uid, None)
        self._starvation.forget(uid)

    def _shares_changed(self) -> None:
        self._reservations.hurry()
        self._background.abandon_all()  # A victim that was legal may no longer be.
        self._nominator.doubt_all()
        self._hints.rules_changed()
        self._resizes.retry_all()

    def _node_changed(self, name: str) -> None:
        self._changed_nodes.add(name)
        self._hints.node_changed(name)
        self._nominator.doubt(name)
        self._starvation.node_changed(name)
        self._reservations.doubt(name)
        self._resizes.doubt(name)

    def _reservations_reviewed(self, nodes: set[str]) -> None:
        if nodes:
            self._background.abandon_all()  # Their places may have been reserved meanwhile.
        for name in nodes:
            self._hints.node_changed(name)
            self._starvation.node_changed(name)
            self._resizes.doubt(name)
        for entry in self._queue.refused():
            if entry.diagnosis and entry.diagnosis.code is Code.RESERVED:
                self._queue.defer(entry)  # What kept it from being lent the room may have passed.

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        self._changed_nodes.update(each.node for each in (before, after) if each)
        if after and after.state is State.ASSUMED:
            self._policy.placed()
        elif (
            before and before.slices and not (before.is_tentative or (after and after.counts.room))
        ):
            self._policy.left()
