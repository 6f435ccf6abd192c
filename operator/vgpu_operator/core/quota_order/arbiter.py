"""Decides which of a namespace's incomplete gangs goes first for its quotas, and which stand back.

The API server counts a pod from its creation, so parts of gangs can use up a quota between them.
"""

import itertools
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from vgpu_api.k8s.objects import Owner
from vgpu_api.quota_marks import QuotaMark
from vgpu_operator.core.quota_order import contenders, going_first, standing_back
from vgpu_operator.core.quota_order.contenders import Allowances, Amounts, Consumer, Contender
from vgpu_operator.core.quota_order.history import Histories, History
from vgpu_operator.core.quota_order.situation import Situation

_ROUND_S = 2  # By then, a quota's status shows what the last evictions freed.
_MOST_MARKS = 300  # These must fit the quota's annotations.
_MOST_CONTROLLERS = 500


class Ruling(NamedTuple):
    """What is to be written in one namespace."""

    marks: Mapping[str, list[QuotaMark]]  # By quota.
    notes: Mapping[str, str]  # By gang.
    victims: Sequence[Consumer] = ()  # They may go only once the marks are in place.
    woken: History | None = None  # The gang whose controllers are to try again.


class Arbiter:
    """Judges one namespace. It needs no record, since a new leader comes to the same order."""

    def __init__(self) -> None:
        self._histories = Histories()
        self._first: going_first.First | None = None
        self._reviewed_at = self._next_round_at = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._histories

    def review(
        self, gangs: Iterable[Contender], whole: Container[str], allowances: Allowances, now: float
    ) -> Ruling:
        """`whole` has the gangs that are there and are no contenders."""
        histories, self._reviewed_at = self._histories, now
        gangs = [histories.remember(gang, now) for gang in gangs]
        histories.forget(whole, now)
        situation = Situation(gangs, histories, allowances, now)
        first = self._first = going_first.review(self._first, situation)
        back = standing_back.review(situation, first.gang if first else None)
        marks: dict[str, list[QuotaMark]] = {}
        for quota, mark in itertools.islice(self._marks(situation, back), _MOST_MARKS):
            marks.setdefault(quota, []).append(mark)
        notes = {each.gang: note for each in gangs if (note := each.note(allowances))}
        if now < self._next_round_at:
            return Ruling(marks, notes)
        if first:
            return Ruling(marks, notes, first.victims(situation), histories[first.gang.gang])
        if (victims := standing_back.victims(situation)) or situation.starved:
            return Ruling(marks, notes, victims)
        return Ruling(marks, notes, woken=standing_back.to_recall(situation))

    def carried_out(self, ruling: Ruling) -> None:
        """Says that the last ruling's victims are being evicted, and its controllers woken."""
        self._next_round_at = self._reviewed_at + _ROUND_S
        for gang in {victim.gang for victim in ruling.victims}:
            self._histories[gang].evictions += 1
            self._histories[gang].evicted_at = self._reviewed_at
        if ruling.woken and ruling.woken.seen_at < self._reviewed_at:
            ruling.woken.recalls += 1

    def _marks(self, situation: Situation, back: list[History]) -> Iterator[tuple[str, QuotaMark]]:
        if first := self._first:
            yield from _marks_of(first.gang, dict.fromkeys(first.keys, 1), first.refused)
        elif starved := situation.starved:
            keys = self._histories[starved.gang].contested
            yield from _marks_of(starved, dict.fromkeys(keys, 1), ())
        for known in back:
            gang, keys = known.fullest, known.contested
            why = gang.hopeless(situation.allowances) or contenders.too_little(keys)
            yield from _marks_of(gang, keys, known.controllers, stands_back_because=why)


def _marks_of(
    gang: Contender, keys: Amounts, controllers: Collection[Owner], stands_back_because: str = ""
) -> Iterator[tuple[str, QuotaMark]]:
    for quota in sorted({key.quota for key in keys}):
        mark = QuotaMark(
            gang=gang.gang,
            declared_as=gang.declared_as,
            declared_size=gang.declared_size,
            goes_first=not stands_back_because,
            keys={key.key: amount for key, amount in sorted(keys.items()) if key.quota == quota},
            controllers=tuple(sorted(each.uid for each in controllers)[:_MOST_CONTROLLERS]),
            why=stands_back_because,
        )
        yield quota, mark
