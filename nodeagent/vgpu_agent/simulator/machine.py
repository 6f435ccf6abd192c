"""The state of the simulated GPUs. Like real hardware, it outlives a restart of the agent."""

import collections
import logging
import threading
import uuid
from pathlib import Path

import msgspec

from vgpu_agent.gpus.xids import FALLEN_OFF_THE_BUS, XidTable
from vgpu_agent.simulator import models, spec
from vgpu_agent.simulator.spec import GpuSpec, InstanceSpec, ProcessSpec, Spec
from vgpu_agent.state import StateFile
from vgpu_api.errors import InvalidError

log = logging.getLogger(__name__)


class History(msgspec.Struct):
    """The XIDs and resets that one simulated GPU or instance has been through."""

    uuid: str
    xids: tuple[int, ...] = ()
    reset: bool = False
    unfired: list[int] = []
    damage: int | None = None  # The fatal XID that no reset has followed.


class SimulatedInstance:
    """One MIG instance. As on a real GPU, it has the same UUID when it is made again."""

    def __init__(
        self, gpu: "SimulatedGpu", position: int, own: InstanceSpec, history: History
    ) -> None:
        self.gpu = gpu
        self.id = position + 1
        self.spec = own
        self.profile = gpu.model.profiles[own.profile]
        self.history = history


class SimulatedGpu:
    """One GPU of the simulated machine."""

    def __init__(self, index: int, gpu: GpuSpec, history: History) -> None:
        self.index = index
        self.spec = gpu
        self.model = models.named(gpu.model)
        self.history = history
        self.in_mig_mode = gpu.mig is not False
        self.instances: list[SimulatedInstance] = []
        self.bus_id = f"00000000:{index + 1:02X}:00.0"

    @property
    def processes(self) -> list[ProcessSpec]:
        """Those of its instances too."""
        theirs = (process for each in self.instances for process in each.spec.processes)
        return [*(self.spec.processes or ()), *theirs]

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

    def fire(self, history: History) -> int:
        with self._lock:
            xid = history.unfired.pop(0)
            if XidTable().is_fatal(xid) and history.damage != FALLEN_OFF_THE_BUS:
                history.damage = xid
            self._save()
            return xid

    def _adopt(self, new: Spec) -> None:
        gpus = []
        for index, gpu in enumerate(new.gpus):
            seed = f"{self._node}/{index}/{models.named(gpu.model).name}"
            history = self._history("GPU", seed, gpu.xids or (), reset=bool(gpu.reset))
            gpus.append(made := SimulatedGpu(index, gpu, history))
            for at, own in enumerate(gpu.instances):
                name = f"{seed}/{at}/{own.profile}"
                history = self._history("MIG", name, own.xids, reset=bool(gpu.reset))
                made.instances.append(SimulatedInstance(made, at, own, history))
        self.spec, self.gpus = new, gpus
        self._save()

    def _history(self, kind: str, seed: str, xids: tuple[int, ...], *, reset: bool) -> History:
        name = f"{kind}-{uuid.uuid5(uuid.NAMESPACE_OID, seed)}"
        history = self._histories.setdefault(name, History(name))
        history.unfired += (
            collections.Counter(xids) - collections.Counter(history.xids)
        ).elements()
        if reset and not history.reset:
            history.unfired, history.damage = [], None
        history.xids, history.reset = xids, reset
        return history

    def _save(self) -> None:
        self._state.save(list(self._histories.values()))

    def _stamp_of_file(self) -> tuple[int, ...]:
        try:
            found = self._file and self._file.stat()
        except OSError:
            return ()
        return (found.st_ino, found.st_mtime_ns, found.st_size) if found else ()
