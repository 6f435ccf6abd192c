"""Pods whose Binding is on its way, and the backoff of those whose Binding failed."""

import functools
from collections.abc import Sequence

import msgspec

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.decisions import Bind, Decisions
from vgpu_operator.core.model.allocations import State
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.requests import Placement, Requester
from vgpu_operator.core.queue.pre_enqueue import PreEnqueue
from vgpu_operator.core.timers import Timers


class AssumedPods:
    """Keeps each pod from the decision to bind it until it is bound, or is back in the queue."""

    def __init__(
        self, cache: Cache, pre_enqueue: PreEnqueue, timers: Timers, decisions: Decisions
    ) -> None:
        self.pods: dict[str, PendingPod] = {}
        self._cache = cache
        self._pre_enqueue = pre_enqueue
        self._timers = timers
        self._decisions = decisions

    def assume(self, placements: Sequence[Placement], requester: Requester) -> None:
        if requester.gang:
            placements = self._with_gang(placements, requester.gang)
        for pod, allocation in placements:
            self._pre_enqueue.remove(pod.uid)
            self.pods[pod.uid] = pod
            self._cache.set(allocation)
            if (node := self._cache.ledger.node_info(allocation.node)).measured:
                self._cache.set_measured(node.name, node.measured_with(allocation))
        self._decisions.append(Bind(tuple(placements), requester))

    def forget(self, uid: str, backoff_s: float) -> None:
        """Frees the room of a pod that was not bound. It is tried again after the backoff."""
        if self._cache.transition(uid, State.ASSUMED, None):
            self._timers.after(backoff_s, (self, uid), functools.partial(self._requeue, uid))

    def _with_gang(self, placements: Sequence[Placement], gang: str) -> list[Placement]:
        """Notes on each pod what must outlast the other members of its gang."""
        usage = self._cache.queue_usage
        members = (*usage.gang(gang), *(allocation for _, allocation in placements))
        size = usage.declared_by(member.membership for member in members).size
        starts = (each.first_started for each in members if each.is_bound and each.is_charged)
        first = min(starts, default=0) if usage.tree.has_min_runtime else 0
        return [
            Placement(pod, msgspec.structs.replace(given, gang_size=size, gang_started=first))
            for pod, given in placements
        ]

    def _requeue(self, uid: str) -> None:
        if pod := self.pods.pop(uid, None):
            self._pre_enqueue.add(pod)
