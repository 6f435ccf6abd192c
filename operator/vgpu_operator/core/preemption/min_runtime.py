"""A queue's `minRuntime`, which keeps young work from being evicted.

Every time here is on the API server's clock, which also stamps the pods.
"""

import itertools
from collections.abc import Iterable

from vgpu_operator.core import pacing
from vgpu_operator.core.model.queue_tree import QueueTree
from vgpu_operator.core.preemption.units import Bucket, Unit

_ASKED_LAST = 2**62  # The later a request is made, the longer the protection that it can meet.


def protected_until(tree: QueueTree, unit: Unit, *, asked: float) -> int:
    """A gang is as young as its core's latest start. Zero is for what has no protection.

    Replacing members must not shield a gang for ever. So a request waits at most two minRuntimes,
    from when it was `asked` or from the gang's first start.
    """
    running = [member for member in unit.core if member.is_bound]
    if unit.is_foreign or not running or not (period := tree.min_runtime_s(unit.queue)):
        return 0
    first = min(member.first_started for member in running)
    latest = min(max(member.started for member in running), int(max(first, asked)) + period)
    return latest + period + 1  # A timestamp is rounded down to the second.


class MinRuntime:
    """Takes the young units out of what one request may evict at one time."""

    def __init__(self, tree: QueueTree, *, at: float, asked: float) -> None:
        self.ends: set[int] = set()
        """When the protection ends, for each unit that has been taken out."""
        self._tree = tree
        self._at = at
        self._asked = asked

    def without_young(self, buckets: list[Bucket]) -> list[Bucket]:
        if not self._tree.has_min_runtime:
            return buckets
        return [bucket for bucket in map(self._without_young, buckets) if bucket.units]

    def _without_young(self, bucket: Bucket) -> Bucket:
        ends = {
            u: protected_until(self._tree, u, asked=self._asked) for u in self._maybe_young(bucket)
        }
        if not (young := {unit for unit, end in ends.items() if self._at < end}):
            return bucket
        self.ends.update(ends[unit] for unit in young)
        # The rest is kept, because searches keep their own notes with a bucket.
        rest: Bucket
        known, rest = bucket.notes.get(MinRuntime, (None, bucket))
        if known != young:
            rest = Bucket(bucket.priority, [unit for unit in bucket.units if unit not in young])
            bucket.notes[MinRuntime] = young, rest
        return rest

    def _maybe_young(self, bucket: Bucket) -> Iterable[Unit]:
        """The units that started lately. A sorted list spares it a look at all the others."""
        if (latest_first := bucket.notes.get(protected_until)) is None:
            tree, units = self._tree, pacing.paced(bucket.units)
            ends = ((protected_until(tree, unit, asked=_ASKED_LAST), unit) for unit in units)
            latest_first = bucket.notes[protected_until] = sorted(ends, key=lambda each: -each[0])
        recent = itertools.takewhile(lambda each: self._at < each[0], latest_first)
        return pacing.paced(unit for _, unit in recent)
