"""The names under which CDI knows the node's GPUs.

The GPU Operator's toolkit writes a spec with one device, for all GPUs. The spec of single GPUs
comes from its device plugin, which we replace, so we split the first into one of our own.
A spec knows only the MIG instances that existed when it was written, so ours has those too.
"""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from vgpu_agent import state
from vgpu_agent.gpus.cards import Card
from vgpu_agent.host import CDI_FOLDER, CONTROL_DEVICES, Host
from vgpu_agent.slices import capabilities
from vgpu_api import names
from vgpu_api.k8s.objects import Model

log = logging.getLogger(__name__)

_FOLDERS = ("/etc/cdi", CDI_FOLDER)
_OUR_FILE = f"{CDI_FOLDER}/vgpu.io-gpu.json"
# Not k8s.device-plugin.nvidia.com/gpu. That spec is gone after a reboot, and the kubelet would
# go on asking for its names.
_TOOLKIT_KIND, _ALL_GPUS_KIND = "nvidia.com/gpu", "management.nvidia.com/gpu"
_GPU_MAJOR = 195


class _Edits(Model, frozen=True):
    """What a CDI device adds to a container. Mounts and hooks are shared, in `_Spec`."""

    device_nodes: tuple[dict[str, Any], ...] = ()
    additional_gids: tuple[int, ...] = ()


class _Device(Model, frozen=True):
    """One named device of a CDI spec."""

    name: str | int
    container_edits: _Edits = _Edits()


class _Spec(Model, frozen=True):
    """A CDI spec file."""

    kind: str
    cdi_version: str = ""
    devices: tuple[_Device, ...] = ()
    container_edits: dict[str, Any] = {}


class CdiSpecs:
    """Reads the host's CDI specs, and writes our own where the GPU Operator or MIG needs it."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._specs: dict[tuple[Path, int], _Spec | None] = {}
        self._complaint = ""

    def names_for(self, cards: Sequence[Card]) -> dict[str, str]:
        """The name of each GPU that has one, by UUID. It also keeps our own spec up to date."""
        specs = [spec for spec in self._current() if not self._is_of_an_old_driver(spec)]
        if all_gpus := next((spec for spec in specs if spec.kind == _ALL_GPUS_KIND), None):
            specs = [spec for spec in specs if spec.kind != names.GPU]
            specs += self._save(_split(all_gpus, cards, self._host))
        elif toolkit := next((spec for spec in specs if spec.kind == _TOOLKIT_KIND), None):
            specs += self._save(_of_instances(toolkit, cards, self._host))
        known = {f"{spec.kind}={device.name}" for spec in specs for device in spec.devices}
        return {
            card.uuid: found[0]
            for card in cards
            if (found := [name for name in _possible_names(card) if name in known])
        }

    def _current(self) -> list[_Spec]:
        files = {}
        for folder in _FOLDERS:
            for path in sorted(self._host.path(folder).glob("*")):
                try:
                    key = path, path.stat().st_mtime_ns
                except OSError:  # It is being replaced.
                    continue
                if path.suffix in (".json", ".yaml") and path.is_file():
                    files[key] = self._specs[key] if key in self._specs else _read(path)
        self._specs = files
        return list(filter(None, files.values()))

    def _is_of_an_old_driver(self, spec: _Spec) -> bool:
        """A spec names libcuda with its version, and no container starts once that file is gone."""
        mounts = spec.container_edits.get("mounts")
        mounts = mounts if isinstance(mounts, list) else []
        sources = (str(mount.get("hostPath")) for mount in mounts if isinstance(mount, dict))
        return any(
            not os.path.lexists(self._host.path(source))
            for source in sources
            if re.fullmatch(r"/.*/libcuda\.so\.[\d.]+", source)
        )

    def _save(self, spec: _Spec) -> list[_Spec]:
        """Writes our spec if it has devices and has changed. Returns [] where that fails."""
        path = self._host.path(_OUR_FILE)
        if spec.devices and spec not in self._specs.values():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                state.write_atomically(path, msgspec.json.encode(spec))
            except OSError as error:
                if str(error) != self._complaint:
                    log.error("cannot write our CDI spec: %s. Upgrade the chart too.", error)
                self._complaint = str(error)
                return []
        return [spec]


def our_name_for(card: Card) -> str:
    return f"{names.GPU}={card.uuid}"


def _possible_names(card: Card) -> list[str]:
    if card.instance:  # Its position may be another instance's by now.
        return [our_name_for(card), f"{_TOOLKIT_KIND}={card.uuid}"]
    return [
        f"{_TOOLKIT_KIND}={card.uuid}",
        f"{_TOOLKIT_KIND}={card.index}",
        our_name_for(card),
    ]


def _split(all_gpus: _Spec, cards: Sequence[Card], host: Host) -> _Spec:
    """Each GPU gets its own device node and the control nodes, but not those that manage MIG."""
    edits = all_gpus.devices[0].container_edits if all_gpus.devices else _Edits()
    devices = []
    for card in cards:
        own = f"/dev/nvidia{card.minor}"
        wanted = (own, *(f"/dev/{name}" for name in CONTROL_DEVICES))
        nodes = tuple(node for node in edits.device_nodes if node.get("path") in wanted)
        access = _access_to(card, host)
        if any(node["path"] == own for node in nodes) and (access or not card.instance):
            devices.append(_Device(card.uuid, _Edits(nodes + access, edits.additional_gids)))
    return msgspec.structs.replace(all_gpus, kind=names.GPU, devices=tuple(devices))


def _of_instances(toolkit: _Spec, cards: Sequence[Card], host: Host) -> _Spec:
    """A spec of the MIG instances, with the driver and control nodes of the toolkit's spec."""
    devices = []
    for card in cards:
        if card.minor is not None and (access := _access_to(card, host)):
            own = _device_node(f"nvidia{card.minor}", _GPU_MAJOR, card.minor)
            devices.append(_Device(card.uuid, _Edits((own, *access))))
    return msgspec.structs.replace(toolkit, kind=names.GPU, devices=tuple(devices))


def _access_to(card: Card, host: Host) -> tuple[dict[str, Any], ...]:
    return tuple(_device_node(each.name, *each) for each in capabilities.of(card, host))


def _device_node(name: str, major: int, minor: int) -> dict[str, Any]:
    return {"path": f"/dev/{name}", "type": "c", "major": major, "minor": minor}


def _read(path: Path) -> _Spec | None:
    decode = msgspec.json.decode if path.suffix == ".json" else msgspec.yaml.decode
    try:
        # Through JSON, which refuses what only YAML can say, such as a list that holds itself.
        return msgspec.json.decode(msgspec.json.encode(decode(path.read_bytes())), type=_Spec)
    except (OSError, TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
        log.warning("ignoring the CDI spec %s: %s", path, error)
        return None
