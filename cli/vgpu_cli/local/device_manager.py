"""A stand-in for the kubelet's device manager, speaking its two gRPC contracts."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from vgpu_agent.deviceplugin.pod_resources import channel_to
from vgpu_api import names
from vgpu_api.k8s import quantity
from vgpu_api.k8s.pods import Pod
from vgpu_protos import deviceplugin_pb2 as pb
from vgpu_protos import deviceplugin_pb2_grpc as plugin_rpc
from vgpu_protos import podresources_pb2 as listing
from vgpu_protos import podresources_pb2_grpc as listing_rpc


class AdmissionError(Exception):
    """Why the kubelet fails a pod."""


@dataclasses.dataclass
class AdmittedPod:
    """A pod with the slots and the plugin's answer for each of its containers."""

    pod: Pod
    slots: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    responses: dict[str, pb.ContainerAllocateResponse] = dataclasses.field(default_factory=dict)
    waiting: str = ""  # Why the plugin has not let its containers start.
    unprepared: str = ""  # Why its claims have not.
    edits: dict[str, dict[str, list[Any]]] = dataclasses.field(default_factory=dict)
    """What CDI adds to the containers that use claims."""

    @property
    def environments(self) -> dict[str, dict[str, str]]:
        """What each container that gets a slice would find, by its name."""
        claimed = {
            name: dict(each.split("=", 1) for each in edits.get("env", ()))
            for name, edits in self.edits.items()
        }
        return {name: dict(response.envs) for name, response in self.responses.items()} | claimed


class DeviceManager(plugin_rpc.RegistrationServicer, listing_rpc.PodResourcesListerServicer):
    """Takes the plugin's registration, follows its devices, and gives them to pods."""

    def __init__(self, folder: Path, on_devices: Callable[[], object] = lambda: None) -> None:
        self.folder = folder
        self.devices: dict[str, bool] = {}
        """Whether each is healthy."""
        self.pods: dict[str, AdmittedPod] = {}
        self.plugin: Any = None
        self._on_devices = on_devices
        self._server: grpc.aio.Server | None = None
        self._stream: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._server = grpc.aio.server()
        plugin_rpc.add_RegistrationServicer_to_server(self, self._server)
        listing_rpc.add_PodResourcesListerServicer_to_server(self, self._server)
        for name in "pod-resources", "device-plugins":
            (self.folder / name).mkdir(parents=True, exist_ok=True)
            for socket in (self.folder / name).glob("*.sock"):
                socket.unlink()
            self._server.add_insecure_port(f"unix:{self.folder / name / 'kubelet.sock'}")
        await self._server.start()

    async def stop(self) -> None:
        await self.hang_up()
        if self._server:
            await self._server.stop(grace=None)

    async def hang_up(self) -> None:
        if self._stream:
            self._stream.cancel()
            await asyncio.wait([self._stream])

    async def Register(self, request: pb.RegisterRequest, context: Any) -> pb.Empty:
        await self.hang_up()
        self._stream = asyncio.create_task(self._follow(request.endpoint))
        return pb.Empty()

    async def List(self, request: object, context: Any) -> listing.ListPodResourcesResponse:
        reply = listing.ListPodResourcesResponse()
        for admitted in self.pods.values():
            metadata = admitted.pod.metadata
            entry = reply.pod_resources.add(name=metadata.name, namespace=metadata.namespace)
            for container in admitted.pod.spec.lasting_containers:
                listed = entry.containers.add(name=container.name)
                for slot in admitted.slots.get(container.name, ()):
                    listed.devices.add(resource_name=names.GPU, device_ids=[slot])
        return reply

    async def admit(self, pod: Pod) -> AdmittedPod:
        """Allocates for each container in turn, and then tries to start them.

        After an interruption, it goes on from the first container that has no devices.
        """
        admitted = self.pods.setdefault(pod.metadata.uid, AdmittedPod(pod))
        lasting = {container.name for container in pod.spec.lasting_containers}
        reusable: list[str] = []
        try:
            for container in pod.spec.all_containers:
                if count := quantity.parse(container.resources.limits.get(names.GPU, 0)):
                    if (slots := admitted.slots.get(container.name)) is None:
                        slots = await self._choose(count, reusable)
                        admitted.responses[container.name] = await self.allocate(slots)
                        admitted.slots[container.name] = slots
                    reusable = [slot for slot in reusable if slot not in slots]
                    reusable += [] if container.name in lasting else slots
        except (grpc.aio.AioRpcError, AdmissionError) as error:
            self.pods.pop(pod.metadata.uid, None)
            details = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
            raise AdmissionError(f"Allocate failed due to {details}") from None
        await self.try_to_start(admitted)
        return admitted

    async def try_to_start(self, admitted: AdmittedPod) -> None:
        """A refusal fails no pod. The real kubelet tries again, as the caller must."""
        try:
            for slots in admitted.slots.values():
                await self.plugin.PreStartContainer(pb.PreStartContainerRequest(devices_ids=slots))
        except grpc.aio.AioRpcError as error:
            admitted.waiting = f"device plugin PreStartContainer rpc failed: {error.details()}"
        else:
            admitted.waiting = ""

    async def allocate(self, slots: list[str]) -> pb.ContainerAllocateResponse:
        request = pb.AllocateRequest()
        request.container_requests.add(devices_ids=slots)
        reply: pb.AllocateResponse = await self.plugin.Allocate(request)
        return reply.container_responses[0]

    async def _choose(self, count: int, reusable: list[str]) -> list[str]:
        if len(reusable) >= count:
            return reusable[:count]
        taken = {slot for pod in self.pods.values() for held in pod.slots.values() for slot in held}
        free = [slot for slot, healthy in self.devices.items() if healthy and slot not in taken]
        if len(reusable + free) < count:
            raise AdmissionError("too few healthy devices")
        request = pb.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=reusable + free,
            must_include_deviceIDs=reusable,
            allocation_size=count,
        )
        reply = await self.plugin.GetPreferredAllocation(request)
        preferred = [slot for slot in reply.container_responses[0].deviceIDs if slot in free]
        return list(dict.fromkeys(reusable + preferred + free))[:count]

    async def _follow(self, endpoint: str) -> None:
        # The channel goes with its last call. Closing it would cancel whoever awaits one.
        channel = channel_to(self.folder / "device-plugins" / endpoint)
        self.plugin = plugin_rpc.DevicePluginStub(channel)
        updates = self.plugin.ListAndWatch(pb.Empty())
        try:
            with contextlib.suppress(grpc.aio.AioRpcError):
                async for update in updates:
                    self.devices = {each.ID: each.health == "Healthy" for each in update.devices}
                    self._on_devices()
        finally:
            updates.cancel()
            self.devices = dict.fromkeys(self.devices, False)
            self._on_devices()
