"""Gangs that were cut short. Kubernetes can neither bind nor evict several pods at once.

So a gang's pods are marked as provisional when they are bound and before they are evicted. The
marks are lifted once the kubelets have admitted the whole gang, or once it is clear that nobody was
evicted. One pod without a mark shows any leader that the gang has started.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.decisions import ConfirmGang, Decisions, Disband
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.reasons import Rule
from vgpu_operator.core.model.requests import Victim
from vgpu_operator.core.timers import Timers

PATIENCE_S = 60

_AMONG = " among "  # A plan's mark is its ID, this, and the number of pods that the gang had.


class PartialGangs:
    """Confirms the gangs that are whole, and disbands those that stay short of their start."""

    def __init__(self, cache: Cache, timers: Timers, decisions: Decisions) -> None:
        self._cache = cache
        self._timers = timers
        self._decisions = decisions
        self._short_since: dict[str, float] = {}
        """It is kept while a bind is tried again, or one that always fails would stop the clock."""
        self._confirmed: dict[str, set[tuple[str, str]]] = {}
        """By gang, the pods and marks that no longer count, and that are being lifted."""

    def forget_all(self) -> None:
        for gang in self._short_since:
            self._timers.cancel((self, gang))
        self._short_since.clear()
        self._confirmed.clear()

    def is_confirmed(self, member: Allocation) -> bool:
        """Whether its mark is due to be lifted."""
        return (member.uid, member.mark) in self._confirmed.get(member.membership.gang, ())

    def marks_for(
        self, plan: str, victims: Iterable[Allocation]
    ) -> Iterator[tuple[Allocation, str]]:
        """Yields a mark for each pod of each gang that the evictions leave short.

        The victims of other plans are among them, since those plans may yet spare some.
        """
        usage = self._cache.queue_usage
        gangs = {each.membership.gang for each in victims if each.owner is Owner.POD}
        evicting: dict[str, list[Allocation]] = {gang: [] for gang in sorted(gangs) if gang}
        for member in self._cache.evicting.values():
            evicting.get(member.membership.gang, []).append(member)
        for gang, leaving in evicting.items():
            staying = [member for member in usage.gang(gang) if member.is_bound]
            ours = leaving + [member for member in staying if member.is_charged]
            size, count = usage.minimum_of(ours).size, len(leaving + staying)
            # A gang that never started keeps the marks that say so.
            never_started = count < size and all(each.mark and not _count_in(each) for each in ours)
            # A single eviction cannot stop halfway.
            if len(ours) > 1 and len(staying) < size and not never_started:
                yield from ((member, f"{plan}{_AMONG}{count}") for member in ours)

    def review(self, gang: str, size: int, placed: Sequence[Allocation]) -> bool:
        """Returns whether the gang has started."""
        ours = [member for member in placed if member.is_charged]
        admitted = sum(member.is_admitted for member in placed)
        bound = sum(member.is_bound for member in placed)
        confirmed = [
            member
            for member in ours
            if member.mark
            and (admitted >= size or 0 < _count_in(member) <= bound or self.is_confirmed(member))
        ]
        if news := tuple(member for member in confirmed if not self.is_confirmed(member)):
            self._decisions.append(ConfirmGang(news))
        self._confirmed.pop(gang, None)
        if confirmed:
            self._confirmed[gang] = {(member.uid, member.mark) for member in confirmed}

        started = bool(confirmed) or any(each.is_bound and not each.mark for each in ours)
        self._timers.cancel((self, gang))
        if started or not ours or any(member.is_tentative for member in ours):
            self._short_since.pop(gang, None)
        elif len(placed) < size:
            deadline = self._short_since.setdefault(gang, self._timers.now()) + PATIENCE_S
            self._timers.at(deadline, (self, gang), functools.partial(self._disband, gang))
        return started

    def _disband(self, gang: str) -> None:
        why = f"its gang was cut short, and still incomplete {PATIENCE_S} s later"
        victims = tuple(
            Victim(member, Rule.GANG_TIMEOUT, why)
            for member in list(self._cache.queue_usage.gang(gang))
            if member.is_charged and self._cache.transition(member.uid, State.BOUND, State.EVICTING)
        )
        self._decisions.append(Disband(victims))


def _count_in(member: Allocation) -> int:
    """How many pods its gang had when a plan marked it. It is zero for any other mark."""
    _, among, count = member.mark.rpartition(_AMONG)
    return int(count) if among and count.isdecimal() and len(count) < 10 else 0
