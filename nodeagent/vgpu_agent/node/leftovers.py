"""Finds the resources that another GPU plugin has left behind on the Node.

The kubelet sets them to zero for good. It then fails each pod that still has one beside our
limits, while it ignores a resource that the Node does not list.
"""

import re
from collections.abc import Container
from pathlib import Path

import msgspec

from vgpu_agent.node import plugin_conflicts
from vgpu_api import names
from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Node

_OF_DIALECTS = re.compile(r"nvidia[.]com/(gpu|mig-)|volcano[.]sh/vgpu-|koordinator[.]sh/gpu")


class _Data(msgspec.Struct, rename="pascal"):
    """What the kubelet's device manager remembers."""

    registered_devices: dict[str, object] | None = None


class _Checkpoint(msgspec.Struct, rename="pascal"):
    """The file in which it does so."""

    data: _Data


def find(node: Node, aliases: Container[str], kubelet_dir: Path) -> list[str]:
    sides = node.status.capacity, node.status.allocatable
    zeroed = {
        name
        for side in sides
        for name in side
        if _is_foreign(name, aliases) and not any(quantity.parse(s.get(name, 0)) for s in sides)
    }
    return sorted(zeroed and zeroed - _awaited(kubelet_dir))


def _is_foreign(name: str, aliases: Container[str]) -> bool:
    is_known = name in aliases or name in plugin_conflicts.RESOURCES or _OF_DIALECTS.match(name)
    return bool(is_known) and name != names.GPU_OPERATOR_MARK


def _awaited(kubelet_dir: Path) -> set[str]:
    """Returns the resources whose plugins the kubelet has not given up on.

    A restarted kubelet shows those as zero too, but fails their pods and lists them again.
    """
    path = kubelet_dir / "device-plugins" / "kubelet_internal_checkpoint"
    try:
        checkpoint = msgspec.json.decode(path.read_bytes(), type=_Checkpoint)
    except (OSError, ValueError):
        return set()
    return set(checkpoint.data.registered_devices or ())
