"""The environment variables that tell a container, and what runs it, of its slices."""

from collections.abc import Sequence

from vgpu_api import names
from vgpu_api.slices import Slice

LIBRARY_PATH = "/usr/local/vgpu/libvgpu.so"
SHARED_REGION_PATH = "/usr/local/vgpu/cache/usage"


def of_slices(slices: Sequence[Slice], *, by_cdi: bool) -> dict[str, str]:
    uuids = ",".join(each.gpu for each in slices)
    return {
        names.ENV_GPUS: uuids,
        names.ENV_MEMORY_MIB: ",".join(str(each.memory_mib) for each in slices),
        names.ENV_CORES: ",".join(str(each.cores) for each in slices),
        # NVIDIA's hook would add the GPUs that CDI has brought a second time.
        names.ENV_VISIBLE_DEVICES: "void" if by_cdi else uuids,
    }


def of_library(slices: Sequence[Slice]) -> dict[str, str]:
    """Returns the variables that HAMi-core's library reads.

    Its defaults are spelt out too, so that an image's own values do not count.
    """
    variables = {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # The order of the limits below.
        "CUDA_DEVICE_SM_LIMIT": str(slices[0].cores),
        "CUDA_DEVICE_MEMORY_SHARED_CACHE": SHARED_REGION_PATH,
        "CUDA_REDIRECT": LIBRARY_PATH,
        "GPU_CORE_UTILIZATION_POLICY": "default",
    }
    for position, held in enumerate(slices):
        # With "Mi" the library would read bytes.
        variables[f"CUDA_DEVICE_MEMORY_LIMIT_{position}"] = f"{held.memory_mib}m"
        variables[f"CUDA_DEVICE_SM_LIMIT_{position}"] = str(held.cores)
    return variables
