"""What a request may still be charged, in all and in each pool, in thousandths of a GPU."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vgpu_operator.core.model.queue_tree import NO_POOL

_ANY_AMOUNT = 2**52


class Ceiling(NamedTuple):
    """A limit or a guarantee that a request must stay within, and how much of it is used."""

    queue: str
    pool: str | None  # None for all GPUs.
    most: int
    used: int
    is_for_protected: bool = False  # It is a guarantee, and counts only non-preemptible pods.

    @property
    def left(self) -> int:
        return self.most - self.used


class Headroom(NamedTuple):
    """What some ceilings leave. Where None takes its place, nothing limits the request."""

    total: int = _ANY_AMOUNT
    pools: Mapping[str, int] = {}
    """It has every pool and `NO_POOL`, or is empty where no queue names a pool."""

    @classmethod
    def unlimited(cls, pools: Iterable[str]) -> "Headroom":
        amounts = dict.fromkeys(pools, _ANY_AMOUNT)
        return cls(pools=amounts if len(amounts) > 1 else {})

    def on(self, pool: str) -> int:
        """For a node of this pool, whether or not a queue names it."""
        if not self.pools:
            return self.total
        return min(self.total, self.pools.get(pool, self.pools[NO_POOL]))

    def within(self, amounts: Iterable[tuple[str | None, int]]) -> "Headroom":
        """Lowers it to these amounts. Each is for a pool, or with None for all of them."""
        total, pools = self.total, dict(self.pools)
        for pool, amount in amounts:
            if pool is not None and pools:
                pools[pool] = min(pools[pool], amount)
            else:
                total = min(total, amount)
        return Headroom(total, pools)

    def only(self, pools: Iterable[str]) -> "Headroom":
        """Leaves nothing in the others. A pod without GPUs can still go anywhere."""
        return self.within((pool, 0) for pool in self.pools.keys() - pools)

    def less(self, charge: int, pool: str | None = None) -> "Headroom":
        """Without `pool`, the charge may yet fall in any, so only the total is lowered."""
        if pool is None or not self.pools:
            return Headroom(self.total - charge, self.pools)
        pool = pool if pool in self.pools else NO_POOL
        return Headroom(self.total - charge, {**self.pools, pool: self.pools[pool] - charge})

    def exceeds(self, other: "Headroom") -> bool:
        """Whether it leaves more than the other in any way."""
        return self.total > other.total or any(self.on(p) > other.on(p) for p in self.pools)
