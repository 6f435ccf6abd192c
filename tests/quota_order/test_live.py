"""Gangs under a ResourceQuota, with the real API server and its controllers.

The tests play the kubelet's part. VGPU_TEST_GANG_RUNS_S=150 has the first gang run for so long
that the other's controller has reached its longest back-off.
"""

import asyncio
import os

import pytest

from tests.sharing.builders import member
from tests.support import builders
from tests.support import jobs as support
from tests.support.cluster import eventually
from tests.support.webhook import dry_run
from vgpu_api import names
from vgpu_api.client import paths

RUNS_S = int(os.environ.get("VGPU_TEST_GANG_RUNS_S", "0"))
QUOTAS = "/api/v1/namespaces/default/resourcequotas"
REPLICA_SETS = "/apis/apps/v1/namespaces/default/replicasets"
GPUS = "requests.vgpu.io/gpu"
FAILS_ON_DISRUPTION = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]}


class Namespace:
    """The default namespace, with a quota and gangs."""

    def __init__(self, cluster):
        self.cluster, self.jobs = cluster, support.Jobs(cluster)

    async def limit(self, hard, **spec):
        body = {"metadata": {"name": "q"}, "spec": {"hard": hard, **spec}}
        await self.cluster.kube.apply(
            f"{QUOTAS}/q", {"apiVersion": "v1", "kind": "ResourceQuota"} | body, "test"
        )

        async def counted():
            status = (await self.quota())["status"]
            return status.get("hard") == hard and status.get("used", {}).keys() == hard.keys()

        await eventually(counted)

    async def quota(self):
        return await self.cluster.get(f"{QUOTAS}/q")

    async def job(self, name, size, *, at_once=None, template=None, **spec):
        template = template or member("", gang=name, size=size, gpu=1, cpu=1)
        template["metadata"]["labels"]["app"] = name
        indexed = {"completionMode": "Indexed", "completions": size}
        await self.jobs.create(name, template, parallelism=at_once or size, **indexed, **spec)

    async def split(self, size, part, *gangs, **spec):
        """Each Job gets only a part of its pods, as by bad luck, until `ask_for_all`."""
        for name in gangs:
            await self.job(name, size, at_once=part, **spec)
            await self.has(name, part)

    async def ask_for_all(self, size, *gangs):
        for name in gangs:
            await self.cluster.kube.patch(f"{support.JOBS}/{name}", {"spec": {"parallelism": size}})

    async def pods(self, name):
        selector = {"labelSelector": f"app={name}", "fieldSelector": "status.phase!=Succeeded"}
        return await self.cluster.kube.list(paths.pods("default"), dict, selector)

    async def has(self, name, count, *, bound=False):
        async def check():
            pods = [pod for pod in await self.pods(name) if "nodeName" in pod["spec"] or not bound]
            return len(pods) == count and pods

        return await eventually(check)

    async def run_in_turn(self, size, *gangs):
        """Finishes whichever gang is bound next. Returns their order."""

        async def next_bound():
            for name in gangs:
                if sum("nodeName" in pod["spec"] for pod in await self.pods(name)) == size:
                    return name
            return None

        order = []
        for _ in gangs:
            order.append(name := await eventually(next_bound))
            await asyncio.sleep(RUNS_S if len(order) == 1 else 0)
            for pod in await self.pods(name):
                await self.jobs.finish(pod, 0)
            assert await self.jobs.outcome(name) == ("Complete", 0)
        return order

    async def is_unmarked(self):
        return names.QUOTA_ORDER not in (await self.quota())["metadata"].get("annotations", {})


@pytest.fixture(scope="module")
async def controllers(plane):
    async with support.controller(plane, "resourcequota", "replicaset"):
        yield


@pytest.fixture
async def team(cluster, controllers):
    await cluster.add_node("n", *[1000] * 8)
    yield Namespace(cluster)
    await cluster.kube.request("DELETE", REPLICA_SETS, {"propagationPolicy": "Background"})
    await support.Jobs(cluster).clear()
    await cluster.kube.request("DELETE", QUOTAS)


