"""Pools, with the real operator, agent and API server."""

import re

import yaml

from tests.conftest import REPO
from tests.sharing.test_pools import whole
from tests.support.cluster import eventually
from tests.support.gpu_node import GpuNode
from vgpu_api.client import paths

QUEUE = f"{paths.VGPUQUEUES}/team-a"


async def test_the_documented_example_takes_back_four_h100s(cluster, team):
    page = (REPO / "docs/pools.md").read_text()
    example = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    cluster.plane.kubectl("apply", "-f", "-", stdin=example)
    # A namespace cannot be deleted here, so the team gets the tests' own too.
    namespaces = [*list(yaml.safe_load_all(example))[-1]["spec"]["namespaces"], "default"]
    await cluster.kube.patch(QUEUE, {"spec": {"namespaces": namespaces}})
    node = GpuNode(cluster)
    try:
        await node.start_as_if_real(*["H100-80GB"] * 5)
        await cluster.kube.patch(f"{paths.NODES}/n", {"metadata": {"labels": {"gpu": "h100"}}})
        await node.status_when(lambda status: status.get("pool") == "h100")
        await cluster.add_node("t4s", *[1000] * 10, status={"pool": "t4"})
        await reclaim(cluster, team, page)
    finally:
        await node.stop()


async def reclaim(cluster, team, page):
    operator = await cluster.start_operator()
    await team.submit(*(whole(f"borrower-{n}", None, "h100") for n in range(5)))
    assert all(pod["spec"].get("nodeName") == "n" for pod in await cluster.settled())
    team.play_kubelet()
    await team.submit(whole("any", "team-a"))
    assert (await cluster.bound("any"))["spec"]["nodeName"] == "t4s"
    await team.submit(*(whole(f"own-{n}", "team-a", "h100") for n in range(4)))
    for number in range(4):
        await cluster.bound(f"own-{number}")
    await team.submit(whole("fifth", "team-a", "h100"))
    await cluster.waiting("fifth", "OverGuarantee")
    assert sum("borrower" in pod["metadata"]["name"] for pod in await cluster.pods()) == 1

    def without_age(table):
        return [re.sub(r" \d+[sm]\w* ", " ", line).split() for line in table.splitlines()]

    shown = without_age(re.search(r"vgpuqueues\n(.*?)```", page, re.DOTALL)[1])
    await eventually(
        lambda: without_age(cluster.plane.kubectl("get", "vgpuqueues")) == shown, every_s=0.5
    )
    await operator.reports("vgpu_queue_pool_used_gpus", 4, queue="team-a", pool="h100")
    assert re.search(r"in pool h100 +4 +4 +6\n", (await cluster.vgpu("status"))[1])
    assert re.search(r"t4s +outside pool h100", (await cluster.vgpu("explain", "fifth"))[1])

    async def has_no_pools():
        return not (await cluster.get(QUEUE))["status"].keys() & {"pools", "poolUse"}

    await cluster.kube.patch(QUEUE, {"spec": {"pools": None}})
    await eventually(has_no_pools)
