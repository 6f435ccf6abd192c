"""From a simulated GPU, through the real agent, API server and operator, to an eviction."""

import pytest

from tests.sharing.builders import member
from tests.sharing.test_idle_work import owned
from tests.support.cluster import eventually
from tests.support.gpu_node import GpuNode
from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError


async def test_a_pod_makes_way_once_its_gpu_is_seen_to_be_idle_and_does_not_come_back(team):
    def simulate(compute, **gpu):
        process = {"pid": 1, "memoryMiB": 900, "compute": compute}
        node.simulate({"model": "T4", "processes": [process], **gpu})

    async def reported(test):
        async def check():
            found = await cluster.get(f"{paths.VGPUACTIVITIES}/n")
            return found and any(map(test, found["status"]["pods"]))

        await eventually(check)

    cluster, node = team.cluster, GpuNode(team.cluster)
    await team.add_queue("lab", guaranteed=1)
    try:
        await node.start_as_if_real("T4")
        operator = await cluster.start_operator()
        [created] = await cluster.submit(owned(member("notebook", queue="lab", gpu=1), "set"))
        uid = created["metadata"]["uid"]
        node.add_process(1, await eventually(lambda: node.devices.pods.get(uid)))
        simulate(60)
        await reported(lambda pod: pod["slices"][0].get("cores") == 60)
        await cluster.kube.patch(f"{paths.VGPUQUEUES}/lab", {"spec": {"idleAfter": "1s"}})
        await node.status_when(lambda status: status["usage"].get("idleAfterSeconds") == [1])
        await team.submit(member("job", gpu=1))
        await reported(lambda pod: pod.get("watchedSeconds", 0) >= 2)
        simulate(0, errors={"nvmlDeviceGetProcessUtilization": "NOT_SUPPORTED"})
        await reported(lambda pod: "idleSeconds" not in pod)
        await cluster.waiting("job", "NoLegalVictims")
        assert await cluster.events("notebook", "Idle") == []

        simulate(0)
        assert "by idle: its GPUs have been idle" in await cluster.event("notebook", "Preempted")
        assert "the idleAfter of queue lab" in (await cluster.events("notebook", "Idle"))[0]
        await cluster.bound("job")
        await operator.reports("vgpu_evictions_total", 1, rule="idle")

        await team.submit(owned(member("again", queue="lab", gpu=1), "set"))
        await cluster.waiting("again", "ReplacesIdle")
        assert names.REPLACES_IDLE in (await cluster.pod("again"))["metadata"]["annotations"]
        assert "ReplacesIdle" in (await cluster.vgpu("explain", "again"))[1]
    finally:
        await node.stop()


async def test_explain_counts_a_fresh_report_and_no_stale_one(team):
    cluster = team.cluster
    [gpu] = await cluster.add_node("n", 1000)
    await team.add_queue("lab", guaranteed=1, idleAfter="30m")
    idle, _ = await cluster.submit(member("idle", queue="lab", gpu=1), member("p", gpu=1))
    await cluster.bind("idle", "n", {"main": [{"gpu": gpu, "memoryMiB": 1000, "cores": 100}]})
    activity = {"uid": idle["metadata"]["uid"], "idleSeconds": 1800, "watchedSeconds": 1800}
    for age_s, words in (60, "NoLegalVictims"), (0, "idle for 30m"):
        await cluster.report_activity("n", activity, age_s=age_s)
        assert words in (await cluster.vgpu("explain", "p"))[1]


async def test_the_api_server_refuses_an_idle_after_without_a_unit(team):
    with pytest.raises(KubeError, match="write a duration"):
        await team.add_queue("lab", idleAfter=30)
