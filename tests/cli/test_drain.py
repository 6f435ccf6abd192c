"""`vgpu cordon`, `uncordon` and `drain`, with the real operator and Job controller."""

import asyncio
import json

import pytest

from tests.support import builders, jobs
from tests.support.builders import pod
from tests.support.cluster import eventually, slices_of
from vgpu_api.client import paths
from vgpu_cli.repair import cordons

NODE = f"{paths.VGPUNODES}/n"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
OWNER = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "r", "controller": True}


@pytest.fixture
async def gpus(cluster):
    return await cluster.add_node("n", 10_000, 10_000, 10_000)


async def cordoned(cluster):
    return (await cluster.get(NODE))["spec"].get("cordonedGPUs", [])


async def run_on(cluster, gpu, name, *, owned=True, **more):
    body = pod(name, memory=1000, **more)
    body["spec"]["schedulerName"] = "nobody"
    body["metadata"]["ownerReferences"] = [OWNER] if owned else []
    await cluster.submit(body)
    await cluster.bind(name, "n", {"main": [{"gpu": gpu, "memoryMiB": 1000}]})
    await cluster.set_phase(name, "Running")


async def terminating(cluster):
    pods = await cluster.pods()
    return {each["metadata"]["name"] for each in pods if "deletionTimestamp" in each["metadata"]}


async def as_if_the_operator_knew(cluster):
    await cluster.set_status("n", usage={"cordoned": "0"})


async def test_a_cordon_is_stored_by_uuid_and_lifted_by_either_name(cluster, gpus):
    said = []
    await cluster.kube.patch(NODE, {"spec": {"cordonedGPUs": ["2", "replaced"]}})
    await asyncio.gather(
        cordons.cordon(cluster.kube, "n", ["0"], said.append),
        cordons.cordon(cluster.kube, "n", [gpus[1].upper()], said.append),
    )
    assert set(await cordoned(cluster)) == {gpus[0], gpus[1], "2", "replaced"}

    await cordons.uncordon(cluster.kube, "n", ["0", gpus[2]], said.append)
    await cordons.uncordon(cluster.kube, "n", ["replaced"], said.append)
    assert await cordoned(cluster) == [gpus[1]]
    assert said[-1] == "replaced of n uncordoned; it named no GPU"

    code, output = await cluster.vgpu("cordon", "node/n", "0,7")
    assert (code, output) == (1, "error: n has no GPU 7; see vgpu status n\n")
    assert await cordoned(cluster) == [gpus[1]]
    assert (await cluster.vgpu("uncordon", "vgpunode.vgpu.io/n"))[0] == 0
    assert await cordoned(cluster) == []


async def test_a_drained_job_moves_to_another_gpu_and_loses_no_retry(cluster, gpus):
    await cluster.start_operator()
    work = jobs.Jobs(cluster)
    async with jobs.controller(cluster.plane):
        first = await work.start("train", pod("", memory=8000))
        [gpu] = (each["gpu"] for each in slices_of(first)["main"])
        await run_on(cluster, next(each for each in gpus if each != gpu), "bystander")
        drain = asyncio.create_task(cluster.vgpu("drain", "n", gpu))
        assert await eventually(lambda: terminating(cluster)) == {first["metadata"]["name"]}
        assert not drain.done()
        await work.finish(first, 143)
        code, output = await drain
        assert (code, output.splitlines()[-1].split()[-1]) == (0, "drained")
        [successor] = await work.active("train")
        assert slices_of(successor)["main"][0]["gpu"] != gpu
        await work.finish(successor, 0)
        assert await work.outcome("train") == ("Complete", 0)
        await work.clear()

    await cluster.kube.patch(NODE, {"spec": {"cordonedGPUs": [gpu, "typo"]}})
    shown = f"{gpus.index(gpu)},typo (no such GPU)"
    await cluster.vgpunode_when("n", lambda status: status["usage"].get("cordoned") == shown)
    findings = json.loads((await cluster.vgpu("doctor", "-o", "json"))[1])["findings"]
    assert [each["nodes"] for each in findings if "names no GPU" in each["message"]] == [["n"]]
    await cluster.kube.patch(NODE, {"spec": {"cordonedGPUs": None}})
    await cluster.vgpunode_when("n", lambda status: "cordoned" not in status["usage"])


async def test_a_drain_evicts_nobody_while_something_would_be_lost_for_good(cluster, gpus):
    await as_if_the_operator_knew(cluster)
    scratch = {"volumes": [{"name": "scratch", "emptyDir": {}}]}
    shm = {"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}
    await run_on(cluster, gpus[0], "bare", owned=False)
    await run_on(cluster, gpus[0], "scratch", spec=scratch)
    await run_on(cluster, gpus[0], "shm", spec=shm)
    await run_on(cluster, gpus[1], "elsewhere", owned=False)
    flags = "--force", "--delete-emptydir-data"

    code, output = await cluster.vgpu("drain", "n", "0", "--dry-run", *flags)
    assert (code, output.count("evicting pod"), await cordoned(cluster)) == (0, 3, [])
    code, output = await cluster.vgpu("drain", "n", "0")
    assert code == 1
    assert output.splitlines()[2:] == [
        "  default/bare has no controller to replace it; use --force to evict it",
        "  default/scratch would lose its emptyDir scratch; use --delete-emptydir-data",
    ]
    assert await terminating(cluster) == set()

    drain = asyncio.create_task(cluster.vgpu("drain", "n", "0", *flags))
    for name in ("bare", "scratch", "shm"):
        await cluster.pod_when(name, lambda pod: "deletionTimestamp" in pod["metadata"])
        await cluster.delete_pod(name)
    assert (await drain)[0] == 0
    assert await terminating(cluster) == set()


async def test_a_drain_keeps_to_a_disruption_budget_and_names_who_is_left(cluster, gpus):
    await as_if_the_operator_knew(cluster)
    await run_on(cluster, gpus[0], "guarded", labels={"app": "a"})
    budget = {"selector": {"matchLabels": {"app": "a"}}, "maxUnavailable": 0}
    await cluster.create(BUDGETS, {"metadata": {"name": "b"}, "spec": budget})
    code, output = await cluster.vgpu("drain", "n", "0", "--dry-run")
    assert "cannot evict pod default/guarded yet" in output
    code, output = await cluster.vgpu("drain", "n", "0", "--timeout", "1s")
    assert code == 1
    assert "still there: default/guarded. The GPUs stay cordoned" in output
    assert (await terminating(cluster), await cordoned(cluster)) == (set(), [gpus[0]])


async def test_a_node_without_gpus_cannot_be_drained(cluster):
    await cluster.kube.post(paths.VGPUNODES, builders.vgpunode("n", []))
    code, output = await cluster.vgpu("drain", "n")
    assert (code, "n lists no GPU" in output) == (1, True)
