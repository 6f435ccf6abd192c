"""The pynvml functions that the agent calls, with pynvml's own structures and errors."""

import ctypes
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from vgpu_agent.gpus import nvml
from vgpu_agent.gpus.nvml import Handle, NvmlError, api
from vgpu_agent.host import Host
from vgpu_agent.simulator import instances, models, spec
from vgpu_agent.simulator.instances import InstanceNvml
from vgpu_agent.simulator.machine import Machine, SimulatedGpu

F = TypeVar("F", bound=Callable[..., Any])

_TICK_S = 0.25
_PER_INSTANCE = 2**16  # In the address of a handle.
_WHOLE_GPU = 0xFFFFFFFF
_ECC_EVENTS = api.nvmlEventTypeSingleBitEccError | api.nvmlEventTypeDoubleBitEccError


@dataclasses.dataclass
class EventSet:
    """A simulated NVML event set."""

    uuids: set[str] = dataclasses.field(default_factory=set)
    spoiled: bool = False


def _on_device(method: F) -> Callable[..., Any]:
    """Swaps the handle for its GPU, and fails where the real call would."""

    @functools.wraps(method)
    def call(self: "SimulatedNvml", handle: Handle, *arguments: object) -> object:
        instance_id, address = divmod(cast(int, nvml.address_of(handle)), _PER_INSTANCE)
        gpu, name = self._gpu(address - 1), method.__name__
        if not instance_id:
            _check(spec.code_of(gpu.spec.errors.get(name, 0)))
            return method(self, gpu, *arguments)
        _needs(instance_id <= len(gpu.instances), api.NVML_ERROR_INVALID_ARGUMENT)
        instance = gpu.instances[instance_id - 1]
        _check(spec.code_of(instance.spec.errors.get(name, 0)))
        _needs(hasattr(InstanceNvml, name))
        return getattr(InstanceNvml(instance), name)(*arguments)

    return call


def _check(code: int) -> None:
    if code != api.NVML_SUCCESS:
        raise NvmlError(code)


def _needs(feature: object, otherwise: int = api.NVML_ERROR_NOT_SUPPORTED) -> None:
    _check(api.NVML_SUCCESS if feature else otherwise)


def _handle(gpu: SimulatedGpu, instance_id: int = 0) -> Handle:
    return ctypes.cast(instance_id * _PER_INSTANCE + gpu.index + 1, api.c_nvmlDevice_t)


