"""Decides which refused requests a change could help, so that the others cost nothing."""

import functools

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.pods import Footprint
from vgpu_operator.core.model.reasons import ClusterEvent, Code, Diagnosis, Eviction
from vgpu_operator.core.model.requests import Requester
from vgpu_operator.core.placement.filters import queue_limit, resource_quota
from vgpu_operator.core.queue.changed_nodes import MOST_LOOKS, ChangedNodes
from vgpu_operator.core.queue.scheduling_queue import Entry, SchedulingQueue
from vgpu_operator.core.timers import Timers


class QueueingHints:
    """Collects the changes in the cluster, and then activates the entries that they may help."""

    def __init__(self, cache: Cache, queue: SchedulingQueue, timers: Timers) -> None:
        self._cache = cache
        self._queue = queue
        self._timers = timers
        self._altered_nodes: set[str] = set()
        self._roomier_nodes: set[str] = set()
        self._pods: set[Footprint] = set()
        self._namespaces: set[str] = set()
        self._thinned_gangs: set[str] = set()
        self._anywhere = ClusterEvent.NONE
        self._awaited = ClusterEvent.NONE
        self._rules_changed = self._room_freed = False
        self._changed_leaves: set[str] = set()
        cache.queue_usage.followers.append(self._changed_leaves)
        cache.listeners.append(self._allocation_changed)

    def node_changed(self, name: str) -> None:
        self._altered_nodes.add(name)

    def changed(self, event: ClusterEvent) -> None:
        self._anywhere |= event

    def quotas_changed(self, namespaces: set[str]) -> None:
        self._namespaces |= namespaces

    def rules_changed(self) -> None:
        """Says that a queue or a disruption budget has changed."""
        self._anywhere |= ClusterEvent.QUOTA | ClusterEvent.TOTALS
        self._rules_changed = True

    def retry_on(self, entry: Entry, events: ClusterEvent) -> None:
        entry.retry_on, entry.headroom = events, None
        self._awaited |= events

    def retry_at(self, entry: Entry, server_time: int) -> None:
        """Zero cancels the retry."""

        def retry() -> None:
            self._queue.activate(entry)
            self._queue.defer(entry)  # If it fails again, then for a new reason.

        if server_time:
            self._timers.at_server_time(server_time, (self, entry), retry)
        else:
            self._timers.cancel((self, entry))

    def refused(self, entry: Entry, diagnosis: Diagnosis) -> None:
        self.retry_on(entry, diagnosis.retry_on)
        if diagnosis.lacks_room and queue_limit.POOL_USED_UP in diagnosis.causes:
            entry.headroom = self._cache.queue_usage.headroom(entry.requester)

    def retry_on_anything(self, entry: Entry, *, over_limit: bool = False) -> None:
        """Until the reason of a refusal is known, any change that concerns the entry may help."""
        events = ClusterEvent.QUOTA if over_limit else ClusterEvent.ROOM | ClusterEvent.PODS
        if entry.nominated:
            events |= ClusterEvent.QUOTA
        if any(shape.footprint.claims for shape in entry.shapes):
            events |= ClusterEvent.STORAGE
        if any(shape.resource_claims for shape in entry.shapes):
            events |= ClusterEvent.CLAIMS
        self.retry_on(entry, events | ClusterEvent.NAMESPACE)
        if not (over_limit and entry.diagnosis and entry.diagnosis.code is Code.OVER_LIMIT):
            self._queue.defer(entry)

    def activate(self) -> None:
        if self._cache.queue_usage.has_freed_guarantee:
            self._cache.queue_usage.has_freed_guarantee = False
            self._anywhere |= ClusterEvent.QUOTA
        changes = self._altered_nodes, self._roomier_nodes, self._pods, self._namespaces
        if self._anywhere or any(changes):
            if self._queue.has_refused:
                self._activate_refused()
            self._anywhere = ClusterEvent.NONE
            self._thinned_gangs.clear()
            for each in changes:
                each.clear()

    def defer_preemptors(self) -> None:
        """Whom a request may evict depends on all the queues, so this is left for idle moments."""
        if self._changed_leaves or self._rules_changed or self._room_freed:
            could_evict = functools.cache(self.could_evict)
            for entry in self._queue.refused():
                outcome = entry.diagnosis and entry.diagnosis.eviction
                if (
                    outcome
                    and outcome not in (Eviction.POLICY_NEVER, Eviction.REPLACES_IDLE)
                    and (could_evict(entry.requester) or self._could_move(entry))
                ):
                    self._queue.defer(entry)
            self._changed_leaves.clear()
            self._rules_changed = self._room_freed = False

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        if (before and before.resource_claims) or (after and after.resource_claims):
            self._anywhere |= ClusterEvent.CLAIMS
        if before and after and before.takes_same_room(after):
            if before.counts.exceeds(after.counts):
                self._pod_left(before)
            elif after.counts.attracts and not before.counts.attracts:
                self._pod_changed(after.footprint)
            return
        if before and before.counts.room:
            self._pod_left(before)
        if after and after.counts.room:
            self._pod_changed(after.footprint)

    def _pod_left(self, pod: Allocation) -> None:
        """It is also called when the pod only begins to leave."""
        self._roomier_nodes.add(pod.node)
        if pod.membership.gang:
            self._thinned_gangs.add(pod.membership.gang)
        self._room_freed = True
        if pod.namespace in self._cache.ledger.quotas.caps:
            self._namespaces.add(pod.namespace)
        self._pod_changed(pod.footprint)
        self._anywhere |= ClusterEvent.QUOTA | ClusterEvent.TOTALS
        if pod.footprint.claims:
            self._anywhere |= ClusterEvent.STORAGE

    def _pod_changed(self, pod: Footprint) -> None:
        if len(self._pods) <= MOST_LOOKS and ClusterEvent.PODS in self._awaited:
            self._pods.add(pod)

    def _activate_refused(self) -> None:
        altered = ChangedNodes(self._cache, frozenset(self._altered_nodes))
        roomier = ChangedNodes(self._cache, altered.names | self._roomier_nodes)
        headroom = functools.cache(self._cache.queue_usage.headroom)
        self._awaited = ClusterEvent.NONE
        for entry in self._queue.refused():
            self._awaited |= entry.retry_on
            nodes = roomier if ClusterEvent.ROOM in entry.retry_on else altered
            if self._helps_anywhere(entry) or self._has_quota(entry, headroom(entry.requester)):
                self._queue.activate(entry)
            elif nodes.may_help(entry):
                self._queue.activate(entry, nodes.names)
            if altered.names:
                self._queue.defer(entry)

    def _has_quota(self, entry: Entry, headroom: Headroom | None) -> bool:
        if ClusterEvent.QUOTA not in entry.retry_on & self._anywhere:
            return False
        if headroom is None:  # It was over a limit only if that has just been lifted.
            return self._rules_changed
        if entry.headroom and not (self._rules_changed or headroom.exceeds(entry.headroom)):
            return False
        return not self._queue.prospects(entry).exceed(headroom)

    def could_evict(self, requester: Requester) -> bool:
        """It can be wrong only by saying yes."""
        usage = self._cache.queue_usage
        path = usage.tree.path(requester.queue)
        owed = any(usage.owed(queue, pool) > 0 for queue in path for pool in usage.tree.pools)
        return (
            owed
            or bool(self._cache.idle.by_leaf)
            or usage.has_lower_priority(requester.queue, requester.priority)
            or self._cache.has_foreign_pods_below(requester.priority)
            or bool(requester.repair and usage.repair_victims)
        )

    def _could_move(self, entry: Entry) -> bool:
        return bool(self._cache.movable and entry.diagnosis and entry.diagnosis.lacks_room)

    def _helps_anywhere(self, entry: Entry) -> bool:
        if entry.retry_on & self._anywhere & ~ClusterEvent.QUOTA:
            return True
        if entry.requester.topology and entry.requester.gang in self._thinned_gangs:
            return True  # That member may have been the last to keep it in one domain.
        if (
            ClusterEvent.NAMESPACE in entry.retry_on
            and entry.pods[0].namespace in self._namespaces
            and not resource_quota.excess(self._cache.future, entry.request.pods)
        ):
            return True
        if ClusterEvent.PODS not in entry.retry_on:
            return False
        if self._altered_nodes or len(self._pods) > MOST_LOOKS:
            return True
        return any(self._concerns(entry, other) for other in self._pods)

    def _concerns(self, entry: Entry, other: Footprint) -> bool:
        # The entry's labels matter only to a pod that has an anti-affinity.
        shapes = (pod.shape for pod in entry.request.pods) if other.anti_affinity else entry.shapes
        return any(self._cache.ledger.concerns(shape, other) for shape in shapes)
