"""Nodes and VGPUNodes."""

import collections

from vgpu_api import mig
from vgpu_api.k8s import objects, requests
from vgpu_api.vgpunodes import UNKNOWN_LIBRARY, AgentStatus, Enforcement, Instance, VGPUNode
from vgpu_operator.core.model.nodes import Gpu, Inventory, Node

_LONGEST_MESSAGE = 400  # It is repeated in the status of each waiting pod.


def node(source: objects.Node, *, agent_is_down: bool = False) -> Node:
    return Node(
        labels=source.metadata.labels,
        taints=source.spec.taints,
        cordoned=source.spec.unschedulable,
        allocatable=requests.amounts(source.status.allocatable),
        features=source.status.declared_features,
        created=source.metadata.creation_timestamp or "",
        boot_id=source.status.node_info.boot_id,
        agent_is_down=agent_is_down,
    )


def inventory(source: VGPUNode) -> Inventory:
    uuids = collections.Counter(gpu.uuid for gpu in source.status.gpus)
    if repeated := [uuid for uuid, count in uuids.items() if count > 1]:
        return unusable(f"status.gpus lists {repeated[0]} more than once")
    cordons = source.spec.cordoned_gpus
    gpus = tuple(
        Gpu(
            uuid=gpu.uuid,
            index=gpu.index,
            model=gpu.model,
            memory_mib=gpu.memory_mib,
            max_slice_mib=gpu.max_slice_mib,
            foreign_mib=gpu.foreign_mib,
            topology=gpu.topology,
            slots=gpu.slots,
            cost=max(1, round(gpu.cost * 1000)),
            pool=source.status.pool,
            healthy=gpu.healthy,
            cdi=gpu.cdi,
            mig=(gpu.mig or Instance()) if mig.is_instance(gpu.uuid) else None,
            pcie_root=gpu.pcie_root,
            cordoned=bool(cordons) and gpu.is_among(cordons),
        )
        for gpu in source.status.gpus
    )
    return Inventory(
        gpus=gpus,
        has_instances=any(gpu.mig for gpu in gpus),
        pool=source.status.pool,
        enforcement=_reliable_level(source.status),
        awaits_cap=_why_no_cap(source.status),
        claims=source.status.claims,
        claims_reason=source.status.claims_reason[:_LONGEST_MESSAGE],
        unknown_cordons=tuple(sorted(source.status.unknown(cordons))),
        boot_id=source.status.boot_id,
    )


def _reliable_level(status: AgentStatus) -> str:
    doubtful = any(each.reason == UNKNOWN_LIBRARY for each in status.conditions)
    if doubtful and status.enforcement == Enforcement.PRELOAD:
        return Enforcement.WATCHDOG
    return status.enforcement


def _why_no_cap(status: AgentStatus) -> str:
    """Empty also where the watchdog is all that was asked for."""
    condition = status.missing_cap
    return (condition.message or condition.type)[:_LONGEST_MESSAGE] if condition else ""


def unusable(problem: str) -> Inventory:
    return Inventory(
        problem=f"its VGPUNode is broken: {problem}; delete it and the agent remakes it"
    )
