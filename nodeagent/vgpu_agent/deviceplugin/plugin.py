"""The device plugin's gRPC service."""

import asyncio
import dataclasses
import logging
from collections.abc import AsyncIterator, Mapping
from typing import Any

import grpc

from vgpu_agent import metrics
from vgpu_agent.deviceplugin.allocation import Allocator, RefusedError
from vgpu_agent.reconciler import Reconciler
from vgpu_agent.slices.container_edits import ContainerEdits
from vgpu_api.process.tasks import Changes
from vgpu_protos import deviceplugin_pb2 as pb
from vgpu_protos import deviceplugin_pb2_grpc as rpc

log = logging.getLogger(__name__)

OPTIONS = pb.DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)

Context = grpc.aio.ServicerContext[Any, Any]


class DevicePlugin(rpc.DevicePluginServicer):
    """Translates between the kubelet's protobufs and the agent's own types."""

    def __init__(self, allocator: Allocator, reconciler: Reconciler) -> None:
        self.streams = 0
        """How many callers have our list of devices, and follow it."""
        self.streams_changed = Changes()
        self._allocator = allocator
        self._reconciler = reconciler
        self._one_at_a_time = asyncio.Lock()

    async def GetDevicePluginOptions(
        self, request: pb.Empty, context: Context
    ) -> pb.DevicePluginOptions:
        return OPTIONS

    async def ListAndWatch(
        self, request: pb.Empty, context: Context
    ) -> AsyncIterator[pb.ListAndWatchResponse]:
        yield _devices_of(sent := self._reconciler.allocatable.slots)
        self.streams += 1
        self.streams_changed.notify()
        try:
            async for _ in self._reconciler.reconciled.follow():
                if (slots := self._reconciler.allocatable.slots) != sent:
                    yield _devices_of(sent := slots)
        finally:
            self.streams -= 1
            self.streams_changed.notify()

    async def GetPreferredAllocation(
        self, request: pb.PreferredAllocationRequest, context: Context
    ) -> pb.PreferredAllocationResponse:
        response = pb.PreferredAllocationResponse()
        for each in request.container_requests:
            ids = await self._allocator.prefer(
                each.available_deviceIDs, each.must_include_deviceIDs, each.allocation_size
            )
            response.container_responses.add(deviceIDs=ids)
        return response

    async def Allocate(self, request: pb.AllocateRequest, context: Context) -> pb.AllocateResponse:
        response = pb.AllocateResponse()
        with metrics.ALLOCATE_SECONDS.time():
            async with self._one_at_a_time:
                try:
                    for each in request.container_requests:
                        edits = await self._allocator.allocate(each.devices_ids)
                        response.container_responses.append(_response_of(edits))
                        metrics.ALLOCATIONS.labels("granted").inc()
                except RefusedError as error:
                    await _refuse(context, error)
        return response

    async def PreStartContainer(
        self, request: pb.PreStartContainerRequest, context: Context
    ) -> pb.PreStartContainerResponse:
        try:
            await self._allocator.before_start(request.devices_ids)
        except RefusedError as error:
            await _refuse(context, error)
        return pb.PreStartContainerResponse()


async def _refuse(context: Context, error: RefusedError) -> None:
    metrics.ALLOCATIONS.labels("refused").inc()
    log.warning("refused a container: %s", error)
    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


def _response_of(edits: ContainerEdits) -> pb.ContainerAllocateResponse:
    return pb.ContainerAllocateResponse(
        envs=edits.env,
        mounts=[pb.Mount(**dataclasses.asdict(mount)) for mount in edits.mounts],
        devices=[
            pb.DeviceSpec(**dataclasses.asdict(node), permissions="rw")
            for node in edits.device_nodes
        ],
        cdi_devices=[pb.CDIDevice(name=name) for name in edits.cdi_devices],
    )


def _devices_of(slots: Mapping[str, bool]) -> pb.ListAndWatchResponse:
    """The list names no NUMA nodes, since the kubelet would then pick slots without asking us."""
    return pb.ListAndWatchResponse(
        devices=[
            pb.Device(ID=slot, health="Healthy" if is_healthy else "Unhealthy")
            for slot, is_healthy in sorted(slots.items())
        ]
    )
