"""Turns a grant into what the container runtime needs to honour it."""

import enum
from collections.abc import Sequence
from pathlib import PurePosixPath

from vgpu_agent.gpus.cards import Card
from vgpu_agent.host import GKE_DRIVER, Host
from vgpu_agent.kubelet.cdi import CdiSpecs
from vgpu_agent.kubelet.grants import Grant
from vgpu_api import variables
from vgpu_protos import deviceplugin_pb2 as pb

_CONTROL_DEVICES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")


class CdiUse(enum.StrEnum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


class Handover:
    """`host` is None for simulated GPUs, which bring only variables into a container."""

    def __init__(self, host: Host | None, cdi: CdiUse) -> None:
        self._host = host
        self._cdi = cdi
        self._specs = host and CdiSpecs(host)

    def response(
        self, grant: Grant, cards: Sequence[Card], runtime: str
    ) -> pb.ContainerAllocateResponse:
        found = self._specs and self._runtime_has_cdi(runtime) and self._specs.names_for(cards)
        response = pb.ContainerAllocateResponse(
            envs=variables.of_slices(grant.slices, by_cdi=bool(found))
        )
        if found:
            response.cdi_devices.extend(pb.CDIDevice(name=name) for name in found)
        elif self._host:
            _add_devices(response, self._host, cards)
        return response

    def _runtime_has_cdi(self, runtime: str) -> bool:
        """containerd 1 drops CDI devices without a word, unless it was configured for them."""
        if self._cdi is CdiUse.AUTO:
            return not runtime.startswith(("containerd://1.", "docker://"))
        return self._cdi is CdiUse.ALWAYS


def _add_devices(response: pb.ContainerAllocateResponse, host: Host, cards: Sequence[Card]) -> None:
    """Access that only NVIDIA's hook granted is lost when systemd reloads."""
    root = host.driver().root
    for name in *(f"nvidia{card.minor}" for card in cards), *_CONTROL_DEVICES:
        places = (root / "dev" / name, PurePosixPath("/dev") / name)
        if found := next((place for place in places if host.path(place).exists()), None):
            response.devices.add(
                container_path=f"/dev/{name}", host_path=str(found), permissions="rw"
            )
    if root == GKE_DRIVER:  # There is no NVIDIA runtime to bring the libraries.
        response.mounts.add(container_path="/usr/local/nvidia", host_path=str(root), read_only=True)
        return
    for card in cards:  # A runtime that is set not to trust the variable reads these instead.
        path = f"/var/run/nvidia-container-devices/{card.uuid}"
        response.mounts.add(container_path=path, host_path="/dev/null", read_only=True)
