"""Keeps a gang that cannot be whole from using up a quota, or no other would get a first pod."""

from vgpu_operator.core.quota_order.contenders import Consumer, Contender
from vgpu_operator.core.quota_order.history import History, pause
from vgpu_operator.core.quota_order.situation import BLOCKED_S, Situation

SHORT_STAY_S = 30
LONG_STAY_S = 240


def review(situation: Situation, first: Contender | None) -> list[History]:
    """Returns the gangs that stand back."""
    for gang in situation.incomplete:
        known = situation.histories[gang.gang]
        is_exempt = gang is first or gang is situation.starved or gang.is_started
        if is_exempt or not (gang.controllers and known.contested):
            known.back_since = None
        elif known.back_since is None:
            known.back_since = situation.now if situation.is_blocked(gang, BLOCKED_S) else None
        elif not (situation.is_blocked(gang) or first):
            known.back_since = None
    for known in situation.absent:
        if not known.fullest.beyond(situation.allowances) or situation.now >= known.next_trial:
            known.back_since = None
    histories = (known for _, known in sorted(situation.histories.items()))
    return [known for known in histories if known.back_since is not None]


def victims(situation: Situation) -> list[Consumer]:
    return [pod for gang in situation.incomplete for pod in _trimmed(gang, situation)]


def to_recall(situation: Situation) -> History | None:
    """A gang without pods whose controllers to wake, or they would back off for minutes."""
    for known in sorted(situation.absent, key=lambda each: each.fullest.seniority):
        if situation.shortfall(known.fullest._replace(missing=1)):
            known.recalls = min(known.recalls, 1)  # Somebody else may have been quicker.
        elif known.back_since is None:
            return known
    return None


def _trimmed(gang: Contender, situation: Situation) -> list[Consumer]:
    known, now = situation.histories[gang.gang], situation.now
    # The pauses grow, because pods that no webhook refuses come straight back.
    pause_s = pause(1, min(known.evictions, 6))
    if known.back_since is None or (known.evictions and now < known.evicted_at + pause_s):
        return []
    if gang.beyond(situation.allowances) and now - known.back_since >= _stay_s(gang, situation):
        return [pod for pod in gang.pods if pod.is_evictable]
    keys = known.contested.items()
    return [pod for pod in gang.spare_pods() if any(pod.usage.get(key, 0) >= n for key, n in keys)]


def _stay_s(hopeless: Contender, situation: Situation) -> float:
    """How long its last pod stays to say why it waits. A large one may keep others out."""
    held, allowances = situation.held_by_hopeless, situation.allowances
    keys = hopeless.typical.keys() & allowances.keys()
    is_large = any(3 * held[key] > allowances[key].hard for key in keys)
    return SHORT_STAY_S if is_large else LONG_STAY_S
