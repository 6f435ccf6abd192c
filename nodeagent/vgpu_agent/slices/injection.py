"""Brings a grant's GPUs and their driver into its container, by CDI or by NVIDIA's runtime."""

import enum
from collections.abc import Container, Sequence
from pathlib import PurePosixPath

from vgpu_agent.gpus.cards import Card
from vgpu_agent.host import CONTROL_DEVICES, GKE_DRIVER, GKE_DRIVER_IN_CONTAINER, Host
from vgpu_agent.node.runtime import RuntimeSettings
from vgpu_agent.slices import capabilities, cdi
from vgpu_agent.slices.cdi import CdiSpecs
from vgpu_agent.slices.checkpoint import Grant
from vgpu_agent.slices.container_edits import ContainerEdits, DeviceNode, Mount
from vgpu_api import variables
from vgpu_api.k8s.objects import Condition
from vgpu_api.vgpunodes import RUNTIME_NOT_READY


class CdiUse(enum.StrEnum):
    """Whether GPUs are injected by CDI."""

    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


class Injector:
    """Chooses how GPUs reach containers on this node.

    `host` is None for simulated GPUs, which bring only variables into a container.
    """

    def __init__(self, host: Host | None, cdi_use: CdiUse, *, has_runtime_class: bool) -> None:
        self._host = host
        self._cdi = cdi_use
        self._has_runtime_class = has_runtime_class
        self._specs = host and CdiSpecs(host)
        self._last_names: dict[str, str] = {}

    def cdi_names(self, cards: Sequence[Card], runtime: str) -> dict[str, str]:
        """The CDI name of each GPU that has a usable one, by UUID."""
        cards = [card for card in cards if not card.mig]
        names = self._specs.names_for(cards) if self._specs and self._uses_cdi(runtime) else {}
        self._last_names |= names
        return names

    def obstacle(self, cards: Sequence[Card], cdi_names: Container[str]) -> Condition | None:
        """Why a container would not get the driver."""
        host = self._host
        if host is None or all(card.mig or card.uuid in cdi_names for card in cards):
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

    def edits_for(
        self, grant: Grant, own: Sequence[Card], listed: Sequence[Card], runtime: str
    ) -> ContainerEdits:
        """`own` are the grant's GPUs, and `listed` all that NVML lists."""
        current = self.cdi_names(listed, runtime)
        # The kubelet keeps our answer for good, so it must work once a failed GPU is back.
        failed = {card.uuid for card in own} - {card.uuid for card in listed}
        earlier = {uuid: name for uuid, name in self._last_names.items() if uuid in failed}
        names = self._awaited_cdi_names(own, runtime) | earlier | current
        by_cdi = all(each.gpu in names for each in grant.slices)
        env = variables.of_slices(grant.slices, by_cdi=by_cdi)
        if by_cdi:
            return ContainerEdits(env=env, cdi_devices=tuple(names[s.gpu] for s in grant.slices))
        if self._host is None:
            return ContainerEdits(env=env)
        return ContainerEdits(
            env=env, mounts=_mounts(self._host, own), device_nodes=_device_nodes(self._host, own)
        )

    def _awaited_cdi_names(self, cards: Sequence[Card], runtime: str) -> dict[str, str]:
        """The names that our spec will have. A pod that comes before it is started again later."""
        if self._host and self._uses_cdi(runtime) and RuntimeSettings(self._host).needs_cdi:
            return {card.uuid: cdi.our_name_for(card) for card in cards}
        return {}

    def _uses_cdi(self, runtime: str) -> bool:
        return not why_no_cdi(self._cdi, runtime, self._host)


def why_no_cdi(use: CdiUse, runtime: str, host: Host | None) -> str:
    """Why CDI cannot be used, and the cure. A runtime without it silently drops CDI devices."""
    if use is not CdiUse.AUTO:
        return "" if use is CdiUse.ALWAYS else "the chart has agent.cdi=never; set it to auto"
    if runtime.startswith("containerd://1.7"):
        is_off = not (host and RuntimeSettings(host).enables_cdi)
    elif runtime.startswith(("containerd://1.", "docker://")):
        return f"{runtime} has no CDI; upgrade to containerd 1.7 or later, or to CRI-O"
    else:
        is_off = bool(host and "containerd" in runtime and RuntimeSettings(host).disables_cdi)
    if is_off:
        return (
            "containerd has CDI off; set enable_cdi = true in its configuration and restart it. "
            "If it has that already, set agent.cdi=always in the chart"
        )
    return ""


def _not_ready(reason: str, why: str) -> Condition:
    """This closes the node, since the kubelet would keep a wrong Allocate answer for good."""
    return Condition(RUNTIME_NOT_READY, "True", reason, f"no new slices: {why}")


def _no_runtime(reason: str, why: str, cure: str) -> Condition:
    """This is only a report, since the runtime's files may be where we do not look."""
    message = f"{why}, and there is no usable CDI spec, so containers get no driver; {cure}"
    return Condition("NoRuntime", "True", reason, message)


def _device_nodes(host: Host, cards: Sequence[Card]) -> tuple[DeviceNode, ...]:
    """The answer lists these, since a reload of systemd revokes what NVIDIA's hook granted."""
    root, nodes = host.driver().root, []
    own = dict.fromkeys(f"nvidia{card.minor}" for card in cards)
    access = (each.name for card in cards for each in capabilities.of(card, host))
    for name in *own, *access, *CONTROL_DEVICES:
        places = (root / "dev" / name, PurePosixPath("/dev") / name)
        if found := next((place for place in places if host.path(place).exists()), None):
            nodes.append(DeviceNode(f"/dev/{name}", str(found)))
    return tuple(nodes)


def _mounts(host: Host, cards: Sequence[Card]) -> tuple[Mount, ...]:
    if host.driver().root == GKE_DRIVER:  # There is no NVIDIA runtime to bring the libraries.
        return (Mount(GKE_DRIVER_IN_CONTAINER, str(GKE_DRIVER)),)
    # A runtime that is set not to trust the variable reads these instead.
    folder = "/var/run/nvidia-container-devices"
    return tuple(Mount(f"{folder}/{card.uuid}", "/dev/null") for card in cards)