class SimulatedNvml:
    """The functions of pynvml that the agent calls, on a simulated machine."""

    def __init__(self, machine: Machine, host: Host) -> None:
        self.memory_limits: dict[tuple[str, str], int] = {}
        """Bytes, by GPU and cgroup."""
        self._machine = machine
        self._host = host
        self._sessions = 0

    @property
    def is_open(self) -> bool:
        return self._sessions > 0

    def numa_node(self, handle: Handle) -> int:
        """Stands in for sysfs: four GPUs to a socket."""
        return (cast(int, nvml.address_of(handle)) - 1) // 4

    def pcie_root(self, handle: Handle) -> str:
        """Stands in for sysfs: two GPUs to a root."""
        return f"pci0000:{(cast(int, nvml.address_of(handle)) - 1) // 2:02x}"

    def nvmlInit(self) -> None:
        self._machine.refresh()
        _check(spec.code_of(self._machine.spec.init))
        self._sessions += 1

    def nvmlShutdown(self) -> None:
        self._sessions -= 1

    def nvmlSystemGetDriverVersion(self) -> str:
        self._enter()
        return str(self._machine.spec.driver)

    def nvmlDeviceGetCount(self) -> int:
        self._enter()
        return len(self._machine.gpus)

    def nvmlDeviceGetHandleByIndex(self, index: int) -> Handle:
        return _handle(self._gpu(index))

    @_on_device
    def nvmlDeviceGetUUID(self, gpu: SimulatedGpu) -> str:
        return gpu.history.uuid

    @_on_device
    def nvmlDeviceGetName(self, gpu: SimulatedGpu) -> str:
        return gpu.model.name

    @_on_device
    def nvmlDeviceGetMinorNumber(self, gpu: SimulatedGpu) -> int:
        return len(self._machine.gpus) - 1 - gpu.index  # Real ones need not equal the index either.

    @_on_device
    def nvmlDeviceGetPciInfo(self, gpu: SimulatedGpu) -> Any:
        return api.nvmlPciInfo_t(busId=gpu.bus_id.encode())

    @_on_device
    def nvmlDeviceGetMigMode(self, gpu: SimulatedGpu) -> list[int]:
        _needs(gpu.model.profiles or gpu.in_mig_mode)
        return [int(gpu.in_mig_mode)] * 2

    @_on_device
    def nvmlDeviceGetMaxMigDeviceCount(self, gpu: SimulatedGpu) -> int:
        return models.MOST_INSTANCES if gpu.in_mig_mode else 0

    @_on_device
    def nvmlDeviceGetMigDeviceHandleByIndex(self, gpu: SimulatedGpu, position: int) -> Handle:
        _needs(position < len(gpu.instances), api.NVML_ERROR_NOT_FOUND)
        return _handle(gpu, gpu.instances[position].id)

    @_on_device
    def nvmlDeviceGetAttributes(self, gpu: SimulatedGpu) -> None:
        _check(api.NVML_ERROR_NOT_SUPPORTED)

    @_on_device
    def nvmlDeviceGetGpuInstanceId(self, gpu: SimulatedGpu) -> None:
        _check(api.NVML_ERROR_NOT_SUPPORTED)

    @_on_device
    def nvmlDeviceGetComputeInstanceId(self, gpu: SimulatedGpu) -> None:
        _check(api.NVML_ERROR_NOT_SUPPORTED)

    @_on_device
    def nvmlDeviceGetMemoryInfo(self, gpu: SimulatedGpu, version: int | None = None) -> Any:
        _needs(gpu.model.total_mib)
        total_mib, reserved_mib = gpu.model.total_mib or 0, gpu.model.reserved_mib
        return instances.memory_info(total_mib, reserved_mib, gpu.processes, version)

    @_on_device
    def nvmlDeviceGetUtilizationRates(self, gpu: SimulatedGpu) -> Any:
        _needs(not gpu.in_mig_mode)
        compute = sum(process.compute for process in gpu.spec.processes or ())
        return api.c_nvmlUtilization_t(gpu=min(100, compute))

    @_on_device
    def nvmlDeviceGetComputeRunningProcesses(self, gpu: SimulatedGpu) -> list[Any]:
        return instances.running(gpu.processes)

    @_on_device
    def nvmlDeviceGetGraphicsRunningProcesses(self, gpu: SimulatedGpu) -> list[Any]:
        return []

    @_on_device
    def nvmlDeviceGetProcessUtilization(self, gpu: SimulatedGpu, since_us: int) -> list[Any]:
        _needs(not gpu.in_mig_mode)
        busy = [each for each in gpu.spec.processes or () if each.compute]
        _needs(busy, api.NVML_ERROR_NOT_FOUND)
        sample = api.c_nvmlProcessUtilizationSample_t
        return [sample(pid=each.pid, smUtil=each.compute) for each in busy]

    @_on_device
    def nvmlDeviceGetRemappedRows(self, gpu: SimulatedGpu) -> tuple[int, ...]:
        _needs(gpu.model.remaps_rows and not gpu.in_mig_mode)
        return 0, 0, int(gpu.spec.remap == "pending"), int(gpu.spec.remap == "failed")

    @_on_device
    def nvmlDeviceGetRetiredPagesPendingStatus(self, gpu: SimulatedGpu) -> int:
        _needs(gpu.model.has_ecc and not gpu.model.remaps_rows)
        return int(gpu.spec.remap is not None)

    @_on_device
    def nvmlDeviceGetFieldValues(self, gpu: SimulatedGpu, ids: list[int]) -> list[Any]:
        fields = [api.c_nvmlFieldValue_t(fieldId=each) for each in ids]
        for field in fields:
            if field.fieldId == api.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION and self._driver >= 565:
                field.value.uiVal = gpu.history.damage is not None
            else:
                field.nvmlReturn = api.NVML_ERROR_INVALID_ARGUMENT
        return fields

    @_on_device
    def nvmlDeviceGetTopologyCommonAncestor(self, gpu: SimulatedGpu, other: Handle) -> int:
        index = cast(int, nvml.address_of(other)) - 1
        _needs(index != gpu.index)
        if index // 2 == gpu.index // 2:
            return int(api.NVML_TOPOLOGY_SINGLE)
        return int(
            api.NVML_TOPOLOGY_NODE if index // 4 == gpu.index // 4 else api.NVML_TOPOLOGY_SYSTEM
        )

    @_on_device
    def nvmlDeviceGetNvLinkState(self, gpu: SimulatedGpu, link: int) -> int:
        _needs(link < gpu.model.links)
        return int(gpu.model.behind_switch or bool(self._meshed_with(gpu)))

    @_on_device
    def nvmlDeviceGetNvLinkRemoteDeviceType(self, gpu: SimulatedGpu, link: int) -> int:
        switch = gpu.model.behind_switch
        return int(
            api.NVML_NVLINK_DEVICE_TYPE_SWITCH if switch else api.NVML_NVLINK_DEVICE_TYPE_GPU
        )

    @_on_device
    def nvmlDeviceGetNvLinkRemotePciInfo(self, gpu: SimulatedGpu, link: int) -> Any:
        _needs(peers := self._meshed_with(gpu))
        return api.nvmlPciInfo_t(busId=peers[link % len(peers)].bus_id.encode())

    @_on_device
    def nvmlDeviceSetMemoryLimits_v1(self, gpu: SimulatedGpu, limits: Any) -> None:
        _needs(self._driver >= 615, api.NVML_ERROR_FUNCTION_NOT_FOUND)
        _needs(limits.softLimit <= limits.hardLimit, api.NVML_ERROR_INVALID_ARGUMENT)
        _needs(self._host.path(limits.nameSpace).is_dir(), api.NVML_ERROR_OPERATING_SYSTEM)
        self.memory_limits[gpu.history.uuid, limits.nameSpace] = limits.hardLimit

    @_on_device
    def nvmlDeviceGetSupportedEventTypes(self, gpu: SimulatedGpu) -> int:
        return _events_of(gpu)

    def nvmlEventSetCreate(self) -> EventSet:
        self._enter()
        return EventSet()

    def nvmlEventSetFree(self, events: EventSet) -> None:
        events.spoiled = True

    @_on_device
    def nvmlDeviceRegisterEvents(self, gpu: SimulatedGpu, wanted: int, events: EventSet) -> None:
        code = spec.code_of(gpu.spec.register_events)
        events.spoiled |= code == api.NVML_ERROR_UNKNOWN
        _check(code)
        _needs(wanted & _events_of(gpu) == wanted)
        if wanted & api.nvmlEventTypeXidCriticalError:
            events.uuids.add(gpu.history.uuid)

    def nvmlEventSetWait_v2(self, events: EventSet, timeout_ms: int) -> Any:
        deadline = time.monotonic() + timeout_ms / 1000
        while True:
            self._enter()
            _needs(not events.spoiled, api.NVML_ERROR_UNKNOWN)
            for gpu in self._machine.gpus:
                sources = [(gpu.history, _WHOLE_GPU), *((i.history, i.id) for i in gpu.instances)]
                for history, instance_id in sources if gpu.history.uuid in events.uuids else ():
                    if history.unfired:
                        kind, xid = api.nvmlEventTypeXidCriticalError, self._machine.fire(history)
                        return api.c_nvmlEventData_t(_handle(gpu), kind, xid, instance_id)
            _needs((left_s := deadline - time.monotonic()) > 0, api.NVML_ERROR_TIMEOUT)
            time.sleep(min(_TICK_S, left_s))

    @property
    def _driver(self) -> int:
        major = str(self._machine.spec.driver).partition(".")[0]
        return int(major) if major.isdecimal() else 0

    def _enter(self) -> None:
        self._machine.refresh()
        while self._machine.spec.hang:
            time.sleep(_TICK_S)
            self._machine.refresh()
        _needs(self._sessions, api.NVML_ERROR_UNINITIALIZED)
        _check(spec.code_of(self._machine.spec.init))

    def _gpu(self, index: int) -> SimulatedGpu:
        _needs(self._sessions, api.NVML_ERROR_UNINITIALIZED)
        gpus = self._machine.gpus
        _needs(0 <= index < len(gpus), api.NVML_ERROR_INVALID_ARGUMENT)
        _needs(not gpus[index].lost, api.NVML_ERROR_GPU_IS_LOST)
        return gpus[index]

    def _meshed_with(self, gpu: SimulatedGpu) -> list[SimulatedGpu]:
        """Without a switch, the GPUs of each group of four are linked to each other."""
        group = self._machine.gpus[gpu.index // 4 * 4 :][:4]
        return [other for other in group if other is not gpu and other.model == gpu.model]


def _events_of(gpu: SimulatedGpu) -> int:
    if gpu.spec.supported_events is not None:
        return gpu.spec.supported_events
    if gpu.model.event_types is not None:
        return gpu.model.event_types
    return int(api.nvmlEventTypeXidCriticalError | (_ECC_EVENTS if gpu.model.has_ecc else 0))
