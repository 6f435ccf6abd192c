"""NVML's health events."""

import logging
from collections.abc import Container
from typing import NamedTuple

from vgpu_agent.gpus import nvml
from vgpu_agent.gpus.nvml import Handle, Library, NvmlError, api

log = logging.getLogger(__name__)

# Only an XID is a verdict by itself. The others are a reason to poll at once.
_WANTED = (
    api.nvmlEventTypeXidCriticalError
    | api.nvmlEventTypeDoubleBitEccError
    | api.nvmlEventTypeGpuUnavailableError
    | api.nvmlEventTypeGpuRecoveryAction
)


class GpuEvent(NamedTuple):
    """One health event of NVML."""

    uuid: str | None  # None where NVML cannot say which GPU it was.
    xid: int | None
    gpu_instance: int | None = None  # An ID that no instance has stands for the whole GPU.


class Subscription:
    """An NVML event set, with the GPUs that are registered in it."""

    def __init__(self, library: Library, warned: set[str]) -> None:
        """`warned` outlives the subscription, so that each skipped GPU is mentioned once."""
        self.failed: dict[str, str] = {}
        self._library = library
        self._warned = warned
        self._watched: dict[str, Handle] = {}
        self._skipped: set[str] = set()
        self._set: Handle = None
        self._broken = False

    def cover(self, handles: dict[str, Handle]) -> None:
        """Registers the GPUs that are new, or that failed before."""
        for uuid, handle in handles.items():
            if uuid not in self._watched and uuid not in self._skipped:
                self._add(uuid, handle)

    def forget_all_but(self, present: Container[str]) -> None:
        """A GPU that comes back, as after a reset, must be registered anew."""
        self._watched = {uuid: each for uuid, each in self._watched.items() if uuid in present}
        self.failed = {uuid: why for uuid, why in self.failed.items() if uuid in present}

    def wait(self, timeout_ms: int) -> GpuEvent | None:
        """Call it only while `active`."""
        try:
            data = self._library.nvmlEventSetWait_v2(self._set, timeout_ms)
        except NvmlError as error:
            if error.value == api.NVML_ERROR_TIMEOUT:
                self._broken = False
                return None
            if error.value in nvml.UNAVAILABLE:
                for uuid in self._watched:
                    self._skip(uuid, f"waiting answers {nvml.name_of(error)}")
            self.close()  # The next poll finds the GPU at fault, and registers the others again.
            if self._broken:
                return None
            self._broken = True
            log.warning(
                "waiting for health events answers %s; polling goes on", nvml.name_of(error)
            )
            return GpuEvent(None, None)
        self._broken = False
        is_xid = data.eventType == api.nvmlEventTypeXidCriticalError
        source = nvml.address_of(data.device)
        uuids = (uuid for uuid, each in self._watched.items() if nvml.address_of(each) == source)
        return GpuEvent(next(uuids, None), data.eventData if is_xid else None, data.gpuInstanceId)

    @property
    def active(self) -> bool:
        return bool(self._watched)

    def close(self) -> None:
        if self._set is not None:
            nvml.attempt(self._library.nvmlEventSetFree, self._set)
        self._set, self._watched = None, {}

    def _add(self, uuid: str, handle: Handle) -> None:
        library = self._library
        try:
            # One unsupported bit would register nothing at all.
            types = _WANTED & library.nvmlDeviceGetSupportedEventTypes(handle)
            if not types:
                return self._skip(uuid, "it supports none of the event types")
            self._dry_run(handle, types)
            if self._set is None:
                self._set = library.nvmlEventSetCreate()
            library.nvmlDeviceRegisterEvents(handle, types, self._set)
        except NvmlError as error:
            if error.value == api.NVML_ERROR_NOT_SUPPORTED:
                return self._skip(uuid, f"it answers {nvml.name_of(error)}")
            self.failed[uuid] = f"registering for its events failed with {nvml.name_of(error)}"
        else:
            self.failed.pop(uuid, None)
            self._watched[uuid] = handle
        return None

    def _dry_run(self, handle: Handle, types: int) -> None:
        """A registration that fails can spoil its whole set, and so the other GPUs' events."""
        scratch = self._library.nvmlEventSetCreate()
        try:
            self._library.nvmlDeviceRegisterEvents(handle, types, scratch)
        finally:
            nvml.attempt(self._library.nvmlEventSetFree, scratch)

    def _skip(self, uuid: str, why: str) -> None:
        self._skipped.add(uuid)
        self.failed.pop(uuid, None)
        if uuid not in self._warned:
            self._warned.add(uuid)
            log.warning(
                "skipping health events of GPU %s: %s. It stays healthy, and is polled.", uuid, why
            )
