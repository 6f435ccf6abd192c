"""Binding stops on the first sign that an agent is away, while the Node still lists its slots."""

import contextlib

import pytest

from tests.support.builders import pod
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError

LABELS = {"app.kubernetes.io/name": "vgpu", "app.kubernetes.io/component": "agent"}
RUNNING = {"running": {}}


async def add_agent_pod(cluster, name, namespace="default"):
    """Our operator's own namespace is `default`. Returns the pod's path."""
    body = pod(name, labels=LABELS, spec={"nodeName": "n", "schedulerName": "default-scheduler"})
    body["metadata"]["namespace"] = namespace
    await cluster.submit(body)
    return paths.pod(namespace, name)


async def report(cluster, path, state, *, ready):
    container = {"name": "main", "image": "app", "imageID": "", "restartCount": 0, "ready": ready}
    status = {
        "conditions": [{"type": "Ready", "status": str(ready)}],
        "containerStatuses": [container | {"state": state}],
    }
    await cluster.kube.patch(f"{path}/status", {"status": status})


async def until_closed(cluster, words):
    await cluster.vgpunode_when("n", lambda status: words in str(status.get("usage")))
    await cluster.submit(pod("p", memory=1))
    assert (await cluster.waiting("p", "not ready for slices")).startswith("Does not fit now")


@pytest.mark.parametrize("end", ["crash", "deletion", "removal"])
async def test_a_node_is_closed_from_its_agents_end_until_an_agent_is_ready(cluster, end):
    await cluster.add_node("n", 1000)
    await report(cluster, agent := await add_agent_pod(cluster, "agent"), RUNNING, ready=True)
    await cluster.start_operator()
    await cluster.submit(pod("before", memory=1))
    await cluster.bound("before")

    if end == "crash":
        await report(cluster, agent, {"terminated": {"exitCode": 137}}, ready=False)
    else:
        await cluster.kube.request(
            "DELETE", agent, {"gracePeriodSeconds": 30 * (end == "deletion")}
        )
        agent = await add_agent_pod(cluster, "successor")
    await until_closed(cluster, "pod is not ready")
    await report(cluster, agent, RUNNING, ready=True)
    await cluster.bound("p")


async def test_neither_a_tenants_pod_nor_one_without_a_kubelet_closes_a_node(cluster):
    await cluster.add_node("n", 1000)
    with contextlib.suppress(KubeError):  # Namespaces outlive a test.
        await cluster.create(paths.NAMESPACES, {"metadata": {"name": "tenant"}})
    await report(cluster, await add_agent_pod(cluster, "fake", "tenant"), RUNNING, ready=False)
    await add_agent_pod(cluster, "never-started")
    await cluster.start_operator()
    await cluster.submit(pod("p", memory=1))
    await cluster.bound("p")


async def test_a_node_is_closed_from_a_new_boot_until_its_agent_has_seen_it(cluster):
    async def boot(name):
        status = {"status": {"nodeInfo": {"bootID": name}}}
        await cluster.kube.patch(f"{paths.NODES}/n/status", status)

    await cluster.add_node("n", 1000)
    await boot("first")
    await cluster.start_operator()
    await cluster.submit(pod("under-an-agent-that-names-no-boot", memory=1))
    await cluster.bound("under-an-agent-that-names-no-boot")

    await cluster.set_status("n", bootID="first")
    await boot("second")
    await until_closed(cluster, "it has rebooted")
    await cluster.set_status("n", bootID="second")
    await cluster.bound("p")