async def test_jobs_that_split_a_quota_while_the_operator_is_down_run_in_turn(team, cluster):
    await team.limit({GPUS: "6"})
    await team.split(4, 3, "a", "b", podFailurePolicy={"rules": [FAILS_ON_DISRUPTION]})
    await team.ask_for_all(4, "a", "b")
    await cluster.start_operator()  # Without its webhook, too.
    await team.run_in_turn(4, "a", "b")
    await eventually(team.is_unmarked)


async def test_a_job_that_lost_every_pod_is_woken_when_the_other_ends(start_webhook, team, cluster):
    operator = await start_webhook()
    await team.split(4, 2, "a", "b")
    await team.limit({"limits.cpu": "4"}, scopes=["NotTerminating"])
    await team.ask_for_all(4, "a", "b")
    assert await team.run_in_turn(4, "a", "b") == ["a", "b"]
    assert await operator.metric("vgpu_evictions_total", rule="quota-order") >= 2
    if RUNS_S:  # Otherwise its own retry may come first.
        assert names.WOKEN in (await cluster.get(f"{support.JOBS}/b"))["metadata"]["annotations"]


async def test_a_standby_refuses_for_the_leader_and_takes_over(start_webhook, team, cluster):
    leader = await cluster.start_operator()
    await leader.logs("leading as")
    await start_webhook()
    for name in "ab":
        template = member(name, gang=name, size=4, gpu=1)
        spec = {"replicas": 3, "selector": {"matchLabels": {"app": name}}, "template": template}
        await cluster.create(REPLICA_SETS, {"metadata": {"name": name}, "spec": spec})
        await team.has(name, 3)
    await team.limit({"pods": "6"})
    for name in "ab":
        await cluster.kube.patch(f"{REPLICA_SETS}/{name}", {"spec": {"replicas": 4}})
    await team.has("a", 4, bound=True)
    [kept] = await team.has("b", 1)
    await cluster.waiting(kept["metadata"]["name"], "Too little is left of pods of ResourceQuota q")
    again = member("again", gang="b", size=4, gpu=1)
    assert isinstance(await dry_run(cluster, again), dict)
    again["metadata"]["ownerReferences"] = kept["metadata"]["ownerReferences"]

    async def is_refused():
        return "gang default/b are created only once they all fit" in await dry_run(cluster, again)

    await eventually(is_refused)

    await leader.stop()
    await cluster.kube.patch(f"{REPLICA_SETS}/a", {"spec": {"replicas": 0}})
    for pod in await team.pods("a"):
        await cluster.delete_pod(pod["metadata"]["name"])
    await team.has("b", 4, bound=True)
    await eventually(team.is_unmarked)


async def test_an_adopted_gang_that_can_never_fit_says_so_and_lets_another_run(
    start_webhook, team, cluster
):
    def volcanos(name, size):
        main = {"name": "main", "image": "app", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
        annotations = {
            "scheduling.k8s.io/group-name": name,
            "scheduling.volcano.sh/group-min-member": str(size),
        }
        return builders.pod("", main, annotations=annotations, spec={"schedulerName": "volcano"})

    await start_webhook(values=["adopt=everywhere"])
    await team.limit({"requests.nvidia.com/gpu": "6"})
    await team.job("huge", 8, template=volcanos("huge", 8))
    words = "requests.nvidia.com/gpu of ResourceQuota q allows 6, and the gang needs 8"
    oldest = min(pod["metadata"]["name"] for pod in await eventually(lambda: team.pods("huge")))
    await cluster.waiting(oldest, words)
    assert words in (await cluster.vgpu("explain", oldest))[1].replace("\n", " ")
    await team.job("fits", 6, template=volcanos("fits", 6))
    await team.run_in_turn(6, "fits")
    assert not (await team.jobs.status("huge")).get("failed")
