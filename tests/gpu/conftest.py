import pytest

from vgpu_agent import nvml
from vgpu_agent.host import Host
from vgpu_agent.simulator.library import SimulatedNvml
from vgpu_agent.simulator.machine import Machine


@pytest.fixture
def real():
    try:
        library = nvml.real(Host().driver().library)
        library.nvmlInit()
    except nvml.NvmlError as error:
        pytest.skip(f"no NVIDIA GPU here: {nvml.name_of(error)}")
    yield library
    library.nvmlShutdown()


@pytest.fixture
def simulated(tmp_path):
    library = SimulatedNvml(Machine("H100,RTX-4090,T4", node="n", state_file=tmp_path / "state"))
    library.nvmlInit()
    return library


@pytest.fixture(params=["simulated", "real"])
def library(request):
    return request.getfixturevalue(request.param)
