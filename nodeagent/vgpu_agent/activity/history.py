"""Each pod's peaks and idle time, which outlive a restart of the agent."""

import math
from collections.abc import Container, Mapping
from pathlib import Path

import msgspec

from vgpu_agent.activity.samples import Sample
from vgpu_agent.state import StateFile
from vgpu_api.process.tasks import Changes
from vgpu_api.vgpuactivities import PodActivity, SliceActivity

_POLLS_IN_A_GAP = 3
_LEAST_GAP_S = 5
_LONGEST_GAP_S = 300  # After a longer one, earlier idleness says too little.
_SAVE_EVERY_S = 30


class Record(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """What the polls so far have found of one pod."""

    uid: str
    idle_s: float = 0
    judged_at: float = 0  # When a poll last told whether it works, on the node's monotonic clock.
    slices: tuple[SliceActivity, ...] = ()


class History:
    """Follows the pods from poll to poll. Only time between two polls that agree is idle."""

    def __init__(self, path: Path, *, poll_s: float) -> None:
        self.pods: dict[str, PodActivity] = {}
        """What is known now, by UID."""
        self.measured_at = 0.0
        self.changes = Changes()
        self._gap_s = max(_LEAST_GAP_S, _POLLS_IN_A_GAP * poll_s)
        self._file = StateFile(path, Record)
        self._records = self._saved = {record.uid: record for record in self._file.load()}
        self._saved_at = -math.inf
        self._watched_since: dict[str, float] = {}

    def observe(self, samples: Mapping[str, Sample], live: Container[str], now: float) -> None:
        """`live` has the UIDs of the pods on the node, whether or not they have a sample."""
        since = self._watched_since if now - self.measured_at <= self._gap_s else {}
        self._watched_since = {
            uid: since.get(uid, now) for uid, sample in samples.items() if sample.works is not None
        }
        self._records = {uid: record for uid, record in self._records.items() if uid in live}
        for uid, sample in samples.items():
            record = self._records.get(uid) or Record(uid=uid)
            self._records[uid] = _after(record, sample, now, is_watched=uid in since)
        self.pods = {uid: self._activity(self._records[uid], now) for uid in samples}
        self.measured_at = now
        self._save(now)
        self.changes.notify()

    def interrupt(self, now: float) -> None:
        """Says that nothing can be measured for the moment."""
        if self.pods:
            self.observe({}, self._records, now)

    def _activity(self, record: Record, now: float) -> PodActivity:
        since = self._watched_since.get(record.uid)
        return PodActivity(
            uid=record.uid,
            idle_seconds=None if since is None else int(record.idle_s),
            watched_seconds=0 if since is None else int(now - since),
            slices=record.slices,
        )

    def _save(self, now: float) -> None:
        """Saves a new peak or new work at once, and growing idle time only now and then."""
        is_due = now - self._saved_at >= _SAVE_EVERY_S and self._records != self._saved
        if is_due or any(
            _corrects(new, self._saved.get(uid)) for uid, new in self._records.items()
        ):
            self._file.save(list(self._records.values()))
            self._saved, self._saved_at = self._records, now


def _after(record: Record, sample: Sample, now: float, *, is_watched: bool) -> Record:
    before = {(each.container, each.gpu): each for each in record.slices}
    slices = tuple(_with_peaks(s, before.get((s.container, s.gpu), s)) for s in sample.slices)
    if sample.works is None:
        return msgspec.structs.replace(record, slices=slices)
    elapsed_s = now - record.judged_at
    if sample.works or not (is_watched or 0 <= elapsed_s <= _LONGEST_GAP_S):
        idle_s = 0.0
    else:
        idle_s = record.idle_s + (elapsed_s if is_watched else 0)
    return Record(uid=record.uid, idle_s=idle_s, judged_at=now, slices=slices)


def _with_peaks(latest: SliceActivity, before: SliceActivity) -> SliceActivity:
    return msgspec.structs.replace(
        latest,
        peak_memory_mib=_larger(latest.memory_mib, before.peak_memory_mib),
        peak_cores=_larger(latest.cores, before.peak_cores),
    )


def _larger(*amounts: int | None) -> int | None:
    return max((amount for amount in amounts if amount is not None), default=None)


def _corrects(record: Record, saved: Record | None) -> bool:
    return saved is None or record.idle_s < saved.idle_s or _peaks(record) != _peaks(saved)


def _peaks(record: Record) -> list[tuple[int | None, int | None]]:
    return [(each.peak_memory_mib, each.peak_cores) for each in record.slices]
