"""The fields of a Pod that decide where it can run."""

from collections.abc import Collection
from typing import Any

import msgspec

from vgpu_api import quantity
from vgpu_api.errors import InvalidError
from vgpu_api.objects import Model, Object, Quantities, Quantity, Taint, TimedCondition
from vgpu_api.selectors import LabelSelector, NodeSelector, NodeTerm

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class Resources(Model, frozen=True):
    requests: Quantities = {}
    limits: Quantities = {}


class Port(Model, frozen=True):
    host_port: int = 0
    host_ip: str = msgspec.field(default="", name="hostIP")
    protocol: str = "TCP"


class RestartRule(Model, frozen=True):
    action: str = ""


class VolumeMount(Model, frozen=True):
    bind_mount_options: tuple[str, ...] = ()


class Container(Model, frozen=True):
    name: str
    resources: Resources = msgspec.field(default_factory=Resources)
    restart_policy: str = ""
    ports: tuple[Port, ...] = ()
    env_from: tuple[Model, ...] = ()
    restart_policy_rules: tuple[RestartRule, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()

    @property
    def requests(self) -> Quantities:
        """A limit without a request is also the request."""
        return self.resources.limits | self.resources.requests

    def settled(self, resource: str) -> Quantity:
        """The amount of an extended resource, whose request and limit must agree."""
        amount = self.requests[resource]
        if quantity.parse(self.resources.limits.get(resource, amount)) != quantity.parse(amount):
            raise InvalidError(f"the request for {resource} is not its limit; keep only the limit")
        return amount


class Toleration(Model, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and (self.operator == "Exists" or self.value == taint.value)
        )


class PreferredNodeTerm(Model, frozen=True):
    weight: int
    preference: NodeTerm


class NodeAffinity(Model, frozen=True):
    required: NodeSelector | None = msgspec.field(default=None, name=_REQUIRED)
    preferred: tuple[PreferredNodeTerm, ...] = msgspec.field(default=(), name=_PREFERRED)


class PodTerm(Model, frozen=True):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


class PreferredPodTerm(Model, frozen=True):
    weight: int
    pod_affinity_term: PodTerm


class PodAffinity(Model, frozen=True):
    required: tuple[PodTerm, ...] = msgspec.field(default=(), name=_REQUIRED)
    preferred: tuple[PreferredPodTerm, ...] = msgspec.field(default=(), name=_PREFERRED)


class Affinity(Model, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()

    @property
    def pod_terms(self) -> tuple[PodTerm, ...]:
        sides = self.pod_affinity, self.pod_anti_affinity
        preferred = (each.pod_affinity_term for side in sides for each in side.preferred)
        return *sides[0].required, *sides[1].required, *preferred


class SpreadConstraint(Model, frozen=True):
    max_skew: int
    topology_key: str
    when_unsatisfiable: str
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class PodSpec(Model, frozen=True):
    node_name: str = ""
    scheduler_name: str = ""
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    active_deadline_seconds: int | None = None
    termination_grace_period_seconds: int = 30
    host_network: bool = False
    host_users: bool = True
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources | None = None
    overhead: Quantities = {}
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    affinity: Affinity = Affinity()
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()
    volumes: tuple[dict[str, Any], ...] = ()
    scheduling_gates: tuple[Any, ...] = ()
    resource_claims: tuple[Any, ...] = ()
    workload_ref: Any = None
    scheduling_group: Any = None

    @property
    def all_containers(self) -> tuple[Container, ...]:
        """In the order in which the kubelet allocates."""
        return self.init_containers + self.containers

    @property
    def lasting_containers(self) -> list[Container]:
        """Sidecars and app containers: those that run for the pod's life."""
        sidecars = [each for each in self.init_containers if each.restart_policy == "Always"]
        return [*sidecars, *self.containers]

    def phases(self, among: Collection[str]) -> tuple[tuple[str, ...], ...]:
        """Which of the named containers run together.

        The lasting ones come first, then each init container with the sidecars started before it.
        """
        phases = [tuple(each.name for each in self.lasting_containers if each.name in among)]
        sidecars: list[str] = []
        for container in self.init_containers:
            if container.name in among and container.restart_policy == "Always":
                sidecars.append(container.name)
            elif container.name in among:
                phases.append((*sidecars, container.name))
        return tuple(phases)


class ContainerState(Model, frozen=True):
    running: Model | None = None


class ContainerStatus(Model, frozen=True):
    name: str
    container_id: str = msgspec.field(default="", name="containerID")
    state: ContainerState = ContainerState()
    resources: Resources | None = None
    allocated_resources: Quantities = {}

    @property
    def runtime_id(self) -> str:
        return self.container_id.rpartition("://")[2]


class PodStatus(Model, frozen=True):
    phase: str = ""
    qos_class: str = ""
    start_time: str | None = None
    nominated_node_name: str = ""
    resources: Resources | None = None
    allocated_resources: Quantities = {}
    conditions: tuple[TimedCondition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    ephemeral_container_statuses: tuple[ContainerStatus, ...] = ()

    @property
    def containers(self) -> tuple[ContainerStatus, ...]:
        return (
            self.init_container_statuses
            + self.container_statuses
            + self.ephemeral_container_statuses
        )

    def condition(self, kind: str) -> TimedCondition | None:
        return next((each for each in self.conditions if each.type == kind), None)


class Pod(Object, frozen=True):
    spec: PodSpec = msgspec.field(default_factory=PodSpec)
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")


# A field selector. A pod that finishes leaves a watch on it as if deleted.
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
