"""A pod's gang, queue and rights, from its own keys and from those of its owners."""

from collections.abc import Callable
from typing import NamedTuple

from vgpu_api import asked, names
from vgpu_api.errors import InvalidError, UnsupportedError
from vgpu_api.k8s.objects import Owner
from vgpu_api.k8s.pods import Pod
from vgpu_operator.core.model.gangs import MAX_GANG, Minimum
from vgpu_operator.core.model.pods import GangTopology, Membership
from vgpu_operator.core.model.queue_tree import DEFAULT
from vgpu_operator.parsing import conventions, kueue, min_resources, owners, topologies, workloads
from vgpu_operator.parsing.conventions import CONVENTIONS, KAI, KUEUE, VOLCANO, Convention, first
from vgpu_operator.parsing.dialects import verdicts
from vgpu_operator.parsing.owners import Chain
from vgpu_operator.parsing.workloads import Keys

_KAI_SCHEDULER, _VOLCANO_SCHEDULER = "kai-scheduler", "volcano"
_KAI_MARK = "kai.scheduler/preemptibility"
_KAI_PROJECT = "project"  # Its queue where no other is named. Many pods have it for other ends.
_KAI_SKIP = "kai.scheduler/skip-podgrouper"
_KAI_CLASSES = ("ray.io/priority-class-name", "priorityClassName")
_VOLCANO_MIN_RESOURCES = "scheduling.volcano.sh/group-min-resources"

_NEVER_BORROWS = {
    _KAI_MARK: "non-preemptible",
    "quota.scheduling.koordinator.sh/preemptible": "false",
}
_NOT_PREEMPTIBLE = _NEVER_BORROWS | {
    "volcano.sh/preemptable": "false",
    "scheduling.koordinator.sh/disable-preemptible": "true",
}
_OTHER_KEYS = topologies.KEYS.union(
    _NOT_PREEMPTIBLE, *(d.gang + d.queue + d.size for d in CONVENTIONS)
) - {names.QUEUE}
_KINDS_WITH_WAVES_OR_RUNS = {"Job", "StatefulSet", "JobSet", "LeaderWorkerSet", "MPIJob"}
_KINDS_OF_LONE_PODS = {"ReplicaSet", "Deployment"}
_WITH_POD_SETS = (workloads.Job, workloads.JobSet, workloads.KubeflowJob, workloads.RayCluster)
_POD_SET_ROLES = (
    f"{workloads.JOBSET}/replicatedjob-name",
    workloads.KUBEFLOW_ROLE,
    workloads.MPI_ROLE,
    workloads.RAY_GROUP,
)
_POD_SET_GROUP = "kueue.x-k8s.io/podset-group-name"


class _Gang(NamedTuple):
    """What is declared of one pod's gang."""

    name: str = ""
    minimum: Minimum = Minimum()
    role: str = ""
    group: str = ""
    is_in_gang: Callable[[Keys], bool] = lambda template: True


def owner_to_read(pod: Pod) -> Owner | None:
    """Returns the nearest of its owners, if its membership depends on them."""
    if _declares_at_most_its_queue(pod) or not (owner := owners.of_pod(pod.metadata)):
        return None
    keys = _keys_of(pod)
    has_gang = conventions.naming_a_gang(keys) is not None
    if _is_kais(pod, keys) or (_is_volcanos(pod, keys) and not has_gang):
        return owner
    if first(keys, topologies.KUEUE) and _has_pod_sets(owner):
        return owner
    return owner if has_gang and owner.kind in _KINDS_WITH_WAVES_OR_RUNS else None


def membership_of(pod: Pod, chain: Chain = (), *, strict: bool = True) -> Membership:
    """Raises InvalidError for a gang that cannot be used, if `strict`."""
    priority, may_evict = pod.spec.priority, pod.spec.preemption_policy != "Never"
    if _declares_at_most_its_queue(pod):
        queue = first(_keys_of(pod), (names.QUEUE,))
        return Membership(queue=queue, priority=priority, may_evict=may_evict)
    own = _keys_of(pod)
    is_kais = _is_kais(pod, own) and not first(own, KAI.gang)  # Or else its PodGroup speaks.
    keys = {**own, **_inherited(pod, own, chain, is_kais=is_kais)}
    if strict and (is_kais or _is_volcanos(pod, own)):
        _check_owners(chain)
    try:
        gang = _gang_of(pod, keys, chain, is_kais=is_kais, strict=strict)
        topology = _topology_of(own, chain, strict=strict)
        if topology and not gang.name:
            gang = _implied_by_topology(pod, keys, chain, is_kais=is_kais)
        wave_size = _wave_size(own, chain, gang) if gang.name else 0
        needs = min_resources.parse_json(_VOLCANO_MIN_RESOURCES, keys.get(_VOLCANO_MIN_RESOURCES))
    except InvalidError:
        if strict:
            raise
        gang, wave_size, needs, topology = _Gang(), 0, None, None
    controllers = (owner.uid for owner in pod.metadata.owner_references if owner.controller)
    return Membership(
        queue=_queue_in(keys),
        optional_queue=first(keys, (*KUEUE.queue, _KAI_PROJECT) if is_kais else KUEUE.queue),
        gang=gang.name and f"{pod.metadata.namespace}/{gang.name}",
        gang_min=gang.minimum.size,
        roles=gang.minimum.roles,
        role=gang.role,
        wave_size=wave_size,
        min_resources=needs if gang.name else None,
        topology=topology,
        misfit_note=f" {kueue.TOPOLOGY_MODE}." if kueue.chooses_its_node(own) else "",
        job_size=_job_size(chain) if gang.name else 0,
        group=gang.group,
        controller=gang.name and next(controllers, ""),
        priority=priority,
        priority_classes=_kai_classes(pod, keys, chain) if is_kais else (),
        may_evict=may_evict,
        protected=_has_any(keys, _NOT_PREEMPTIBLE),
        never_borrows=_has_any(keys, _NEVER_BORROWS),
        protected_by_priority=is_kais and _KAI_MARK not in keys,
    )


