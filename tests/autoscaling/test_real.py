"""The real autoscalers, from zero nodes. See docs/autoscalers.md."""

import asyncio

import pytest

from tests.autoscaling import programs
from tests.autoscaling import stage as stages
from tests.autoscaling.kinds import A100, GIB, H100, T4
from tests.support import builders, jobs, webhook
from tests.support.cluster import eventually, reason_of
from vgpu_api import autoscaling, names
from vgpu_cli.doctor import autoscalers, nodes

pytestmark = [programs.needed, pytest.mark.timeout(600)]


def ours(name, gib, *, model=None, **fields):
    pod = builders.pod(name, memory=gib * GIB, spec=webhook.PLAIN, **fields)
    pod["metadata"]["annotations"] |= {names.MODELS: model} if model else {}
    return pod


def hami(name, gib, *, model=None, **fields):
    limits = {"nvidia.com/gpu": "1", "nvidia.com/gpumem": str(gib * GIB)}
    container = {"name": "main", "image": "app", "resources": {"limits": limits}}
    pod = builders.pod(name, container, spec=webhook.PLAIN, **fields)
    pod["metadata"]["annotations"] |= {"nvidia.com/use-gputype": model} if model else {}
    return pod


in_both_dialects = pytest.mark.parametrize("pod", [ours, hami])
only_cluster_autoscaler = pytest.mark.parametrize(
    "stage", [programs.ClusterAutoscaler], indirect=True
)


@pytest.fixture(params=[programs.ClusterAutoscaler, programs.Karpenter])
async def stage(cluster, request):
    programs.program_of(request.param.name)
    async with (
        jobs.controller(cluster.plane, "deployment", "replicaset"),
        stages.set_up(cluster, request.param(cluster)) as stage,
    ):
        yield stage


def member(pod, name, gib, size):
    return pod(name, gib, labels={names.GANG: "g"}, annotations={names.GANG_MIN: str(size)})


@in_both_dialects
async def test_one_node_with_a_large_enough_gpu_comes_and_goes_once_it_is_empty(stage, pod):
    await stage.start(groups=[T4, A100])
    stage.agents_may_start.clear()
    await stage.cluster.submit(pod("p", 40))
    await stage.until_nodes(1)
    await asyncio.sleep(stage.autoscaler.quiet_s)
    assert await stage.has_brought() == [A100.name]
    stage.agents_may_start.set()
    await stage.until_bound(1)
    assert await stage.has_brought() == [A100.name]
    await stage.cluster.delete_pod("p")
    await stage.until_nodes(0)


@only_cluster_autoscaler
async def test_left_to_itself_it_brings_four_t4s_for_40_gib(stage):
    await stage.start(groups=[T4, A100], steered=False)
    await stage.cluster.submit(ours("p", 40))
    await stage.until_nodes(1)
    assert await stage.has_brought() == [T4.name]


@in_both_dialects
async def test_no_node_comes_for_a_pod_that_waits_for_its_queue_quota_or_gang(stage, pod):
    await stage.start(groups=[A100])
    cluster = stage.cluster
    await stage.set_queue("team", limit="0.25", namespaces=["default"])
    quota = {"metadata": {"name": "q"}, "spec": {"hard": {"requests.vgpu.io/memory-percent": "70"}}}
    await cluster.create("/api/v1/namespaces/default/resourcequotas", quota)
    limited = pod("limited", 40, labels={names.QUEUE: "team"})
    await cluster.submit(limited, pod("over-quota", 70), member(pod, "alone", 10, size=2))
    for name in "limited", "over-quota", "alone":
        await cluster.waiting(name)
    await asyncio.sleep(stage.autoscaler.quiet_s)
    assert await stage.has_brought() == []

    await stage.set_queue("team", limit="1", namespaces=["default"])
    await stage.until_bound(1)
    assert await stage.has_brought() == [A100.name]


