"""Nodes as they would be with nothing running and nothing wrong, to tell never from not now."""

import msgspec

from vgpu_api import names
from vgpu_api.k8s import quantity
from vgpu_api.vgpunodes import DEFAULT_SLOTS, Enforcement
from vgpu_operator.core.model.nodes import Gpu, Inventory, Node

# Kubernetes and its autoscalers add and remove these by themselves.
_PASSING_TAINTS = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "ToBeDeleted",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "karpenter.sh/",
)


def of_node(node: Node) -> Node:
    return Node(
        labels=node.labels,
        taints=tuple(taint for taint in node.taints if not taint.key.startswith(_PASSING_TAINTS)),
        allocatable={**node.allocatable, **dict.fromkeys(names.RESOURCES, quantity.LARGEST)},
        features=node.features,
    )


def of_inventory(inventory: Inventory) -> Inventory:
    return msgspec.structs.replace(
        inventory,
        gpus=tuple(map(_of_gpu, inventory.gpus)),
        enforcement=Enforcement.PRELOAD if inventory.awaits_cap else inventory.enforcement,
        awaits_cap="",
    )


def _of_gpu(gpu: Gpu) -> Gpu:
    return msgspec.structs.replace(
        gpu,
        memory_mib=gpu.memory_mib + gpu.foreign_mib,
        max_slice_mib=gpu.size_mib + gpu.foreign_mib,
        foreign_mib=0,
        slots=gpu.slots or DEFAULT_SLOTS,
        healthy=True,
        cordoned=False,
    )
