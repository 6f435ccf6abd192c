"""What the runtime adds to a container, as data that a device plugin or CDI can deliver."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Mount:
    """A file or folder of the host that is bound into the container."""

    container_path: str
    host_path: str
    read_only: bool = True


@dataclasses.dataclass(frozen=True)
class DeviceNode:
    """A device of the host that the container may read and write."""

    container_path: str
    host_path: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContainerEdits:
    """Everything that one container gets with its slices."""

    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    mounts: tuple[Mount, ...] = ()
    private_copies: tuple[str, ...] = ()
    """Folders of which each container gets a writable copy as it starts. Only CDI can do that."""
    device_nodes: tuple[DeviceNode, ...] = ()
    cdi_devices: tuple[str, ...] = ()

    def plus(self, other: "ContainerEdits") -> "ContainerEdits":
        return ContainerEdits(
            env={**self.env, **other.env},
            mounts=self.mounts + other.mounts,
            private_copies=self.private_copies + other.private_copies,
            device_nodes=self.device_nodes + other.device_nodes,
            cdi_devices=self.cdi_devices + other.cdi_devices,
        )
