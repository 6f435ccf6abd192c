"""Stays registered with the kubelet, which never dials a plugin again by itself."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

import grpc

from vgpu_agent.deviceplugin import pod_resources
from vgpu_agent.deviceplugin.plugin import OPTIONS, DevicePlugin
from vgpu_api import names
from vgpu_api.errors import SetupError
from vgpu_api.process import tasks
from vgpu_protos import deviceplugin_pb2 as pb
from vgpu_protos import deviceplugin_pb2_grpc as rpc

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.5
_LOOK_FOR_KUBELET_EVERY_S = 0.02
_PATIENCE_S = 15
_LONGEST_SOCKET_PATH = 107


class Registration:
    """Serves the plugin on its socket, and registers it whenever the kubelet has dropped it."""

    def __init__(
        self, kubelet_dir: Path, plugin: DevicePlugin, notify: Callable[[], object]
    ) -> None:
        """`notify` is called when `problem` changes."""
        self.problem: str | None = "not registered with the kubelet yet"
        self._kubelet = kubelet_dir / "device-plugins" / "kubelet.sock"
        self._socket = self._kubelet.with_name("vgpu.sock")
        self._plugin = plugin
        self._notify = notify
        if len(bytes(self._kubelet)) > _LONGEST_SOCKET_PATH:
            raise SetupError(f"{self._kubelet} is too long for a socket; shorten --kubelet-dir")

    async def run(self) -> None:
        while True:
            if kubelet := _identity_of(self._kubelet):
                await self._serve()
            else:
                self._complain(f"waiting for the kubelet's {self._kubelet}; check --kubelet-dir")
            await tasks.race(self._until_other_than(kubelet), asyncio.sleep(_LOOK_EVERY_S))

    async def _until_other_than(self, kubelet: tuple[int, int] | None) -> None:
        """Polls fast for a new kubelet, which fails the pods that it admits before we are back."""
        while _identity_of(self._kubelet) == kubelet:
            await asyncio.sleep(_LOOK_FOR_KUBELET_EVERY_S)

    async def _serve(self) -> None:
        """Returns when the kubelet has let go of us."""
        server = grpc.aio.server()
        rpc.add_DevicePluginServicer_to_server(self._plugin, server)
        try:
            server.add_insecure_port(f"unix:{self._socket}")
            await server.start()
            await self._register()
            await self._until_dropped()
            self._complain("the kubelet has restarted or hung up; registering again")
        except grpc.aio.AioRpcError as error:
            self._complain(f"cannot register with the kubelet: {error.details()}")
        except RuntimeError:
            self._complain(f"cannot listen on {self._socket}; the agent needs to write there")
        finally:
            await server.stop(grace=None)

    async def _register(self) -> None:
        request = pb.RegisterRequest(
            version="v1beta1",
            endpoint=self._socket.name,
            resource_name=names.GPU,
            options=OPTIONS,
        )
        async with pod_resources.channel_to(self._kubelet) as channel:
            await rpc.RegistrationStub(channel).Register(request, timeout=_PATIENCE_S)

    async def _until_dropped(self) -> None:
        """Returns when a new kubelet has deleted our socket, or the old one ends our stream."""
        first_stream_by = asyncio.get_running_loop().time() + _PATIENCE_S
        kubelet = _identity_of(self._kubelet)
        async for _ in self._plugin.streams_changed.follow(at_least_every_s=_LOOK_EVERY_S):
            if not self._socket.exists() or _identity_of(self._kubelet) != kubelet:
                return
            if self._plugin.streams and self.problem:
                log.info("registered %s with the kubelet", names.GPU)
                self.problem, first_stream_by = None, 0
                self._notify()
            if not self._plugin.streams and asyncio.get_running_loop().time() > first_stream_by:
                return

    def _complain(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s", problem)
            self.problem = problem
            self._notify()


def _identity_of(socket: Path) -> tuple[int, int] | None:
    try:
        found = socket.stat()
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_mtime_ns
