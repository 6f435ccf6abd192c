"""Finds the node and the GPUs that a command line names."""

import urllib.parse
from collections.abc import Sequence

from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.errors import InvalidError
from vgpu_api.vgpunodes import GpuStatus, VGPUNode


def path_of(node: str) -> str:
    return f"{paths.VGPUNODES}/{urllib.parse.quote(node, safe='')}"


async def vgpunode(kube: Kube, node: str) -> VGPUNode:
    if not node or (found := await kube.find(path_of(node), VGPUNode)) is None:
        raise InvalidError(f"there is no VGPUNode {node}; see kubectl get vgpunodes")
    return found


def gpus(node: VGPUNode, names: Sequence[str]) -> list[GpuStatus]:
    """The named GPUs, or all of the node's if there are no names."""
    if unknown := node.status.unknown(names):
        raise InvalidError(f"{node.key} has no GPU {unknown[0]}; see vgpu status {node.key}")
    return [gpu for gpu in node.status.gpus if not names or gpu.is_among(names)]


def title(gpu: GpuStatus) -> str:
    return f"GPU {gpu.number} ({gpu.uuid})"
