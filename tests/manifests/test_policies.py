"""The shipped RBAC and admission policies, on the real API server."""

import pytest
import yaml

from tests.support import chart
from tests.support.builders import container, pod
from tests.support.cluster import eventually
from vgpu_api import paths
from vgpu_api.kube import Kube, KubeError
from vgpu_api.kubeconfig import Target

POLICIES = ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding")
PINNED = "main.env.vgpu.io/NVIDIA_VISIBLE_DEVICES"
ROLES = ("Namespace", "ServiceAccount", "ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding")


async def refusal(call):
    try:
        await call
    except KubeError as error:
        return str(error)
    return ""


def preset(cluster):
    return refusal(
        cluster.create(
            f"{paths.pods('default')}?dryRun=All", pod("x", gpu=1, spec={"nodeName": "n"})
        )
    )


@pytest.fixture(autouse=True)
async def policies(cluster):
    cluster.plane.kubectl(
        "apply", "-f-", stdin=yaml.dump_all(chart.plain_objects(*ROLES, *POLICIES))
    )
    assert "bypasses the scheduler" in await eventually(lambda: preset(cluster))
    yield
    cluster.plane.kubectl("delete", "-f-", stdin=yaml.dump_all(chart.plain_objects(*POLICIES)))

    async def lifted():
        return not await preset(cluster)

    await eventually(lifted)


def kubeconfig_of(cluster, account, *flags, namespace=chart.NAMESPACE):
    token = cluster.plane.kubectl("create", "token", account, "-n", namespace, *flags).strip()
    return cluster.plane.write_kubeconfig(
        cluster.folder / account, token=token, namespace=namespace
    )


async def test_the_operator_works_under_its_role_and_its_annotation_is_final(cluster):
    await cluster.add_node("n", 1000)
    operator = await cluster.start_operator(kubeconfig=kubeconfig_of(cluster, "vgpu-operator"))
    pinned = pod("p", container(gpu=1) | {"envFrom": [{"secretRef": {"name": "s"}}]})
    await cluster.submit(pinned, pod("large", gpu=2), pod("plain", spec={"nodeName": "n"}))
    assert PINNED in (await cluster.bound("p"))["metadata"]["annotations"]
    await cluster.event("large", "FailedScheduling")
    await cluster.waiting("large")
    await cluster.vgpunode_when("n", lambda status: "usage" in status)
    assert "forbidden" not in operator.log

    for path, metadata, words in (
        ("p", {"annotations": {"vgpu.io/slices": None}}, "is the operator's"),
        ("p/status", {"annotations": {"vgpu.io/slices": "{}"}}, "is the operator's"),
        ("plain", {"annotations": {"vgpu.io/slices": "{}"}}, "is the operator's"),
        ("p", {"annotations": {PINNED: "all"}}, "is the operator's"),
        ("p/status", {"annotations": {PINNED: None}}, "is the operator's"),
        ("large", {"annotations": {PINNED: "all"}}, "is the operator's"),
        ("large", {"annotations": {"vgpu.io/hold": "{}"}}, "is the operator's"),
        ("p", {"labels": {"vgpu.io/queue": "rich"}}, "cannot change"),
        ("p", {"labels": {"vgpu.io/gang": "other"}}, "cannot change"),
        ("p", {"annotations": {"vgpu.io/preload": "false"}}, "cannot change"),
    ):
        assert words in await refusal(
            cluster.kube.patch(paths.pod("default", path), {"metadata": metadata})
        )
    own = {"labels": {"team": "a"}, "annotations": {"team": "a"}}
    await cluster.kube.patch(paths.pod("default", "p"), {"metadata": own})
    waiting = {"metadata": {"annotations": {"vgpu.io/preload": "false"}}}
    await cluster.kube.patch(paths.pod("default", "large"), waiting)


async def test_another_scheduler_cannot_assign_slices(cluster):
    kubectl = cluster.plane.kubectl
    kubectl("create", "serviceaccount", "rival")
    kubectl(
        "create",
        "rolebinding",
        "rival",
        "--clusterrole=system:kube-scheduler",
        "--serviceaccount=default:rival",
    )
    await cluster.submit(pod("p", gpu=1))
    path = f"{paths.pod('default', 'p')}/binding"
    async with Kube.connect(
        Target(str(kubeconfig_of(cluster, "rival", namespace="default")))
    ) as rival:
        for key in "vgpu.io/slices", PINNED:
            binding = {
                "metadata": {"name": "p", "annotations": {key: "{}"}},
                "target": {"name": "n"},
            }
            assert "only the operator" in await refusal(rival.post(path, binding))
        await rival.post(path, {"metadata": {"name": "p"}, "target": {"name": "n"}})


async def test_an_agent_writes_only_its_own_node(cluster):
    for name in "n", "other":
        await cluster.add_node(name, 1000)
    own = pod("agent", spec={"nodeName": "n", "serviceAccountName": "vgpu-agent"})
    own["metadata"]["namespace"] = chart.NAMESPACE
    await cluster.submit(own)
    kubeconfig = kubeconfig_of(
        cluster, "vgpu-agent", "--bound-object-kind=Pod", "--bound-object-name=agent"
    )
    async with Kube.connect(Target(str(kubeconfig))) as agent:
        for path, status in (
            (paths.NODES, {"capacity": {"vgpu.io/cores": "1"}}),
            (paths.VGPUNODES, {"gpus": []}),
        ):
            await agent.patch(f"{path}/n/status", {"status": status})
            assert "only its own" in await refusal(
                agent.patch(f"{path}/other/status", {"status": status})
            )
        relabel = {"metadata": {"labels": {"trusted": "yes"}}}
        assert "may not change" in await refusal(agent.patch(f"{paths.NODES}/n/status", relabel))
        cordon = {"spec": {"cordonedGPUs": ["GPU-a"]}}
        assert "may not change" in await refusal(agent.patch(f"{paths.VGPUNODES}/n", cordon))


async def test_the_operator_can_hold_and_evict_under_its_role(cluster):
    await cluster.add_node("n", 1000)
    queue = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUQueue", "metadata": {"name": "q"}}
    await cluster.create(paths.VGPUQUEUES, queue | {"spec": {"guaranteed": 1}})
    operator = await cluster.start_operator(kubeconfig=kubeconfig_of(cluster, "vgpu-operator"))
    await cluster.submit(pod("borrower", gpu=1))
    await cluster.bound("borrower")
    await cluster.submit(pod("owner", gpu=1, labels={"vgpu.io/queue": "q"}))
    await cluster.event("borrower", "Preempted")
    await cluster.delete_pod("borrower")
    await cluster.bound("owner")
    assert "forbidden" not in operator.log
