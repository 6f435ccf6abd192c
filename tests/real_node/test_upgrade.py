"""From the oldest version that users may run to this one, as docs/install.md says."""

import shutil

import pytest

from tests.gpu.machine import LIBVGPU
from tests.real_node import images, old_version
from tests.real_node.kubernetes import NODE
from tests.real_node.rig import GPUS, ON_THE_DRIVER, SIMULATED, STATE
from tests.real_node.tenants import CONTEXT_MIB
from tests.real_node.workloads import assigned, container_id, cuda_pod, received
from tests.support.builders import MIB
from tests.support.chart import REPO

pytestmark = [pytest.mark.root, pytest.mark.timeout(900)]

# Of the stub's 81079 MiB, they leave room for a small pod and none for a large one.
SIZES = {"steady": 40000, "restarting": 30000}
SMALL_MIB, LARGE_MIB = 10000, 20000


@pytest.fixture(scope="module", autouse=True)
async def old_install(installed):
    """It starts on a node and a cluster that hold nothing of this version's."""
    source = installed.folder / "old"
    try:
        await installed.uninstall()
        installed.plane.kubectl("delete", "-f", REPO / "crds")
        shutil.rmtree(installed.sandbox.path(STATE))
        await installed.install((ON_THE_DRIVER, f"--set=image={old_version.IMAGE}"), source)
        await installed.offers(1)
        await installed.vgpunode_when(NODE, lambda status: status["enforcement"] == "preload")
        yield
    finally:
        installed.plane.kubectl("apply", "-f", REPO / "crds")
        await installed.upgrade(SIMULATED)
        await installed.offers(GPUS)


async def images_in_use(rig):
    pods = [*await rig.ready("operator"), *await rig.ready("agent")]
    return {pod["spec"]["containers"][0]["image"] for pod in pods}


async def granted_mib(rig):
    """The agent has these from its state folder alone."""
    samples = await rig.agent_samples("vgpu_container_memory_limit_bytes")
    return {sample.labels["pod"]: sample.value / MIB for sample in samples}


async def test_pods_and_their_bookings_outlive_the_upgrade_and_new_pods_run(rig, tenants):
    assert await images_in_use(rig) == {old_version.IMAGE}
    old = await rig.run(*(cuda_pod(name, memory=mib) for name, mib in SIZES.items()))
    await rig.submit(cuda_pod("waiting", memory=LARGE_MIB))
    await rig.waiting("waiting", "GPU room")
    process = await tenants.spawn("steady")
    assert await process.allocate(1000)
    assert await (await tenants.spawn("restarting")).allocate(20000)

    rig.plane.kubectl("apply", "-f", REPO / "crds")
    await rig.upgrade("--reset-then-reuse-values", f"--set=image={images.product()}")
    assert await images_in_use(rig) == {images.product()}

    # The operator takes the older pod first, and would have given it the room of a lost booking.
    (new,) = await rig.run(cuda_pod("new", memory=SMALL_MIB))
    assert received(await rig.environment(new)) == assigned(new)
    assert tenants.has_library("new")
    await rig.waiting("waiting", "GPU room")
    await rig.vgpunode_when(NODE, lambda status: status["usage"]["pods"] == 3)
    assert await granted_mib(rig) == SIZES | {"new": SMALL_MIB}
    assert not list(rig.sandbox.path(STATE).glob("*.damaged"))

    alive = rig.kubernetes.running_containers()
    for before in old:
        now = await rig.pod(before["metadata"]["name"])
        assert now["status"]["containerStatuses"] == before["status"]["containerStatuses"]
        assert container_id(now) in alive
        assert assigned(now) == assigned(before)
    assert await process.allocate(1000)
    await tenants.measured(
        {"steady": CONTEXT_MIB + 2000, "restarting": CONTEXT_MIB + 20000, "new": 0}
    )

    # The kubelet replays the old agent's answer, and the new agent must provide its mounts.
    restarted = await tenants.restart("restarting")
    assert received(await rig.environment(restarted)) == assigned(restarted)
    assert tenants.has_library("restarting")
    successor = await tenants.spawn("restarting")
    assert await successor.allocate(20000)
    if LIBVGPU:
        assert not await successor.allocate(10000)

    # It came through the old webhook, and the new operator binds it.
    rig.plane.kubectl("delete", "pod", "steady")
    latecomer = await rig.running("waiting")
    assert received(await rig.environment(latecomer)) == assigned(latecomer)
