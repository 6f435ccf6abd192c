"""The state of the simulated GPUs. Like real hardware, it outlives a restart of the agent."""

import collections
import logging
import threading
import uuid
from pathlib import Path

import msgspec

from vgpu_agent.gpus.xids import FALLEN_OFF_THE_BUS, XidTable
from vgpu_agent.simulator import models, spec
from vgpu_agent.simulator.spec import GpuSpec, Spec
from vgpu_agent.state import StateFile
from vgpu_api.errors import InvalidError

log = logging.getLogger(__name__)


class History(msgspec.Struct):
    """The XIDs and resets that one simulated GPU has been through."""

    uuid: str
    xids: tuple[int, ...] = ()
    reset: bool = False
    unfired: list[int] = []
    damage: int | None = None  # The fatal XID that no reset has followed.


class SimulatedGpu:
    """One GPU of the simulated machine."""

    def __init__(self, index: int, gpu: GpuSpec, history: History) -> None:
        self.index = index
        self.spec = gpu
        self.model = models.named(gpu.model)
        self.history = history
        self.bus_id = f"00000000:{index + 1:02X}:00.0"

    @property
    def lost(self) -> bool:
        return self.history.damage == FALLEN_OFF_THE_BUS


class Machine:
    """The simulated GPUs, which follow their spec file as it changes."""

    def __init__(self, source: str, *, node: str, state_file: Path) -> None:
        self.gpus: list[SimulatedGpu] = []
        self._node = node
        self._file = Path(source) if spec.is_file(source) else None
        self._state = StateFile(state_file, History)
        self._histories = {history.uuid: history for history in self._state.load()}
        self._lock = threading.Lock()
        self._stamp = self._stamp_of_file()
        self._adopt(spec.from_file(self._file) if self._file else spec.from_list(source))

    def refresh(self) -> None:
        with self._lock:
            if self._file and (stamp := self._stamp_of_file()) != self._stamp:
                self._stamp = stamp
                try:
                    self._adopt(spec.from_file(self._file))
                except InvalidError as error:
                    log.warning("keeping the simulated GPUs as they were: %s", error)

    def fire(self, gpu: SimulatedGpu) -> int:
        with self._lock:
            xid = gpu.history.unfired.pop(0)
            if XidTable().is_fatal(xid) and not gpu.lost:
                gpu.history.damage = xid
            self._save()
            return xid

    def _adopt(self, new: Spec) -> None:
        gpus = []
        for index, gpu in enumerate(new.gpus):
            seed = f"{self._node}/{index}/{models.named(gpu.model).name}"
            name = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, seed)}"
            history = self._histories.setdefault(name, History(name))
            added = collections.Counter(gpu.xids) - collections.Counter(history.xids)
            history.unfired += added.elements()
            if gpu.reset and not history.reset:
                history.unfired, history.damage = [], None
            history.xids, history.reset = gpu.xids or (), bool(gpu.reset)
            gpus.append(SimulatedGpu(index, gpu, history))
        self.spec, self.gpus = new, gpus
        self._save()

    def _save(self) -> None:
        self._state.save(list(self._histories.values()))

    def _stamp_of_file(self) -> tuple[int, ...]:
        try:
            found = self._file and self._file.stat()
        except OSError:
            return ()
        return (found.st_ino, found.st_mtime_ns, found.st_size) if found else ()
