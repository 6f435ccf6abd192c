"""Notices another plugin that hands out this node's GPUs."""

from collections.abc import Iterable

from vgpu_api import quantity
from vgpu_api.objects import Condition, Node
from vgpu_api.pods import Pod

_RESOURCES = (
    "nvidia.com/gpu",
    "nvidia.com/gpu.shared",
    "volcano.sh/vgpu-number",
    "koordinator.sh/gpu-core",
    "aliyun.com/gpu-mem",
)


def conflict(node: Node | None, pods: Iterable[Pod]) -> Condition | None:
    allocatable = node.status.allocatable if node else {}
    for resource in _RESOURCES:
        if quantity.parse(allocatable.get(resource, 0)):
            cure = "remove that plugin from this node"
            return _conflict("OtherPlugin", f"another plugin offers {resource} here; {cure}")
    for pod in pods:
        for container in pod.spec.init_containers + pod.spec.containers:
            for resource in _RESOURCES:
                if quantity.parse(container.resources.limits.get(resource, 0)):
                    return _conflict("OtherPods", f"pod {pod.key} holds {resource} here; drain it")
    return None


def _conflict(reason: str, message: str) -> Condition:
    return Condition("Conflict", "True", reason, f"no new slices: {message}")
