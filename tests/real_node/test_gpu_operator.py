"""The chart's values for the GPU Operator, with NVIDIA's toolkit and containerd's own CDI.

The GPU Operator itself does not run. The test does to the node what its source says that it does.
"""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.gpu.machine import LIBVGPU
from tests.real_node.kubernetes import NODE, containerd_version
from tests.real_node.rig import ON_THE_DRIVER, SIMULATED
from tests.real_node.tenants import CONTEXT_MIB
from tests.real_node.workloads import cuda_pod
from tests.stub_driver import toolkit
from tests.support.chart import NAMESPACE, REPO
from vgpu_api import names
from vgpu_api.client import paths

pytestmark = [pytest.mark.root, pytest.mark.timeout(900), toolkit.needed]

CLIENT = "nvidia.com/gpu.deploy.client"


@pytest.fixture
async def host(rig):
    """The node's root, with the driver installed and the toolkit yet to come."""
    if containerd_version() < (2, 0):
        pytest.skip("put containerd 2 first on the PATH")
    host = rig.sandbox.path("/")
    toolkit.install_driver(host)
    (host / "run/nvidia/validations").mkdir()
    rig.plane.kubectl("label", "node", NODE, "nvidia.com/gpu.deploy.device-plugin=false")
    rig.plane.kubectl("label", "node", NODE, f"{CLIENT}=true")
    yield host
    await rig.clear()
    for made in (host / "run/cdi").iterdir():
        made.unlink()
    shutil.rmtree(host / "run/nvidia")
    await rig.upgrade(SIMULATED)


def install_toolkit(rig, host):
    rig.sandbox.run(*toolkit.command_for_spec(Path("/"), "/run/draft.yaml"))
    spec = yaml.safe_load((host / "run/draft.yaml").read_text())
    shared = {"hostPath": f"/{toolkit.DRIVER}/usr/lib64/gpu", "containerPath": "/usr/lib64/gpu"}
    spec["containerEdits"]["mounts"].append(shared | {"options": ["bind"]})  # The stubs need it.
    (host / toolkit.SPEC).write_text(yaml.dump(spec))


async def test_a_fresh_node_runs_a_capped_slice_and_lets_its_driver_be_upgraded(rig, host, tenants):
    await rig.upgrade(ON_THE_DRIVER, f"--values={REPO / 'manifests/values/gpu-operator.yaml'}")
    await rig.ready("operator")  # An old replica, which adds no mark, could still answer.
    await rig.vgpunode_when(NODE, lambda status: "RuntimeNotReady" in str(status.get("conditions")))
    await rig.submit_patiently(cuda_pod("p", memory=4096, library_path=None))
    await rig.waiting("p", "not ready for slices")

    install_toolkit(rig, host)
    pod = await rig.running("p")
    listed = rig.plane.kubectl("exec", "p", "--", "ls", "/dev").split()
    assert {name for name in listed if "nvidia" in name} == {"nvidia0", "nvidiactl", "nvidia-uvm"}
    process = await tenants.spawn("p", "env", "-i")
    assert await process.allocate(3000)
    await tenants.measured({"p": CONTEXT_MIB + 3000})
    assert await process.allocate(2000) == (not LIBVGPU)
    await process.end()

    assert pod["spec"]["containers"][0]["resources"]["limits"][names.GPU_OPERATOR_MARK] == "0"
    node = await rig.get(f"{paths.NODES}/{NODE}")
    assert node["status"]["capacity"][names.GPU_OPERATOR_MARK] == "1"

    async def agent_is_gone():
        return "vgpu-agent" not in rig.plane.kubectl("get", "pods", "-n", NAMESPACE, "-o", "name")

    rig.plane.kubectl("label", "--overwrite", "node", NODE, f"{CLIENT}=paused-for-driver-upgrade")
    await rig.until(agent_is_gone, "the agent to stop")
    for spec in (host / "run/cdi").iterdir():  # As a reboot would.
        spec.unlink()
    rig.plane.kubectl("label", "--overwrite", "node", NODE, f"{CLIENT}=true")
    await rig.ready("agent")
    install_toolkit(rig, host)
    await tenants.restart("p")
    assert await (await tenants.spawn("p")).allocate(3000)
