"""Asks one GPU how it is. This also covers GPUs that send no events."""

import time
from collections.abc import Mapping

from vgpu_agent.gpus import inventory, nvml
from vgpu_agent.gpus.cards import Process, Reading
from vgpu_agent.gpus.nvml import Handle, Library, NvmlError, api
from vgpu_api.k8s.quantity import MIB

_RECOVERY_ACTIONS = {
    1: "a GPU reset",
    2: "a reboot of the node",
    3: "its peer-to-peer traffic drained",
    4: "a drain and a reset",
    5: "the recovery of its IMEX domain",
    6: "a reset of its bus",
    7: "a reboot of the whole system",
}
_LEAST_WINDOW_S = 5


def read(library: Library, handle: Handle, window_s: float) -> Reading:
    """Looks back for work over `window_s`, and at least over a few seconds."""
    try:
        memory = inventory.memory_of(library, handle)
        action = _recovery_action(library, handle)
        rows = nvml.optional(library.nvmlDeviceGetRemappedRows, handle)
        _, _, is_pending, has_failed = rows or (0, 0, 0, 0)
        trouble = "" if rows else _page_trouble(library, handle)
    except NvmlError as error:
        return Reading(trouble=f"it answers {nvml.name_of(error)}")
    if action:
        recovery = _RECOVERY_ACTIONS.get(action, f"recovery action {action}")
        trouble = f"the driver asks for {recovery}"
    elif has_failed:  # A remap that is only pending does not affect the GPU's work.
        trouble = "remapping a faulty memory row failed; replace the GPU"
    rates = nvml.attempt(library.nvmlDeviceGetUtilizationRates, handle)
    compute = _compute_by_process(library, handle, max(_LEAST_WINDOW_S, window_s))
    processes = _processes(library, handle, compute)
    listed = {process.pid for process in processes or ()}
    return Reading(
        trouble=trouble,
        remap_pending=bool(is_pending),
        needs_no_recovery=action == 0,
        used_mib=memory[1] if memory else None,
        compute_percent=rates.gpu if rates else None,
        processes=processes,
        has_stray_work=not listed.issuperset(compute) if compute else bool(rates and rates.gpu),
    )


def read_instance(library: Library, handle: Handle, parent: Reading) -> Reading:
    """NVML has no figures for the work of a MIG instance, and its health is its GPU's."""
    try:
        memory = inventory.memory_of(library, handle)
    except NvmlError as error:
        return Reading(trouble=f"it answers {nvml.name_of(error)}")
    return Reading(
        needs_no_recovery=parent.needs_no_recovery,
        used_mib=memory[1] if memory else None,
        processes=_processes(library, handle, None),
    )


def _recovery_action(library: Library, handle: Handle) -> int | None:
    wanted = [api.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
    # A driver before 565 does not know the field, and however it says so is no fault of the GPU.
    fields = nvml.attempt(library.nvmlDeviceGetFieldValues, handle, wanted)
    if fields is None or fields[0].nvmlReturn != api.NVML_SUCCESS:
        return None
    return int(fields[0].value.uiVal)


def _page_trouble(library: Library, handle: Handle) -> str:
    pending = nvml.optional(library.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    return "faulty memory waits to be taken out of use; reset the GPU" if pending else ""


def _compute_by_process(library: Library, handle: Handle, window_s: float) -> dict[int, int] | None:
    """The compute of each PID that the GPU worked for, if only to copy or decode. Or None."""
    since_us = int((time.time() - window_s) * 1e6)
    try:
        samples = library.nvmlDeviceGetProcessUtilization(handle, since_us)
    except NvmlError as error:
        return {} if error.value == api.NVML_ERROR_NOT_FOUND else None
    busy = (s for s in samples if s.smUtil or s.memUtil or s.encUtil or s.decUtil)
    return {sample.pid: sample.smUtil for sample in busy}


def _processes(
    library: Library, handle: Handle, compute: Mapping[int, int] | None
) -> tuple[Process, ...] | None:
    running = nvml.attempt(library.nvmlDeviceGetComputeRunningProcesses, handle)
    if running is None:
        return None
    running += nvml.attempt(library.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    # A process that both computes and draws is in both lists, with the same memory.
    memory = {each.pid: each.usedGpuMemory for each in running}
    return tuple(
        Process(
            pid,
            None if used is None else used // MIB,
            compute.get(pid, 0) if compute else 0,
            works=None if compute is None else pid in compute,
        )
        for pid, used in memory.items()
    )
