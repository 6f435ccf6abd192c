"""A move with the real operator, API server and Deployment controller."""

import json
import signal

import pytest

from tests.support import builders, jobs
from tests.support.cluster import eventually
from vgpu_api import names

APPS = "/apis/apps/v1/namespaces/default"


@pytest.fixture
async def deployments(cluster):
    async with jobs.controller(cluster.plane, "deployment", "replicaset"):
        yield f"{APPS}/deployments"
    for kind in "deployments", "replicasets":
        await cluster.kube.request("DELETE", f"{APPS}/{kind}", {"propagationPolicy": "Background"})


async def test_a_deployments_pod_makes_way_and_its_successor_has_the_held_room(
    cluster, deployments
):
    async def pod_on(node):
        pods = (pod for pod in await cluster.pods() if pod["metadata"].get("ownerReferences"))
        return next((pod for pod in pods if pod["spec"].get("nodeName") == node), None)

    await cluster.add_node("n0", 1000)
    operator = await cluster.start_operator()
    pod = builders.pod("", labels={"app": "web"}, annotations={names.MOVABLE: "true"}, memory=400)
    template = {"metadata": pod["metadata"], "spec": pod["spec"]}
    spec = {"selector": {"matchLabels": {"app": "web"}}, "template": template}
    await cluster.create(deployments, {"metadata": {"name": "web"}, "spec": spec})
    old = (await eventually(lambda: pod_on("n0")))["metadata"]
    await cluster.add_node("n1", 1000)
    on_n1 = {"nodeSelector": {"kubernetes.io/hostname": "n1"}}
    await cluster.submit(builders.pod("fixed", memory=600, spec=on_n1))
    await cluster.bound("fixed")

    big = builders.pod("big", memory=1000)
    _, explained = await cluster.vgpu("explain", "-f", "-", stdin=json.dumps(big).encode())
    assert "Fits by moving 1 pod" in explained
    assert f"Moves default/{old['name']}" in explained

    # While the controller is stopped, the room that is held must outlast a leader.
    manager = cluster.plane.processes.running["kube-controller-manager"]
    manager.send_signal(signal.SIGSTOP)
    await cluster.submit(big)
    assert "room is held for its successor on n1" in await cluster.event(old["name"], "Moved")
    await operator.reports("vgpu_evictions_total", 1, rule="move")
    await operator.stop()
    await cluster.submit(builders.pod("thief", memory=400))
    await cluster.start_operator()
    await cluster.waiting("thief")
    manager.send_signal(signal.SIGCONT)

    successor = await eventually(lambda: pod_on("n1"))
    assert json.loads(successor["metadata"]["annotations"][names.SLICES])["replaces"] == old["uid"]
    await cluster.delete_pod(old["name"])
    assert (await cluster.bound("big"))["spec"]["nodeName"] == "n0"
    await cluster.vgpunode_when("n1", lambda status: not status["usage"].get("moves"))
