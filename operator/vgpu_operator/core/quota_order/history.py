"""What is remembered of an incomplete gang until it is whole. Only the leader knows it."""

import dataclasses
from collections.abc import Container

from vgpu_api.k8s.objects import Owner
from vgpu_operator.core.quota_order.contenders import Amounts, Contender, QuotaKey

STARVED_AFTER_S = 300

_LONGEST_PAUSE_S = 1800
_RECALLS = 3
_REMEMBERED_S = 7 * 24 * 3600


@dataclasses.dataclass(kw_only=True)
class History:
    """What has happened to one gang since it was first seen incomplete."""

    fullest: Contender  # As it was with the most pods, which says the most about the others.
    since: float
    seen_at: float
    grew_at: float
    missing: int
    controllers: set[Owner] = dataclasses.field(default_factory=set)
    short_of: set[QuotaKey] = dataclasses.field(default_factory=set)
    blocked_since: float | None = None  # Since when no evictions could make it whole.
    back_since: float | None = None  # Since when it stands back.
    lapses: int = 0  # How often it went first in vain.
    rests_until: float = 0
    trials: int = 0  # How often it went first although it seemed not to fit.
    tried_at: float = 0
    evictions: int = 0
    evicted_at: float = 0
    recalls: int = 0  # How often its controllers were woken in vain, since its last pod went.

    @property
    def contested(self) -> Amounts:
        """What each of its pods uses of the keys that it has been short of."""
        return {key: n for key, n in self.fullest.typical.items() if key in self.short_of}

    @property
    def next_trial(self) -> float:
        """For a gang that seems too large for the quota."""
        return max(self.since, self.tried_at, self.evicted_at) + pause(STARVED_AFTER_S, self.trials)


class Histories(dict[str, History]):
    """The histories of one namespace, by gang."""

    def remember(self, gang: Contender, now: float) -> Contender:
        """Returns the gang with what was learnt from the pods that it has lost since."""
        known = self.get(gang.gang)
        if known is None or _is_new_run(gang, known):
            known = History(fullest=gang, since=now, seen_at=now, grew_at=now, missing=gang.missing)
            self[gang.gang] = known
        created = min(gang.created, known.fullest.created)
        gang = gang._replace(created=created, was_tried=known.trials > 0)
        is_resized = gang.declared_size != known.fullest.declared_size
        if is_resized or len(gang.pods) >= len(known.fullest.pods):
            known.fullest = gang
        if gang.missing < known.missing or known.recalls:
            known.grew_at = now
        known.missing, known.seen_at, known.recalls = gang.missing, now, 0
        known.controllers |= gang.controllers
        return gang._replace(typical=known.fullest.typical)

    def forget(self, whole: Container[str], now: float) -> None:
        """Drops the gangs that have gone. One whose pods we evicted stays until it is recalled."""
        for gang, known in list(self.items()):
            is_owed = known.evictions and known.recalls < _RECALLS and gang not in whole
            if now - known.seen_at > (_REMEMBERED_S if is_owed else 0):
                del self[gang]


def pause(first_s: float, times: int) -> float:
    return min(first_s * 2.0 ** min(times, 16), _LONGEST_PAUSE_S)


def _is_new_run(gang: Contender, known: History) -> bool:
    has_other_makers = bool(known.controllers) and known.controllers.isdisjoint(gang.controllers)
    return has_other_makers and known.fullest.created < gang.created
