"""Succeeded pods that Kubernetes has deleted. They go on making up their gang's number."""

import collections
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import msgspec

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.pods import Footprint, PendingPod
from vgpu_operator.core.timers import Timers

KEPT_S = 900  # A Job can back off for ten minutes, with no pod at all.


class CollectedPods:
    """Keeps their allocations for as long as the gang's run goes on. Only a leader has any."""

    def __init__(self, cache: Cache, timers: Timers, waits: Callable[[str], bool]) -> None:
        """`waits` says whether a gang has a pending pod."""
        self._cache = cache
        self._timers = timers
        self._waits = waits
        self._by_gang: dict[str, dict[str, Allocation]] = {}
        self._numbers = itertools.count()

    def forget_all(self) -> None:
        for gang in list(self._by_gang):
            self._forget(gang, lambda pod: True)

    def add(self, pod: Allocation) -> None:
        """Takes a succeeded pod that is gone. No gang needs more of a role than its size."""
        self._cache.remove(pod.uid)
        gang, role = pod.membership.gang, pod.membership.role
        alike = sum(each.membership.role == role for each in self._by_gang.get(gang, {}).values())
        if gang and alike < self._cache.queue_usage.declared_by([pod.membership]).size:
            self._keep(pod)

    def resume(self) -> None:
        """Takes up what the last leader recorded on the gangs' running pods."""
        self.forget_all()
        for member in list(self._cache.queue_usage.members.values()):
            if member.gang_succeeded and member.membership.gang:
                self._restore(member, dict(member.gang_succeeded))

    def review(self, gang: str, waiting: Sequence[PendingPod]) -> None:
        if gang in self._by_gang:
            usage = self._cache.queue_usage
            alive = {member.name for member in usage.gang(gang) if member.is_charged}
            alive.update(pod.name for pod in waiting)
            # A pod may be made again under its name. Bare pods have no run once all have gone.
            self._forget(
                gang,
                lambda pod: (
                    pod.name in alive
                    or pod.uid not in usage.members
                    or not (alive or pod.membership.controller)
                ),
            )

    def take_jobs_word(self, waiting: Sequence[PendingPod]) -> None:
        """For a gang that lacks pods. A Job counts those that went while no leader watched."""
        by_job = {pod.membership.controller: pod for pod in waiting if pod.succeeded_peers}
        for pod in by_job.values():
            self._restore(pod, {pod.membership.role: pod.succeeded_peers})

    def _restore(self, member: Allocation | PendingPod, succeeded: Mapping[str, int]) -> None:
        """Adds copies of `member` until its gang has that many succeeded pods of each role."""
        gang, usage = member.membership.gang, self._cache.queue_usage
        known = (each.membership.role for each in usage.gang(gang) if each.state is State.SUCCEEDED)
        lacking = collections.Counter(succeeded) - collections.Counter(known)
        for role in itertools.islice(
            lacking.elements(), usage.declared_by([member.membership]).size
        ):
            stand_in = Allocation(
                uid=f"collected {next(self._numbers)}",  # It only has to differ from every other.
                name="",
                state=State.SUCCEEDED,
                node="",
                footprint=Footprint(namespace=member.namespace),
                membership=msgspec.structs.replace(member.membership, role=role),
                is_admitted=True,
            )
            self._keep(stand_in)

    def _keep(self, pod: Allocation) -> None:
        gang, kept = pod.membership.gang, msgspec.structs.replace(pod, owner=Owner.COLLECTED_POD)
        self._by_gang.setdefault(gang, {})[pod.uid] = kept
        self._cache.set(kept)
        self._look_again_later(gang)

    def _look_again_later(self, gang: str, *, was_idle: bool = False) -> None:
        self._timers.after(KEPT_S, (self, gang), functools.partial(self._expire, gang, was_idle))

    def _expire(self, gang: str, was_idle: bool) -> None:
        is_idle = not (self._waits(gang) or self._cache.queue_usage.home_of(gang))
        if is_idle and was_idle:
            self._forget(gang, lambda pod: True)
        else:
            self._look_again_later(gang, was_idle=is_idle)

    def _forget(self, gang: str, is_over: Callable[[Allocation], bool]) -> None:
        kept = self._by_gang[gang]
        for pod in list(filter(is_over, kept.values())):
            self._cache.remove(kept.pop(pod.uid).uid)
        if not kept:
            del self._by_gang[gang]
            self._timers.cancel((self, gang))
