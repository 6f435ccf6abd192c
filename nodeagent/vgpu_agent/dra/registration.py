"""Offers the DRA driver to the kubelet, which finds its socket by itself, also after a restart."""

import asyncio
import logging
from pathlib import Path
from typing import Any

import grpc

from vgpu_agent.dra.plugin import DraPlugin
from vgpu_agent.node.view import NodeView
from vgpu_api import claims
from vgpu_protos import dra_pb2_grpc as dra_rpc
from vgpu_protos import pluginregistration_pb2 as pb
from vgpu_protos import pluginregistration_pb2_grpc as rpc

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1
_LOOK_AFTER_A_FAILURE_S = 30


class DraRegistration(rpc.RegistrationServicer):
    """Serves the registration and the plugin on one socket."""

    def __init__(self, kubelet_dir: Path, plugin: DraPlugin, node: NodeView) -> None:
        self._socket = kubelet_dir / "plugins_registry" / f"{claims.DRIVER}.sock"
        self._unseen = f"the kubelet has not found {self._socket}; check agent.kubeletDir"
        self.problem = self._unseen
        self._plugin = plugin
        self._node = node

    async def run(self) -> None:
        while True:
            # A kubelet without DRA would complain of the socket for as long as it is there.
            if self._node.dra_drivers.has_v1 and self._socket.parent.is_dir():
                await self._serve()
            await asyncio.sleep(_LOOK_EVERY_S)

    async def GetInfo(self, request: pb.InfoRequest, context: Any) -> pb.PluginInfo:
        return pb.PluginInfo(
            type="DRAPlugin", name=claims.DRIVER, supported_versions=["v1.DRAPlugin"]
        )

    async def NotifyRegistrationStatus(
        self, request: pb.RegistrationStatus, context: Any
    ) -> pb.RegistrationStatusResponse:
        if request.plugin_registered:
            log.info("registered the DRA driver %s", claims.DRIVER)
            self._report("")
        else:
            self._report(f"the kubelet refuses the driver ({request.error}); upgrade it to 1.34")
        return pb.RegistrationStatusResponse()

    async def _serve(self) -> None:
        """Returns when the socket is gone, or cannot be made."""
        server = grpc.aio.server()
        rpc.add_RegistrationServicer_to_server(self, server)
        dra_rpc.add_DRAPluginServicer_to_server(self._plugin, server)
        try:
            server.add_insecure_port(f"unix:{self._socket}")
            await server.start()
            while self._socket.exists():
                await asyncio.sleep(_LOOK_EVERY_S)
            self._report(self._unseen)
        except RuntimeError:
            self._report(f"cannot listen on {self._socket}; the agent needs to write there")
            await asyncio.sleep(_LOOK_AFTER_A_FAILURE_S)
        finally:
            await server.stop(grace=None)

    def _report(self, problem: str) -> None:
        self.problem = problem
        self._node.changes.notify()
