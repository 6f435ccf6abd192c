"""Queues, gangs and eviction, with the real operator and API server."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.sharing.builders import gang_of, member
from tests.support.builders import pod, pod_group_crd
from tests.support.cluster import eventually
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
PODGROUPS = "/apis/scheduling.volcano.sh/v1beta1/namespaces/default/podgroups"


async def fill(cluster, team, *manifests):
    await team.submit(*manifests)
    for manifest in manifests:
        await cluster.bound(manifest["metadata"]["name"])


async def test_queues_show_their_use_and_what_is_wrong(cluster, team):
    await cluster.add_node("n", 1000, 1000)
    await team.add_queue("org", guaranteed=2)
    await team.add_queue("research", parent="org", guaranteed="1500m", limit="1.5")
    await team.add_queue("orphan", parent="ghost")
    for spec in (
        {"guaranteed": 2, "limit": "1500m"},
        {"parent": "bad"},
        {"limit": "-1"},
        {"limit": -1},
        {"weight": 0},
    ):
        with pytest.raises(KubeError, match="is invalid"):
            await team.add_queue("bad", **spec)
    operator = await cluster.start_operator()
    await team.submit(*(member(name, gpu=1, queue="research") for name in "ab"))

    def rows():
        return [
            line.split()[:-1]
            for line in cluster.plane.kubectl("get", "vgq", "--no-headers").splitlines()
        ]

    await eventually(lambda: ["research", "org", "1", "1.5", "1.5", "1", "True"] in rows())
    assert ["org", "1", "2", "none", "1", "True"] in rows()
    assert "its parent ghost does not exist" in await cluster.event("orphan", "InvalidQueue")
    assert "└─ research  1     1.5" in (await cluster.vgpu("status"))[1]
    assert await operator.metric("vgpu_queue_used_gpus", queue="org") == 1
    await operator.reports("vgpu_waiting_pods", 1, reason="OverLimit")


async def test_a_restart_in_the_middle_of_an_eviction_resumes_it(cluster, team, proxy):
    async def refuse_all_but_one(request, forward):
        real = (
            request.path.endswith("/eviction")
            and not (await request.json())["deleteOptions"]["dryRun"]
        )
        return (
            web.Response(status=429) if real and "/low0/" not in request.path else await forward()
        )

    await cluster.add_node("n", *[1000] * 4)
    proxy.interfere = refuse_all_but_one
    operator = await cluster.start_operator(kubeconfig=proxy.kubeconfig)
    await fill(
        cluster,
        team,
        *gang_of("low", 2, gpu=1),
        *(member(name, gpu=1, priority=1) for name in "xy"),
    )
    await team.submit(*gang_of("high", 2, gpu=1, priority=5))
    await eventually(team.terminating)
    assert (await cluster.pod("high0"))["status"]["nominatedNodeName"] == "n"
    assert "It evicts default/low1." in (await cluster.vgpu("explain", "gang/high"))[1]
    await operator.stop()

    operator = await cluster.start_operator()
    team.play_kubelet()
    for name in "high0", "high1":
        await cluster.bound(name)
    assert sorted(team.evicted) == ["low0", "low1"]
    assert await operator.metric("vgpu_evictions_total", rule="resumption") == 1


async def test_a_gang_is_provisional_until_it_is_admitted_and_again_before_it_is_evicted(
    cluster, team, proxy
):
    async def marks():
        pods = [await cluster.pod(name) for name in ("low0", "low1")]
        return [pod["metadata"]["annotations"].get("vgpu.io/provisional") for pod in pods]

    async def look_first(request, forward):
        if request.path.endswith("/low1/binding"):
            await cluster.bound("low0")
            seen.append(await marks())
        if request.path.endswith("/eviction") and b"All" not in await request.read():
            seen.append(await marks())
        return await forward()

    async def confirmed():
        return await marks() == [None, None]

    seen, proxy.interfere = [], look_first
    await cluster.add_node("n", 1000, 1000)
    await cluster.start_operator(kubeconfig=proxy.kubeconfig)
    await fill(cluster, team, *gang_of("low", 2, gpu=1))
    await cluster.set_phase("low0", "Running")
    await cluster.settled()
    assert await marks() == ["binding"] * 2
    await cluster.set_phase("low1", "Running")
    await eventually(confirmed)
    await team.submit(member("high", gpu=1, priority=5))
    await eventually(team.terminating)
    hold = json.loads((await cluster.pod("high"))["metadata"]["annotations"]["vgpu.io/hold"])
    assert (seen[0], seen[-1]) == (["binding", None], [f"{hold['plan']} among 2"] * 2)


async def test_a_disruption_budget_holds_until_it_allows(cluster, team):
    await cluster.add_node("n", 1000)
    operator = await cluster.start_operator()
    await fill(cluster, team, member("low", gpu=1))
    await cluster.set_phase("low", "Running")
    await cluster.create(
        BUDGETS, {"metadata": {"name": "all"}, "spec": {"selector": {}, "minAvailable": 1}}
    )
    await asyncio.sleep(0.5)
    await team.submit(member("high", gpu=1, priority=5))
    await cluster.waiting(
        "high", "disruption budget default/all forbids it. [NoCapacity, BlockedByPDB]"
    )
    await operator.reports("vgpu_waiting_pods_by_eviction", 1, outcome="BlockedByPDB")
    await cluster.delete(f"{BUDGETS}/all")
    assert (
        await cluster.event("low", "Preempted")
        == "Evicted for default/high, by preemption: priority 5 is above 0."
    )


async def test_a_victim_that_fails_its_dry_run_is_passed_over(cluster, team, proxy):
    async def protect(request, forward):
        return (
            web.Response(status=403)
            if request.path.endswith("/lowest/eviction")
            else await forward()
        )

    await cluster.add_node("n", 1000, 1000)
    proxy.interfere = protect
    await cluster.start_operator(kubeconfig=proxy.kubeconfig)
    await fill(cluster, team, member("lowest", gpu=1), member("low", gpu=1, priority=1))
    await team.submit(member("high", gpu=1, priority=5))
    assert await eventually(team.terminating) == ["low"]


async def test_a_dropped_hold_clears_its_nomination(cluster, team):
    await cluster.add_node("n", 1000)
    await cluster.start_operator()
    await fill(cluster, team, member("low", gpu=1))
    await team.submit(member("high", gpu=1, priority=5))
    await cluster.pod_when("high", lambda pod: "nominatedNodeName" in pod["status"])
    await cluster.kube.patch(f"{paths.NODES}/n", {"spec": {"unschedulable": True}})
    cleared = await cluster.pod_when("high", lambda pod: "nominatedNodeName" not in pod["status"])
    assert "vgpu.io/hold" not in cleared["metadata"].get("annotations", {})


async def test_a_forged_hold_evicts_nobody(cluster, team):
    [gpu] = await cluster.add_node("n", 1000)
    victim, forger = await cluster.submit(pod("victim", gpu=1), pod("forger", gpu=1))
    held = {"main": [{"gpu": gpu, "memoryMiB": 1000, "cores": 100}]}
    await cluster.bind("victim", "n", held)
    record = {
        "uid": forger["metadata"]["uid"],
        "plan": "x",
        "members": 1,
        "node": "n",
        "containers": held,
        "victims": [victim["metadata"]["uid"]],
    }
    await cluster.kube.patch(
        paths.pod("default", "forger"),
        {"metadata": {"annotations": {"vgpu.io/hold": json.dumps(record)}}},
    )
    await cluster.start_operator()
    await cluster.waiting("forger", "NoLegalVictims")
    assert await team.terminating() == []


async def test_explain_foresees_a_gang_from_its_template(cluster, team):
    await cluster.add_node("n", 1000, 1000, labels={"zone": "east"})
    await team.add_queue("q", guaranteed=2)
    await cluster.start_operator()
    await fill(cluster, team, member("borrower", gpu=1))
    template = json.dumps(member("worker", gang="g", size=2, gpu=1, queue="q")).encode()
    _, output = await cluster.vgpu("explain", "-f", "-", "--by-label=zone", stdin=template)
    assert "Fits by evicting 1 pod, with 1 more of its gang" in output
    assert "Evicts default/borrower" in output
    assert "east   1      fits" in output
    assert await team.terminating() == []


@pytest.fixture
async def install_podgroups(cluster):
    async def install():
        await cluster.create(CRDS, pod_group_crd("scheduling.volcano.sh", "v1beta1"))
        await eventually(lambda: cluster.get(PODGROUPS))

    yield install
    cluster.processes.kill_all()
    await cluster.delete(f"{CRDS}/podgroups.scheduling.volcano.sh")


async def test_an_mpi_job_waits_quietly_for_a_podgroup_whose_crd_comes_later(
    cluster, team, proxy, install_podgroups
):
    await cluster.add_node("n", 1000, 1000)
    await team.add_queue("gpus", limit=2)
    await cluster.start_operator("--scheduler-alias=volcano", kubeconfig=proxy.kubeconfig)
    common = {
        "annotations": {"scheduling.k8s.io/group-name": "mpi"},
        "spec": {"schedulerName": "volcano"},
    }
    await cluster.submit(
        pod("launcher", cpu=1, **common), pod("w0", gpu=1, **common), pod("w1", gpu=1, **common)
    )
    await cluster.submit(pod("theirs", spec={"schedulerName": "default-scheduler"}))
    for name in "launcher", "w0", "w1":
        await cluster.waiting(name, "create podgroups.scheduling.volcano.sh default/mpi")
        await cluster.event(name, "FailedScheduling")
    proxy.writes.clear()
    await install_podgroups()
    await asyncio.sleep(1)
    assert [path for path in proxy.writes if "/pods/" in path] == []

    spec = {"minMember": 3, "queue": "gpus", "networkTopology": {"mode": "soft"}}
    kind = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup"}
    await cluster.create(PODGROUPS, kind | {"metadata": {"name": "mpi"}, "spec": spec})
    for name in "launcher", "w0", "w1":
        assert (
            '"queue":"gpus"'
            in (await cluster.bound(name))["metadata"]["annotations"]["vgpu.io/slices"]
        )
    assert "spec.networkTopology" in await cluster.event("mpi", "Unsupported")

    async def admitted():
        return (await cluster.get(f"{PODGROUPS}/mpi")).get("status") == {"phase": "Inqueue"}

    await eventually(admitted)
    assert "nodeName" not in (await cluster.pod("theirs"))["spec"]


async def test_the_commands_see_the_room_that_the_leader_keeps(cluster, team):
    await cluster.add_node("n", 1000, 1000)
    await cluster.start_operator()
    await fill(cluster, team, *gang_of("g", 2, gpu=1))
    await team.submit(member("other", gpu=1))
    await cluster.delete_pod("g0")
    await cluster.waiting("other", "kept for the replacement of pod default/g0")
    await cluster.vgpunode_when("n", lambda status: "fences" in status.get("usage", {}))
    (_, status), (_, explained) = await asyncio.gather(
        cluster.vgpu("status"), cluster.vgpu("explain", "other")
    )
    assert "fence for default/g0 (1000 MiB, 100%)" in status
    assert "kept for the replacement of pod default/g0" in explained
    await team.submit(member("g2", gang="g", size=2, gpu=1))
    await cluster.bound("g2")
    await cluster.vgpunode_when("n", lambda status: "fences" not in status["usage"])


async def test_overload_in_a_dry_run_does_not_change_the_victim(cluster, team, proxy):
    async def overloaded_once(request, forward):
        if request.path.endswith("/eviction") and not refused:
            refused.append(request.path)
            return web.json_response({"message": "Too many requests"}, status=429)
        return await forward()

    refused, proxy.interfere = [], overloaded_once
    await cluster.add_node("n", 1000, 1000)
    await cluster.start_operator(kubeconfig=proxy.kubeconfig)
    await fill(cluster, team, member("low", gpu=1), member("dear", gpu=1, priority=90))
    await team.submit(member("high", gpu=1, priority=100))
    assert (await eventually(team.terminating), len(refused)) == (["low"], 1)


async def test_another_schedulers_lower_pod_makes_way(cluster, team):
    await cluster.add_node("n", 1000, allocatable={"cpu": "4"})
    theirs = {"schedulerName": "default-scheduler", "nodeName": "n"}
    await team.submit(member("theirs", cpu=3, spec=theirs))
    await team.submit(member("ours", gpu=1, cpu=2, priority=5))
    team.play_kubelet()
    await cluster.start_operator()
    await cluster.bound("ours")
    assert "by preemption: priority 5 is above 0" in await cluster.event("theirs", "Preempted")
