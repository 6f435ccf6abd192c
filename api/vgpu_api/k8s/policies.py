"""VGPUQueues, and the other objects that bear on whose turn it is and who may be evicted."""

from typing import Any

import msgspec

from vgpu_api.k8s.objects import Model, Object, Quantities, Quantity
from vgpu_api.k8s.selectors import LabelSelector, Requirement, Requirements


class PoolSpec(Model, frozen=True):
    """What a VGPUQueue has of one pool."""

    guaranteed: Quantity = 0
    limit: Quantity | None = None


class QueueSpec(Model, frozen=True):
    """A VGPUQueue's `spec`. crds/vgpuqueues.yaml describes each field."""

    parent: str = ""
    guaranteed: Quantity = 0
    limit: Quantity | None = None
    pools: dict[str, PoolSpec] = {}
    weight: float = 1
    min_runtime: str | int | None = None
    idle_after: str | int | None = None
    namespaces: tuple[str, ...] = ()


class VGPUQueue(Object, frozen=True):
    """A queue, which gives its pods a guarantee, a limit and a weight."""

    spec: QueueSpec = QueueSpec()
    status: dict[str, Any] = {}


class BudgetSpec(Model, frozen=True):
    """A PodDisruptionBudget's `spec`."""

    selector: LabelSelector | None = None


class BudgetStatus(Model, frozen=True):
    """A PodDisruptionBudget's `status`."""

    disruptions_allowed: int = 0


class DisruptionBudget(Object, frozen=True):
    """A PodDisruptionBudget, which limits how many of its pods may be evicted."""

    spec: BudgetSpec = BudgetSpec()
    status: BudgetStatus = BudgetStatus()


class ScopeRequirement(Model, frozen=True):
    """One expression in a ResourceQuota's scope selector."""

    scope_name: str
    operator: str
    values: tuple[str, ...] = ()


class ScopeSelector(Model, frozen=True):
    """The expressions that choose which pods a ResourceQuota covers."""

    match_expressions: tuple[ScopeRequirement, ...] = ()


class QuotaSpec(Model, frozen=True):
    """A ResourceQuota's `spec`."""

    hard: Quantities = {}
    scopes: tuple[str, ...] = ()
    scope_selector: ScopeSelector = ScopeSelector()

    @property
    def requirements(self) -> Requirements:
        """Its scopes, as a selector on a pod's."""
        return tuple(Requirement(scope, "Exists") for scope in self.scopes) + tuple(
            Requirement(each.scope_name, each.operator, each.values)
            for each in self.scope_selector.match_expressions
        )


class QuotaStatus(Model, frozen=True):
    """A ResourceQuota's `status`."""

    used: Quantities = {}


class ResourceQuota(Object, frozen=True):
    """A ResourceQuota, which limits what the pods of a namespace may ask for."""

    spec: QuotaSpec = msgspec.field(default_factory=QuotaSpec)
    status: QuotaStatus = msgspec.field(default_factory=QuotaStatus)


class LimitRangeItem(Model, frozen=True):
    """The least and the most that each container, or each pod, may ask for."""

    type: str = ""
    min: Quantities = {}
    max: Quantities = {}


class LimitRangeSpec(Model, frozen=True):
    """A LimitRange's `spec`."""

    limits: tuple[LimitRangeItem, ...] = ()


class LimitRange(Object, frozen=True):
    """A LimitRange. Kubernetes holds new pods to it, and we hold resizes."""

    spec: LimitRangeSpec = LimitRangeSpec()


class PriorityClass(Object, frozen=True):
    """A PriorityClass, which gives its pods a priority and a preemption policy."""

    value: int = 0
    preemption_policy: str = ""


class ForeignObject(Object, frozen=True):
    """Another project's resource, whose schema we do not control."""

    api_version: str = ""
    kind: str = ""
    spec: dict[str, Any] = {}
    status: dict[str, Any] = {}
