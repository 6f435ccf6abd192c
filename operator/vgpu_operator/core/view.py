"""What reports and commands may ask the planner."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from vgpu_api import slices
from vgpu_api.fences import FenceRecord
from vgpu_api.moves import MoveRecord
from vgpu_api.slices import Slices
from vgpu_operator.core.cache import charges
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.gangs import Member, earliest_wave, latest_wave
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import GangTopology, Membership, PendingPod, Shape
from vgpu_operator.core.model.policies import Cap
from vgpu_operator.core.model.queue_tree import Queue, QueueTree
from vgpu_operator.core.model.reasons import Code, Diagnosis, Reason
from vgpu_operator.core.model.requests import Plan
from vgpu_operator.core.model.reservations import Occupancy
from vgpu_operator.core.model.storage import Storage
from vgpu_operator.core.moves.open_moves import OpenMoves
from vgpu_operator.core.nominations.fences import Fences
from vgpu_operator.core.nominations.nominator import Nominator
from vgpu_operator.core.placement import diagnosing
from vgpu_operator.core.placement.filters import volumes
from vgpu_operator.core.placement.filters.protocol import Query
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.placement.search import Search
from vgpu_operator.core.queue import access, gang_checks, position
from vgpu_operator.core.queue.partial_gangs import PartialGangs
from vgpu_operator.core.queue.pre_enqueue import PreEnqueue
from vgpu_operator.core.queue.scheduling_queue import Entry, SchedulingQueue
from vgpu_operator.core.reserved_attempt import attempt_of
from vgpu_operator.core.rivals.barring import Barring


class NodeVerdict(NamedTuple):
    """Whether one node can take one pod. It has a reason only where it cannot."""

    node: NodeInfo
    reason: Reason | None = None

    def message_for(self, shape: Shape) -> str:
        """It takes far longer than the verdict itself."""
        return diagnosing.describe_node(shape, self.reason, self.node) if self.reason else "fits"


class PoolUse(NamedTuple):
    """What a queue uses of one pool, and its share of that."""

    used: int
    guaranteed: int
    limit: int | None


class Standing(NamedTuple):
    """A pod's queue, gang and priority. The gang's minimum is zero where nothing says."""

    queue: str
    gang: str
    gang_min: int
    priority: int
    queue_problem: Diagnosis | None
    group_problem: str
    topology: GangTopology | Diagnosis | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class View:
    """Answers questions about the planner's state. Nothing here makes or changes a decision."""

    _cache: Cache
    _policy: Policy
    _queue: SchedulingQueue
    _pre_enqueue: PreEnqueue
    _partial_gangs: PartialGangs
    _nominator: Nominator
    _fences: Fences
    _moves: OpenMoves
    _barring: Barring
    _catch_up: Callable[[], None]

    # Nodes and what is on them.

    @property
    def nodes(self) -> Mapping[str, NodeInfo]:
        return self._cache.ledger.node_infos

    def node(self, name: str) -> NodeInfo:
        """A node that is not known is an empty one."""
        return self._cache.ledger.node_info(name)

    @property
    def allocations(self) -> Mapping[str, Allocation]:
        return self._cache.allocations

    def state_of(self, uid: str) -> State | None:
        allocation = self._cache.allocations.get(uid)
        return allocation.state if allocation else None

    def is_victim(self, uid: str) -> bool:
        """Whether the pod is chosen for an eviction that has not happened yet."""
        return self.state_of(uid) is State.EVICTING

    def is_placed(self, uid: str) -> bool:
        """Whether the pod is on a node, or on its way to one."""
        allocation = self._cache.allocations.get(uid)
        return allocation is not None and not allocation.is_tentative

    @property
    def storage(self) -> Storage:
        return self._cache.ledger.storage

    def volumes_in_reach(self, allocation: Allocation) -> bool:
        return volumes.in_reach(self._cache.ledger, allocation)

    # Queues and quotas.

    @property
    def queues(self) -> QueueTree:
        return self._cache.queue_usage.tree

    def used_by(self, queue: str, pool: str | None = None) -> int:
        return self._cache.queue_usage.used_in(queue, pool)

    def shares_of(self, queue: Queue) -> dict[str, PoolUse]:
        """By pool, where it has a share or uses any. Empty while no queue names a pool."""
        shares = {
            pool: PoolUse(
                self.used_by(queue.name, pool), queue.guaranteed_in(pool), queue.limit_in(pool)
            )
            for pool in (self.queues.pools if self.queues.has_pools else ())
        }
        return {pool: use for pool, use in shares.items() if any(use) or pool in queue.pools}

    def idle_after_on(self, node: str) -> list[int]:
        """Each `idleAfter` that some pod on the node has, in seconds."""
        usage = self._cache.queue_usage
        uids = self.node(node).allocations if usage.tree.has_idle_after else ()
        leaves = {pod.queue for pod in map(usage.members.get, uids) if pod and pod.uses_gpus}
        return sorted(set(map(usage.tree.idle_after_s, leaves)) - {0})

    def queue_of(self, pod: PendingPod) -> str:
        return self.queue_named_by(pod.membership, pod.namespace)

    def queue_named_by(self, membership: Membership, namespace: str) -> str:
        usage = self._cache.queue_usage
        return usage.home_of(membership.gang) or usage.queue_of(membership, namespace)

    def queue_charged_for(self, allocation: Allocation) -> str:
        """It is empty for another scheduler's pod."""
        return self._cache.queue_usage.members.get(allocation.uid, allocation).queue

    def charge_for(self, node: str, held: Slices) -> int:
        loads = slices.loads(each for some in held.values() for each in some)
        return charges.of_loads(loads, self.node(node).gpus)

    def queue_refusal(self, membership: Membership, namespace: str) -> str:
        """Why a new pod may not use its queue, if it may not. Any thread may ask this."""
        usage = self._cache.queue_usage
        return access.refusal_of(usage, usage.queue_of(membership, namespace), namespace)

    def standing_of(self, pod: PendingPod) -> Standing:
        """What its queue, its PodGroup and its classes make of a pod, without its gang's others."""
        usage, queue = self._cache.queue_usage, self.queue_of(pod)
        own, group = usage.effective(pod.membership), usage.groups.get(pod.membership.group)
        return Standing(
            queue=queue,
            gang=own.gang,
            gang_min=usage.declared_by([own]).size,
            priority=own.priority,
            queue_problem=access.diagnose(usage, queue, pod.namespace),
            group_problem=group.problem_for([pod]) if group else "",
            topology=gang_checks.agreed_topology(usage.topologies_of([own])),
        )

    @property
    def caps(self) -> Mapping[str, Sequence[Cap]]:
        return self._cache.ledger.quotas.caps

    def used_of(self, namespace: str, cap: Cap) -> int:
        return self._cache.ledger.quotas.used(namespace, cap)

    # Reservations.

    def reservations(self) -> list[Occupancy]:
        return list(self._fences.reservations.occupancies())

    def is_current(self, version: str) -> bool:
        """Whether a reservation still stands as it did, and has not ended."""
        return self._fences.reservations.is_current(version)

    # Pods that wait.

    def waiting_pods(self) -> Iterator[PendingPod]:
        yield from self._pre_enqueue.pods.values()
        for nomination in self._nominator.by_id.values():
            yield from nomination.plan.request.pods

    @property
    def nominations(self) -> Collection[str]:
        """The IDs of the nominations that are open."""
        return self._nominator.by_id.keys()

    @property
    def fence_count(self) -> int:
        return len(list(self._fences))

    def fences_on(self, node: str) -> list[FenceRecord]:
        return self._fences.records_on(node)

    def foresee(self, pod: PendingPod) -> Plan | Diagnosis:
        """What its turn would bring a pending pod, were that to come now."""
        self._catch_up()
        if nomination := self._nominator.by_pod.get(pod.uid):
            return next(why for each, why in nomination.decision.diagnoses() if each.uid == pod.uid)
        if diagnosis := self._pre_enqueue.gated.get(pod.uid):
            return diagnosis
        self._policy.catch_up(self._cache.ledger.nodes)
        entry = self._queue.entry_of[pod.uid]
        request = entry.request if entry.together else entry.request._replace(pods=[pod])
        attempt = attempt_of(self._cache, self._policy, request, self._fences.as_seen_by(entry))
        return attempt.plan or attempt.diagnose()

    def first_in_turn_with(self, uid: str) -> str:
        """The UID of the first pod that goes together with this one, and so has the same fate."""
        entry = None if uid in self._nominator.by_pod else self._queue.entry_of.get(uid)
        return entry.pods[0].uid if entry and entry.together else uid

    def requests_ahead_of(self, uid: str) -> int:
        return position.requests_ahead(self._cache, self._queue, uid)

    def is_queued(self, uid: str) -> bool:
        return uid in self._queue.entry_of

    def verdicts(
        self, pod: PendingPod, foreseen: Plan | Diagnosis | None = None
    ) -> list[NodeVerdict]:
        """Judges each node for this pod alone, in its gang's domain. The best is first."""
        ledger, entry = self._cache.ledger, self._queue.entry_of.get(pod.uid)
        with ledger.without(self._kept_for(entry, foreseen) if entry else ()):
            key = entry.requester.domain_key if entry else ""
            query = Query(
                pod.shape, gang=pod.membership.gang, domain_key=key, queue=self.queue_of(pod)
            )
            search = Search(ledger, query, self._policy)
            verdicts = [NodeVerdict(ledger.node_info(fit.node)) for fit in search.fits()]
            for reason, rows in reversed(search.reasons().items()):
                nodes = itertools.compress(ledger.nodes.node_infos, rows.tolist())
                verdicts += (NodeVerdict(node, reason) for node in nodes)
        return verdicts

    def _kept_for(self, entry: Entry, foreseen: Plan | Diagnosis | None) -> list[str]:
        """The fences and the reserved room that do not keep it out."""
        fencing = self._fences.as_seen_by(entry)
        if fencing.reserved is None:
            return fencing.own_uids
        access = fencing.reserved.access_for(self._cache, entry.request)
        foreseen = foreseen or self.foresee(entry.pods[0])
        is_refused = isinstance(foreseen, Diagnosis) and foreseen.code is Code.RESERVED
        return [*fencing.own_uids, *(access.own if is_refused else access.usable)]

    # Moves.

    def moves_to(self, node: str) -> dict[str, MoveRecord]:
        """By the moved pod's UID, what is held on this node for its successor."""
        return self._moves.records_on(node)

    def may_move(self, uid: str) -> bool:
        """Whether this victim's successor still has its place."""
        return self._moves.may_evict(uid)

    def predecessor_of(self, uid: str) -> str:
        """The UID of the moved pod that this waiting one replaces, if there is one."""
        return self._moves.predecessor_of(uid)

    # Other schedulers.

    def is_exposed(self, nodes: Collection[str]) -> bool:
        return self._barring.is_exposed(nodes)

    # Gangs.

    @property
    def gangs(self) -> Mapping[str, Mapping[str, Allocation]]:
        """By gang and UID, the pods that make up its number."""
        return self._cache.queue_usage.by_gang

    def groups_in_use(self) -> tuple[set[str], set[str]]:
        """The PodGroups that have enough pods bound, and all those that have any pod of ours."""
        usage = self._cache.queue_usage
        bound: dict[str, list[Allocation]] = {}
        for member in usage.members.values():
            if member.membership.group and member.is_bound and member.is_charged:
                bound.setdefault(member.membership.group, []).append(member)
        started = {
            group
            for group, members in bound.items()
            if not usage.minimum_of(members).missing(
                [each for each in usage.gang(members[0].membership.gang) if each.is_bound]
            )
        }
        return started, bound.keys() | {pod.membership.group for pod in self.waiting_pods()}

    def missing_from(self, gang: str, unplaced: Collection[Member]) -> int:
        """How many pods of its core have yet to be created."""
        usage = self._cache.queue_usage
        members = [*unplaced, *usage.gang(gang)]
        declared = usage.declared_by(each.membership for each in members)
        wave = earliest_wave(unplaced) if unplaced else latest_wave(members)
        return max(0, declared.up_to(wave).missing(members))

    def size_of(self, membership: Membership) -> int:
        return self._cache.queue_usage.declared_by([membership]).size

    def priority_of(self, membership: Membership) -> int:
        return self._cache.queue_usage.effective(membership).priority

    def marks_for(self, plan: str, victims: Iterable[Allocation]) -> list[tuple[Allocation, str]]:
        """The provisional marks that must be written before these pods are evicted."""
        return list(self._partial_gangs.marks_for(plan, victims))

    def is_confirmed(self, member: Allocation) -> bool:
        return self._partial_gangs.is_confirmed(member)
