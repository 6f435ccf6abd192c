"""The fields of a Pod that decide where it can run."""

from collections.abc import Collection
from typing import Any

import msgspec

from vgpu_api.errors import InvalidError
from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Model, Object, Quantities, Quantity, Taint, TimedCondition
from vgpu_api.k8s.selectors import LabelSelector, NodeSelector, NodeTerm

MIRROR = "kubernetes.io/config.mirror"  # The annotation of a static pod.

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class ContainerClaim(Model, frozen=True):
    """One of its pod's resource claims that a container uses: one request of it, or else all."""

    name: str
    request: str = ""


class PodClaim(Model, frozen=True):
    """An entry in a pod's `spec.resourceClaims`, or in its `status.resourceClaimStatuses`."""

    name: str
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class Resources(Model, frozen=True):
    """The requests and limits of a container, a pod or a claim."""

    requests: Quantities = {}
    limits: Quantities = {}
    claims: tuple[ContainerClaim, ...] = ()


class Port(Model, frozen=True):
    """A container's port, of which only the side on the host matters here."""

    host_port: int = 0
    host_ip: str = msgspec.field(default="", name="hostIP")
    protocol: str = "TCP"


class RestartRule(Model, frozen=True):
    """An entry in a container's `restartPolicyRules`."""

    action: str = ""


class VolumeMount(Model, frozen=True):
    """An entry in a container's `volumeMounts`."""

    bind_mount_options: tuple[str, ...] = ()


class Container(Model, frozen=True):
    """An app container or an init container in a pod's `spec`."""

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
    """A pod's permission to run on nodes with a matching taint."""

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
    """A node selector term that a pod prefers, with its weight."""

    weight: int
    preference: NodeTerm


class NodeAffinity(Model, frozen=True):
    """The nodes that a pod requires, and those that it prefers."""

    required: NodeSelector | None = msgspec.field(default=None, name=_REQUIRED)
    preferred: tuple[PreferredNodeTerm, ...] = msgspec.field(default=(), name=_PREFERRED)


class PodTerm(Model, frozen=True):
    """A pod affinity term: a set of pods, and the node label that says what is near them."""

    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


class PreferredPodTerm(Model, frozen=True):
    """A pod affinity term that a pod prefers, with its weight."""

    weight: int
    pod_affinity_term: PodTerm


class PodAffinity(Model, frozen=True):
    """The required and preferred terms of a pod's affinity, or of its anti-affinity."""

    required: tuple[PodTerm, ...] = msgspec.field(default=(), name=_REQUIRED)
    preferred: tuple[PreferredPodTerm, ...] = msgspec.field(default=(), name=_PREFERRED)


class Affinity(Model, frozen=True):
    """A pod's `spec.affinity`."""

    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()

    @property
    def pod_terms(self) -> tuple[PodTerm, ...]:
        sides = self.pod_affinity, self.pod_anti_affinity
        preferred = (each.pod_affinity_term for side in sides for each in side.preferred)
        return *self.pod_affinity.required, *self.pod_anti_affinity.required, *preferred


class SpreadConstraint(Model, frozen=True):
    """An entry in a pod's `topologySpreadConstraints`."""

    max_skew: int
    topology_key: str
    when_unsatisfiable: str
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class SchedulingGroup(Model, frozen=True):
    """The PodGroup of Kubernetes' own that a pod is in."""

    pod_group_name: str = ""


class PodSpec(Model, frozen=True):
    """A Pod's `spec`."""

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
    resource_claims: tuple[PodClaim, ...] = ()
    workload_ref: Any = None
    scheduling_group: SchedulingGroup | None = None

    @property
    def all_containers(self) -> tuple[Container, ...]:
        """The containers in the order in which the kubelet allocates: init containers first."""
        return self.init_containers + self.containers

    @property
    def lasting_containers(self) -> list[Container]:
        """The sidecars and app containers, which run for as long as the pod does."""
        sidecars = [each for each in self.init_containers if each.restart_policy == "Always"]
        return [*sidecars, *self.containers]

    def phases(self, among: Collection[str]) -> tuple[tuple[str, ...], ...]:
        """Returns the groups of the named containers that run at the same time.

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
    """A container's state, of which we read only whether it is running."""

    running: Model | None = None


class ContainerStatus(Model, frozen=True):
    """What the kubelet reports of one container."""

    name: str
    container_id: str = msgspec.field(default="", name="containerID")
    state: ContainerState = ContainerState()
    resources: Resources | None = None
    allocated_resources: Quantities = {}

    @property
    def runtime_id(self) -> str:
        return self.container_id.rpartition("://")[2]


class PodStatus(Model, frozen=True):
    """A Pod's `status`."""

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
    resource_claim_statuses: tuple[PodClaim, ...] = ()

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
    """A Kubernetes Pod."""

    spec: PodSpec = msgspec.field(default_factory=PodSpec)
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")


# A field selector. A pod that finishes leaves a watch on it as if deleted.
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