def succeeded_peers(chain: Chain) -> int:
    """How many pods of its Job have succeeded, including those that no longer exist."""
    return chain[0].succeeded if chain and isinstance(chain[0], workloads.Job) else 0


def _declares_at_most_its_queue(pod: Pod) -> bool:
    return (
        _OTHER_KEYS.isdisjoint(pod.metadata.labels)
        and _OTHER_KEYS.isdisjoint(pod.metadata.annotations)
        and not pod.spec.scheduling_group
        and _written_for(pod) not in (_KAI_SCHEDULER, _VOLCANO_SCHEDULER)
    )


def _keys_of(pod: Pod) -> dict[str, str]:
    keys = pod.metadata.annotations | pod.metadata.labels
    if group := pod.spec.scheduling_group:
        keys[conventions.KUBERNETES.gang[0]] = group.pod_group_name
    return keys


def _is_kais(pod: Pod, keys: Keys) -> bool:
    return _written_for(pod) == _KAI_SCHEDULER or bool(first(keys, KAI.queue))


def _is_volcanos(pod: Pod, keys: Keys) -> bool:
    return _written_for(pod) == _VOLCANO_SCHEDULER or bool(first(keys, VOLCANO.size))


def _written_for(pod: Pod) -> str:
    """The scheduler that its author named."""
    return asked.scheduler_of(pod) or pod.spec.scheduler_name


def _inherited(pod: Pod, own: Keys, chain: Chain, *, is_kais: bool) -> Keys:
    """KAI prefers the top owner's keys to the pod's. Volcano falls back on the nearest owner's."""
    if is_kais:
        ranked = sorted(chain, key=lambda each: not _kind_of(each).is_wrapper)
        wanted = (*KAI.queue, *_KAI_CLASSES, _KAI_MARK, _KAI_PROJECT, _KAI_SKIP)
        return {key: each.keys[key] for each in ranked for key in wanted if key in each.keys}
    if chain and _is_volcanos(pod, own) and not conventions.naming_a_gang(own):
        given, wanted = chain[0].keys, (*VOLCANO.size, *VOLCANO.queue, _VOLCANO_MIN_RESOURCES)
        return {key: given[key] for key in wanted if key in given and key not in own}
    return {}


def _check_owners(chain: Chain) -> None:
    for each in chain:
        if why := verdicts.first_refusal(each.metadata.labels, each.metadata.annotations):
            raise UnsupportedError(f"{each.kind} {each.metadata.name}: {why}")


def _kind_of(workload: workloads.Workload) -> owners.Kind:
    return owners.kind_of(workload) or owners.Kind("", workload.kind, "")


def _queue_in(keys: Keys) -> str:
    """Volcano's controllers write `default` where the user named no queue."""
    for convention in CONVENTIONS:
        queue = first(keys, convention.queue)
        if queue and convention is not KUEUE and (convention, queue) != (VOLCANO, DEFAULT):
            return queue
    return ""


def _kai_classes(pod: Pod, keys: Keys, chain: Chain) -> tuple[str, ...]:
    defaults = (_kind_of(each).priority_class for each in reversed(chain))
    named = (first(keys, _KAI_CLASSES), pod.spec.priority_class_name)
    return *filter(None, named), next(filter(None, defaults), "train")


def _gang_of(pod: Pod, keys: Keys, chain: Chain, *, is_kais: bool, strict: bool) -> _Gang:
    convention = conventions.naming_a_gang(keys)
    # A Job can get a PodGroup of Kubernetes' own without asking, so KAI's rules go before that.
    may_infer = is_kais and convention in (None, conventions.KUBERNETES)
    if may_infer and keys.get(_KAI_SKIP) != "true" and (gang := _inferred(pod, keys, chain)):
        return gang
    if convention:
        return _named(pod, keys, chain, convention, strict=strict)
    if _size(keys, conventions.OURS, strict=strict):
        raise InvalidError(f"annotation {names.GANG_MIN} needs a gang; add the label {names.GANG}")
    size, references = _size(keys, VOLCANO, strict=strict), pod.metadata.owner_references
    if references and (size > 1 or _VOLCANO_MIN_RESOURCES in keys):
        return _Gang(_name_after(references[0].name, references[0].uid), Minimum(size or 1))
    return _Gang()


