"""One NVML session. Every method blocks, and none may run beside another."""

import dataclasses
import time
from collections.abc import Callable

import msgspec

from vgpu_agent.gpus import inventory, nvml, polling
from vgpu_agent.gpus.cards import Card, Reading
from vgpu_agent.gpus.inventory import Inventory
from vgpu_agent.gpus.nvml import Handle, Library, NvmlError
from vgpu_agent.gpus.subscription import GpuEvent, Subscription
from vgpu_agent.host import Host


@dataclasses.dataclass(frozen=True)
class Survey:
    """What one poll of all GPUs found."""

    driver_version: str = ""
    cards: tuple[Card, ...] = ()
    unreadable: dict[int, str] = dataclasses.field(default_factory=dict)
    readings: dict[str, Reading] = dataclasses.field(default_factory=dict)
    unwatched: dict[str, str] = dataclasses.field(default_factory=dict)
    """The GPUs whose registration for events failed, with the reason."""


class Sensor:
    """Takes surveys through NVML, and starts NVML afresh after it fails."""

    def __init__(self, load: Callable[[], Library], host: Host | None) -> None:
        self._load = load
        self._host = host
        self._warned: set[str] = set()
        self._library: Library = None
        self._subscription = Subscription(None, self._warned)
        self._version = ""
        self._inventory = Inventory()
        self._cards: tuple[Card, ...] = ()

    def survey(self, window_s: float = 0) -> Survey:
        """Looks back for work over `window_s`.

        Raises NvmlError where NVML as a whole fails. The next call then starts afresh.
        """
        try:
            if self._library and self._library.nvmlSystemGetDriverVersion() != self._version:
                self.close()
            if self._library is None:
                self._open()
            self._take_inventory()
        except NvmlError:
            self.close()
            raise
        handles = self._inventory.handles
        self._subscription.cover({c.uuid: handles[c.uuid] for c in self._cards if not c.instance})
        readings: dict[str, Reading] = {}
        for card in self._cards:
            handle = handles[card.uuid]
            if card.instance:
                reading = polling.read_instance(self._library, handle, readings[card.parent])
            else:
                reading = polling.read(self._library, handle, window_s)
            # A GPU in MIG mode lists the processes of its instances, which would count twice.
            readings[card.uuid] = (
                msgspec.structs.replace(reading, processes=None) if card.mig else reading
            )
        failed = dict(self._subscription.failed)
        return Survey(self._version, self._cards, self._inventory.unreadable, readings, failed)

    def wait(self, seconds: float) -> GpuEvent | None:
        if self._subscription.active:
            return self._subscription.wait(int(seconds * 1000))
        time.sleep(seconds)
        return None

    def device(self, uuid: str) -> tuple[Library, Handle]:
        """This one method may run beside the others."""
        if (handle := self._inventory.handles.get(uuid)) is None or self._library is None:
            raise NvmlError(nvml.api.NVML_ERROR_GPU_NOT_FOUND)
        return self._library, handle

    def close(self) -> None:
        self._subscription.close()
        if self._library:
            nvml.attempt(self._library.nvmlShutdown)
        self._library, self._inventory = None, Inventory()

    def _open(self) -> None:
        library = self._load()
        library.nvmlInit()
        self._library = library
        self._subscription = Subscription(library, self._warned)
        self._version = library.nvmlSystemGetDriverVersion()
        self._cards = ()

    def _take_inventory(self) -> None:
        found = inventory.read(self._library)
        if found != self._inventory:
            self._cards = tuple(inventory.with_topology(self._library, found, self._host))
            self._subscription.forget_all_but(found.handles)
        self._inventory = found  # An instance that was made again has a new handle.