@in_both_dialects
async def test_a_node_comes_for_a_fragmented_pod(stage, pod):
    await stage.start(groups=[A100])
    await stage.cluster.submit(pod("a", 50), pod("b", 50))
    await stage.until_bound(2)
    await stage.cluster.submit(pod("c", 50))
    await stage.cluster.waiting("c", "[Fragmented")
    await stage.until_bound(3)
    assert await stage.has_brought() == [A100.name] * 2


@in_both_dialects
async def test_a_gang_gets_its_nodes_together(stage, pod):
    await stage.start(groups=[T4, A100])
    stage.agents_may_start.clear()
    await stage.cluster.submit(*(member(pod, f"m{n}", 45, size=5) for n in range(5)))
    await stage.until_nodes(3)  # By their sum, two would do.
    stage.agents_may_start.set()
    await stage.until_bound(5)
    assert await stage.has_brought() == [A100.name] * 3


async def test_a_gang_of_whole_gpus_that_needs_one_zone_gets_its_nodes(stage):
    await stage.start(groups=[A100._replace(labels=((programs.ZONE, "a"),))])
    keys = {names.GANG_MIN: "3", names.GANG_TOPOLOGY: programs.ZONE}
    fields = {"labels": {names.GANG: "g"}, "annotations": keys, "spec": webhook.PLAIN}
    await stage.cluster.submit(*(builders.pod(f"m{n}", gpu=1, **fields) for n in range(3)))
    await stage.until_bound(3)
    assert await stage.has_brought() == [A100.name] * 2


@in_both_dialects
async def test_a_model_and_a_pool_are_respected(stage, pod):
    await stage.start()
    pooled = pod("pooled", 4, annotations={names.POOL: "fast"})
    await stage.cluster.submit(pod("modelled", 4, model="A100"), pooled)
    bound = await stage.until_bound(2)
    where = {each["metadata"]["name"]: stage.came[each["spec"]["nodeName"]] for each in bound}
    assert where == {"modelled": A100.name, "pooled": H100.name}
    assert await stage.has_brought() == [A100.name, H100.name]


@in_both_dialects
async def test_a_node_goes_only_once_its_slices_fit_elsewhere(stage, pod):
    await stage.start("--dialects={removeForeignResources: true}", groups=[A100])
    for count, name in enumerate("abc", 1):
        await stage.deploy(pod(name, 50))
        before = await stage.until_bound(count)
    await asyncio.sleep(4 * stage.autoscaler.quiet_s)  # By the totals, one node would hold all.
    assert {p["metadata"]["uid"] for p in await stage.pods()} == {
        p["metadata"]["uid"] for p in before
    }
    assert all(autoscaling.KEPT in node["metadata"]["annotations"] for node in await stage.nodes())

    await stage.remove("a")
    await stage.until_nodes(1)
    await stage.until_bound(2)
    assert await stage.has_brought() == [A100.name] * 2


@only_cluster_autoscaler
async def test_doctor_finds_the_nodes_that_it_takes_for_broken(stage):
    async def counts():
        return (await stage.autoscaler.status())["clusterWide"]["health"]["nodeCounts"][
            "registered"
        ]

    await stage.start(groups=[A100._replace(labels=((programs.CLOUDS_GPU_LABEL, "any"),))])
    await stage.cluster.submit(ours("p", 40))
    [pod] = await stage.until_bound(1)
    await asyncio.sleep(stage.autoscaler.quiet_s)
    assert (reason_of(pod), (await counts())["ready"]) == (None, 0)
    kube, node = stage.cluster.kube, pod["spec"]["nodeName"]
    found = [each async for each in autoscalers.check(kube, nodes.survey(kube))]
    [broken] = [each for each in found if "for broken" in each.message]
    assert broken.nodes == [node]

    stage.cluster.plane.kubectl("label", "node", node, f"{programs.CLOUDS_GPU_LABEL}-")

    async def is_ready():
        return (await counts())["ready"] == 1

    await eventually(is_ready)
