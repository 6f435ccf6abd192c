"""A real process on a real GPU is found, measured and attributed."""

import subprocess
import sys

from tests.support.builders import pod
from tests.support.planning import as_pod
from vgpu_agent.enforcement import attribution
from vgpu_agent.gpus.sensor import Sensor
from vgpu_agent.host import Host
from vgpu_api.slices import Slice

# The driver's own library is enough, so that no CUDA toolkit is needed.
HOLD_ONE_GIB = """
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
context, memory, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(2**30)
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == cuda.cuMemAlloc_v2(ctypes.byref(memory), size) == 0
assert cuda.cuMemsetD8_v2(memory, 1, size) == cuda.cuCtxSynchronize() == 0
print("holding", flush=True)
input()
"""
CONTAINER = "c" * 64


def pids_on(survey):
    return {
        (gpu, each.pid)
        for gpu, reading in survey.readings.items()
        for each in reading.processes or ()
    }


def test_a_cuda_process_is_attributed_to_its_container(real, tmp_path):
    sensor = Sensor(lambda: real, Host())
    before = pids_on(sensor.survey())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_ONE_GIB], text=True, **pipes) as load:
        assert load.stdout.readline() == "holding\n"
        survey = sensor.survey()
        load.communicate("\n")
    sensor.close()

    # Inside a container, NVML names the host's ID for it, so it is found as the one new process.
    [(gpu, pid)] = pids_on(survey) - before
    (tmp_path / str(pid)).mkdir()
    (tmp_path / f"{pid}/cgroup").write_text(f"0::/kubepods/pod1/{CONTAINER}\n")
    status = {"containerStatuses": [{"name": "main", "containerID": f"containerd://{CONTAINER}"}]}
    held = {"main": (Slice(gpu, 300),)}
    census = attribution.take(
        survey.readings,
        [as_pod(pod("p") | {"status": status})],
        lambda _: held,
        Host(proc=tmp_path),
    )
    [use] = census.uses
    assert use.slice == held["main"][0]
    assert 1024 <= use.memory_mib <= 1024 + 1024
