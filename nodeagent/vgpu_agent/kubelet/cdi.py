"""Finds the names under which the node's CDI specs know its GPUs."""

import logging
from collections.abc import Sequence
from pathlib import Path

import msgspec
import yaml

from vgpu_agent.gpus.cards import Card
from vgpu_agent.host import Host

log = logging.getLogger(__name__)

_FOLDERS = ("/etc/cdi", "/run/cdi")
_KINDS = ("nvidia.com/gpu", "k8s.device-plugin.nvidia.com/gpu")


class _Device(msgspec.Struct):
    name: str | int


class _Spec(msgspec.Struct):
    kind: str
    devices: list[_Device] = []


class CdiSpecs:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._names: dict[tuple[Path, int], set[str]] = {}

    def names_for(self, cards: Sequence[Card]) -> list[str] | None:
        """None unless one kind of spec names them all."""
        known = self._known()
        for kind in _KINDS:
            for names in (
                [f"{kind}={card.uuid}" for card in cards],
                [f"{kind}={card.index}" for card in cards],
            ):
                if known.issuperset(names):
                    return names
        return None

    def _known(self) -> set[str]:
        files = [
            (path, path.stat().st_mtime_ns)
            for folder in _FOLDERS
            for path in self._host.path(folder).glob("*")
            if path.suffix in (".json", ".yaml") and path.is_file()
        ]
        self._names = {
            key: self._names[key] if key in self._names else _read(key[0]) for key in files
        }
        return set().union(*self._names.values())


def _read(path: Path) -> set[str]:
    decode = msgspec.json.decode if path.suffix == ".json" else msgspec.yaml.decode
    try:
        spec = decode(path.read_bytes(), type=_Spec)
    except (OSError, ValueError, yaml.YAMLError) as error:
        log.warning("ignoring the CDI spec %s: %s", path, error)
        return set()
    return {f"{spec.kind}={device.name}" for device in spec.devices}
