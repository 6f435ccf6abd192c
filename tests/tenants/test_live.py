"""What a tenant gets from the real API server, with its RBAC and its controllers."""

import asyncio
import contextlib
import json
import re
import sys

import pytest
import yaml

from tests.sharing.builders import member
from tests.support import chart, jobs
from tests.support.cluster import eventually, reason_of
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.client.kubeconfig import Target
from vgpu_api.errors import InvalidError
from vgpu_cli.views import explaining, snapshot, verdicts
from vgpu_cli.views.reader import Reader

OURS, THEIRS = "team-a", "team-b"
ROLES = {"viewer": "view", "editor": "edit"}  # Only the first also has the chart's role.
HURRIED = """
import runpy
from vgpu_operator.status import reminders
reminders.REPEAT_AFTER_S = reminders.LOOK_EVERY_S = 1
runpy.run_module("vgpu_cli", run_name="__main__")
"""


@pytest.fixture(scope="module")
async def controllers(plane):
    """Until one of them has run, the roles view and edit are empty."""
    async with jobs.controller(plane, "clusterrole-aggregation", "deployment", "replicaset"):
        yield


@pytest.fixture
async def tenants(cluster, controllers):
    """Returns the kubeconfig of each of two accounts that have rights in our namespace only."""
    values = f"viewers[0].kind=User,viewers[0].name=system:serviceaccount:{OURS}:viewer"
    rendered = filter(None, yaml.safe_load_all(await chart.render(values)))
    made = [each for each in rendered if each["metadata"]["name"].startswith("vgpu-viewer")]
    for account, role in ROLES.items():
        own = {"metadata": {"name": account, "namespace": OURS}}
        made.append(own | {"apiVersion": "v1", "kind": "ServiceAccount"})
        own |= {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding"}
        subject = {"kind": "ServiceAccount", "name": account, "namespace": OURS}
        made.append(own | {"roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [subject]})
    for name, queue in (OURS, "research"), (THEIRS, "serving"):
        metadata = {"name": name, "labels": {"vgpu.io/queue": queue}}
        body = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        await cluster.kube.apply(f"{paths.NAMESPACES}/{name}", body, "test")
    cluster.plane.kubectl("apply", "-f-", stdin=yaml.dump_all(made))
    kubeconfigs = {}
    for account in ROLES:
        path = f"{paths.NAMESPACES}/{OURS}/serviceaccounts/{account}/token"
        token = (await cluster.create(path, {"spec": {}}))["status"]["token"]
        kubeconfigs[account] = cluster.plane.write_kubeconfig(
            cluster.folder / account, token=token, namespace=OURS
        )
        async with Kube.connect(Target(str(kubeconfigs[account]))) as kube:
            await eventually(lambda kube=kube: read(kube, paths.pods(OURS)))
    yield kubeconfigs
    cluster.plane.kubectl("delete", "-f-", stdin=yaml.dump_all(made))
    await clear(cluster)


async def clear(cluster):
    """No garbage collector runs, and only the Job controller can release a Job's pods."""
    cluster.processes.kill_all()
    kinds = "apis/apps/v1 deployments", "apis/apps/v1 replicasets", "apis/batch/v1 jobs"
    kinds += "api/v1 resourcequotas", "api/v1 pods", "api/v1 events"

    async def is_empty():
        left = 0
        for group, plural in map(str.split, kinds):
            for namespace in OURS, THEIRS:
                path = f"/{group}/namespaces/{namespace}/{plural}"
                body = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
                left += len(
                    json.loads(await cluster.kube.request("DELETE", path, body))["items"] or ()
                )
        return not left

    await eventually(is_empty)


async def read(kube, path):
    with contextlib.suppress(KubeError):
        return (await kube.request("GET", path)).decode()


async def all_that_is_readable(kubeconfig):
    """Lists every kind that the server has, in the cluster and in each of three namespaces."""
    async with Kube.connect(Target(str(kubeconfig))) as kube:
        groups = (await kube.get("/apis", dict))["groups"]
        roots = ["/api/v1", *(f"/apis/{g['preferredVersion']['groupVersion']}" for g in groups)]
        lists = [
            f"{root}{place}/{resource['name']}"
            for root in roots
            for resource in (await kube.get(root, dict))["resources"]
            for place in ("", *(f"/namespaces/{each}" for each in (OURS, THEIRS, "default")))
            if "list" in resource["verbs"] and (resource["namespaced"] or not place)
        ]
        return {path: text for path in lists if (text := await read(kube, path))}


def of(namespace, name, **fields):
    manifest = member(name, **fields)
    manifest["metadata"]["namespace"] = namespace
    return manifest


async def pod_when(cluster, namespace, name, test):
    async def check():
        return test(await cluster.get(paths.pod(namespace, name)))

    await eventually(check)


async def run_pods(cluster, team, *manifests):
    await team.submit(*manifests)
    for each in (manifest["metadata"] for manifest in manifests):
        await pod_when(cluster, each["namespace"], each["name"], lambda p: "nodeName" in p["spec"])


async def queue_says(cluster, name, **wanted):
    async def check():
        queue = await cluster.get(f"{paths.VGPUQUEUES}/{name}")
        return wanted.items() <= queue.get("status", {}).items()

    await eventually(check)


async def test_a_tenant_gets_its_reason_and_its_queues_use_and_no_other_tenants_names(
    cluster, team, tenants
):
    await cluster.add_node("one", 1000)
    await cluster.add_node("two", 2000)
    await team.add_queue("research", guaranteed=1, limit=3)
    await team.add_queue("serving", guaranteed=1)
    operator = cluster.program("operator")
    operator.launcher = [sys.executable, "-c", HURRIED]
    await operator.start()
    one, two = ({"nodeSelector": {"kubernetes.io/hostname": name}} for name in ("one", "two"))
    shared = {"queue": "shared", "gpu": 1}
    await team.add_queue("shared", namespaces=[OURS, THEIRS])
    await run_pods(
        cluster,
        team,
        of(THEIRS, "secret-victim", spec=one, **shared),
        of(OURS, "victim", spec=two, **shared),
    )
    await team.submit(
        of(OURS, "taker", gpu=1, spec=one), of(THEIRS, "secret-taker", gpu=1, spec=two)
    )
    reason = "It evicts 1 pod outside its namespace. [WaitingForVictims, Planned]"
    await pod_when(cluster, OURS, "taker", lambda pod: reason in (reason_of(pod) or ""))
    evicted = await cluster.event("victim", "Preempted")
    assert evicted.startswith("Evicted for 1 pod of queue serving in another namespace, by reclaim")
    await cluster.event("secret-victim", "Preempted")
    await queue_says(cluster, "research", used="1", waiting=1)

    async def is_repeated():
        return sum(reason in each for each in await cluster.events("taker", "FailedScheduling")) > 1

    await eventually(is_repeated)

    for account, kubeconfig in tenants.items():
        explained, status, top, theirs = await asyncio.gather(
            cluster.vgpu("explain", "taker", kubeconfig=kubeconfig),
            cluster.vgpu("status", kubeconfig=kubeconfig),
            cluster.vgpu("top", kubeconfig=kubeconfig),
            cluster.vgpu("status", "-n", THEIRS, kubeconfig=kubeconfig),
        )
        assert theirs == (
            1,
            f"error: you may not list pods in namespace {THEIRS}; choose yours with -n\n",
        )
        assert re.search(r"taker +research +WaitingForVictims", status[1])
        assert (top[0], "vgpu-viewer" in top[1]) == (
            (0, False) if account == "viewer" else (1, True)
        )
        for code, output in explained, status:
            assert (code, reason in output, "secret" in output) == (0, True, False)
            assert "GPUs used by this namespace: 0 in queue research" in output
            assert bool(re.search(r"research +1 +1 +3 +1 +1", output)) == (account == "viewer")
            assert ("vgpu-viewer" in output) == (account != "viewer")
            assert "serving" not in output
        readable = await all_that_is_readable(kubeconfig)
        assert {paths.pods(OURS), paths.events(OURS)} <= readable.keys()
        assert (paths.VGPUQUEUES in readable) == (account == "viewer")
        assert paths.VGPUNODES not in readable
        assert [path for path, text in readable.items() if "secret-" in text] == []

    assert f"{OURS}/victim: Evicted for {THEIRS}/secret-taker, by reclaim" in operator.log
    assert f"In other namespaces: {THEIRS}/secret-victim." in operator.log
    assert f"Evicts {THEIRS}/secret-victim" in await explain(cluster.plane.kubeconfig, "taker")
    assert f"evicted for {THEIRS}/secret-taker" in await explain(cluster.plane.kubeconfig, "victim")


async def explain(kubeconfig, given):
    """In this process, which is quicker than the command."""
    async with Reader.connect(Target(str(kubeconfig))) as kube:
        subject = await explaining.subject_of(kube, given, OURS)
        seen = await snapshot.take(kube, subject.namespace)
        [report] = await explaining.explain(kube, seen, subject, everywhere=False)
    return "\n".join(verdicts.draw(report))


async def explains(kubeconfig, given, words):
    async def check():
        return words in (output := await explain(kubeconfig, given)) and output

    return await eventually(check, every_s=0.3)


async def create(cluster, kind, name, template, **spec):
    group = {"deployments": "apps", "jobs": "batch"}[kind]
    if kind == "jobs":
        template["spec"]["restartPolicy"] = "Never"
    else:
        spec["selector"] = {"matchLabels": template["metadata"]["labels"]}
    body = {"metadata": {"name": name}, "spec": {"template": template, **spec}}
    await cluster.create(f"/apis/{group}/v1/namespaces/{OURS}/{kind}", body)


async def test_the_documented_answer_to_when_a_job_will_start(cluster, team, tenants):
    page = (chart.REPO / "docs/tenants.md").read_text()
    command, printed = re.search(r"```console\n\$ vgpu (.*?)\n(.*?)```", page, re.DOTALL).groups()
    await cluster.add_node("n", 16_000, 16_000)
    await team.add_queue("research", guaranteed=1, limit=4)
    await team.add_queue("serving", guaranteed=1)
    await cluster.start_operator()
    await run_pods(cluster, team, of(OURS, "notebook", gpu=1), of(THEIRS, "llm", gpu=1))
    await team.submit(of(OURS, "older", gpu=1))
    await create(cluster, "jobs", "tune", member("", memory=8000))
    await queue_says(cluster, "research", used="1", waiting=2)
    await explains(tenants["viewer"], "job/tune", "[NoCapacity")
    code, output = await cluster.vgpu(*command.split(), kubeconfig=tenants["viewer"])
    assert (code, re.sub(r"tune-\w{5}", "tune-x7k2p", output)) == (0, printed)
    _, output = await cluster.vgpu("explain", "job", "tune", "-n", OURS, "-o", "json")
    assert (json.loads(output)["ahead"], json.loads(output)["queue"]) == (1, "research")


async def test_explain_takes_a_controller_also_when_it_could_create_no_pod(cluster, team, tenants):
    await team.add_queue("research")
    admin, tenant = cluster.plane.kubeconfig, tenants["editor"]
    await cluster.add_node("n", 1000)
    await create(cluster, "deployments", "web", member("web", gpu=2), replicas=2)
    output = await explains(admin, "deploy/web", f"Deployment {OURS}/web: 0 pods bound, 2 waiting")
    assert "Can never fit" in output
    for kind in "Deployment", "deployments.apps", "deployments.v1.apps":
        assert await explain(admin, f"{kind}/web") == output
    assert "has given no reason yet" in await explain(tenant, "deploy/web")

    quotas = f"{paths.NAMESPACES}/{OURS}/resourcequotas"
    await cluster.create(quotas, {"metadata": {"name": "few"}, "spec": {"hard": {"pods": "2"}}})
    full = {"status": {"hard": {"pods": "2"}, "used": {"pods": "2"}}}
    await cluster.kube.patch(f"{quotas}/few/status", full)

    async def is_enforced():
        with contextlib.suppress(KubeError):
            return not await cluster.create(f"{paths.pods(OURS)}?dryRun=All", of(OURS, "x"))
        return True

    await eventually(is_enforced)
    await create(cluster, "jobs", "refused", member("", gpu=1))
    await create(cluster, "jobs", "held", member("", memory="8192"), suspend=True)
    await create(cluster, "deployments", "none", member("none", gpu=1))
    await cluster.kube.patch(
        f"/apis/apps/v1/namespaces/{OURS}/deployments/web", {"spec": {"replicas": 3}}
    )
    for given in "job/refused", "deploy/none", "deploy/web":
        await explains(tenant, given, "exceeded quota: few")
    assert "One from its template: Fits now" in await explain(admin, "job/refused")
    held = await explain(tenant, "jobs.batch/held")
    assert "It is suspended" in held
    assert "One from its template: Would be refused" in held
    with pytest.raises(InvalidError, match=f"there is no StatefulSet ghost in namespace {OURS}"):
        await explain(tenant, "sts/ghost")


async def test_a_namespace_that_is_named_like_a_kind_keeps_its_pods(cluster):
    body = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "jobs"}}
    await cluster.kube.apply(f"{paths.NAMESPACES}/jobs", body, "test")
    await cluster.submit(of("jobs", "p", gpu=1))
    assert (await explain(cluster.plane.kubeconfig, "jobs/p")).startswith("jobs/p: Waiting")
