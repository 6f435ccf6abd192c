"""The shipped RBAC and admission policies, on the real API server."""

from unittest import mock

import pytest
import yaml

from tests.support import chart, jobs
from tests.support.builders import container, pod
from tests.support.cluster import Cluster, eventually
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.client.kubeconfig import Target
from vgpu_operator.actions import evicting, job_tracking
from vgpu_operator.writing.writer import Writer

POLICIES = ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding")
PINNED = "main.env.vgpu.io/NVIDIA_VISIBLE_DEVICES"
RECORD = "vgpu.io/resize-record"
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


async def test_a_tenant_may_ask_for_a_resize_and_only_the_operator_grants_it(cluster):
    kubectl = cluster.plane.kubectl
    kubectl("create", "serviceaccount", "tenant")
    kubectl("create", "role", "tenant", "--verb=get,patch", "--resource=pods,pods/status")
    kubectl("create", "rolebinding", "tenant", "--role=tenant", "--serviceaccount=default:tenant")
    await cluster.add_node("n", 4096, status={"resizes": []})
    operator = await cluster.start_operator(kubeconfig=kubeconfig_of(cluster, "vgpu-operator"))
    await cluster.submit(pod("p", memory=1024))
    await cluster.bound("p")
    kubeconfig, path = (
        kubeconfig_of(cluster, "tenant", namespace="default"),
        paths.pod("default", "p"),
    )
    async with Kube.connect(Target(str(kubeconfig))) as tenant:
        await tenant.patch(path, {"metadata": {"annotations": {"vgpu.io/resize": "main=2Gi"}}})
        granted = (await cluster.resize_answer("p", "InProgress"))["metadata"]["annotations"]
        larger = {"vgpu.io/slices": granted["vgpu.io/slices"].replace(":2048,", ":4096,")}
        later = {RECORD: granted[RECORD].replace('"revision":1', '"revision":2')}
        for annotations in larger, later, larger | later, {RECORD: None}:
            for target in path, f"{path}/status":
                write = tenant.patch(target, {"metadata": {"annotations": annotations}})
                assert "is the operator's" in await refusal(write)
        report = tenant.patch(f"{paths.VGPUNODES}/n/status", {"status": {"resizes": []}})
        assert "forbidden" in await refusal(report)
    assert "forbidden" not in operator.log


async def test_a_pod_whose_slices_the_webhook_missed_is_not_left_to_kube_scheduler(cluster):
    path, plain = f"{paths.pods('default')}?dryRun=All", {"schedulerName": "default-scheduler"}
    missed = pod("x", memory=1000, spec=plain)
    assert "kube-scheduler cannot place slices" in await refusal(cluster.create(path, missed))
    assert not await refusal(cluster.create(path, pod("x", gpu=0, spec=plain)))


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
        for key in "vgpu.io/slices", RECORD, PINNED:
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
        reporter = Cluster(cluster.plane, agent, cluster.folder / "reporter")
        for _ in "create", "update":
            await reporter.report_activity("n", {"uid": _})
        assert "only its own" in await refusal(reporter.report_activity("other"))
        relabel = {"metadata": {"labels": {"trusted": "yes"}}}
        assert "may not change" in await refusal(agent.patch(f"{paths.NODES}/n/status", relabel))
        others = {"example.com/zero": "0", "example.com/offered": "1"}
        await cluster.kube.patch(f"{paths.NODES}/n/status", {"status": {"capacity": others}})
        for change in {"example.com/offered": None}, {"example.com/zero": "1"}, {"cpu": "1"}:
            patch = agent.patch(f"{paths.NODES}/n/status", {"status": {"capacity": change}})
            assert "only its own resources" in await refusal(patch)
        removal = {"status": {"capacity": {"example.com/zero": None}}}
        await agent.patch(f"{paths.NODES}/n/status", removal)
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


async def test_the_operator_may_change_only_its_own_keys_and_a_jobs_finalizer(cluster):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "controller": True}
    template = pod("", spec={"restartPolicy": "Never"})
    rule = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [143]}}
    spec = {"template": template, "podFailurePolicy": {"rules": [rule]}}
    job = await cluster.create(jobs.JOBS, {"metadata": {"name": "j"}, "spec": spec})
    selected = job["spec"]["selector"]["matchLabels"]
    body = pod("p", labels=selected | {"team": "a"}, spec={"nodeName": "n"})
    body["metadata"] |= {
        "ownerReferences": [owner | {"uid": job["metadata"]["uid"]}],
        "finalizers": ["example.com/theirs", jobs.FINALIZER],
    }
    created, _ = await cluster.submit(body, pod("lone"))
    subject = jobs.subject(created)
    try:
        async with Kube.connect(Target(str(kubeconfig_of(cluster, "vgpu-operator")))) as operator:
            for path, metadata, words in (
                ("p", {"labels": {"vgpu.io/untracked": "x"}}, "cannot patch"),
                ("p/status", {"annotations": {"team": "b"}}, "only annotations under"),
                ("p/status", {"labels": {"team": "b"}}, "only the label"),
                ("p/status", {"labels": dict.fromkeys(selected)}, "only the label"),
                ("p/status", {"finalizers": [jobs.FINALIZER]}, "only the finalizer"),
                ("lone/status", {"finalizers": [jobs.FINALIZER]}, "only the finalizer"),
            ):
                write = operator.patch(paths.pod("default", path), {"metadata": metadata})
                assert words in await refusal(write)
            await evicting.prepare(operator, subject)
            await job_tracking.track_again(Writer(operator, mock.AsyncMock()), subject)
            assert jobs.is_tracked(await cluster.pod("p"))
            assert await evicting.evict(operator, subject)
        metadata = (await cluster.pod("p"))["metadata"]
        assert metadata["finalizers"] == ["example.com/theirs"]
        assert metadata["labels"].keys() == {"team", "vgpu.io/untracked"}
    finally:
        await cluster.kube.patch(paths.pod("default", "p"), {"metadata": {"finalizers": None}})
        await jobs.Jobs(cluster).clear()


async def test_the_operator_may_only_annotate_a_quota_or_a_controller(cluster):
    template = pod("", labels={"app": "x"}, spec={"restartPolicy": "Always"})
    replicated = {"selector": {"matchLabels": {"app": "x"}}, "template": template}
    specs = {
        "/api/v1/namespaces/default/resourcequotas": {"hard": {"pods": "9"}},
        jobs.JOBS: {"template": pod("", spec={"restartPolicy": "Never"})},
        "/apis/apps/v1/namespaces/default/replicasets": replicated,
        "/apis/apps/v1/namespaces/default/statefulsets": replicated,
    }
    own = {"vgpu.io/quota-order": "[]", "vgpu.io/woken": "1"}
    async with Kube.connect(Target(str(kubeconfig_of(cluster, "vgpu-operator")))) as operator:
        for path, spec in specs.items():
            await cluster.create(path, {"metadata": {"name": "x"}, "spec": spec})
            try:
                await operator.patch(f"{path}/x/status", {"metadata": {"annotations": own}})
                stored = await cluster.get(f"{path}/x")
                assert own.items() <= stored["metadata"]["annotations"].items()
                for change in (
                    {"metadata": {"annotations": {"team": "b"}}},
                    {"status": {"used": {"pods": "1"}, "active": 1, "replicas": 1}},
                ):
                    write = operator.patch(f"{path}/x/status", change)
                    assert "only the annotations" in await refusal(write)
            finally:
                await cluster.kube.request("DELETE", path, {"propagationPolicy": "Background"})
