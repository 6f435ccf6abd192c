"""What the real kubelet makes of a pod that keeps another plugin's resource beside ours."""

import asyncio
import os

import grpc
import pytest

from tests.real_node import workloads
from tests.real_node.kubernetes import NODE
from tests.support.webhook import dry_run, mutates, namespace_labels
from vgpu_api.client import paths
from vgpu_protos import deviceplugin_pb2 as pb
from vgpu_protos import deviceplugin_pb2_grpc as rpc

pytestmark = [pytest.mark.root, pytest.mark.timeout(900)]

GPU = "nvidia.com/gpu"


class Plugin(rpc.DevicePluginServicer):
    """Another project's plugin, which offers one device."""

    async def GetDevicePluginOptions(self, request, context):
        return pb.DevicePluginOptions()

    async def ListAndWatch(self, request, context):
        yield pb.ListAndWatchResponse(devices=[pb.Device(ID="0", health="Healthy")])
        await asyncio.Future()


@pytest.fixture(autouse=True)
async def adopted(rig):
    async def is_adopted():
        return mutates(await dry_run(rig, asking("probe", GPU)))

    async with namespace_labels(rig) as label:
        await label(adopt="true")
        await rig.until(is_adopted, "the API server to see the namespace's label")
        yield


def asking(name, resource, **spec):
    pod = workloads.pod(name)
    pod["spec"]["containers"][0]["resources"] = {"limits": {resource: "1"}}
    return pod | {"spec": pod["spec"] | spec}


async def until_listed(rig, resource, capacity, allocatable):
    async def check():
        status = (await rig.get(f"{paths.NODES}/{NODE}"))["status"]
        found = status["capacity"].get(resource), status["allocatable"].get(resource)
        return found == (capacity, allocatable)

    await rig.until(check, f"the Node to list {resource} as {capacity} and {allocatable}")


async def come_and_go(rig, resource):
    folder = rig.sandbox.path("/var/lib/kubelet/device-plugins")
    server = grpc.aio.server()
    rpc.add_DevicePluginServicer_to_server(Plugin(), server)
    server.add_insecure_port(f"unix:{folder}/rival.sock")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"unix:{folder}/kubelet.sock") as channel:
            request = pb.RegisterRequest(
                version="v1beta1", endpoint="rival.sock", resource_name=resource
            )
            await rpc.RegistrationStub(channel).Register(request)
        await until_listed(rig, resource, "1", "1")
    finally:
        await server.stop(grace=None)
    await until_listed(rig, resource, "1", "0")


async def failure_of(rig, name, resource):
    """It bypasses every scheduler, to hear the kubelet's own answer."""
    await rig.submit(asking(name, resource, nodeName=NODE))
    pod = await rig.pod_when(name, lambda pod: pod["status"]["phase"] != "Pending")
    return pod["status"].get("reason")


async def test_a_translated_pod_runs_only_where_the_node_lacks_its_resource(rig):
    [first] = await rig.run(asking("never-listed", GPU, nodeName=NODE))
    assert first["spec"]["containers"][0]["resources"]["limits"][GPU] == "1"

    # The agent leaves these two names alone, because they are no rival's.
    await come_and_go(rig, "example.com/just-left")
    assert await failure_of(rig, "early", "example.com/just-left") == "UnexpectedAdmissionError"
    zeroed = {GPU: "0", "example.com/zeroed": "0"}  # As the kubelet leaves them after 5 minutes.
    status = {"capacity": zeroed, "allocatable": zeroed}
    await rig.kube.patch(f"{paths.NODES}/{NODE}/status", {"status": status})
    await until_listed(rig, GPU, None, None)
    await rig.restart("kubelet")  # It now knows the Node as it is.
    assert await failure_of(rig, "late", "example.com/zeroed") == "OutOfexample.com/zeroed"

    await rig.submit_patiently(asking("removed", GPU))
    assert (await rig.environment(await rig.running("removed")))["VGPU_CORES"] == "100"
    assert workloads.container_id(await rig.running("never-listed")) == workloads.container_id(
        first
    )


@pytest.mark.skipif(not os.environ.get("VGPU_TEST_HANDOVER"), reason="it takes over 10 minutes")
@pytest.mark.parametrize("restart", [False, True], ids=["steady", "kubelet restarted"])
async def test_a_pod_waits_until_the_kubelet_has_given_up_on_the_old_plugin(rig, restart):
    await come_and_go(rig, GPU)
    if restart:
        await rig.restart("kubelet")
        await until_listed(rig, GPU, "0", "0")
    await rig.submit_patiently(asking("patient", GPU))
    await rig.waiting("patient", f"still listing {GPU}")
    while not (await rig.pod("patient"))["spec"].get("nodeName"):
        await asyncio.sleep(1)
    await rig.running("patient")
    await until_listed(rig, GPU, None, None)
