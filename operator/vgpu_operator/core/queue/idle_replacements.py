"""Tells the pods that replace evicted idle ones.

Those evict nobody. Else one would take its room straight back by its guarantee or its priority, or
idle pods would take turns at evicting each other for ever.
"""

import functools
from collections.abc import Iterable

import msgspec

from vgpu_api.holds import HoldRecord
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model import idle
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.queue.pre_enqueue import PreEnqueue
from vgpu_operator.core.timers import Timers

EXPECTED_FOR_S = 120  # After the victim has gone.
_CLOCK_ERROR_S = 2


class IdleReplacements:
    """Expects a replacement from the controller of each idle victim, and marks it as one."""

    def __init__(self, cache: Cache, pre_enqueue: PreEnqueue, timers: Timers) -> None:
        self._cache = cache
        self._pre_enqueue = pre_enqueue
        self._timers = timers
        self._digests: dict[str, str] = {}
        """By victim, the digest of its lineage."""
        self._since: dict[str, dict[str, float]] = {}
        """By digest and victim, the time on the API server from which a new pod replaces it."""
        cache.listeners.append(self._allocation_changed)

    def expect(self, records: Iterable[HoldRecord], since: float | None = None) -> None:
        """Takes the records of a plan that is about to evict, or that has done so."""
        since = self._timers.server_time() - _CLOCK_ERROR_S if since is None else since
        for uid, digest in (each for record in records for each in record.idle.items()):
            victim = self._cache.allocations.get(uid)
            if victim is None or victim.state is not State.BOUND:
                self._digests[uid] = digest
                self._since.setdefault(digest, {}).setdefault(uid, since)
                if victim is None:
                    self._forget_later(uid)

    def resume(self, records: Iterable[HoldRecord], waiting: Iterable[PendingPod]) -> None:
        """The last leader may have evicted, and not yet have annotated the replacement."""
        created = {pod.uid: pod.created for pod in waiting}
        for record in records:
            if record.idle and record.uid in created:
                self.expect([record], since=created[record.uid])
        for pod in list(self._pre_enqueue.pods.values()) if self._since else ():
            self._pre_enqueue.add(self.marked(pod))

    def marked(self, pod: PendingPod) -> PendingPod:
        """A pod keeps the mark while it waits, also before its annotation is written."""
        is_one = (known := self._pre_enqueue.pods.get(pod.uid)) and known.replaces_idle
        if self._since and not is_one:
            since = self._since.get(idle.digest(pod.lineage), {}).values()
            is_one = any(time <= pod.created for time in since)
        return msgspec.structs.replace(pod, replaces_idle=True) if is_one else pod

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        if before and before.uid in self._digests:
            if after is None:
                self._forget_later(before.uid)
            elif after.state is State.BOUND:
                self._forget(before.uid)

    def _forget_later(self, uid: str) -> None:
        self._timers.after(EXPECTED_FOR_S, (self, uid), functools.partial(self._forget, uid))

    def _forget(self, uid: str) -> None:
        if digest := self._digests.pop(uid, None):
            del self._since[digest][uid]
            if not self._since[digest]:
                del self._since[digest]
