"""Turns pending pods into requests, once their queues and gangs allow it."""

import math
from collections.abc import Mapping, Sequence, Set

import msgspec

from vgpu_api import text
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.decisions import Decisions, Unschedulable
from vgpu_operator.core.model import gangs
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.gangs import Member
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.reasons import Code, Diagnosis
from vgpu_operator.core.model.requests import Followers, Requester
from vgpu_operator.core.queue import access, gang_checks
from vgpu_operator.core.queue.broken_gangs import BrokenGangs
from vgpu_operator.core.queue.collected_pods import CollectedPods
from vgpu_operator.core.queue.gang_runs import GangRuns
from vgpu_operator.core.queue.partial_gangs import PartialGangs
from vgpu_operator.core.queue.scheduling_queue import SchedulingQueue
from vgpu_operator.core.timers import Timers

_LARGE_GANG = 100
_BETWEEN_REVIEWS_S = 0.25


class PreEnqueue:
    """Has every pod that waits with no place. It collects changes, and acts in `catch_up`."""

    def __init__(
        self,
        cache: Cache,
        queue: SchedulingQueue,
        partial: PartialGangs,
        timers: Timers,
        decisions: Decisions,
    ) -> None:
        self.pods: dict[str, PendingPod] = {}
        self.gated: dict[str, Diagnosis] = {}
        """The pods that are in no request, with the reason."""
        self._cache = cache
        self._usage = cache.queue_usage
        self._queue = queue
        self._partial = partial
        self._runs = GangRuns(cache)
        self._broken = BrokenGangs(cache.queue_usage, timers)
        self._decisions = decisions
        self._gangs: dict[str, dict[str, PendingPod]] = {}
        self._changed_pods: dict[str, None] = {}
        self._timers = timers
        self.collected = CollectedPods(cache, timers, self._gangs.__contains__)
        self._paused: dict[str, int] = {}
        """The large gangs that were just found whole, with the number of pods that each had."""
        self._postponed: set[str] = set()
        self._notes: Mapping[str, str] = {}

    def add(self, pod: PendingPod) -> None:
        if self.pods.get(pod.uid) != pod:
            self.remove(pod.uid)
            self.pods[pod.uid] = pod
            if gang := pod.membership.gang:
                self._gangs.setdefault(gang, {})[pod.uid] = pod
                self._usage.changed_gangs.add(gang)
            else:
                self._changed_pods[pod.uid] = None

    def remove(self, uid: str) -> None:
        if pod := self.pods.pop(uid, None):
            self._queue.remove(uid)
            self._changed_pods.pop(uid, None)
            self.gated.pop(uid, None)
            if gang := pod.membership.gang:
                del self._gangs[gang][uid]
                if not self._gangs[gang]:
                    del self._gangs[gang]
                self._usage.changed_gangs.add(gang)

    def as_grouped(self, pod: PendingPod) -> PendingPod:
        """Returns the pod without its gang, where its PodGroup says that it has none."""
        if not pod.membership.group or self._usage.is_in_gang(pod.membership):
            return pod
        lone = msgspec.structs.replace(pod.membership, gang="")
        return msgspec.structs.replace(pod, membership=lone)

    def groups_changed(self) -> None:
        for pod in [pod for pod in self.pods.values() if pod.membership.group]:
            self.add(self.as_grouped(pod))
            if not pod.membership.gang:
                self._changed_pods[pod.uid] = None
        self._paused.clear()
        self._usage.changed_gangs.update(self._gangs, self._usage.by_gang)

    def queues_changed(self) -> None:
        self.groups_changed()
        lone = (uid for uid, pod in self.pods.items() if not pod.membership.gang)
        self._changed_pods |= dict.fromkeys(lone)

    def lineages_changed(self, lineages: Set[str]) -> None:
        """Says that these have come to have idle pods, or no longer have any."""
        pods = self.pods.values() if lineages else ()
        lone = (pod.uid for pod in pods if pod.lineage in lineages and not pod.membership.gang)
        self._changed_pods |= dict.fromkeys(lone)

    def set_notes(self, notes: Mapping[str, str]) -> None:
        self._usage.changed_gangs.update(gang for gang, _ in notes.items() ^ self._notes.items())
        self._notes = notes

    def forget_history(self) -> None:
        """Another leader may deal with any gang before our next term."""
        for part in self._partial, self._runs, self._broken, self.collected:
            part.forget_all()

    def catch_up(self) -> list[str]:
        """Returns the gangs that are nominated, but no longer have enough members."""
        changed, self._changed_pods = self._changed_pods, {}
        for uid in changed:
            self._review_lone(self.pods[uid])
        short = []
        while self._usage.changed_gangs:
            gang = self._usage.changed_gangs.pop()
            if len(self._usage.gang(gang)) >= self._paused.get(gang, math.inf):
                self._postponed.add(gang)
            elif not self._review_gang(gang):
                short.append(gang)
        return short

    def _review_lone(self, pod: PendingPod) -> None:
        own = self._usage.effective(pod.membership)
        queue = self._usage.queue_of(own, pod.namespace)
        if diagnosis := access.diagnose(self._usage, queue, pod.namespace):
            self._gate([pod], diagnosis)
        else:
            lineage = pod.lineage if pod.lineage in self._cache.idle.lineages else ""
            requester = Requester(queue=queue, priority=own.priority, lineage=lineage)
            self._enqueue(pod, self._with_rights(requester, [pod]))

    def _review_gang(self, gang: str) -> bool:
        """Returns False where its nomination is of no use any more."""
        waiting = sorted(self._gangs.get(gang, {}).values(), key=lambda pod: pod.order_in_gang)
        self._runs.review(gang, waiting)
        self.collected.review(gang, waiting)
        placed = list(self._usage.gang(gang))
        memberships = {pod.membership for pods in (waiting, placed) for pod in pods}
        declared = self._usage.declared_by(memberships)
        if len(waiting) < declared.missing(placed):
            self.collected.take_jobs_word(waiting)
            placed = list(self._usage.gang(gang))
        bound = [member for member in placed if not member.is_tentative]
        unbound: list[Member] = [*waiting, *(member for member in placed if member.is_tentative)]
        so_far = declared.up_to(gangs.latest_wave(placed))
        minimum = declared.up_to(gangs.earliest_wave(unbound)) if unbound else so_far
        if len(bound) < len(placed) and minimum.missing(placed):
            return False
        started = self._partial.review(gang, so_far.size, placed)
        repair = self._broken.review(
            gang, minimum.size, placed, started=started, waits=bool(waiting)
        )
        is_whole = minimum.size > 0 and not minimum.missing(bound)
        self._paused.pop(gang, None)
        if is_whole and len(placed) + len(waiting) > _LARGE_GANG:
            self._pause(gang, len(placed))
        if not waiting:
            return True
        topology = gang_checks.agreed_topology(self._usage.topologies_of(memberships))
        if isinstance(topology, Diagnosis):
            self._gate(waiting, topology)
            return True
        requester = msgspec.structs.replace(
            self._requester_of(gang, waiting, placed), topology=topology
        )
        diagnosis = access.diagnose(self._usage, requester.queue, waiting[0].namespace)
        if diagnosis := diagnosis or gang_checks.diagnose(self._usage, minimum, waiting, placed):
            self._gate(waiting, diagnosis)
        elif is_whole:
            own = msgspec.structs.replace(requester, partly_bound=False, min_resources=None)
            for pod in waiting:
                self._enqueue(pod, self._with_rights(own, [pod]))
        else:
            core, surplus = minimum.split(waiting, placed)
            count = text.count(minimum.size, "pod")
            message = f"Waiting for the first {count} of its gang to be bound."
            self._gate(surplus, Diagnosis(Code.GANG_INCOMPLETE, message))
            size = max(declared.size, *(each.job_size for each in memberships))
            unmade = max(0, min(size, gangs.MAX_GANG) - len(placed) - len(waiting))
            followers = Followers(surplus, unmade, declared.missing([*placed, *core]))
            self._enqueue_core(core, msgspec.structs.replace(requester, repair=repair), followers)
        return True

    def _pause(self, gang: str, placed: int) -> None:
        """A review takes time for every pod of the gang, so it must not follow each one's bind."""

        def resume() -> None:
            self._paused.pop(gang, None)
            if gang in self._postponed:
                self._postponed.remove(gang)
                self._usage.changed_gangs.add(gang)

        self._paused[gang] = placed
        self._timers.after(_BETWEEN_REVIEWS_S, (self, gang), resume)

    def _requester_of(
        self, gang: str, waiting: list[PendingPod], placed: list[Allocation]
    ) -> Requester:
        usage = self._usage
        first = min(
            waiting, key=lambda p: (-p.membership.priority, not p.membership.queue, p.order)
        )
        ours = {member.membership for member in placed if member.is_charged}
        return Requester(
            queue=usage.home_of(gang) or usage.queue_of(first.membership, first.namespace),
            priority=max(usage.effective(each).priority for each in (first.membership, *ours)),
            gang=gang,
            partly_bound=bool(ours),
            min_resources=None if placed else usage.min_resources_of(first.membership),
        )

    def _with_rights(self, requester: Requester, pods: Sequence[PendingPod]) -> Requester:
        """A request has only the rights that all of its pods have."""
        rights = [(self._usage.effective(pod.membership), pod.shape.asks) for pod in pods]
        replaces_idle = any(pod.replaces_idle for pod in pods)
        return msgspec.structs.replace(
            requester,
            may_evict=not replaces_idle and all(own.may_evict for own, _ in rights),
            replaces_idle=replaces_idle,
            never_borrows=any(own.never_borrows for own, asks in rights if asks),
        )

    def _enqueue(self, pod: PendingPod, requester: Requester) -> None:
        self.gated.pop(pod.uid, None)
        if diagnosis := self._queue.add(pod, requester):
            self._decisions.append(Unschedulable((pod,), diagnosis))

    def _enqueue_core(
        self, pods: list[PendingPod], requester: Requester, followers: Followers
    ) -> None:
        for pod in pods:
            self.gated.pop(pod.uid, None)
        if pods:
            self._queue.add_core(pods, self._with_rights(requester, pods), followers)

    def _gate(self, pods: Sequence[PendingPod], diagnosis: Diagnosis) -> None:
        if pods and (note := self._notes.get(pods[0].membership.gang)):
            diagnosis = diagnosis._replace(message=f"{diagnosis.message} {note}")
        if news := tuple(pod for pod in pods if self.gated.get(pod.uid) != diagnosis):
            for pod in news:
                self._queue.remove(pod.uid)
                self.gated[pod.uid] = diagnosis
            self._decisions.append(Unschedulable(news, diagnosis))
