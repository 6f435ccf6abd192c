"""Queues, gangs' groups and disruption budgets."""

from collections.abc import Mapping

from vgpu_api import quantity
from vgpu_api.errors import InvalidError
from vgpu_api.sharing import DisruptionBudget, ForeignObject, PriorityClass, VGPUQueue
from vgpu_operator.core.sharing.budgets import Budget
from vgpu_operator.core.sharing.members import Group
from vgpu_operator.core.sharing.queues import Queue
from vgpu_operator.parsing.declarations import LEADER_WORKER_SETS, GroupKind

_IGNORED_FIELDS = (
    "minResources",
    "minTaskMember",
    "networkTopology",
    "subGroupPolicy",
    "subGroups",
    "topologyConstraint",
)


def queue(source: VGPUQueue) -> Queue:
    spec = source.spec
    try:
        return Queue(
            name=source.key,
            parent=spec.parent,
            guaranteed=quantity.parse(spec.guaranteed, scale=1000),
            limit=None if spec.limit is None else quantity.parse(spec.limit, scale=1000),
            weight=spec.weight,
            namespaces=frozenset(spec.namespaces),
            created=source.metadata.creation_timestamp or "",
        )
    except InvalidError as error:
        return Queue(name=source.key, problem=str(error))


def budget(source: DisruptionBudget) -> Budget | None:
    """One without a selector covers no pod."""
    if source.spec.selector is None:
        return None
    selector, allowed = source.spec.selector.requirements, source.status.disruptions_allowed
    return Budget(source.key, source.metadata.namespace, selector, allowed)


def group(kind: GroupKind, source: ForeignObject, classes: Mapping[str, PriorityClass]) -> Group:
    spec = source.spec
    if kind == LEADER_WORKER_SETS:
        # Its workers are then created only once the leader runs.
        return Group(size=int(spec.get("startupPolicy") == "LeaderReady"))
    size, named = spec.get("minMember"), classes.get(str(spec.get("priorityClassName")))
    return Group(
        size=max(1, size) if isinstance(size, int) else 1,
        queue=str(spec.get("queue") or ""),
        priority=named.value if named else None,
    )


def ignored_fields(kind: GroupKind, source: ForeignObject) -> list[str]:
    return (
        []
        if kind == LEADER_WORKER_SETS
        else [each for each in _IGNORED_FIELDS if source.spec.get(each)]
    )
