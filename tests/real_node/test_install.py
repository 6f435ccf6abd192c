import re

import pytest

from tests.real_node import images, workloads
from tests.real_node.kubernetes import NODE
from tests.real_node.rig import GPUS
from tests.support.cluster import eventually
from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError

pytestmark = [pytest.mark.root, pytest.mark.timeout(900)]


async def test_the_daemonsets_run_only_on_a_labelled_node(rig):
    assert rig.wanted_before_label == {"vgpu-agent": 0, "vgpu-preload": 0}
    for component in "agent", "preload":
        assert [pod["spec"]["nodeName"] for pod in await rig.ready(component)] == [NODE]


async def test_the_preload_daemonset_delivers_the_library(rig):
    delivered = rig.sandbox.path("/var/lib/vgpu/delivered/libvgpu.so")

    await eventually(delivered.exists)
    assert delivered.read_bytes() == images.library()


async def test_a_pod_that_names_only_its_size_runs_with_its_slice(rig):
    (pod,) = await rig.run(workloads.pod("first", memory="8Gi", cores=30))

    assert pod["spec"]["schedulerName"] == "vgpu"
    ((gpu, *size),) = workloads.received(await rig.environment(pod))
    assert size == [8192, 30]
    assert gpu in await rig.gpus()
    await eventually(lambda: f"bound default/first to {NODE}" in rig.log_of("operator"))

    booked = f"30/{100 * GPUS}"
    await rig.vgpunode_when(NODE, lambda status: status.get("usage", {}).get("cores") == booked)
    header, row = rig.plane.kubectl("get", "vgpunodes").splitlines()
    shown = dict(zip(header.split(), re.split(r" {3,}", row), strict=False))  # The last are empty.
    assert (shown["NAME"], shown["GPUS"], shown["PODS"]) == (NODE, f"{GPUS}/{GPUS}", "1")
    assert shown["CORES"] == booked
    assert shown["MEMORY"].startswith("8Gi/")
    assert "simulated" in shown["MODEL"]


async def test_the_admission_policies_guard_a_running_pods_slice(rig):
    await rig.run(workloads.pod("greedy", memory=1000))

    with pytest.raises(KubeError, match="is the operator's"):
        await rig.kube.patch(
            paths.pod("default", "greedy"), {"metadata": {"annotations": {names.SLICES: "{}"}}}
        )


async def test_our_programs_are_forbidden_nothing_and_never_crash(rig):
    assert "leading as" in rig.log_of("operator")
    assert "standing by" in rig.log_of("operator")
    assert "registered vgpu.io/gpu" in rig.log_of("agent")
    assert rig.troubles() == []
