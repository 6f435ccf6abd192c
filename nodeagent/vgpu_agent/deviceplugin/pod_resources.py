"""Asks the kubelet which pods it has, and which slots it gave them."""

import asyncio
from pathlib import Path
from typing import NamedTuple

import grpc

from vgpu_api import names
from vgpu_api.process import tasks
from vgpu_protos import podresources_pb2 as pb
from vgpu_protos import podresources_pb2_grpc as rpc

_PATIENCE_S = 10


class ListedPod(NamedTuple):
    """A pod as the kubelet lists it, by namespace and name."""

    key: str
    slots: dict[str, frozenset[str]]  # Only the containers that have some.


class KubeletSilentError(Exception):
    """The kubelet's PodResources API did not answer."""


def channel_to(socket: Path) -> grpc.aio.Channel:
    # grpcio would send the socket's path as the authority, which Go's server rejects.
    options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.aio.insecure_channel(f"unix:{socket}", options)


class PodResources:
    """A client of the kubelet's PodResources API."""

    def __init__(self, kubelet_dir: Path) -> None:
        self._socket = kubelet_dir / "pod-resources" / "kubelet.sock"
        self._channel: grpc.aio.Channel | None = None

    async def list(self) -> list[ListedPod]:
        """The kubelet limits the rate of this call, so a refusal is tried again."""
        deadline = asyncio.get_running_loop().time() + _PATIENCE_S
        pauses = tasks.backoff(0.01, 0.5)
        while True:
            self._channel = self._channel or channel_to(self._socket)
            try:
                stub = rpc.PodResourcesListerStub(self._channel)
                reply = await stub.List(pb.ListPodResourcesRequest(), timeout=_PATIENCE_S)
                return [_listed(pod) for pod in reply.pod_resources]
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.UNAVAILABLE:
                    self._channel = None  # A new one does not wait out gRPC's reconnect backoff.
                if asyncio.get_running_loop().time() > deadline:
                    raise KubeletSilentError(f"{self._socket}: {error.details()}") from None
                await asyncio.sleep(next(pauses))


def _listed(pod: pb.PodResources) -> ListedPod:
    slots = {
        container.name: frozenset(
            slot
            for devices in container.devices
            if devices.resource_name == names.GPU
            for slot in devices.device_ids
        )
        for container in pod.containers
    }
    return ListedPod(
        f"{pod.namespace}/{pod.name}", {name: ids for name, ids in slots.items() if ids}
    )