def _named(pod: Pod, keys: Keys, chain: Chain, convention: Convention, *, strict: bool) -> _Gang:
    name = first(keys, convention.gang)
    run = chain[0].cron_run if chain and isinstance(chain[0], workloads.Job) else ""
    return _Gang(
        name=f"{name}@{run}" if run else name,
        minimum=Minimum(_size(keys, convention, strict=strict)),
        role=first(keys, convention.role),
        group=convention.group.key(pod.metadata.namespace, name) if convention.group else "",
        is_in_gang=lambda template: first(template, convention.gang) == name,
    )


def _inferred(pod: Pod, keys: Keys, chain: Chain) -> _Gang | None:
    """Returns the gang of the highest owner that has one."""
    if owner := owners.unsupported_above(chain[-1].metadata if chain else pod.metadata):
        raise UnsupportedError(
            f"vgpu does not know the gangs of a {owner.kind[:63]}; declare one with the label "
            f"{names.GANG}, or label the pod {names.ADOPT}=false"
        )
    for workload in reversed(chain):
        if (gang := workload.inferred_gang(keys)) and gang.minimum.size > 1:
            name = _name_after(workload.metadata.name, workload.metadata.uid)
            if gang.part:
                return _Gang(f"{name}-{gang.part}", gang.minimum, gang.role, "", lambda _: False)
            return _Gang(name, gang.minimum, gang.role)
    return None


def _topology_of(own: Keys, chain: Chain, *, strict: bool) -> GangTopology | None:
    """A running pod stays in its gang, even if these annotations have since been spoilt."""
    sources = [(own, ""), *((each.keys, f" of {each.kind} {each.metadata.name}") for each in chain)]
    try:
        return topologies.of_levels(each for keys in sources for each in topologies.in_keys(*keys))
    except InvalidError:
        if strict:
            raise
        return None


def _implied_by_topology(pod: Pod, keys: Keys, chain: Chain, *, is_kais: bool) -> _Gang:
    """KAI groups the pods of any workload but a Deployment, and Kueue those of one template."""
    if is_kais and keys.get(_KAI_SKIP) != "true":
        return _group_after(chain[-1] if chain and chain[-1].kind != "Deployment" else pod)
    if first(keys, topologies.KUEUE):
        owner = owners.of_pod(pod.metadata)
        if owner and _has_pod_sets(owner):
            return _pod_set(owner, keys, chain)
        if not pod.metadata.owner_references or (owner and owner.kind in _KINDS_OF_LONE_PODS):
            return _group_after(pod)
    given = (key for each in (keys, *(each.keys for each in chain)) for key in each)
    key = next(filter(topologies.KEYS.__contains__, given))
    raise InvalidError(
        f"annotation {key} needs a gang; add the label {names.GANG} and the annotation "
        f"{names.GANG_MIN}"
    )


def _group_after(source: Pod | workloads.Workload) -> _Gang:
    """Its pods start one by one. At admission, a pod may have no name yet."""
    return _Gang(_name_after(source.metadata.name, source.metadata.uid) or "unnamed", Minimum(1))


def _has_pod_sets(owner: Owner) -> bool:
    kind = owners.kind_of(owner)
    return kind is not None and kind.model in _WITH_POD_SETS


def _pod_set(owner: Owner, keys: Keys, chain: Chain) -> _Gang:
    if _POD_SET_GROUP in keys:
        raise UnsupportedError(
            f"annotation {_POD_SET_GROUP} needs a gang; give each of those templates the same "
            f"label {names.GANG} and the annotation {names.GANG_MIN}"
        )
    name, role = _name_after(owner.name, owner.uid), first(keys, _POD_SET_ROLES)
    size = Minimum((chain[0].pod_set_size(role) if chain else 0) or 1)
    return _Gang(f"{name}-{role}" if role else name, size, is_in_gang=lambda template: False)


def _job_size(chain: Chain) -> int:
    return chain[0].spec.pods if chain and isinstance(chain[0], workloads.Job) else 0


def _name_after(owner: str, uid: str) -> str:
    return f"{owner}@{uid[:8]}" if uid else owner


def _wave_size(pod: Keys, chain: Chain, gang: _Gang) -> int:
    if pod.get("spark-role") == "driver":  # It makes the executors itself.
        return 1
    if not chain and pod.get("kueue.x-k8s.io/pod-group-fast-admission") == "true":
        return 1
    return min(filter(None, (each.wave_size(pod, gang.is_in_gang) for each in chain)), default=0)


def _has_any(given: Keys, marks: Keys) -> bool:
    return any(given.get(key, "").casefold() == mark for key, mark in marks.items())


def _size(given: Keys, convention: Convention, *, strict: bool) -> int:
    value = first(given, convention.size)
    if value.isdecimal() and 1 <= int(value) <= MAX_GANG:
        return int(value)
    if value and strict:
        raise InvalidError(
            f"{convention.size[0]} is {value[:40]!r}; write a number from 1 to {MAX_GANG}"
        )
    return 0
