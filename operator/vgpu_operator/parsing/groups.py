"""PodGroups: Volcano's, KAI's, those of scheduler-plugins and Koordinator, and Kubernetes' own."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Model, Quantities
from vgpu_api.k8s.policies import ForeignObject, PriorityClass
from vgpu_operator.core.model.gangs import Group
from vgpu_operator.core.model.pods import PROTECTED_PRIORITY, GangTopology, Roles
from vgpu_operator.core.model.queue_tree import DEFAULT
from vgpu_operator.parsing import keys, min_resources, topologies
from vgpu_operator.parsing.conventions import KAI, KUBERNETES, GroupKind
from vgpu_operator.parsing.dialects import options, verdicts
from vgpu_operator.parsing.dialects.options import DialectOptions

Fields = dict[str, Any]


class _SubGroup(Model, frozen=True):
    """A subgroup of KAI's. Only those without children have pods."""

    name: str
    parent: str | None = None
    min_member: int | None = None
    min_sub_group: int | None = None
    topology_constraint: Fields | None = None


class _GangPolicy(Model, frozen=True):
    """The size of a gang of Kubernetes' own."""

    min_count: int = 1


class _Policy(Model, frozen=True):
    """Without `gang`, the pods of Kubernetes' own PodGroup are placed one by one."""

    gang: _GangPolicy | None = None


class _Spec(Model, frozen=True):
    """The `spec` of any project's PodGroup. No two give one name different meanings."""

    min_member: int = 0
    min_task_member: dict[str, int] = {}
    min_resources: Quantities = {}
    queue: str = ""
    priority_class_name: str = ""
    network_topology: Fields = {}
    sub_group_policy: list[Any] = []

    sub_groups: tuple[_SubGroup, ...] = ()
    min_sub_group: int | None = None
    preemptibility: str = ""
    preemption_delay: str = ""
    staleness_grace_period: str = ""
    topology_constraint: Fields = {}

    scheduling_policy: _Policy = _Policy()
    scheduling_constraints: Fields = {}
    resource_claims: list[Any] = []
    parent_composite_pod_group_name: str = ""
    disruption_mode: str | Fields = ""
    priority: int | None = None
    preemption_policy: str = ""


def parse(
    kind: GroupKind,
    source: ForeignObject,
    classes: Mapping[str, PriorityClass],
    dialects: DialectOptions = options.DEFAULT,
) -> Group:
    try:
        spec = _spec_of(source)
        needs = min_resources.parse(spec.min_resources, dialects)
    except (msgspec.ValidationError, InvalidError) as error:
        return Group(size=1, problem=f"it cannot be read ({error}); correct it")
    try:
        topology, pool = _topology_of(source, spec), keys.node_pool(source.metadata)
    except (msgspec.ValidationError, InvalidError) as error:
        return Group(size=1, problem=str(error))
    named, roles = classes.get(spec.priority_class_name), _roles(spec)
    priority = named.value if named and spec.priority is None else spec.priority
    size = max(1, spec.min_member, sum(count for _, count in roles))
    if kind == KUBERNETES.group:
        # Pods that share a domain are a gang, even where they start one by one.
        gang = spec.scheduling_policy.gang
        size = gang.min_count if gang else int(bool(topology))
    problem = verdicts.first_refusal(source.metadata.labels, source.metadata.annotations)
    for field in _unsupported(spec):
        problem = f"vgpu does not support spec.{field}; remove it"
    return Group(
        size=size,
        roles=roles,
        min_resources=needs,
        topology=topology,
        pool=pool,
        queue="" if spec.queue == DEFAULT else spec.queue,  # The CRD fills that in unasked.
        priority=priority,
        may_evict="Never" not in (spec.preemption_policy, named and named.preemption_policy),
        non_preemptible=_is_non_preemptible(spec, priority) if kind == KAI.group else None,
        has_no_surplus=spec.disruption_mode in ("PodGroup", {"all": {}}),
        problem=problem,
    )


def warning(source: ForeignObject) -> str:
    """Names the wishes that have no effect, and the levels that are taken for labels."""
    try:
        spec = _spec_of(source)
        topology = _topology_of(source, spec)
    except (msgspec.ValidationError, InvalidError):
        return ""
    wishes = {
        "networkTopology": _unnamed_tier(spec) == "soft",
        "subGroups[].topologyConstraint": _a_subgroup_has(spec, "preferredTopologyLevel"),
        "stalenessGracePeriod": spec.staleness_grace_period,
    }
    fields = ", ".join(f"spec.{field}" for field, is_set in wishes.items() if is_set)
    ignored = fields and f"vgpu ignores {fields}: it is not supported."
    return f"{ignored} {topology.caveat if topology else ''}".strip()


def _topology_of(source: ForeignObject, spec: _Spec) -> GangTopology | None:
    native = msgspec.convert(spec.scheduling_constraints.get("topology") or [], list[Fields])
    return topologies.of_levels(
        [
            *topologies.in_kais_constraint(spec.topology_constraint),
            *topologies.in_volcanos_topology(spec.network_topology),
            *topologies.in_kubernetes_constraints(native),
            *topologies.in_keys(source.metadata.annotations),
        ]
    )


def _unnamed_tier(spec: _Spec) -> str:
    """The mode of a Volcano topology that names no tier, or else nothing."""
    if not spec.network_topology or any(topologies.in_volcanos_topology(spec.network_topology)):
        return ""
    return "soft" if spec.network_topology.get("mode") == "soft" else "hard"


def _a_subgroup_has(spec: _Spec, level: str) -> bool:
    return any((each.topology_constraint or {}).get(level) for each in spec.sub_groups)


def _spec_of(source: ForeignObject) -> _Spec:
    return msgspec.convert({k: v for k, v in source.spec.items() if v is not None}, _Spec)


def _roles(spec: _Spec) -> Roles:
    """Volcano ignores the minimums of the tasks where they add up to more than the gang's."""
    if sum(spec.min_task_member.values()) > spec.min_member or spec.min_sub_group == 0:
        return ()
    parents = {each.parent for each in spec.sub_groups}
    optional = {each.name for each in spec.sub_groups if each.min_sub_group == 0}
    leaves = (g for g in spec.sub_groups if g.name not in parents and g.parent not in optional)
    counts = spec.min_task_member | {each.name: each.min_member or 0 for each in leaves}
    return tuple(sorted((role, count) for role, count in counts.items() if count > 0))


def _is_non_preemptible(spec: _Spec, priority: int | None) -> bool | None:
    if spec.preemptibility:
        return spec.preemptibility == "non-preemptible"
    return None if priority is None else priority >= PROTECTED_PRIORITY


def _unsupported(spec: _Spec) -> Iterator[str]:
    children = collections.Counter(each.parent or None for each in spec.sub_groups)
    wanted = {None: spec.min_sub_group} | {g.name: g.min_sub_group for g in spec.sub_groups}
    required = {
        "networkTopology without highestTierName": _unnamed_tier(spec) == "hard",
        "subGroupPolicy": spec.sub_group_policy,
        "subGroups[].topologyConstraint": _a_subgroup_has(spec, "requiredTopologyLevel"),
        "minSubGroup below the number of subgroups": any(
            least and least < children[name] for name, least in wanted.items()
        ),
        "preemptionDelay": spec.preemption_delay not in ("", "0s"),
        "schedulingConstraints": any(
            v for k, v in spec.scheduling_constraints.items() if k != "topology"
        ),
        "resourceClaims": spec.resource_claims,
        "parentCompositePodGroupName": spec.parent_composite_pod_group_name,
    }
    return (field for field, is_set in required.items() if is_set)
