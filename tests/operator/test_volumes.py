"""Claims that wait for their first pod. The tests play the provisioner and the PV controller."""

import pytest

from tests.support.builders import pod
from tests.support.cluster import eventually
from vgpu_api.client import paths
from vgpu_api.k8s.storage import BIND_COMPLETED, SELECTED_NODE

SIZE = {"storage": "1Gi"}


@pytest.fixture(autouse=True)
async def two_nodes(cluster):
    for name in "a", "b":
        await cluster.add_node(name, 1000)
    for name, provisioner in (
        ("dynamic", "disk.example.com"),
        ("local", "kubernetes.io/no-provisioner"),
    ):
        kind = {"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"}
        await cluster.create(f"{paths.STORAGE}/storageclasses", {"metadata": {"name": name}} | kind)
    await cluster.start_operator()


def user_of(claim, name="p"):
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]
    return pod(name, memory=100, spec={"volumes": volumes})


async def add_claim(cluster, name, kind):
    spec = {
        "storageClassName": kind,
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": SIZE},
    }
    await cluster.create(paths.claim("default", ""), {"metadata": {"name": name}, "spec": spec})


async def add_volume(cluster, name, kind, node):
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
    spec = {
        "storageClassName": kind,
        "accessModes": ["ReadWriteOnce"],
        "capacity": SIZE,
        "local": {"path": "/data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    }
    await cluster.create(paths.VOLUMES, {"metadata": {"name": name}, "spec": spec})
    await cluster.kube.patch(f"{paths.VOLUMES}/{name}/status", {"status": {"phase": "Available"}})


async def complete(cluster, claim, volume):
    patch = {"metadata": {"annotations": {BIND_COMPLETED: "yes"}}, "spec": {"volumeName": volume}}
    await cluster.kube.patch(paths.claim("default", claim), patch)


async def selected_node(cluster, claim):
    async def check():
        metadata = (await cluster.get(paths.claim("default", claim)))["metadata"]
        return metadata.get("annotations", {}).get(SELECTED_NODE)

    return await eventually(check)


async def owner_of(cluster, volume):
    async def check():
        return (await cluster.get(f"{paths.VOLUMES}/{volume}"))["spec"].get("claimRef")

    return (await eventually(check))["name"]


async def test_pods_that_share_a_new_volume_are_bound_once_it_is_provisioned(cluster):
    await cluster.submit(user_of("data"), user_of("data", "q"))
    await cluster.waiting("p", "claim default/data does not exist")
    await add_claim(cluster, "data", "dynamic")
    node = await selected_node(cluster, "data")
    assert "default/data" in await cluster.event("p", "Provisioning")
    assert "nodeName" not in (await cluster.pod("p"))["spec"]
    await add_volume(cluster, "new", "dynamic", node)
    await complete(cluster, "data", "new")
    assert [(await cluster.bound(name))["spec"]["nodeName"] for name in "pq"] == [node, node]


async def test_a_provisioner_that_gives_up_has_the_pod_placed_anew(cluster):
    await add_claim(cluster, "data", "dynamic")
    await cluster.submit(user_of("data"))
    assert await selected_node(cluster, "data") == "a"
    await cluster.kube.patch(f"{paths.NODES}/a", {"spec": {"unschedulable": True}})
    give_up = {"metadata": {"annotations": {SELECTED_NODE: None}}}
    await cluster.kube.patch(paths.claim("default", "data"), give_up)
    assert await selected_node(cluster, "data") == "b"


async def test_a_pod_is_not_bound_to_a_node_that_closed_while_its_volume_was_made(cluster):
    await add_claim(cluster, "data", "dynamic")
    await cluster.submit(user_of("data"))
    node = await selected_node(cluster, "data")
    gpus = (await cluster.get(f"{paths.VGPUNODES}/{node}"))["status"]["gpus"]
    await cluster.set_status(node, gpus=[gpu | {"slots": 0} for gpu in gpus])
    await cluster.vgpunode_when(node, lambda status: "offers no slots" in str(status))
    await add_volume(cluster, "new", "dynamic", node)
    await complete(cluster, "data", "new")
    await cluster.waiting("p", "Does not fit now")
    await cluster.set_status(node, gpus=gpus)
    await cluster.bound("p")


async def test_two_claims_never_get_the_same_existing_volume(cluster):
    await add_volume(cluster, "on-b", "local", "b")
    for name in "p", "q":
        await add_claim(cluster, name, "local")
    await cluster.submit(user_of("p", "p"), user_of("q", "q"))
    winner = await owner_of(cluster, "on-b")
    [loser] = {"p", "q"} - {winner}
    await cluster.waiting(loser, "can get no volume")
    await complete(cluster, winner, "on-b")
    assert (await cluster.bound(winner))["spec"]["nodeName"] == "b"
    await add_volume(cluster, "on-a", "local", "a")
    assert await owner_of(cluster, "on-a") == loser


async def test_a_pod_deleted_while_its_volume_is_made_frees_its_slice(cluster):
    await add_claim(cluster, "data", "dynamic")
    await cluster.submit(user_of("data"))
    await selected_node(cluster, "data")
    await cluster.submit(pod("x", gpu=1), pod("y", gpu=1))
    await cluster.delete_pod("p")
    assert {(await cluster.bound(name))["spec"]["nodeName"] for name in "xy"} == {"a", "b"}
