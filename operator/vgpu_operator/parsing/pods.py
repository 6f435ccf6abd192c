"""Pods, waiting or bound."""

import contextlib
import datetime
import functools
from typing import Any, TypeVar

import msgspec

from vgpu_api import asked, asks, names, progress, slices
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import pods, requests, selectors
from vgpu_api.slices import Assignment
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.pods import (
    ANY_ADDRESS,
    ANY_GPU,
    ClaimUse,
    Footprint,
    GpuRules,
    HostPort,
    NodeRules,
    PendingPod,
    Shape,
    Value,
)
from vgpu_operator.core.model.rivals import Rival
from vgpu_operator.parsing import declarations, features, keys, limits, terms, unsupported
from vgpu_operator.parsing.owners import Chain, lineage_of

V = TypeVar("V", bound=Value)


def waiting(pod: pods.Pod, owners: Chain = ()) -> PendingPod:
    """Raises InvalidError for a pod that cannot be placed as it is written."""
    limits.check(pod)
    keys.check_spelling(pod)
    unsupported.check(pod)
    keys.is_movable(pod)
    spec, wanted = pod.spec, asks.of_pod(pod.spec)
    if instances := keys.instances(pod):
        wanted = tuple(msgspec.structs.replace(ask, mig=instances) for ask in wanted)
    shape = msgspec.structs.replace(
        _shape_without_gpus(pod, _foreign_resources(pod, has_slices=bool(wanted))),
        asks=wanted,
        phases=spec.phases({ask.container for ask in wanted}),
        gpu_rules=keys.gpu_rules(pod, owners),
        spreads_gpus=keys.choice(pod, names.PLACEMENT, "pack", "spread") == "spread",
        needs_memory_cap=keys.choice(pod, names.ISOLATION, "hard", "soft") == "hard",
        preload=keys.preload(pod),
        needs_topology=keys.choice(pod, names.TOPOLOGY, "nvlink", "numa"),
    )
    return PendingPod(
        uid=pod.metadata.uid,
        name=pod.metadata.name,
        shape=_shared(shape),
        membership=declarations.membership_of(pod, owners),
        succeeded_peers=declarations.succeeded_peers(owners),
        created=_seconds(pod.metadata.creation_timestamp),
        lineage=lineage_of(pod.metadata),
        with_env_from=tuple(each.name for each in spec.all_containers if each.env_from),
        replaces_idle=names.REPLACES_IDLE in pod.metadata.annotations,
    )


def rival(pod: pods.Pod) -> Rival | None:
    """Returns None for a pod that its scheduler has not tried yet, or will not try."""
    scheduled, nominated = pod.status.condition("PodScheduled"), pod.status.nominated_node_name
    is_held_back = pod.spec.scheduling_gates or pod.metadata.deletion_timestamp or pod.finished
    if is_held_back or not (nominated or (scheduled and scheduled.reason != "SchedulingGated")):
        return None
    try:
        limits.check(pod)
        shape = _shape_without_gpus(pod)
    except InvalidError:  # Its rules would cost too much, so it is taken to have none.
        rules = NodeRules(tolerations=(pods.Toleration(operator="Exists"),))
        resources = tuple(sorted(requests.of_pod(pod).items()))
        shape = Shape(footprint=Footprint(resources=resources), node_rules=rules)
    return Rival(
        uid=pod.metadata.uid,
        name=pod.metadata.name,
        shape=_shared(shape),
        priority=pod.spec.priority,
        nominated_node=nominated,
        was_barred=bool(scheduled and names.BAR_WEBHOOK in scheduled.message),
    )


def bound(pod: pods.Pod, assignment: Assignment | None, owners: Chain = ()) -> Allocation:
    """`assignment` is None for another scheduler's pod."""
    held = assignment.containers if assignment else {}
    return Allocation(
        uid=pod.metadata.uid,
        name=pod.metadata.name,
        owner=_owner_of(pod, assignment),
        state=State.TERMINATING if pod.metadata.deletion_timestamp else State.BOUND,
        node=pod.spec.node_name,
        footprint=_footprint(pod, asked.foreign_resources(pod) if assignment else ()),
        slices=held,
        loads=slices.peak_loads(held, pod.spec.phases(held)) if held else {},
        gpu_rules=_rules_it_had(pod) if held else ANY_GPU,
        membership=_shared(declarations.membership_of(pod, owners, strict=False)),
        queue=assignment.queue if assignment else "",
        charge=(assignment and assignment.charge) or 0,
        lineage=lineage_of(pod.metadata) if assignment else "",
        is_daemon=any(owner.kind == "DaemonSet" for owner in pod.metadata.owner_references),
        charge_recorded=assignment is None or assignment.charge is not None,
        created=_seconds(pod.metadata.creation_timestamp),
        started=_started(pod),
        is_admitted=bool(pod.status.start_time) or pod.status.phase == "Running",
        gang_size=assignment.gang_size if assignment else 0,
        gang_started=assignment.gang_started if assignment else 0,
        gang_succeeded=progress.of_pod(pod),
        successor=_successor_of(pod, owners) if assignment else None,
        replaces=assignment.replaces if assignment else "",
        mark=pod.metadata.annotations.get(names.PROVISIONAL, ""),
    )


def succeeded(pod: pods.Pod, owners: Chain = ()) -> Allocation | None:
    """Such a pod only makes up its gang's number, so one without a gang needs no record."""
    membership = declarations.membership_of(pod, owners, strict=False)
    if not membership.gang:
        return None
    return Allocation(
        uid=pod.metadata.uid,
        name=pod.metadata.name,
        state=State.SUCCEEDED,
        node=pod.spec.node_name,
        footprint=_shared(Footprint(namespace=pod.metadata.namespace)),
        membership=_shared(membership),
        started=_started(pod),
        is_admitted=True,
    )


