"""Keeps the room of a gang's lost member for a while, for the pod that will replace it."""

import functools
from collections.abc import Mapping, Sequence

import msgspec

from vgpu_api import slices
from vgpu_api.fences import FenceRecord
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.pods import Footprint
from vgpu_operator.core.model.requests import Requester
from vgpu_operator.core.nominations.fence import Fence, in_place_of
from vgpu_operator.core.timers import Timers

KEPT_S = 45  # A Job makes the replacement after 10, 20 and then 40 s.


class Replacements:
    """Has a fence for each gang that has just lost a member, until it is whole again."""

    def __init__(self, cache: Cache, timers: Timers) -> None:
        self.by_gang: dict[str, Fence] = {}
        self._cache = cache
        self._timers = timers
        self._lost: list[Allocation] = []
        cache.listeners.append(self._allocation_changed)

    def lift_all(self) -> None:
        self._lost.clear()
        for gang in list(self.by_gang):
            self.lift(gang)

    def lift(self, gang: str) -> None:
        if fence := self.by_gang.pop(gang, None):
            for uid in fence.uids:
                self._cache.remove(uid)
            self._timers.cancel((self, gang))

    def resume(self, records: Mapping[str, Sequence[FenceRecord]]) -> None:
        """Keeps again what the last leader kept. `records` is by node."""
        for node, on_node in records.items():
            for record in on_node:
                if member := next(iter(self._cache.queue_usage.gang(record.gang)), None):
                    lost = msgspec.structs.replace(
                        member,
                        uid=record.uid,
                        name=record.pod.rpartition("/")[2],
                        node=node,
                        footprint=Footprint(namespace=member.namespace),
                        slices=record.containers,
                        loads=slices.peak_loads(record.containers, (tuple(record.containers),)),
                    )
                    self._lost.append(lost)
        self.catch_up()

    def catch_up(self) -> None:
        if not (self._lost or self.by_gang):
            return
        lost, self._lost = self._lost, []
        is_short = functools.cache(self._is_short)
        for pod in lost:
            if is_short(pod.membership.gang):
                self._keep(pod)
        for gang in self._cache.queue_usage.changed_gangs & self.by_gang.keys():
            if not is_short(gang):
                self.lift(gang)

    def _is_short(self, gang: str) -> bool:
        usage = self._cache.queue_usage
        placed = usage.gang(gang)
        return bool(usage.home_of(gang)) and usage.minimum_of(placed).missing(placed) > 0

    def _keep(self, pod: Allocation) -> None:
        usage, gang = self._cache.queue_usage, pod.membership.gang
        requester = Requester(
            queue=usage.home_of(gang), priority=usage.effective(pod.membership).priority, gang=gang
        )
        fence = self.by_gang.setdefault(gang, Fence(requester, {}))
        fence.kept_for[pod.uid] = in_place_of(pod, Owner.REPLACEMENT)
        self._cache.set(fence.kept_for[pod.uid])
        self._keep_from_now(gang, pod.footprint.grace_s if pod.uid in self._cache.leaving else 0)

    def _keep_from_now(self, gang: str, after_s: float = 0) -> None:
        self._timers.after(after_s + KEPT_S, (self, gang), functools.partial(self.lift, gang))

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        if not (before and before.membership.gang and before.owner is Owner.POD):
            return
        gang, is_leaving = before.membership.gang, after is None or after.state is State.TERMINATING
        if is_leaving and before.state in (State.ASSUMED, State.BOUND):
            self._lost.append(before)
        elif after is None and gang in self.by_gang and before.uid in self.by_gang[gang].kept_for:
            self._keep_from_now(gang)  # Some controllers replace a pod only once it has gone.
