"""Keeps newcomers from starving a pod that waits to grow: behind its fence, the room drains."""

import functools

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.requests import Requester
from vgpu_operator.core.nominations.fence import Fence
from vgpu_operator.core.nominations.starvation import LIFETIME_S, STARVED_AFTER_S
from vgpu_operator.core.timers import Timers


class GrowthFences:
    """Notes how long each growth has lacked room, and has a fence for those that are starved."""

    def __init__(self, cache: Cache, timers: Timers) -> None:
        self.by_pod: dict[str, Fence] = {}
        self._cache = cache
        self._timers = timers
        self._waiting_since: dict[str, float] = {}

    def lacks_room(self, uid: str, requester: Requester, kept: Allocation) -> None:
        """Notes that the growth waits, and fences `kept` for it once it has waited long."""
        now = self._timers.now()
        is_starved = now >= self._waiting_since.setdefault(uid, now) + STARVED_AFTER_S
        if is_starved and uid not in self.by_pod and self._may_build(kept):
            self.by_pod[uid] = Fence(requester, {uid: kept})
            self._cache.set(kept)
            self._timers.after(LIFETIME_S, (self, uid), functools.partial(self.forget, uid))

    def forget(self, uid: str) -> None:
        self._waiting_since.pop(uid, None)
        if fence := self.by_pod.pop(uid, None):
            self._timers.cancel((self, uid))
            self._cache.remove(fence.first.uid)

    def _may_build(self, kept: Allocation) -> bool:
        """A top-level queue has one at most. Two fences on one GPU would wait for each other."""
        tree, there = self._cache.queue_usage.tree, self._cache.ledger.node_info(kept.node)
        fenced = {tree.top_of(each.requester.queue) for each in self.by_pod.values()}
        return tree.top_of(kept.queue) not in fenced and all(
            each.state is not State.FENCED or each.loads.keys().isdisjoint(kept.loads)
            for each in there.allocations.values()
        )
