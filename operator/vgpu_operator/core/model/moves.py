"""The limits on moves, and what has been used of them."""

from collections.abc import Set
from typing import NamedTuple

MOST_FOR_ONE_REQUEST = 8
MOST_IN_PERIOD = 32
PERIOD_S = 600
REST_S = 3600  # For so long after its start, a moved pod's successor is not moved itself.


class RecentMoves(NamedTuple):
    """The moves that count against the rate limit. Times are on the API server's clock."""

    begun: tuple[float, ...] = ()
    planned: int = 0  # Those that are not recorded yet, and so have evicted nobody.
    open: Set[str] = frozenset()  # The UIDs of the pods for whose successors room is held.

    def counted(self, now: float) -> tuple[float, ...]:
        return tuple(time for time in self.begun if now < time + PERIOD_S)

    def left(self, now: float) -> int:
        """How many pods one more request may move."""
        return min(MOST_FOR_ONE_REQUEST, MOST_IN_PERIOD - len(self.counted(now)) - self.planned)

    def grows_at(self, now: float) -> int:
        return int(min(self.counted(now), default=now)) + PERIOD_S + 1
