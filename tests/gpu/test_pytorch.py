"""PyTorch on a real GPU, under HAMi-core's library and the agent's eye."""

import asyncio
import os
import struct

import pytest

from tests.support.builders import MIB
from vgpu_agent.enforcement import shared_region

pytestmark = [
    pytest.mark.usefixtures("libvgpu", "pytorch"),
    pytest.mark.parametrize("driver", ["real"], indirect=True),
]


def set_limit(tenant, mib):
    """Unlike the agent, it also goes below what is in use."""
    with tenant.shared_region.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), struct.pack("Q", mib * MIB), shared_region.Layout.limit.offset)


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param({}, id="as handed over"),
        pytest.param({"cleared": True}, id="cleared"),
        pytest.param({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, id="expandable"),
    ],
)
async def test_the_cap_holds_for_two_processes_and_follows_a_change(machine, environment):
    tenant = await machine.launch("p", 6000)
    first, second = await asyncio.gather(
        *(tenant.spawn("pytorch", **environment) for _ in range(2))
    )
    assert (await first.memory())[1] == 6000
    assert not await first.allocate(6000)
    assert await first.allocate(3000)
    assert not await second.allocate(3000)
    await first.release()
    assert await second.allocate(3000)

    set_limit(tenant, 10_000)
    assert await first.allocate(3000)
    await second.release()
    set_limit(tenant, 6000)
    assert not await first.allocate(3000)
    assert await first.allocate(100)


async def test_a_limit_below_what_is_in_use_ends_pytorch_at_its_next_allocation(machine):
    """It asks how much is free, which the library then answers with an error."""
    tenant = await machine.launch("p", 6000)
    process = await tenant.spawn("pytorch")
    assert await process.allocate(3000)
    set_limit(tenant, 2000)
    with pytest.raises(ChildProcessError):
        await process.allocate(100)


@pytest.mark.parametrize("loading", ["LAZY", "EAGER"])
async def test_a_pod_that_trains_at_its_cap_is_not_reported(cluster, machine, loading):
    tenant = await machine.launch("p", 4096)
    process = await tenant.spawn("pytorch", CUDA_MODULE_LOADING=loading)
    for job in "convolutions", "linear_algebra", "all_reduce", "many_cuda_graphs":
        await process.run(job, 0)
    await process.fill()
    print(f"NVML counts {(measured := await tenant.measured_mib())} MiB")
    assert measured > 4096
    await machine.polls(3)
    assert await cluster.events("p", "SliceExceeded") == []


async def test_compute_is_attributed_to_the_container_that_works(machine):
    busy, idle = await machine.launch("busy", 4096), await machine.launch("idle", 4096)
    process, _ = await asyncio.gather(busy.spawn("pytorch"), idle.spawn("pytorch"))
    await process.run("matrix_products", 7)
    assert await busy.measured("compute_used_ratio") > 0.7
    assert await idle.measured("compute_used_ratio") == 0


async def test_an_applications_fault_is_heard_and_leaves_the_gpu_in_service(machine):
    culprit, neighbour = await machine.launch("culprit", 4096), await machine.launch("other", 4096)
    failing, sound = await asyncio.gather(culprit.spawn("pytorch"), neighbour.spawn("pytorch"))
    with pytest.raises(ChildProcessError):
        await failing.run("illegal_address", 0)
    await machine.agent.logs("raised XID 31, which takes no GPU out of service")
    await machine.polls(2)
    assert await machine.agent.metric("vgpu_gpu_healthy", gpu=machine.uuids[0]) == 1
    assert await sound.allocate(1000)
