"""Chooses the nodes that stand for a cluster."""

from collections.abc import Iterable

from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Node
from vgpu_api.vgpunodes import VGPUNode
from vgpu_cli.doctor import nodes
from vgpu_cli.doctor.probe.trial import SLICE_MIB

_MOST = 5


def choose(vgpunodes: Iterable[VGPUNode], machines: Iterable[Node]) -> list[str]:
    """Returns the emptiest node of each kind that can take the pod now.

    If no node can, it returns one all the same, so that the pending pod says why.
    """
    by_name = {each.key: each for each in machines}
    known = [each for each in vgpunodes if each.key in by_name]
    known.sort(key=lambda each: (-_room_mib(each), each.key))
    by_kind: dict[object, str] = {}
    for each in known:
        node, status = by_name[each.key], each.status
        if _in_service(node) and _room_mib(each) >= SLICE_MIB and not nodes.lacks_its_cap(each):
            models = frozenset(gpu.model for gpu in status.gpus)
            runtime = node.status.node_info.container_runtime_version
            kind = models, status.driver_version, status.enforcement, status.simulated, runtime
            by_kind.setdefault(kind, each.key)
    return list(by_kind.values())[:_MOST] or [each.key for each in known[:1]]


def _room_mib(vgpunode: VGPUNode) -> int:
    if all(gpu.mig for gpu in vgpunode.status.gpus):
        return 0  # The probe's pod takes no instance.
    return quantity.parse(vgpunode.status.usage.get("largest", 0)) // quantity.MIB


def _in_service(node: Node) -> bool:
    down = any(each.type == "Ready" and each.status != "True" for each in node.status.conditions)
    return not (down or node.spec.unschedulable)