def shape_of_bound(pod: pods.Pod, owners: Chain, known: Shape | None) -> Shape | None:
    """That of a pod made in its place. None where the pod alone does not tell."""
    if names.RESIZE_RECORD not in pod.metadata.annotations and not pod.spec.resource_claims:
        with contextlib.suppress(InvalidError):
            return known or waiting(pod, owners).shape
    return None


def _successor_of(pod: pods.Pod, owners: Chain) -> Shape | None:
    """A pod is moved only if a controller replaces it, with one that has the same size."""
    annotations = pod.metadata.annotations
    if names.MOVABLE in annotations and not annotations.keys() & {pods.MIRROR, names.RESIZE_RECORD}:
        with contextlib.suppress(InvalidError):
            if keys.is_movable(pod) and (successor := waiting(pod, owners)).lineage:
                return successor.shape
    return None


def _foreign_resources(pod: pods.Pod, *, has_slices: bool) -> tuple[str, ...]:
    """A pod without slices can run beside another plugin, of whose resources it asks for zero."""
    foreign = asked.foreign_resources(pod)
    if has_slices or not foreign:
        return foreign
    return tuple(filter(requests.of_pod(pod).__contains__, foreign))


def _shape_without_gpus(pod: pods.Pod, foreign: tuple[str, ...] = ()) -> Shape:
    spec = pod.spec
    node_rules = NodeRules(
        selector=selectors.equal_to(spec.node_selector),
        affinity=spec.affinity.node_affinity,
        tolerations=spec.tolerations,
        features=tuple(features.needed_by(spec)),
        foreign_resources=foreign,
    )
    return Shape(
        footprint=_footprint(pod, foreign),
        node_rules=_shared(node_rules),
        required_affinity=terms.required(pod, spec.affinity.pod_affinity),
        spreads=tuple(terms.spread(pod, each) for each in spec.topology_spread_constraints),
    )


def _owner_of(pod: pods.Pod, assignment: Assignment | None) -> Owner:
    if pods.MIRROR in pod.metadata.annotations and not (assignment and assignment.containers):
        return Owner.STATIC_POD
    return Owner.POD if assignment else Owner.FOREIGN_POD


def _started(pod: pods.Pod) -> int:
    scheduled = pod.status.condition("PodScheduled")
    started = (scheduled and scheduled.last_transition_time) or pod.status.start_time
    return _seconds(started or pod.metadata.creation_timestamp)


def _rules_it_had(pod: pods.Pod) -> GpuRules:
    try:
        return _shared(keys.gpu_rules(pod))
    except InvalidError:  # Annotations can be edited after the Binding.
        return ANY_GPU


@functools.lru_cache(maxsize=1024)
def _seconds(timestamp: str | None) -> int:
    return int(datetime.datetime.fromisoformat(timestamp).timestamp()) if timestamp else 0


def _footprint(pod: pods.Pod, foreign: tuple[str, ...]) -> Footprint:
    resources = requests.of_pod(pod)
    for name in foreign:
        resources.pop(name, None)
    footprint = Footprint(
        namespace=pod.metadata.namespace,
        labels=tuple(map(_shared_pair, sorted(pod.metadata.labels.items()))),
        resources=tuple(map(_shared_pair, sorted(resources.items()))),
        ports=tuple(
            HostPort(port.protocol, port.host_port, port.host_ip or ANY_ADDRESS)
            for container in pod.spec.lasting_containers
            for port in container.ports
            if port.host_port
        ),
        claims=_claims(pod),
        anti_affinity=terms.required(pod, pod.spec.affinity.pod_anti_affinity),
        preferred_terms=terms.preferred_terms(pod),
        grace_s=pod.spec.termination_grace_period_seconds,
        scopes=quota_scopes(pod),
    )
    return _shared(footprint)


def quota_scopes(pod: pods.Pod) -> tuple[tuple[str, str], ...]:
    spec = pod.spec
    scopes = {
        "NotTerminating" if spec.active_deadline_seconds is None else "Terminating": "",
        "BestEffort" if pod.status.qos_class == "BestEffort" else "NotBestEffort": "",
    }
    if spec.priority_class_name:
        scopes["PriorityClass"] = spec.priority_class_name
    if any(term.namespaces or term.namespace_selector for term in spec.affinity.pod_terms):
        scopes["CrossNamespacePodAffinity"] = ""
    return tuple(map(_shared_pair, scopes.items()))


def _claims(pod: pods.Pod) -> tuple[ClaimUse, ...]:
    uses = []
    for volume in pod.spec.volumes:
        if source := volume.get("persistentVolumeClaim"):
            uses.append(ClaimUse(f"{pod.metadata.namespace}/{source.get('claimName')}"))
        elif "ephemeral" in volume:
            uses.append(ClaimUse(f"{pod.key}-{volume.get('name')}", pod.metadata.uid))
    return tuple(dict.fromkeys(uses))


def _shared(value: V) -> V:
    """Replicas share one copy, which saves memory and makes comparing them cheap."""
    return _first_seen(value)  # type: ignore[return-value]


@functools.lru_cache(maxsize=8192)
def _shared_pair(pair: tuple[str, Any]) -> tuple[str, Any]:
    """Pods that differ in one label still share the others."""
    return pair


@functools.lru_cache(maxsize=4096)
def _first_seen(value: Value) -> Value:
    return value
