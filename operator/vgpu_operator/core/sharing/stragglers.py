"""Gangs that were cut short while being bound. Kubernetes cannot bind several pods at once."""

from collections.abc import Sequence

from vgpu_operator.core.sharing.members import JUST_NOW, NOT_YET, Member, State

PATIENCE_S = 60


class Stragglers:
    def __init__(self) -> None:
        self.deadlines: dict[str, float] = {}
        self._starting: dict[str, bool] = {}
        """For each gang with placed pods, whether it has yet to run whole."""
        self._short_since: dict[str, float] = {}
        """Kept while a bind is tried again, or one that is always refused would stop the clock."""

    def review(
        self,
        gang: str,
        size: int,
        placed: Sequence[Member],
        waiting_since: Sequence[int],
        now: float,
    ) -> None:
        ours = [member for member in placed if member.state is not State.ELSEWHERE]
        self.deadlines.pop(gang, None)
        if not ours:
            self._starting.pop(gang, None)
            self._short_since.pop(gang, None)
            return
        if gang not in self._starting:
            # Found on start-up. If the pods that it lacks are newer than its first bind, they
            # replace or add to a gang that ran.
            first = min(member.started for member in ours)
            older = sum(created <= first for created in waiting_since)
            self._starting[gang] = first >= JUST_NOW or len(placed) + older >= size
        if sum(member.started < JUST_NOW for member in placed) >= size:
            self._starting[gang] = False
        if not self._starting[gang] or any(member.started == NOT_YET for member in ours):
            self._short_since.pop(gang, None)
        elif len(placed) < size:
            self.deadlines[gang] = self._short_since.setdefault(gang, now) + PATIENCE_S
