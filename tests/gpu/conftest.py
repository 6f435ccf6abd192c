import ctypes
import os
import shutil

import pytest

from tests import stub_driver
from tests.gpu.machine import LIBVGPU, PYTORCH, Driver, Machine
from vgpu_agent.gpus import nvml
from vgpu_agent.host import Host
from vgpu_agent.simulator import machine as simulator
from vgpu_agent.simulator.library import SimulatedNvml

# The stubs need a compiler, and containers need root. `make test` needs neither.
ON_THE_STUBS = pytest.param("stub", marks=pytest.mark.root)


@pytest.fixture
def real():
    try:
        library = nvml.real(Host().driver().library)
        library.nvmlInit()
    except nvml.NvmlError as error:
        pytest.skip(f"no NVIDIA GPU here: {nvml.name_of(error)}")
    yield library
    library.nvmlShutdown()


@pytest.fixture(scope="session")
def stub_root(tmp_path_factory):
    stub_driver.build(root := tmp_path_factory.mktemp("driver"))
    return root


@pytest.fixture
def stub(stub_root, monkeypatch):
    """pynvml keeps one library for the whole process, so this one's stay is undone afterwards."""
    monkeypatch.setattr(nvml.api, "nvmlLib", ctypes.CDLL(stub_root / "usr/lib64/libnvidia-ml.so.1"))
    monkeypatch.setattr(nvml.api, "_nvmlGetFunctionPointer_cache", {})
    nvml.api.nvmlInit()
    yield nvml.api
    nvml.api.nvmlShutdown()


@pytest.fixture
def simulated(tmp_path):
    gpus = simulator.Machine("H100,RTX-4090,T4", node="n", state_file=tmp_path / "state")
    library = SimulatedNvml(gpus, Host())
    library.nvmlInit()
    return library


@pytest.fixture(params=["simulated", ON_THE_STUBS, "real"])
def library(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[ON_THE_STUBS, "real"])
def driver(request):
    if request.param == "stub":
        root = request.getfixturevalue("stub_root")
        return Driver(root / "usr/lib64", (f"--driver-root={root}",))
    request.getfixturevalue("real")
    if os.geteuid() != 0 or not shutil.which("runc"):
        pytest.skip("containers need root and runc")
    return Driver.loaded()


@pytest.fixture
def libvgpu():
    return LIBVGPU or pytest.skip("set VGPU_TEST_LIBVGPU to the path of HAMi-core's library")


@pytest.fixture
def pytorch():
    return PYTORCH or pytest.skip("set VGPU_TEST_PYTORCH to a Python that has PyTorch")


@pytest.fixture
async def machine(driver, cluster):
    machine = Machine(cluster, driver)
    try:
        await machine.start()
        yield machine
    finally:
        await machine.stop()
