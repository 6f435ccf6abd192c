"""Chooses the one gang that may complete itself now, with what the others' waiting pods use."""

import dataclasses

from vgpu_api.k8s.objects import Owner
from vgpu_operator.core.quota_order.contenders import Consumer, Contender, QuotaKey
from vgpu_operator.core.quota_order.history import pause
from vgpu_operator.core.quota_order.situation import BLOCKED_S, Situation

FIRST_S = 30
TRIAL_S = 10
DOUBT_S = 15  # After this long without a new pod, the missing ones may be larger than the others.


@dataclasses.dataclass
class First:
    """The gang that goes first."""

    gang: Contender
    since: float
    is_trial: bool = False  # It can be whole only if its missing pods are smaller than we think.
    keys: set[QuotaKey] = dataclasses.field(default_factory=set)
    refused: set[Owner] = dataclasses.field(default_factory=set)

    def victims(self, situation: Situation) -> list[Consumer]:
        if self._is_in_doubt(situation):
            return situation.suspects(self.gang)
        shortfall = situation.shortfall(self.gang)
        if self.is_trial:
            shortfall &= situation.held_by_others(self.gang)
        return situation.victims_for(self.gang, shortfall) or []

    def widen(self, situation: Situation) -> None:
        """Adds to the keys and the controllers that are held back. It never takes any out."""
        own = situation.histories[self.gang.gang]
        self.keys |= own.short_of
        if self._is_in_doubt(situation):
            self.keys |= situation.suspect_keys(self.gang)
        self.refused.update(*(known.controllers for known in situation.histories.values()))
        self.refused -= own.controllers

    def _is_in_doubt(self, situation: Situation) -> bool:
        return (
            situation.now - self.since >= DOUBT_S
            and situation.is_still(self.gang, DOUBT_S)
            and not situation.shortfall(self.gang)
        )


def review(before: First | None, situation: Situation) -> First | None:
    first = (before and _continued(before, situation)) or _senior(situation) or _on_trial(situation)
    if first:
        first.widen(situation)
    return first


def _continued(first: First, situation: Situation) -> First | None:
    gang = next((each for each in situation.incomplete if each.gang == first.gang.gang), None)
    if gang is None:
        return None
    first.gang, known = gang, situation.histories[gang.gang]
    idle_s = situation.now - max(first.since, known.grew_at)
    if idle_s >= FIRST_S:
        known.rests_until = situation.now + pause(FIRST_S, known.lapses)
        known.lapses += 1
        known.short_of.clear()
        return None
    is_excused = first.is_trial and idle_s < TRIAL_S
    return first if is_excused or not situation.is_blocked(gang, BLOCKED_S) else None


def _senior(situation: Situation) -> First | None:
    now, histories = situation.now, situation.histories
    able = [
        gang
        for gang in situation.incomplete
        if now >= histories[gang.gang].rests_until and not situation.is_blocked(gang)
    ]
    for gang in able:
        if histories[gang.gang].short_of or situation.shortfall(gang):
            # Its juniors wait while it is still being created, as it may need their pods.
            return First(gang, now) if situation.is_still(gang) else None
    for gang in able:
        if situation.is_still(gang, DOUBT_S) and situation.suspect_keys(gang):
            return First(gang, now - DOUBT_S)
    return None


def _on_trial(situation: Situation) -> First | None:
    """Lets a gang that seems not to fit go first at times, since its needs are a guess."""
    if not all(map(situation.is_still, situation.incomplete)):
        return None
    for gang in [situation.starved] if situation.starved else situation.incomplete:
        known = situation.histories[gang.gang]
        if not (situation.is_blocked(gang) and gang.controllers):
            continue
        if gang.may_be_mixed and situation.is_within_reach(gang.but_one):
            due = known.trials and known.tried_at + pause(FIRST_S, known.trials)
        elif gang.beyond(situation.allowances):
            due = known.next_trial
        else:
            continue
        if situation.now >= due:
            known.trials, known.tried_at = known.trials + 1, situation.now
            known.fullest = known.fullest._replace(was_tried=True)
            return First(gang, situation.now, is_trial=True)
    return None
