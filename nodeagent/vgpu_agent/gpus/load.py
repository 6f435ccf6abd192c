"""How busy each GPU is, sampled for the operator at a bounded rate."""

import secrets

from vgpu_agent.gpus.sensor import Survey
from vgpu_api.vgpunodes import HOT_PERCENT, LoadSample

_STEP_PERCENT = 5
_LEAST_CHANGE_PERCENT = 15

_POLLS_BETWEEN_SAMPLES = 6
# The operator forgets a sample after 180 s. That changes nothing for a GPU that is nearly idle.
_REPEAT_AFTER_S = 120


class LoadSampler:
    """Keeps a sample of the load, and renews it only when that is worth a write."""

    def __init__(self) -> None:
        self.sample = LoadSample()
        self._polls = _POLLS_BETWEEN_SAMPLES
        self._sampled_at = 0.0

    def observe(self, survey: Survey, now: float) -> None:
        self._polls += 1
        percent = _percentages(survey)
        before = self.sample.percent
        moved = any(
            _differs(before.get(gpu, 0), percent.get(gpu, 0))
            for gpu in before.keys() | percent.keys()
        )
        aged = bool(before) and now - self._sampled_at >= _REPEAT_AFTER_S
        if (moved or aged) and self._polls >= _POLLS_BETWEEN_SAMPLES:
            self.sample = LoadSample(secrets.randbits(31), percent)
            self._polls, self._sampled_at = 0, now


def _percentages(survey: Survey) -> dict[str, int]:
    """Leaves out the GPUs that are nearly idle, and MIG, where nothing is shared."""
    loads = {}
    for card in (card for card in survey.cards if not (card.mig or card.instance)):
        reading = survey.readings[card.uuid]
        memory = 100 * (reading.used_mib or 0) // card.memory_mib if card.memory_mib else 0
        load = min(100, max(memory, reading.compute_percent or 0))
        if load >= _LEAST_CHANGE_PERCENT:
            loads[card.uuid] = load - load % _STEP_PERCENT
    return loads


def _differs(before: int, after: int) -> bool:
    crossed = (before >= HOT_PERCENT) != (after >= HOT_PERCENT)
    return crossed or abs(after - before) >= _LEAST_CHANGE_PERCENT
