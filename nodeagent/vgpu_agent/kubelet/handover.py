"""Turns a grant into what the container runtime needs to honour it."""

import enum
from collections.abc import Container, Mapping, Sequence
from pathlib import PurePosixPath

from vgpu_agent.gpus.cards import Card
from vgpu_agent.host import CONTROL_DEVICES, GKE_DRIVER, GKE_DRIVER_IN_CONTAINER, Host
from vgpu_agent.kubelet import cdi
from vgpu_agent.kubelet.cdi import CdiSpecs
from vgpu_agent.kubelet.grants import Grant
from vgpu_agent.runtime import RuntimeSettings
from vgpu_api import variables
from vgpu_api.objects import Condition
from vgpu_protos import deviceplugin_pb2 as pb

RUNTIME_NOT_READY = "RuntimeNotReady"


class CdiUse(enum.StrEnum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


class Handover:
    """`host` is None for simulated GPUs, which bring only variables into a container."""

    def __init__(self, host: Host | None, cdi_use: CdiUse, *, has_runtime_class: bool) -> None:
        self._host = host
        self._cdi = cdi_use
        self._has_runtime_class = has_runtime_class
        self._specs = host and CdiSpecs(host)

    def cdi_names(self, cards: Sequence[Card], runtime: str) -> dict[str, str]:
        """By UUID, for those of the node's GPUs that CDI can hand over now."""
        return self._specs.names_for(cards) if self._specs and self._uses_cdi(runtime) else {}

    def awaited_cdi_names(self, cards: Sequence[Card], runtime: str) -> dict[str, str]:
        """For a pod that comes before the GPU Operator's spec. Its start is then tried again."""
        if self._host and self._uses_cdi(runtime) and RuntimeSettings(self._host).needs_cdi:
            return {card.uuid: cdi.our_name_for(card) for card in cards}
        return {}

    def obstacle(self, cards: Sequence[Card], cdi_names: Container[str]) -> Condition | None:
        """Why a container would not get the driver."""
        host = self._host
        if host is None or all(card.uuid in cdi_names for card in cards):
            return None
        settings, driver = RuntimeSettings(host), host.driver()
        if self._cdi is not CdiUse.NEVER and settings.needs_cdi:
            return _not_ready(
                "NoCDI",
                "the GPU Operator's toolkit needs CDI, and its spec is missing or the runtime has "
                "CDI off. Check the toolkit's pod. If containerd 1.7 has enable_cdi, set "
                "agent.cdi=always; with the RuntimeClass nvidia-legacy, set agent.cdi=never",
            )
        if self._cdi is not CdiUse.NEVER and host.awaits_gpu_operator():
            return _not_ready(
                "NoToolkit",
                "the GPU Operator's validator has not passed the toolkit yet. Check its pod; if "
                "it is switched off, set agent.cdi=never",
            )
        if driver.root == GKE_DRIVER or driver.library is None:
            return None
        if not (settings.has_nvidia_runtime or host.has_gpu_operator()):
            cure = "install the NVIDIA Container Toolkit, and run `nvidia-ctk runtime configure`"
            return _no_runtime("NoToolkit", "found no NVIDIA runtime", cure)
        if settings.has_another_default and not self._has_runtime_class:
            cure = "set runtimeClassName=nvidia in the chart, or run `nvidia-ctk cdi generate`"
            return _no_runtime("NotDefault", "NVIDIA's runtime is not containerd's default", cure)
        return None

    def response(
        self, grant: Grant, cards: Sequence[Card], cdi_names: Mapping[str, str]
    ) -> pb.ContainerAllocateResponse:
        by_cdi = all(each.gpu in cdi_names for each in grant.slices)
        response = pb.ContainerAllocateResponse(
            envs=variables.of_slices(grant.slices, by_cdi=by_cdi)
        )
        if by_cdi:
            response.cdi_devices.extend(pb.CDIDevice(name=cdi_names[s.gpu]) for s in grant.slices)
        elif self._host:
            _add_devices(response, self._host, cards)
        return response

    def _uses_cdi(self, runtime: str) -> bool:
        """containerd 1 drops CDI devices without a word, unless it was configured for them."""
        if self._cdi is not CdiUse.AUTO:
            return self._cdi is CdiUse.ALWAYS
        if runtime.startswith("containerd://1.7") and self._host:
            return RuntimeSettings(self._host).enables_cdi
        return not runtime.startswith(("containerd://1.", "docker://"))


def _not_ready(reason: str, why: str) -> Condition:
    """Closes the node, since the kubelet would keep a wrong Allocate answer for good."""
    return Condition(RUNTIME_NOT_READY, "True", reason, f"no new slices: {why}")


def _no_runtime(reason: str, why: str, cure: str) -> Condition:
    """Only a report, since the runtime's files may be where we do not look."""
    message = f"{why}, and there is no usable CDI spec, so containers get no driver; {cure}"
    return Condition("NoRuntime", "True", reason, message)


def _add_devices(response: pb.ContainerAllocateResponse, host: Host, cards: Sequence[Card]) -> None:
    """Access that only NVIDIA's hook granted is lost when systemd reloads."""
    root = host.driver().root
    for name in *(f"nvidia{card.minor}" for card in cards), *CONTROL_DEVICES:
        places = (root / "dev" / name, PurePosixPath("/dev") / name)
        if found := next((place for place in places if host.path(place).exists()), None):
            response.devices.add(
                container_path=f"/dev/{name}", host_path=str(found), permissions="rw"
            )
    if root == GKE_DRIVER:  # There is no NVIDIA runtime to bring the libraries.
        response.mounts.add(
            container_path=GKE_DRIVER_IN_CONTAINER, host_path=str(root), read_only=True
        )
        return
    for card in cards:  # A runtime that is set not to trust the variable reads these instead.
        path = f"/var/run/nvidia-container-devices/{card.uuid}"
        response.mounts.add(container_path=path, host_path="/dev/null", read_only=True)
