"""One namespace at one moment: which of its gangs could be whole, and at whose cost."""

import collections
import functools
from collections.abc import Iterable

from vgpu_operator.core.quota_order import contenders
from vgpu_operator.core.quota_order.contenders import Allowances, Consumer, Contender, QuotaKey
from vgpu_operator.core.quota_order.history import STARVED_AFTER_S, Histories, History

STILL_S = 1  # A gang that has gained no pod for this long is no longer being created.
BLOCKED_S = 5

_CYCLE_S = STARVED_AFTER_S + 1800
_SMALLEST_SHARE = 0.1  # Of what could be free. Less than this is hardly what stops a pod.

Usage = collections.Counter[QuotaKey]


class Situation:
    """Ranks the gangs, and notes in their histories which of them are blocked."""

    def __init__(
        self, gangs: Iterable[Contender], histories: Histories, allowances: Allowances, now: float
    ) -> None:
        self.now = now
        self.allowances = allowances
        self.histories = histories
        self._ranked = sorted(gangs, key=lambda each: each.seniority)
        self.incomplete = [each for each in self._ranked if each.missing]
        self._evictable = contenders.usage_of(self.incomplete)
        self.starved: Contender | None = None
        """The first gang that has waited long for running pods. For a while nobody may pass it."""
        for gang in self.incomplete:
            self._judge(gang)

    @property
    def absent(self) -> list[History]:
        """The gangs that have lost all their pods to us."""
        return [known for known in self.histories.values() if known.seen_at < self.now]

    @functools.cached_property
    def held_by_hopeless(self) -> Usage:
        return contenders.usage_of(gang for gang in self.incomplete if gang.beyond(self.allowances))

    def is_still(self, gang: Contender, seconds: float = STILL_S) -> bool:
        return self.now - self.histories[gang.gang].grew_at >= seconds

    def is_blocked(self, gang: Contender, seconds: float = 0) -> bool:
        since = self.histories[gang.gang].blocked_since
        return since is not None and self.now - since >= seconds

    def shortfall(self, gang: Contender) -> Usage:
        return collections.Counter(gang.shortfall(self.allowances))

    def held_by_others(self, gang: Contender) -> Usage:
        return self._evictable - contenders.usage_of([gang])

    def is_within_reach(self, gang: Contender) -> bool:
        return self.shortfall(gang) <= self.held_by_others(gang)

    def victims_for(self, gang: Contender, shortfall: Usage) -> list[Consumer] | None:
        """Takes pods of incomplete gangs. A gang that runs in part may take a whole one's too."""
        donors = [
            other
            for other in (reversed(self._ranked) if shortfall else ())
            if other is not gang
            and (other.missing or (gang.is_started and other.priority <= gang.priority))
        ]
        return contenders.victims_for(shortfall, donors)

    def suspect_keys(self, gang: Contender) -> set[QuotaKey]:
        """The keys that other stalled gangs use much of.

        These may be what stops a gang that lacks pods, although pods like its others would fit.
        """
        own = [gang] if gang.gang in self._stalled else []
        return {
            key
            for key, amount in (self._held_by_stalled - contenders.usage_of(own)).items()
            if amount >= _SMALLEST_SHARE * (amount + self.allowances[key].free)
        }

    def suspects(self, gang: Contender) -> list[Consumer]:
        keys = self.suspect_keys(gang)
        pods = (pod for other in self._stalled.values() if other is not gang for pod in other.pods)
        return [pod for pod in pods if pod.is_evictable and not keys.isdisjoint(pod.usage)]

    @functools.cached_property
    def _stalled(self) -> dict[str, Contender]:
        """The gangs that gain no pods, although they wait for no running ones."""
        return {
            gang.gang: gang
            for gang in self.incomplete
            if self.is_still(gang, BLOCKED_S)
            and (not self.is_blocked(gang) or gang.beyond(self.allowances))
        }

    @functools.cached_property
    def _held_by_stalled(self) -> Usage:
        return contenders.usage_of(self._stalled.values())

    def _judge(self, gang: Contender) -> None:
        known, shortfall = self.histories[gang.gang], self.shortfall(gang)
        if self.is_still(gang):
            known.short_of.update(shortfall)
        if gang.is_started:
            is_able = self.victims_for(gang, shortfall) is not None
        else:
            is_behind = self.starved and self.shortfall(self.starved).keys() & gang.typical
            is_able = not is_behind and self.is_within_reach(gang)
        if is_able:
            known.blocked_since = None
            return
        if known.blocked_since is None:
            known.blocked_since = self.now
        has_waited = (self.now - known.since) % _CYCLE_S >= STARVED_AFTER_S
        if has_waited and gang.controllers and not gang.beyond(self.allowances):
            self.starved = self.starved or gang
