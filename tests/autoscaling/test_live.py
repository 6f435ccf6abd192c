"""What the real operator writes for an autoscaler, on a real API server and under its own role."""

import pytest
import yaml

from tests.autoscaling import kinds
from tests.autoscaling.cloud import HOSTNAME, requirements_of
from tests.autoscaling.kinds import A100, GIB
from tests.autoscaling.stage import STAND_INS
from tests.manifests.test_policies import kubeconfig_of, refusal
from tests.sharing.builders import apart, member
from tests.support import builders, chart
from tests.support.cluster import eventually
from vgpu_api import autoscaling, names
from vgpu_api.autoscaling import Autoscaler
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.client.kubeconfig import Target

KEEPS = Autoscaler.CLUSTER_AUTOSCALER.keeping_annotation
VALUE = kinds.as_json(kinds.ALL)
_RIGHTS = ("ServiceAccount", "Role", "ClusterRole")


@pytest.fixture
async def operators_kubeconfig(cluster):
    """The chart's namespaces and rights, and its policy on the operator's changes to nodes."""
    objects = list(
        filter(None, yaml.safe_load_all(await chart.render(f"--set-json=autoscaling={VALUE}")))
    )
    namespaces = [each for each in objects if each["kind"] == "Namespace"]
    rest = [
        each
        for each in objects
        if each["kind"].startswith(_RIGHTS) or each["metadata"]["name"] == "vgpu-autoscaling"
    ]
    cluster.plane.kubectl("apply", "-f-", stdin=yaml.safe_dump_all(namespaces + rest))
    yield kubeconfig_of(cluster, "vgpu-operator")
    cluster.processes.kill_all()
    cluster.plane.kubectl("delete", "-f-", "--wait=false", stdin=yaml.safe_dump_all(rest))
    await cluster.kube.request(
        "DELETE", f"/apis/coordination.k8s.io/v1/namespaces/{chart.NAMESPACE}/leases"
    )


def scheduled(pod):
    conditions = pod["status"].get("conditions", ())
    return next((each["reason"] for each in conditions if each["type"] == "PodScheduled"), "")


async def reason_of(cluster, name):
    return scheduled(await cluster.pod_when(name, scheduled))


async def test_a_pod_is_unschedulable_only_where_another_node_could_help(cluster):
    queue = {"apiVersion": names.API_VERSION, "kind": "VGPUQueue", "metadata": {"name": "none"}}
    await cluster.create(
        paths.VGPUQUEUES, queue | {"spec": {"limit": "0", "namespaces": ["default"]}}
    )
    await cluster.start_operator()
    await cluster.submit(
        member("limited", queue="none", gpu=1),
        member("lost", queue="typo", gpu=1),
        member("alone", gang="g", size=2, gpu=1),
        member("large", gpu=2),
    )
    expected = {"limited": "NoCapacity", "lost": "QueueMissing", "alone": "GangIncomplete"}
    expected["large"] = "Unschedulable"
    assert {name: await reason_of(cluster, name) for name in expected} == expected

    await cluster.kube.patch(f"{paths.VGPUQUEUES}/none", {"spec": {"limit": "1"}})
    await cluster.pod_when("limited", lambda pod: scheduled(pod) == "Unschedulable")
    await cluster.add_node("n", 1000, 1000, 1000)
    await cluster.bound("limited")
    await cluster.submit(member("over", queue="none", gpu=1))
    assert await reason_of(cluster, "over") == "OverLimit"
    assert not await cluster.kube.list(STAND_INS, dict)


async def test_a_stand_in_asks_and_the_node_is_marked_from_its_start_to_its_end(
    cluster, operators_kubeconfig
):
    async def stand_ins(test):
        async def check():
            found = await cluster.kube.list(STAND_INS, dict)
            return test(found) and all(map(scheduled, found)) and [found]

        return (await eventually(check))[0]

    async def node_when(test):
        async def check():
            node = await cluster.get(f"{paths.NODES}/n")
            keys = {each["key"] for each in node["spec"].get("taints", ())}
            return test(keys, node["metadata"].get("annotations", {})) and node

        return await eventually(check)

    flag = f"--autoscaling={VALUE}"
    operator = await cluster.start_operator(flag, kubeconfig=operators_kubeconfig)
    await cluster.submit(builders.pod("a", memory=50 * GIB, spec=apart("app", "other")))
    [stand_in] = await stand_ins(len)
    assert (scheduled(stand_in), await reason_of(cluster, "a")) == ("Unschedulable", "NoCapacity")
    assert stand_in["metadata"]["annotations"][autoscaling.STAND_IN_FOR] == "default/a"
    assert A100.name in await cluster.event("a", "NodeRequested")

    await cluster.add_node("n", labels={autoscaling.TEMPLATE: A100.name})
    await node_when(lambda taints, _: taints == {autoscaling.STARTING.key})
    await cluster.submit(*(builders.pod(name, memory=50 * GIB) for name in "bc"))
    await stand_ins(lambda found: len(found) == 3)
    vgpunode = builders.vgpunode("n", A100.cards("n"))
    await cluster.create(paths.VGPUNODES, vgpunode)
    await cluster.set_status("n", **vgpunode["status"])
    offered = {"status": {"allocatable": A100.template.capacity}}
    await cluster.kube.patch(f"{paths.NODES}/n/status", offered)
    await cluster.bound("a")
    [stand_in] = await cluster.kube.list(STAND_INS, dict)  # The others went before any bind.
    assert requirements_of(stand_in)[HOSTNAME, "NotIn"] == ["n"]
    await node_when(lambda taints, notes: not taints and notes.get(KEEPS) == "true")

    for name in "cba":
        await cluster.delete_pod(name)
    await stand_ins(lambda found: not found)
    await node_when(lambda taints, notes: (taints, notes) == ({autoscaling.SPARE.key}, {}))
    assert "cannot tell" not in operator.log

    async with Kube.connect(Target(str(operators_kubeconfig))) as kube:
        for patch in (
            {"metadata": {"labels": {"team": "x"}}},
            {"spec": {"unschedulable": True}},
            {"spec": {"taints": [{"key": autoscaling.SPARE.key, "effect": "NoExecute"}]}},
        ):
            assert "the operator may" in await refusal(kube.patch(f"{paths.NODES}/n", patch))
        assert "forbidden" in await refusal(kube.post(paths.pods("default"), builders.pod("p")))
