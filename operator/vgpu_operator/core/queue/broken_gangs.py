"""Gangs that started and then lost a member. Two of them could keep each other short for ever."""

import functools
from collections.abc import Sequence

from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.requests import Seniority
from vgpu_operator.core.timers import Timers

PATIENCE_S = 60


class BrokenGangs:
    """Offers a gang that stays broken as a victim for the repair of gangs that go before it."""

    def __init__(self, usage: QueueUsage, timers: Timers) -> None:
        self._usage = usage
        self._timers = timers
        self._ran_with: dict[str, int] = {}
        """By gang, the size that it had when this leader last saw it whole."""
        self._since: dict[str, float] = {}

    def forget_all(self) -> None:
        for gang in self._since:
            self._usage.set_repair_victim(gang, None)
        self._ran_with.clear()
        self._since.clear()

    def review(
        self, gang: str, size: int, placed: Sequence[Allocation], *, started: bool, waits: bool
    ) -> Seniority | None:
        """Returns its place in the order of repairs, if it is in need of one."""
        ours = [member for member in placed if member.is_charged]
        if not ours:
            self._ran_with.pop(gang, None)
        elif len(placed) >= size:
            self._ran_with[gang] = size
        # A gang whose size was raised is short too, but it runs as well as it did before.
        sizes = (member.gang_size or member.membership.gang_min for member in ours)
        needed = min(size, max(self._ran_with.get(gang, 0), *sizes, 0)) if started else size
        if not ours or len(placed) >= needed:
            self._since.pop(gang, None)
            self._timers.cancel((self, gang))
            self._usage.set_repair_victim(gang, None)
            return None
        priority = max(member.membership.priority for member in ours)
        seniority = Seniority(-priority, min(member.created for member in ours), gang)
        deadline = self._since.setdefault(gang, self._timers.now()) + PATIENCE_S
        if not (is_overdue := self._timers.now() >= deadline):
            look_again = functools.partial(self._usage.changed_gangs.add, gang)
            self._timers.at(deadline, (self, gang), look_again)
        self._usage.set_repair_victim(gang, seniority if started and waits and is_overdue else None)
        return seniority
