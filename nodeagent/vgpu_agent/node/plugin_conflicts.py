"""Notices another plugin that hands out this node's GPUs."""

from collections.abc import Container, Iterable, Sequence

from vgpu_api import asked, mig, slices
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Condition, Node, NodeStatus
from vgpu_api.k8s.pods import Pod

RESOURCES = (
    "nvidia.com/gpu",
    "nvidia.com/gpu.shared",
    "volcano.sh/vgpu-number",
    "koordinator.sh/gpu",
    "koordinator.sh/gpu-core",
    "koordinator.sh/gpu-memory",
    "koordinator.sh/gpu-memory-ratio",
    "aliyun.com/gpu-mem",
)
_DRA_DRIVERS = ("gpu.nvidia.com", "hami-core-gpu.project-hami.io")


def find(
    node: Node | None,
    pods: Iterable[Pod],
    resources: Sequence[str],
    shared_since: str | None,
    dra_drivers: Container[str] = (),
) -> Condition | None:
    """Returns the first conflict. `shared_since` is when the node's VGPUNode was created."""
    status = node.status if node else NodeStatus()
    resources = [*resources, *(r for r in status.capacity if r.startswith(mig.NVIDIA_RESOURCE))]
    for resource in resources:
        if quantity.parse(status.allocatable.get(resource, 0)):
            cure = "remove that plugin from this node"
            return _conflict("OtherPlugin", f"another plugin offers {resource} here; {cure}")
    for driver in _DRA_DRIVERS:
        if driver in dra_drivers:
            cure = "remove that driver's GPU plugin from this node"
            return _conflict("OtherPlugin", f"the DRA driver {driver} offers these GPUs; {cure}")
    # With no such driver, a pod that asks for what the Node does not list is given nothing.
    listed = [resource for resource in resources if resource in status.capacity]
    for pod in pods:
        is_new = shared_since and (pod.metadata.creation_timestamp or "") > shared_since
        for container in pod.spec.all_containers:
            for resource in listed if is_new else resources:
                amount = container.resources.limits.get(resource, 0)
                if quantity.parse(amount) and not _is_translated(pod, resource):
                    return _conflict("OtherPods", f"pod {pod.key} holds {resource} here; drain it")
    return None


def _is_translated(pod: Pod, resource: str) -> bool:
    """Says whether the pod has slices in place of this resource. A record alone is no proof."""
    try:
        return resource in asked.foreign_resources(pod) and bool(slices.of_pod(pod))
    except InvalidError:
        return False


def _conflict(reason: str, message: str) -> Condition:
    return Condition("Conflict", "True", reason, f"no new slices: {message}")
