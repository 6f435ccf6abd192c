"""Runs in the probe's pod.

It asks the agent itself: a NetworkPolicy can admit a pod, but not the API server's pod proxy.
"""

import http.client
import os
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from vgpu_api import names
from vgpu_api.k8s.quantity import MIB
from vgpu_cli.doctor.probe.cuda import Cuda, CudaError
from vgpu_cli.doctor.probe.sighting import OUT_OF_MEMORY, Sighting
from vgpu_cli.doctor.probe.trial import BELOW_MIB, SLICE_MIB, Reach


def look(reach: Reach, *, pod: str, metrics_url: str, wait_s: float) -> Sighting:
    """Tries the slice, and returns what it saw. `pod` is this pod's namespace/name."""
    seen = Sighting(told=os.environ.get(names.ENV_GPUS, "").replace(",", " ").split())
    if reach is Reach.VARIABLES:
        return seen
    try:
        cuda = Cuda()
        seen.gpus = cuda.gpus()
        if seen.gpus != seen.told:  # The first one may be somebody else's.
            return seen
        cuda.open_context()
        cuda.allocate(BELOW_MIB)
        seen.allocated_below = True
        _await_attribution(seen, pod, metrics_url, wait_s)
        if reach is Reach.ABOVE:  # Last, so that what gets past the cap is freed at once.
            seen.allocated_above = _fits(cuda, SLICE_MIB)
    except CudaError as error:
        seen.failure = error.failure
    return seen


def _fits(cuda: Cuda, mib: int) -> bool:
    try:
        cuda.allocate(mib)
    except CudaError as error:
        if error.failure.code != OUT_OF_MEMORY:
            raise
        return False
    return True


def _await_attribution(seen: Sighting, pod: str, url: str, wait_s: float) -> None:
    namespace, _, name = pod.partition("/")
    ours = {"namespace": namespace, "pod": name, "gpu": seen.told[0]}
    deadline = time.monotonic() + wait_s
    while True:
        try:
            mib = _scrape(url, ours)
        except (OSError, ValueError, http.client.HTTPException) as error:
            seen.agent_error = str(error)[:500]
        else:
            seen.agent_error = ""
            seen.attributed_mib = mib.get("vgpu_container_memory_used_bytes", 0)
            size, used = mib.get("vgpu_gpu_memory_bytes"), mib.get("vgpu_gpu_memory_used_bytes")
            seen.free_mib = None if size is None or used is None else size - used
        if (seen.attributed_mib or 0) >= BELOW_MIB or time.monotonic() >= deadline:
            return
        time.sleep(1)


def _scrape(url: str, labels: dict[str, str]) -> dict[str, int]:
    """Returns the agent's metrics of bytes, in MiB, by name.

    A sample is left out if it has another value for one of these labels.
    """
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url, timeout=5) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        sample.name: int(sample.value) // MIB
        for family in families
        for sample in family.samples
        if sample.name.endswith("_bytes")
        and all(sample.labels.get(key, value) == value for key, value in labels.items())
    }
