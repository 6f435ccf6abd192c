"""Claims on the real kubelet, with containerd's own CDI and the stub driver."""

import pytest

from tests.gpu.machine import LIBVGPU
from tests.real_node import driver
from tests.real_node.kubernetes import NODE, has_cdi
from tests.real_node.tenants import CONTEXT_MIB
from tests.real_node.workloads import container_id, cuda_pod, received
from tests.support import gpu_claims
from tests.support.gpu_claims import using

pytestmark = [
    pytest.mark.root,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not has_cdi(), reason="put containerd 1.7 or later first on the PATH"),
]


@pytest.fixture
async def rig(rig, stub_gpu):
    """Once the pods have gone, no claim is prepared."""
    yield rig
    await rig.clear()
    assert not list(rig.sandbox.path("/run/cdi").glob("gpu.vgpu.io*"))
    await rig.delete(gpu_claims.PATH)


async def claim(rig, name, mib, cores=0):
    await gpu_claims.allocate(rig, name, NODE, gpu=[((await rig.gpus())[0], mib, cores)])


async def run(rig, *pods):
    for body in pods:
        if "resourceClaims" in body["spec"]:
            body["spec"]["schedulerName"] = "nobody"
            (made,) = await rig.submit(body)
            for each in body["spec"]["resourceClaims"]:
                await gpu_claims.reserve(rig, each["name"], made)
        else:
            await rig.submit(body)
    for body in pods:
        if "resourceClaims" in body["spec"]:
            await rig.bind(body["metadata"]["name"], NODE, {})
    return [await rig.running(body["metadata"]["name"]) for body in pods]


async def test_a_claim_and_a_limit_share_one_gpu(rig, tenants, stub_gpu):
    await claim(rig, "c", 4096, 30)
    pods = await run(rig, using(cuda_pod("claiming"), "c"), cuda_pod("limited", memory=8192))

    environments = [await rig.environment(pod) for pod in pods]
    assert list(map(received, environments)) == [[(stub_gpu, 4096, 30)], [(stub_gpu, 8192, 0)]]
    assert tenants.has_library("claiming")
    assert rig.plane.kubectl("exec", "claiming", "--", "cat", "/run/vgpu/memory_mib") == "4096\n"
    process = await tenants.spawn("claiming")
    assert await process.allocate(3000)
    await tenants.measured({"claiming": CONTEXT_MIB + 3000, "limited": 0})
    if LIBVGPU:
        assert not await process.allocate(1100)
        cleared = await tenants.spawn(
            "claiming", "env", "-i", f"LD_LIBRARY_PATH={driver.LIBRARY_PATH}"
        )
        assert not await cleared.allocate(4100)


async def test_pods_share_a_claim_and_each_start_has_a_fresh_count(rig, tenants, stub_gpu):
    await claim(rig, "c", 4096)
    await run(rig, using(cuda_pod("first"), "c"), using(cuda_pod("second"), "c"))
    assert await (await tenants.spawn("second")).allocate(3000)
    process = await tenants.spawn("first")
    if LIBVGPU:
        assert (await process.memory())[1] == 4096
    await process.end()
    await rig.delete_pod("first")

    second = await tenants.restart("second")

    assert received(await rig.environment(second)) == [(stub_gpu, 4096, 0)]
    # Sleepers take the dead process's ID, so that the library would think it alive.
    sleepers = "for n in $(seq 100); do sleep inf >/dev/null 2>&1 & done"
    rig.plane.kubectl("exec", "second", "--", "sh", "-c", sleepers)
    assert await (await tenants.spawn("second")).allocate(3000)


async def test_a_pod_with_a_claim_survives_a_crash_of_the_agent(rig, tenants, stub_gpu):
    await claim(rig, "c", 4096)
    await run(rig, using(cuda_pod("p"), "c"))
    (agent,) = await rig.ready("agent")
    rig.kubernetes.kill_container(container_id(agent))
    await tenants.restart("p")
    assert await (await tenants.spawn("p")).allocate(3000)
    await rig.ready("agent")


async def test_a_pod_with_a_claim_survives_a_reboot_that_fails_one_with_a_limit(
    rig, tenants, stub_gpu
):
    await claim(rig, "c", 4096)
    before, _ = await run(rig, using(cuda_pod("claiming"), "c"), cuda_pod("limited", memory=4096))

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
