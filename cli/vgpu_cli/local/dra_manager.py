"""A stand-in for the kubelet's DRA manager, and for the runtime that reads CDI specs.

It calls only our own driver, and takes other drivers' devices as prepared.
"""

import asyncio
import contextlib
import json
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from vgpu_agent.deviceplugin.pod_resources import channel_to
from vgpu_agent.host import CDI_FOLDER, Host
from vgpu_agent.state import StateFile
from vgpu_api import claims
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s import pods
from vgpu_api.k8s.resource_claims import ResourceClaim, claim_names
from vgpu_protos import dra_pb2 as pb
from vgpu_protos import dra_pb2_grpc as rpc
from vgpu_protos import pluginregistration_pb2 as registration
from vgpu_protos import pluginregistration_pb2_grpc as registration_rpc

Edits = dict[str, list[Any]]
"""What CDI adds to one container, under CDI's own keys."""

_LOOK_EVERY_S = 0.25
_CALL_S = 45


class NotPreparedError(Exception):
    """Why a pod's containers cannot start yet."""


class _Reference(NamedTuple):
    """A pod's use of a claim, which must be unprepared once it has no more of these."""

    pod: str
    namespace: str
    name: str
    uid: str

    @property
    def claim(self) -> pb.Claim:
        return pb.Claim(namespace=self.namespace, name=self.name, uid=self.uid)


class DraManager:
    """Registers the driver, and has it prepare each claim once, and again after a reboot."""

    def __init__(self, kube: Kube, folder: Path, host_root: Path) -> None:
        self._kube = kube
        self._socket = folder / "plugins_registry" / f"{claims.DRIVER}.sock"
        self._specs = Host(host_root).path(CDI_FOLDER)
        self._file = StateFile(folder / "dra_manager_state.json", _Reference)
        self._references = set(self._file.load())
        self._devices: dict[str, list[pb.Device]] = {}
        self._preparing = ""  # The UID of the pod whose call is under way.
        self._plugin: Any = None

    async def run(self) -> None:
        self._socket.parent.mkdir(parents=True, exist_ok=True)
        registered = None
        while True:
            with contextlib.suppress(FileNotFoundError, grpc.aio.AioRpcError):
                if (made := self._socket.stat().st_mtime_ns) != registered:
                    await self._register()
                    registered = made
            await asyncio.sleep(_LOOK_EVERY_S)

    def holds(self, pod_uid: str) -> bool:
        return any(each.pod == pod_uid for each in self._references)

    async def prepare(self, pod: pods.Pod) -> dict[str, Edits]:
        """Returns the edits of each container that gets any, or raises NotPreparedError."""
        self._preparing = pod.metadata.uid
        try:
            devices = {
                own: await self._prepare(pod, name) for own, name in claim_names(pod).items()
            }
        except (KubeError, grpc.aio.AioRpcError) as error:
            raise NotPreparedError(str(error)) from None
        finally:
            self._preparing = ""
        named = {each.name: _cdi_names(each, devices) for each in pod.spec.all_containers}
        return {name: self.resolve(cdi_names) for name, cdi_names in named.items() if cdi_names}

    async def keep_only(self, pod_uids: Container[str]) -> None:
        """Unprepares the claims whose last pod has left. What fails is left for the next call."""
        for gone in [each for each in self._references if each.pod not in pod_uids]:
            is_last = all(each.uid != gone.uid for each in self._references - {gone})
            if gone.pod != self._preparing and (not is_last or await self._unprepare(gone)):
                self._references.remove(gone)
                self._file.save(list(self._references))

    def resolve(self, cdi_names: list[str]) -> Edits:
        """As a runtime does at each start. Names that are not our driver's it takes on trust."""
        specs = (json.loads(file.read_bytes()) for file in self._specs.glob(f"{claims.DRIVER}*"))
        known = {
            f"{s['kind']}={d['name']}": d["containerEdits"] for s in specs for d in s["devices"]
        }
        edits: Edits = {"cdiDevices": cdi_names}
        for name in (each for each in cdi_names if each.startswith(claims.DRIVER)):
            if name not in known:
                raise NotPreparedError(f"unresolvable CDI device {name}")
            for key, added in known[name].items():
                edits[key] = edits.get(key, []) + added
        return edits

    async def _register(self) -> None:
        channel = channel_to(self._socket)
        stub = registration_rpc.RegistrationStub(channel)
        info = await stub.GetInfo(registration.InfoRequest(), timeout=_CALL_S)
        is_known = info.type == "DRAPlugin" and "v1.DRAPlugin" in info.supported_versions
        self._plugin = rpc.DRAPluginStub(channel) if is_known else None
        status = registration.RegistrationStatus(plugin_registered=is_known)
        await stub.NotifyRegistrationStatus(status, timeout=_CALL_S)

    async def _prepare(self, pod: pods.Pod, name: str | None) -> list[pb.Device]:
        namespace = pod.metadata.namespace
        if name is None:
            raise NotPreparedError("a ResourceClaim is not created yet")
        claim = await self._kube.get(paths.resource_claim(namespace, name), ResourceClaim)
        if not (claim.status.allocation and claim.is_reserved_for(pod.metadata.uid)):
            raise NotPreparedError(f"pod {pod.key} is not allowed to use ResourceClaim {name}")
        if all(each.driver != claims.DRIVER for each in claim.status.allocation.devices.results):
            return []
        if self._plugin is None:
            raise NotPreparedError(f"DRA driver {claims.DRIVER} is not registered")
        uid = claim.metadata.uid
        self._references.add(
            used := _Reference(pod.metadata.uid, namespace, claim.metadata.name, uid)
        )
        self._file.save(list(self._references))
        if uid not in self._devices:
            request = pb.NodePrepareResourcesRequest(claims=[used.claim])
            answer = (await self._plugin.NodePrepareResources(request, timeout=_CALL_S)).claims[uid]
            if answer.error:
                raise NotPreparedError(answer.error)
            self._devices[uid] = list(answer.devices)
        return self._devices[uid]

    async def _unprepare(self, gone: _Reference) -> bool:
        self._devices.pop(gone.uid, None)
        if self._plugin is None:
            return False
        request = pb.NodeUnprepareResourcesRequest(claims=[gone.claim])
        try:
            reply = await self._plugin.NodeUnprepareResources(request, timeout=_CALL_S)
        except grpc.aio.AioRpcError:
            return False
        return not reply.claims[gone.uid].error


def _cdi_names(container: pods.Container, devices: dict[str, list[pb.Device]]) -> list[str]:
    return [
        name
        for used in container.resources.claims
        for device in devices.get(used.name, ())
        if not used.request or used.request in device.request_names
        for name in device.cdi_device_ids
    ]
