"""Which pods make the agent keep its GPUs back."""

import msgspec
import pytest

from tests.support.builders import container, pod
from tests.support.planning import as_pod
from vgpu_agent import rivals
from vgpu_api.objects import Node

RESOURCE = "koordinator.sh/gpu-core"


@pytest.mark.parametrize(
    ("year", "capacity", "holds"),
    [(2020, {}, True), (2022, {RESOURCE: "0"}, True), (2022, {}, False)],
)
def test_a_new_pod_counts_only_if_the_node_could_have_served_it(year, capacity, holds):
    theirs = pod("theirs", container() | {"resources": {"limits": {RESOURCE: "1"}}})
    theirs["metadata"]["creationTimestamp"] = f"{year}-01-01T00:00:00Z"
    node = msgspec.convert({"status": {"capacity": capacity}}, Node)
    found = rivals.conflict(node, [as_pod(theirs)], rivals.RESOURCES, "2021-01-01T00:00:00Z")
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
        await publish("elsewhere", "gpu.nvidia.com", "other")
        assert not (await node.start("T4")).get("conditions")
        await publish("gpus", "gpu.nvidia.com", "n")
        assert "DRA driver gpu.nvidia.com" in await node.problem("Conflict")
        await node.status_when(lambda status: status["gpus"][0]["slots"] == 0)
        await cluster.delete(f"{path}/gpus")
        await node.status_when(lambda status: not status.get("conditions"))
    finally:
        await cluster.delete(path)
