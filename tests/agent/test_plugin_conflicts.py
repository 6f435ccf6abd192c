"""Which pods make the agent keep its GPUs back."""

import json

import msgspec
import pytest

from tests.dialects.builders import admitted, hami
from tests.support.builders import container, pod
from tests.support.planning import as_pod
from vgpu_agent.node import plugin_conflicts
from vgpu_api.client import paths
from vgpu_api.k8s.objects import Node

RESOURCE = "koordinator.sh/gpu-core"


@pytest.mark.parametrize(
    ("year", "capacity", "holds"),
    [(2020, {}, True), (2022, {RESOURCE: "0"}, True), (2022, {}, False)],
)
def test_a_new_pod_counts_only_if_the_node_could_have_served_it(year, capacity, holds):
    theirs = pod("theirs", container() | {"resources": {"limits": {RESOURCE: "1"}}})
    theirs["metadata"]["creationTimestamp"] = f"{year}-01-01T00:00:00Z"
    node = msgspec.convert({"status": {"capacity": capacity}}, Node)
    found = plugin_conflicts.find(
        node, [as_pod(theirs)], plugin_conflicts.RESOURCES, "2021-01-01T00:00:00Z"
    )
    assert bool(found) == holds


async def test_nvidias_dra_driver_is_a_rival_and_other_drivers_are_not(cluster, node):
    path = "/apis/resource.k8s.io/v1/resourceslices"
    if not await cluster.get("/apis/resource.k8s.io/v1"):
        pytest.skip("this Kubernetes has DRA off")

    async def publish(name, driver, on):
        pool = {"name": on, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": on, "pool": pool}
        await cluster.create(path, {"metadata": {"name": name}, "spec": spec})

    try:
        await publish("links", "compute-domain.nvidia.com", "n")
        await publish("ours", "gpu.vgpu.io", "n")
        await publish("elsewhere", "gpu.nvidia.com", "other")
        assert not (await node.start("T4")).get("conditions")
        await publish("gpus", "gpu.nvidia.com", "n")
        assert "DRA driver gpu.nvidia.com" in await node.problem("Conflict")
        await node.status_when(lambda status: status["gpus"][0]["slots"] == 0)
        await cluster.delete(f"{path}/gpus")
        await node.status_when(lambda status: not status.get("conditions"))
    finally:
        await cluster.delete(path)


@pytest.mark.parametrize("has_slices", [True, False])
def test_a_translated_pod_is_no_rivals_if_it_has_slices(has_slices):
    admitted(manifest := hami(gpu=1))
    held = {"main": [{"gpu": "GPU-a", "memoryMiB": 1}]} if has_slices else {}
    manifest["metadata"]["uid"] = "p"
    assignment = {"v": 1, "uid": "p", "containers": held}
    manifest["metadata"]["annotations"]["vgpu.io/slices"] = json.dumps(assignment)
    found = plugin_conflicts.find(None, [as_pod(manifest)], plugin_conflicts.RESOURCES, None)
    assert (found is None) == has_slices


async def test_the_agent_removes_what_a_rival_left_once_the_kubelet_has_given_up(cluster, node):
    await node.start("T4", flags=["--rival-resource=example.com/card"])
    checkpoint = node.folder / "device-plugins/kubelet_internal_checkpoint"
    checkpoint.write_text(json.dumps({"Data": {"RegisteredDevices": {"nvidia.com/gpu": ["0"]}}}))
    gone = {"volcano.sh/vgpu-memory", "example.com/card"}
    staying = {"nvidia.com/gpu.sliced", "example.com/fpga", "volcano.sh/vgpu-cores"}
    zeros = dict.fromkeys([*gone, *staying, "nvidia.com/gpu"], "0")
    status = {"capacity": zeros | {"volcano.sh/vgpu-cores": "100"}, "allocatable": zeros}
    await cluster.kube.patch(f"{paths.NODES}/n/status", {"status": status})
    assert "nvidia.com/gpu" in await node.allocatable_when(gone.isdisjoint)
    checkpoint.write_text(json.dumps({"Data": {"RegisteredDevices": None}}))
    left = await node.allocatable_when(lambda amounts: "nvidia.com/gpu" not in amounts)
    assert staying <= left.keys()
    assert "nvidia.com/gpu" not in (await cluster.get(f"{paths.NODES}/n"))["status"]["capacity"]
