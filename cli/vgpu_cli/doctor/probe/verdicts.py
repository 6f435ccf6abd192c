"""What the pod's report proves, and what it does not."""

from collections.abc import Iterator

from vgpu_api import names
from vgpu_cli.doctor.findings import AGENT_LOG, Finding, error, ok, warning
from vgpu_cli.doctor.probe.obstacles import RUNTIME_FIX
from vgpu_cli.doctor.probe.sighting import OUT_OF_MEMORY, Failure, Sighting
from vgpu_cli.doctor.probe.trial import BELOW_MIB, SLICE_MIB, Reach

_CUDA_FIXES = {
    OUT_OF_MEMORY: "Something holds the GPU's memory outside its slice. See vgpu status NODE, and "
    "nvidia-smi on the node.",
    46: "Let processes share the GPU: run nvidia-smi -c DEFAULT on the node.",
    100: f"The container has the driver's library, but no GPU. {RUNTIME_FIX}",
    802: "Start nvidia-fabricmanager on the node, in the driver's version.",
    803: "The driver's library and its kernel module differ. Reboot the node, and make its CDI "
    "spec again.",
    999: "Load the module nvidia-uvm on the node with nvidia-modprobe -u -c 0, or reboot it.",
}


def of_sighting(seen: Sighting, assigned: list[str], reach: Reach) -> Iterator[Finding]:
    if seen.told != assigned:
        yield error(
            f"The pod was assigned {_list(assigned)}, but {names.ENV_GPUS} has {_list(seen.told)}.",
            f"See that no other webhook or plugin sets it, and read the agent's log: {AGENT_LOG}",
        )
    elif reach is Reach.VARIABLES:
        yield ok(f"The pod ran, and was told of its GPU, {_list(assigned)}.")
        yield warning(
            "The GPUs are simulated, so what CUDA sees, the cap and attribution cannot be shown.",
            "Probe a node that has real GPUs.",
        )
    elif seen.gpus == assigned:
        yield ok(f"The pod saw exactly its GPU, {_list(assigned)}.")
    elif seen.gpus is not None:
        yield error(
            f"The pod was assigned {_list(assigned)}, but CUDA saw {_list(seen.gpus)}.",
            "Make the node's CDI spec again with nvidia-ctk cdi generate, and see that nothing "
            f"else sets {names.ENV_VISIBLE_DEVICES}, adds devices or makes pods privileged.",
        )
    if seen.allocated_below:
        yield ok(f"It allocated {BELOW_MIB} MiB in its slice of {SLICE_MIB} MiB.")
    if seen.failure:
        yield _failed(seen.failure)
    elif seen.allocated_below:
        yield _cap(seen)
    if seen.allocated_below:
        yield _attribution(seen)


def _failed(failure: Failure) -> Finding:
    if failure.code is None:
        return error(f"The pod has no CUDA driver: {failure.message}", RUNTIME_FIX)
    usual = "See that nvidia-smi works on the node, and look for an XID in its dmesg."
    message = f"{failure.call} failed in the pod: {failure.message}"
    return error(message, _CUDA_FIXES.get(failure.code, usual))


def _cap(seen: Sighting) -> Finding:
    if seen.allocated_above is None:
        return warning(
            "The node has only the watchdog, which refuses no allocation, so none past the slice "
            "was tried. That it evicts a pod which stays over is not shown.",
            "For a cap, set preload.enabled=true, or driverLimits: true in a VGPUProfile.",
        )
    if seen.allocated_above:
        return error(
            f"It allocated {SLICE_MIB} MiB more, past its slice, on a node that should cap it.",
            "For preload, see that the chart's preload.image and preload.library are HAMi-core's. "
            f"The agent's log says if it could not set a limit: {AGENT_LOG}",
        )
    if seen.free_mib is not None and seen.free_mib < SLICE_MIB:
        return warning(
            f"{SLICE_MIB} MiB more were refused, but the GPU had only {seen.free_mib} MiB free, "
            "so the cap is not shown.",
            "Try again when the GPU has more memory free.",
        )
    return ok(f"{SLICE_MIB} MiB more, past its slice, were refused.")


def _attribution(seen: Sighting) -> Finding:
    if (seen.attributed_mib or 0) >= BELOW_MIB:
        return ok(f"The agent attributed {seen.attributed_mib} MiB to it, with its CUDA context.")
    if seen.agent_error:
        return error(
            f"The pod could not ask the agent what it attributes: {seen.agent_error}",
            "See that no NetworkPolicy of your own keeps the pods of our namespace from the agent.",
        )
    return error(
        f"The agent attributed {seen.attributed_mib} MiB to a pod that held over {BELOW_MIB} MiB, "
        "so the watchdog is blind there.",
        "See that the agent has hostPID, that nvidia-smi on the node lists processes by their IDs "
        f"on the host, and that --poll-seconds is under 15. Read its log: {AGENT_LOG}",
    )


def _list(gpus: list[str]) -> str:
    return ", ".join(gpus) or "no GPU"
