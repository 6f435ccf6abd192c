"""Which GPUs are out of service, and when they come back."""

import secrets
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import msgspec

from vgpu_agent.gpus.cards import Card
from vgpu_agent.gpus.sensor import Survey
from vgpu_agent.state import StateFile


class Fault(msgspec.Struct, frozen=True, kw_only=True):
    """Why one GPU is out of service."""

    id: str
    card: Card  # A lost GPU tells NVML nothing, not even its UUID.
    reason: str
    needs_reset: bool  # Clean polls alone do not show that it is over.
    boot_id: str


class Faults:
    """The open faults, which are kept on disk. `on_change` gets a card's new fault, or None."""

    def __init__(
        self,
        path: Path,
        *,
        boot_id: str,
        quiet_s: float,
        on_change: Callable[[Card, Fault | None], object],
    ) -> None:
        self._file = StateFile(path, Fault)
        self.by_gpu = {fault.card.uuid: fault for fault in self._file.load()}
        self._boot_id = boot_id
        self._quiet_s = quiet_s
        self._on_change = on_change
        self._quiet_since: dict[str, float] = {}
        self._last_seen: dict[str, Card] = {}

    def record(self, card: Card, reason: str, *, needs_reset: bool = False) -> None:
        """The first reason stays, unless the new one is graver."""
        self._quiet_since.pop(card.uuid, None)
        known = self.by_gpu.get(card.uuid)
        if known is None or (needs_reset and not self._awaits_reset(known)):
            fault = Fault(
                id=secrets.token_hex(6),
                card=card,
                reason=reason,
                needs_reset=needs_reset,
                boot_id=self._boot_id,
            )
            self._set(card, fault)

    def review(self, survey: Survey, now: float) -> None:
        self._file.retry()
        present = {card.uuid: card for card in survey.cards}
        for uuid, card in self._last_seen.items():
            if uuid not in present and not _was_destroyed(card, survey):
                answer = survey.unreadable.get(card.index)
                self.record(card, f"it answers {answer}" if answer else "NVML no longer lists it")
        self._last_seen = present
        for uuid, card in present.items():
            if trouble := survey.readings[uuid].trouble or survey.unwatched.get(uuid):
                self.record(card, trouble)
            elif uuid in self.by_gpu:
                self._consider_return(self.by_gpu[uuid], survey, now)
        for uuid in self.by_gpu.keys() - present.keys():
            self._quiet_since.pop(uuid, None)
            fault = self.by_gpu[uuid]
            was_taken_out = fault.boot_id != self._boot_id and not survey.unreadable
            if was_taken_out or _was_destroyed(fault.card, survey):
                del self.by_gpu[uuid]
                self._save()

    def affecting(self, cards: Iterable[Card]) -> dict[str, Fault]:
        """By UUID. The fault of a GPU is that of each of its MIG instances too."""
        own = self.by_gpu
        return own | {card.uuid: own[card.parent] for card in cards if card.parent in own}

    def interrupt(self) -> None:
        """Starts the quiet time again, since NVML was unavailable."""
        self._quiet_since.clear()

    def clear(self, ids: Collection[str], survey: Survey) -> None:
        """Ends the faults with these IDs. A GPU that still shows trouble gets a new one at once."""
        for uuid, fault in list(self.by_gpu.items()):
            if fault.id in ids:
                reading = survey.readings.get(uuid)
                trouble = (
                    reading.trouble or survey.unwatched.get(uuid)
                    if reading
                    else "it does not answer"
                )
                del self.by_gpu[uuid]
                if trouble:
                    self.record(
                        fault.card, f"cleared, but {trouble}", needs_reset=fault.needs_reset
                    )
                else:
                    self._set(fault.card, None)

    def _consider_return(self, fault: Fault, survey: Survey, now: float) -> None:
        uuid = fault.card.uuid
        if self._awaits_reset(fault) and not survey.readings[uuid].needs_no_recovery:
            return
        if now - self._quiet_since.setdefault(uuid, now) >= self._quiet_s:
            self._set(fault.card, None)

    def _awaits_reset(self, fault: Fault) -> bool:
        return fault.needs_reset and fault.boot_id == self._boot_id

    def _set(self, card: Card, fault: Fault | None) -> None:
        if fault:
            self.by_gpu[card.uuid] = fault
        else:
            self.by_gpu.pop(card.uuid, None)
        self._save()
        self._on_change(card, fault)

    def _save(self) -> None:
        self._file.save(list(self.by_gpu.values()))


def _was_destroyed(missing: Card, survey: Survey) -> bool:
    """Whether it is an instance that a working GPU no longer lists, which is no fault."""
    return missing.parent in survey.readings and missing.index not in survey.unreadable
