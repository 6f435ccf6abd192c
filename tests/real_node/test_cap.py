"""HAMi-core's real library, in pods that run as non-root on a read-only root."""

import pytest

from tests.gpu.machine import LIBVGPU
from tests.real_node import driver
from tests.real_node.workloads import cuda_pod

pytestmark = [
    pytest.mark.root,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not LIBVGPU, reason="set VGPU_TEST_LIBVGPU to HAMi-core's library"),
    pytest.mark.usefixtures("stub_gpu"),
]

# The loader's path stands in for the ld.so.conf of CUDA's images, which ours lacks.
CLEARED = "env", "-i", f"LD_LIBRARY_PATH={driver.LIBRARY_PATH}"


@pytest.mark.parametrize(
    "wrapper", [pytest.param((), id="as handed over"), pytest.param(CLEARED, id="cleared")]
)
async def test_the_cap_holds_whatever_the_environment(rig, tenants, wrapper):
    await rig.run(cuda_pod("p", memory=4096))
    process = await tenants.spawn("p", *wrapper)

    assert (await process.memory())[1] == 4096
    assert await process.allocate(3000)
    assert not await process.allocate(1100)


async def test_the_cap_holds_against_a_config_map(rig, tenants, widened):
    await rig.run(widened(cuda_pod("p", memory=4096)))
    process = await tenants.spawn("p")

    assert await process.allocate(3000)
    assert not await process.allocate(1100)


async def test_a_restarted_container_has_its_whole_slice_and_no_more(rig, tenants):
    await rig.run(cuda_pod("p", memory=4096))
    assert await (await tenants.spawn("p")).allocate(3000)

    await tenants.restart("p")

    # Sleepers take the dead process's ID, so that the library would think it alive.
    sleepers = "for n in $(seq 100); do sleep inf >/dev/null 2>&1 & done"
    rig.plane.kubectl("exec", "p", "--", "sh", "-c", sleepers)
    process = await tenants.spawn("p", *CLEARED)
    assert await process.allocate(3000)
    assert not await process.allocate(1100)


async def test_programs_start_where_the_driver_is_not_on_the_loaders_path(rig, tenants):
    await rig.run(cuda_pod("p", memory=4096, library_path=None))

    assert tenants.has_library("p")
