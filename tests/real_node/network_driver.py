"""Another project's DRA driver. Its network cards are only a variable in their containers."""

import contextlib
import json

import grpc

from tests.real_node.kubernetes import NODE
from tests.support import dra
from tests.support.dra import DRIVER
from vgpu_api.client import paths
from vgpu_api.k8s.resource_claims import ResourceClaim
from vgpu_protos import dra_pb2 as pb
from vgpu_protos import dra_pb2_grpc as rpc
from vgpu_protos import pluginregistration_pb2 as registration
from vgpu_protos import pluginregistration_pb2_grpc as registration_rpc

_KIND = f"{DRIVER}/nic"


class _Driver(rpc.DRAPluginServicer, registration_rpc.RegistrationServicer):
    def __init__(self, kube):
        self.is_registered = False
        self._kube = kube

    async def GetInfo(self, request, context):
        return registration.PluginInfo(
            type="DRAPlugin", name=DRIVER, supported_versions=["v1.DRAPlugin"]
        )

    async def NotifyRegistrationStatus(self, request, context):
        self.is_registered = request.plugin_registered
        return registration.RegistrationStatusResponse()

    async def NodePrepareResources(self, request, context):
        reply = pb.NodePrepareResourcesResponse()
        for each in request.claims:
            path = paths.resource_claim(each.namespace, each.name)
            results = (await self._kube.get(path, ResourceClaim)).status.allocation.devices.results
            for result in (result for result in results if result.driver == DRIVER):
                reply.claims[each.uid].devices.add(
                    request_names=[result.request],
                    pool_name=result.pool,
                    device_name=result.device,
                    cdi_device_ids=[f"{_KIND}={result.device}"],
                )
        return reply

    async def NodeUnprepareResources(self, request, context):
        answers = {each.uid: pb.NodeUnprepareResourceResponse() for each in request.claims}
        return pb.NodeUnprepareResourcesResponse(claims=answers)


@contextlib.asynccontextmanager
async def running(rig, *cards):
    """A container with one of the cards has its name in the variable NIC."""
    edits = [{"name": name, "containerEdits": {"env": [f"NIC={name}"]}} for name in cards]
    spec = rig.sandbox.path(f"/run/cdi/{DRIVER}.json")
    spec.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": _KIND, "devices": edits}))
    driver, server = _Driver(rig.kube), grpc.aio.server()
    rpc.add_DRAPluginServicer_to_server(driver, server)
    registration_rpc.add_RegistrationServicer_to_server(driver, server)
    server.add_insecure_port(
        f"unix:{rig.sandbox.path('/var/lib/kubelet/plugins_registry/net.sock')}"
    )
    await server.start()

    async def is_registered():
        return driver.is_registered

    objects = {
        paths.DEVICE_CLASSES: dra.device_class(),
        paths.RESOURCE_SLICES: dra.resource_slice(NODE, *map(dra.nic, cards)),
    }
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(spec.unlink)
        stack.push_async_callback(server.stop, None)
        await rig.until(is_registered, "the network driver to register")
        for path, body in objects.items():
            await rig.create(path, body)
            stack.push_async_callback(rig.delete, f"{path}/{body['metadata']['name']}")
        stack.push_async_callback(rig.clear)  # A pod cannot end without its driver.
        yield
