"""Keeps the latest survey of the GPUs, so that nothing else ever waits for NVML."""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from vgpu_agent.gpus import nvml, threads, xids
from vgpu_agent.gpus.faults import Faults
from vgpu_agent.gpus.nvml import NvmlError, api
from vgpu_agent.gpus.sensor import Sensor, Survey
from vgpu_agent.gpus.xids import XidTable

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLLS_UNTIL_HUNG = 6
_POLLS_UNTIL_RESTART = 12
_AFTER_EVENT_S = 0.2  # An application can raise XIDs in a tight loop.
# A new container gets its device access back, and the library of an upgraded driver.
_CURED_BY_RESTART = ("NVML_ERROR_UNKNOWN", "NVML_ERROR_LIB_RM_VERSION_MISMATCH")
_MIG_CONFIG, _MIG_STATE = "nvidia.com/mig.config", "nvidia.com/mig.config.state"
_LOOK_AT_LABEL_S = 0.25
_CURES = {
    api.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 was not found. Install the NVIDIA driver or set --driver-root; to try "
        "the agent without a GPU, use --simulate"
    ),
    api.NVML_ERROR_DRIVER_NOT_LOADED: "Load the NVIDIA kernel module",
}


class Outage(NamedTuple):
    """Why NVML as a whole does not work."""

    reason: str
    message: str


_PAUSED = Outage(
    "MIGChange",
    f"NVML is closed while the Node's label {_MIG_STATE} says that its MIG layout is being "
    "changed. If this lasts, check NVIDIA's MIG manager, or remove the label.",
)


class Monitor:
    """Polls the GPUs and listens for their events, in threads, and records their faults."""

    def __init__(
        self,
        sensor: Sensor,
        faults: Faults,
        xid_table: XidTable,
        *,
        poll_s: float,
        on_survey: Callable[[Survey], object],
        notify: Callable[[], object],
        labels: Callable[[], Mapping[str, str]],
    ) -> None:
        """`labels` gives those of the Node."""
        self.survey = Survey()
        self.outage: Outage | None = None
        self.started = asyncio.Event()
        self._sensor = sensor
        self._faults = faults
        self._xid_table = xid_table
        self._poll_s = poll_s
        self._on_survey = on_survey
        self._notify = notify
        self._labels = labels
        self._stuck_polls = 0
        self._measured_at = -math.inf

    @property
    def needs_restart(self) -> str | None:
        stuck = self._stuck_polls >= _POLLS_UNTIL_RESTART
        return f"NVML keeps answering {' or '.join(_CURED_BY_RESTART)}" if stuck else None

    async def run(self) -> None:
        while True:
            if self._must_let_go:
                await self._let_go()
            await self._poll()
            self.started.set()
            await self._listen()

    @property
    def _must_let_go(self) -> bool:
        return self._labels().get(_MIG_STATE) in ("pending", "rebooting")

    async def _let_go(self) -> None:
        """NVIDIA's MIG manager cannot change a GPU while any program has the driver open."""
        await self._call(self._sensor.close)
        self._set_outage(_PAUSED)
        self.started.set()
        while self._must_let_go:
            await asyncio.sleep(_LOOK_AT_LABEL_S)

    async def _poll(self) -> None:
        # The windows overlap, so that no work falls between two polls.
        window_s = min(time.monotonic() - self._measured_at + 1, _POLLS_UNTIL_HUNG * self._poll_s)
        try:
            survey = await self._call(lambda: self._sensor.survey(window_s))
        except NvmlError as error:
            name = nvml.name_of(error)
            cure = _CURES.get(error.value, "Check that nvidia-smi works on the node")
            if isinstance(error.__cause__, OSError):
                cure = f"The loader says: {error.__cause__}. Repair the driver or set --driver-root"
            self._stuck_polls = self._stuck_polls + 1 if name in _CURED_BY_RESTART else 0
            self._set_outage(Outage("Failed", f"NVML is unavailable: {name}. {cure}."))
            return
        all_stuck = not survey.cards and any(
            n in _CURED_BY_RESTART for n in survey.unreadable.values()
        )
        self._stuck_polls = self._stuck_polls + 1 if all_stuck else 0
        self._announce(survey)
        self.survey, self.outage = survey, None
        self._faults.review(survey, time.monotonic())
        # Events bring polls forward, and what is counted in polls must not speed up with them.
        if time.monotonic() - self._measured_at >= 0.9 * self._poll_s:
            self._measured_at = time.monotonic()
            self._on_survey(survey)
        self._notify()

    async def _listen(self) -> None:
        """Returns when the next poll is due."""
        due = time.monotonic() + self._poll_s
        while (left_s := due - time.monotonic()) > 0.01 and not self._must_let_go:
            if not self._labels().keys().isdisjoint((_MIG_CONFIG, _MIG_STATE)):
                left_s = min(left_s, _LOOK_AT_LABEL_S)
            if event := await self._call(functools.partial(self._sensor.wait, left_s)):
                due = min(due, time.monotonic() + _AFTER_EVENT_S)
                if event.xid is not None:
                    self._judge(event.uuid, event.xid, event.gpu_instance)

    def _judge(self, uuid: str | None, xid: int, gpu_instance: int | None) -> None:
        cards = self.survey.cards
        hit = [
            c for c in cards if c.parent == uuid and c.ids and c.ids.gpu_instance == gpu_instance
        ]
        hit = hit or [card for card in cards if card.uuid == uuid]
        if hit and self._xid_table.is_fatal(xid):
            for card in hit:
                self._faults.record(card, xids.describe(xid), needs_reset=True)
        else:
            log.info("GPU %s raised XID %d, which takes no GPU out of service", uuid, xid)

    async def _call(self, call: Callable[[], T]) -> T:
        future = threads.start(call)
        patience_s = _POLLS_UNTIL_HUNG * self._poll_s
        await asyncio.wait([future], timeout=patience_s)
        if not future.done():
            message = (
                f"NVML has not answered for {patience_s:g} s. Look for XIDs in the kernel log."
            )
            self._set_outage(Outage("Hung", message))
            self.started.set()
        return await future

    def _set_outage(self, outage: Outage) -> None:
        self._faults.interrupt()
        if outage != self.outage:
            log.error("%s", outage.message)
            self.outage = outage
            self._notify()

    def _announce(self, survey: Survey) -> None:
        before = self.survey
        if self.outage or survey.driver_version != before.driver_version:
            log.info("NVML works, with driver %s", survey.driver_version)
        for card in survey.cards:
            earlier = before.readings.get(card.uuid)
            if survey.readings[card.uuid].remap_pending and not (earlier and earlier.remap_pending):
                log.warning(
                    "GPU %s has a memory row to remap. It stays in service; reset it when idle.",
                    card.uuid,
                )
            if earlier is None:
                size = f"{card.memory_mib} MiB" if card.memory_mib else "size unknown"
                kind = f"MIG {card.instance.profile}" if card.instance else card.model
                log.info("found GPU %d, %s: %s, %s", card.index, card.uuid, kind, size)
