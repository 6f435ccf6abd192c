"""Pods, waiting or bound."""

import datetime
import functools
from typing import TypeVar

from vgpu_api import asks, names, pods, requests, selectors, slices
from vgpu_api.errors import InvalidError
from vgpu_api.slices import Assignment, Slices
from vgpu_operator.core.pods import (
    ANY_ADDRESS,
    ANY_GPU,
    Booking,
    ClaimUse,
    Footprint,
    GpuRules,
    HostPort,
    NodeRules,
    Pod,
    Shape,
    Value,
)
from vgpu_operator.core.sharing.members import Member, State
from vgpu_operator.parsing import declarations, features, keys, limits, terms, unsupported

V = TypeVar("V", bound=Value)


def waiting(pod: pods.Pod) -> Pod:
    """Raises InvalidError for a pod that cannot be placed as it is written."""
    limits.check(pod)
    keys.check_spelling(pod)
    unsupported.check(pod)
    spec, wanted = pod.spec, asks.of_pod(pod.spec)
    node_rules = NodeRules(
        selector=selectors.equal_to(spec.node_selector),
        affinity=spec.affinity.node_affinity,
        tolerations=spec.tolerations,
        features=tuple(features.needed_by(spec)),
    )
    shape = Shape(
        footprint=_footprint(pod),
        asks=wanted,
        phases=spec.phases({ask.container for ask in wanted}),
        gpu_rules=keys.gpu_rules(pod),
        spreads_gpus=keys.choice(pod, names.PLACEMENT, "pack", "spread") == "spread",
        needs_memory_cap=keys.choice(pod, names.ISOLATION, "hard", "soft") == "hard",
        preload=keys.preload(pod),
        needs_topology=keys.choice(pod, names.TOPOLOGY, "nvlink", "numa"),
        node_rules=_shared(node_rules),
        attracts=terms.required(pod, spec.affinity.pod_affinity),
        spreads=tuple(terms.spread(pod, each) for each in spec.topology_spread_constraints),
    )
    return Pod(
        uid=pod.metadata.uid,
        name=pod.metadata.name,
        shape=_shared(shape),
        tenure=declarations.tenure_of(pod),
        created=_seconds(pod.metadata.creation_timestamp),
        with_env_from=tuple(each.name for each in spec.all_containers if each.env_from),
    )


def bound(pod: pods.Pod, held: Slices) -> Booking:
    """For any scheduler's pod."""
    return Booking(
        uid=pod.metadata.uid,
        name=pod.metadata.name,
        node=pod.spec.node_name,
        footprint=_footprint(pod),
        slices=held,
        loads=slices.peak_loads(held, pod.spec.phases(held)) if held else {},
        gpu_rules=_rules_it_had(pod) if held else ANY_GPU,
        terminating=pod.metadata.deletion_timestamp is not None,
    )


def _rules_it_had(pod: pods.Pod) -> GpuRules:
    try:
        return _shared(keys.gpu_rules(pod))
    except InvalidError:  # Annotations can be edited after the Binding.
        return ANY_GPU


def member(pod: pods.Pod, assignment: Assignment | None) -> Member | None:
    """`assignment` is None for a pod that is not ours to count or to evict."""
    tenure = declarations.tenure_of(pod, strict=False)
    if assignment is None and not tenure.gang:
        return None
    scheduled = pod.status.condition("PodScheduled")
    started = (scheduled and scheduled.last_transition_time) or pod.status.start_time
    return Member(
        uid=pod.metadata.uid,
        name=pod.metadata.name,
        namespace=pod.metadata.namespace,
        tenure=tenure,
        state=State.BOUND if assignment else State.ELSEWHERE,
        queue=assignment.queue if assignment else "",
        charge=(assignment and assignment.charge) or 0,
        charge_recorded=assignment is None or assignment.charge is not None,
        created=_seconds(pod.metadata.creation_timestamp),
        started=_seconds(started or pod.metadata.creation_timestamp),
        mark=pod.metadata.annotations.get(names.PROVISIONAL, ""),
    )


@functools.lru_cache(maxsize=1024)
def _seconds(timestamp: str | None) -> int:
    return int(datetime.datetime.fromisoformat(timestamp).timestamp()) if timestamp else 0


def _footprint(pod: pods.Pod) -> Footprint:
    footprint = Footprint(
        namespace=pod.metadata.namespace,
        labels=tuple(sorted(pod.metadata.labels.items())),
        resources=tuple(sorted(requests.of_pod(pod).items())),
        ports=tuple(
            HostPort(port.protocol, port.host_port, port.host_ip or ANY_ADDRESS)
            for container in pod.spec.lasting_containers
            for port in container.ports
            if port.host_port
        ),
        claims=_claims(pod),
        repels=terms.required(pod, pod.spec.affinity.pod_anti_affinity),
        leanings=terms.leanings(pod),
        grace_s=pod.spec.termination_grace_period_seconds,
        scopes=_quota_scopes(pod),
    )
    return _shared(footprint)


def _quota_scopes(pod: pods.Pod) -> tuple[tuple[str, str], ...]:
    spec = pod.spec
    scopes = {
        "NotTerminating" if spec.active_deadline_seconds is None else "Terminating": "",
        "BestEffort" if pod.status.qos_class == "BestEffort" else "NotBestEffort": "",
    }
    if spec.priority_class_name:
        scopes["PriorityClass"] = spec.priority_class_name
    if any(term.namespaces or term.namespace_selector for term in spec.affinity.pod_terms):
        scopes["CrossNamespacePodAffinity"] = ""
    return tuple(scopes.items())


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


@functools.lru_cache(maxsize=4096)
def _first_seen(value: Value) -> Value:
    return value
