"""The CDI spec of each claim. The kubelet takes only names of CDI devices from a DRA driver."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from vgpu_agent import state
from vgpu_agent.host import CDI_FOLDER, Host
from vgpu_agent.slices.container_edits import ContainerEdits
from vgpu_api import claims

_KIND = f"{claims.DRIVER}/claim"
_VERSION = "0.5.0"  # The first that lets a name begin with a digit, as a UID can.


def name_of(uid: str, request: str) -> str:
    return f"{_KIND}={_device_name(uid, request)}"


class ClaimSpecs:
    """Keeps one file for each prepared claim, where the runtime looks for specs."""

    def __init__(self, host: Host) -> None:
        self._folder = host.path(CDI_FOLDER)

    @property
    def are_writable(self) -> bool:
        existing = next(each for each in (self._folder, *self._folder.parents) if each.exists())
        return os.access(existing, os.W_OK)

    def has(self, uid: str) -> bool:
        return self._file_of(uid).exists()

    def write(self, uid: str, requests: Mapping[str, ContainerEdits]) -> None:
        devices = [
            {"name": _device_name(uid, request), "containerEdits": _as_cdi(edits)}
            for request, edits in requests.items()
        ]
        spec = {"cdiVersion": _VERSION, "kind": _KIND, "devices": devices}
        self._folder.mkdir(parents=True, exist_ok=True)
        state.write_atomically(self._file_of(uid), msgspec.json.encode(spec))

    def remove(self, uid: str) -> None:
        self._file_of(uid).unlink(missing_ok=True)

    def _file_of(self, uid: str) -> Path:
        return self._folder / f"{claims.DRIVER}-claim-{uid}.json"


def _device_name(uid: str, request: str) -> str:
    return f"{uid}-{request}" if request else uid


def _as_cdi(edits: ContainerEdits) -> dict[str, Any]:
    binds = [
        {
            "hostPath": each.host_path,
            "containerPath": each.container_path,
            "options": ["rbind", "rprivate", "ro" if each.read_only else "rw"],
        }
        for each in edits.mounts
    ]
    # With tmpcopyup, runc and crun fill a new tmpfs with what it hides.
    copies = [
        {
            "type": "tmpfs",
            "hostPath": "tmpfs",
            "containerPath": path,
            "options": ["tmpcopyup", "nosuid", "nodev", "noexec", "mode=777", "size=16m"],
        }
        for path in edits.private_copies
    ]
    nodes = [
        {"path": each.container_path, "hostPath": each.host_path, "permissions": "rw"}
        for each in edits.device_nodes
    ]
    env = [f"{name}={value}" for name, value in edits.env.items()]
    return {"env": env, "mounts": binds + copies, "deviceNodes": nodes}
