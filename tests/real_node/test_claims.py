"""Claims on the real kubelet, with containerd's own CDI and the stub driver."""

import pytest

from tests.gpu.machine import LIBVGPU
from tests.real_node import driver, network_driver, workloads
from tests.real_node.kubernetes import NODE, has_cdi
from tests.real_node.tenants import CONTEXT_MIB
from tests.real_node.workloads import container_id, cuda_pod, received
from tests.support import dra
from tests.support.chart import NAMESPACE
from tests.support.dra import devices, gpus, naming, nics
from tests.support.gpu_claims import PATH as CLAIMS
from vgpu_api import names
from vgpu_api.client import paths

pytestmark = [
    pytest.mark.root,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not has_cdi(), reason="put containerd 1.7 or later first on the PATH"),
]

TEMPLATES = f"{paths.DRA}/namespaces/default/resourceclaimtemplates"
CLEARED = "env", "-i", f"LD_LIBRARY_PATH={driver.LIBRARY_PATH}"


@pytest.fixture
async def rig(rig, stub_gpu):
    """Once the pods have gone, no claim stays allocated or prepared."""

    async def all_freed():
        return not any(each["status"] for each in await rig.kube.list(CLAIMS, dict))

    yield rig
    await rig.clear()
    await rig.until(all_freed, "the claims to be freed")
    assert not list(rig.sandbox.path("/run/cdi").glob("gpu.vgpu.io*"))
    for path in CLAIMS, TEMPLATES:
        await rig.delete(path)


async def claim(rig, **amounts):
    """Makes the claim `c`, and returns a function that makes its pods."""
    await rig.create(CLAIMS, dra.claim("c", devices(gpus(), **amounts)))
    return lambda name: naming(cuda_pod(name), "c")


async def test_a_claim_and_a_limit_share_one_gpu(rig, tenants, stub_gpu):
    claiming = await claim(rig, memory="4Gi", cores=30)
    pods = await rig.run(claiming("claiming"), cuda_pod("limited", memory=60 * 1024))

    given = [received(await rig.environment(pod)) for pod in pods]
    assert given == [[(stub_gpu, 4096, 30)], [(stub_gpu, 60 * 1024, 0)]]
    await rig.submit(workloads.pod("too-large", memory=17 * 1024))
    await rig.waiting("too-large", "GPU room")
    assert tenants.has_library("claiming")
    process = await tenants.spawn("claiming")
    assert await process.allocate(3000)
    await tenants.measured({"claiming": CONTEXT_MIB + 3000, "limited": 0})
    if LIBVGPU:
        assert not await process.allocate(1100)
        assert not await (await tenants.spawn("claiming", *CLEARED)).allocate(4100)


async def test_a_claim_grows_and_shrinks_under_a_running_process(rig, tenants):
    await rig.run((await claim(rig, memory="4Gi"))("p"))
    process = await tenants.spawn("p")
    await rig.resize("p", "main=16Gi")
    await rig.resize_answer("p", "Resized")
    assert rig.plane.kubectl("exec", "p", "--", "cat", "/run/vgpu/memory_mib") == "16384\n"
    assert await process.allocate(12 * 1024)

    await rig.resize("p", "main=2Gi")
    await rig.resize_answer("p", "Blocked", "container main uses 12")
    await process.release()
    await rig.resize_answer("p", "Resized")
    if LIBVGPU:
        assert not await process.allocate(2048)
        await tenants.restart("p")
        assert (await (await tenants.spawn("p")).memory())[1] == 2048


async def test_a_pod_has_a_slice_and_another_drivers_device(rig, stub_gpu):
    async with network_driver.running(rig, "eth1", "eth2"):
        await rig.create(CLAIMS, dra.claim("nic", devices(nics())))
        await rig.create(TEMPLATES, dra.template("both", devices(gpus(), nics(), memory="2Gi")))
        pods = await rig.run(
            naming(workloads.pod("limited", memory=1024), "nic"),
            naming(workloads.pod("claiming"), "both", source="resourceClaimTemplateName"),
        )

        environments = [await rig.environment(pod) for pod in pods]
        assert list(map(received, environments)) == [[(stub_gpu, 1024, 0)], [(stub_gpu, 2048, 0)]]
        assert {each["NIC"] for each in environments} == {"eth1", "eth2"}


async def test_a_shared_claim_outlives_its_first_pod_and_counts_no_dead_process(rig, tenants):
    claiming = await claim(rig, memory="60Gi")
    await rig.run(claiming("first"))
    await rig.run(claiming("second"))
    assert await (await tenants.spawn("second")).allocate(50 * 1024)
    await rig.kube.request("DELETE", paths.pod("default", "first"))

    await tenants.restart("second")

    # Sleepers take the dead process's ID, so that the library would think it alive.
    sleepers = "for n in $(seq 100); do sleep inf >/dev/null 2>&1 & done"
    rig.plane.kubectl("exec", "second", "--", "sh", "-c", sleepers)
    assert await (await tenants.spawn("second")).allocate(50 * 1024)
    await tenants.measured({"second": CONTEXT_MIB + 50 * 1024})


async def test_a_container_with_a_claim_starts_again_while_the_agent_is_down(rig, tenants):
    async def agent_is_gone():
        return "vgpu-agent" not in rig.plane.kubectl("get", "pods", "-n", NAMESPACE, "-o", "name")

    await rig.run((await claim(rig, memory="4Gi"))("p"))
    (agent,) = await rig.ready("agent")
    rig.kubernetes.kill_container(container_id(agent))
    rig.plane.kubectl("label", "node", NODE, f"{names.ENABLED}-")  # So that it stays down.
    try:
        await rig.until(agent_is_gone, "the agent to go")
        await tenants.restart("p")
        process = await tenants.spawn("p")
        assert await process.allocate(3000)
        assert await process.allocate(1100) == (not LIBVGPU)
    finally:
        rig.plane.kubectl("label", "node", NODE, f"{names.ENABLED}=true")
        await rig.ready("agent")
        await rig.vgpunode_when(NODE, lambda status: status["claims"])


async def test_a_pod_with_a_claim_survives_a_reboot_that_fails_one_with_a_limit(
    rig, tenants, stub_gpu
):
    claiming = await claim(rig, memory="4Gi")
    before, _ = await rig.run(claiming("claiming"), cuda_pod("limited", memory=4096))

    await rig.reboot()

    async def is_back():
        pod = await rig.running("claiming")
        return container_id(pod) != container_id(before) and pod

    after = await rig.until(is_back, "the pod to run again")
    assert after["metadata"]["uid"] == before["metadata"]["uid"]
    assert received(await rig.environment(after)) == [(stub_gpu, 4096, 0)]
    assert await (await tenants.spawn("claiming")).allocate(3000)
    await tenants.measured({"claiming": CONTEXT_MIB + 3000})
    assert (await rig.pod("limited"))["status"]["reason"] == "UnexpectedAdmissionError"
