"""What the pynvml functions answer for the handle of a simulated MIG instance."""

import types
from collections.abc import Iterable
from typing import Any

from vgpu_agent.gpus.nvml import api
from vgpu_agent.simulator.machine import SimulatedInstance
from vgpu_agent.simulator.spec import ProcessSpec
from vgpu_api.k8s.quantity import MIB


class InstanceNvml:
    """The functions that take an instance. All others answer that they are not supported."""

    def __init__(self, instance: SimulatedInstance) -> None:
        self._instance = instance

    def nvmlDeviceGetUUID(self) -> str:
        return self._instance.history.uuid

    def nvmlDeviceGetName(self) -> str:
        return f"{self._instance.gpu.model.name} MIG {self._instance.spec.profile}"

    def nvmlDeviceGetGpuInstanceId(self) -> int:
        return self._instance.id

    def nvmlDeviceGetComputeInstanceId(self) -> int:
        return 0

    def nvmlDeviceGetAttributes(self) -> Any:
        compute, _, mib = self._instance.profile
        return api.c_nvmlDeviceAttributes(
            gpuInstanceSliceCount=compute, computeInstanceSliceCount=compute, memorySizeMB=mib
        )

    def nvmlDeviceGetMemoryInfo(self, version: int | None = None) -> Any:
        return memory_info(self._instance.profile.mib, 0, self._instance.spec.processes, version)

    def nvmlDeviceGetComputeRunningProcesses(self) -> list[Any]:
        return running(self._instance.spec.processes)


def memory_info(
    total_mib: int, reserved_mib: int, processes: Iterable[ProcessSpec], version: int | None
) -> Any:
    total, reserved = total_mib * MIB, reserved_mib * MIB
    used = sum(process.memory_mib or 0 for process in processes) * MIB
    free = max(0, total - reserved - used)
    if version:
        return api.c_nvmlMemory_v2_t(version, total, reserved, free, used)
    return api.c_nvmlMemory_t(total, free, used + reserved)


def running(processes: Iterable[ProcessSpec]) -> list[Any]:
    return [
        types.SimpleNamespace(pid=each.pid, usedGpuMemory=each.memory_mib and each.memory_mib * MIB)
        for each in processes
    ]
