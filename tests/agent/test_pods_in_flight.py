"""The kubelet fails no pod that is already bound, whatever the agent does meanwhile."""

import asyncio

import grpc
import pytest

from tests.support.builders import MIB, pod
from tests.support.cluster import eventually
from vgpu_agent.node.allocatable import Allocatable, GracePeriod
from vgpu_api.client import paths
from vgpu_protos import deviceplugin_pb2 as pb

FAILED = {"model": "T4", "xids": [48]}


def is_closed(status):
    return not any(gpu["slots"] for gpu in status["gpus"])


async def test_a_stopping_agent_closes_its_node_and_serves_what_is_bound(node):
    await node.start("T4", admit_pods=False)
    early = await node.place(pod("early", memory=1000), main=[(0, 1000)])
    stopping = asyncio.create_task(node.agent.stop())
    assert "was stopped" in await node.problem("AgentUnavailable")
    await node.status_when(is_closed)
    late = await node.place(pod("late", memory=1000), main=[(0, 1000)])
    await asyncio.sleep(1.5)  # An agent with nothing to serve would have left by now.
    for each in early, late:
        await node.devices.admit(each)
    assert await stopping == 0


async def test_a_node_is_open_only_while_its_agent_is_registered(node):
    await node.start("T4")
    await node.devices.stop()
    await node.status_when(is_closed)
    await node.agent.stop(kill=True)
    await node.agent.start(ready=False)
    await eventually(lambda: node.agent.metric("vgpu_node_problem", reason="NotRegistered"))
    assert not await node.agent.probe("readyz")
    await node.status_when(is_closed)
    await node.devices.start()
    await node.status_when(lambda status: not is_closed(status) and "conditions" not in status)


async def fail(node):
    node.simulate(FAILED)


async def exclude(node):
    await node.set_profile(excludedGPUs=[0])


async def shrink(node):
    await node.set_profile(slotsPerGPU=1, reservedMemoryMiB=4000)


async def add_other_plugin(node):
    offer = {"nvidia.com/gpu": "1"}
    status = {"status": {"capacity": offer, "allocatable": offer}}
    await node.cluster.kube.patch(f"{paths.NODES}/n/status", status)


@pytest.mark.parametrize("change", [fail, exclude, shrink, add_other_plugin])
async def test_a_binding_that_crosses_a_withdrawal_is_admitted(cluster, node, change):
    before = await node.start("T4", admit_pods=False, flags=["--poll-seconds=10"])
    await change(node)
    await node.status_when(lambda status: status["gpus"] != before["gpus"])
    await asyncio.sleep(0.3)
    assert (await node.allocatable_when(bool))["vgpu.io/memory"] == 14_912 * MIB
    assert list(node.devices.devices.values()) == [True] * 20
    await node.devices.admit(await node.place(pod("p", memory=14_000), main=[(0, 14_000)]))


def test_the_grace_period_counts_only_while_the_operator_can_know():
    grace, full = GracePeriod(10), Allocatable(slots={"a::0": True}, totals={"memory": 2})
    less = Allocatable(slots={"a::0": False}, totals={"memory": 1})
    grace.update(full, 0, is_published=False)
    for now, is_published in (1, False), (100, False), (101, True), (110, True):
        grace.update(less, now, is_published=is_published)
        assert grace.allocatable == full
    grace.update(less, 111, is_published=True)
    assert grace.allocatable == less


async def test_a_failed_gpu_keeps_healthy_slots_until_its_pod_is_admitted(node):
    await node.start("T4", "T4", admit_pods=False)
    slow = await node.place(pod("slow", memory=1000), main=[(0, 1000)])
    node.simulate(FAILED, FAILED)
    await node.until_slots(lambda slots: not slots[f"{node.uuids[1]}::0"])
    assert "XID 48" in (await node.devices.admit(slow)).waiting
    await node.until_slots(lambda slots: not any(slots.values()))


async def test_a_first_start_waits_for_a_failed_gpu_and_a_restart_does_not(cluster, node):
    await node.start("T4", "T4", flags=["--recovery-seconds=0"])
    resident = await node.run(pod("resident", memory=1000), main=[(0, 1000)])
    node.simulate(FAILED, "T4")
    await node.until_health(False, True)
    await node.place(pod("new", memory=1000), main=[(0, 1000)])
    waiting = await cluster.pod_when("new", lambda pod: "out of service" in str(pod["status"]))
    assert waiting["status"]["phase"] == "Pending"
    await node.devices.try_to_start(resident)
    assert not resident.waiting

    node.simulate({"model": "T4", "reset": True}, "T4")
    assert (await node.outcome("new"))["status"]["phase"] == "Running"


async def test_no_container_restarts_on_a_gpu_that_was_swapped_while_the_agent_was_down(
    cluster, node
):
    await node.start("T4")
    admitted = await node.run(pod("p", memory=1000), main=[(0, 1000)])
    await node.agent.stop(kill=True)
    node.simulate("L4")
    await node.agent.start()
    assert "has no controller" in await cluster.event("p", "GPUGone")
    request = pb.PreStartContainerRequest(devices_ids=admitted.slots["main"])
    with pytest.raises(grpc.aio.AioRpcError, match="is no longer on this node"):
        await node.devices.plugin.PreStartContainer(request)
