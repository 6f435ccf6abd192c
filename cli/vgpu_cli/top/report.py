"""What is booked, used and spare, by pod or by group. None stands for what is not measured."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from vgpu_api import names, slices
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.slices import Load, Slice, Slices
from vgpu_api.vgpuactivities import PodActivity, SliceActivity
from vgpu_cli.top import sizing
from vgpu_cli.top.reading import Cluster
from vgpu_cli.views.printing import Report
from vgpu_operator.core.model.queue_tree import DEFAULT


class Amounts(Report, kw_only=True):
    """Memory in MiB, or compute at 100 a GPU, summed over GPUs."""

    booked: int
    used: int | None
    peak: int | None


class Size(Report, kw_only=True):
    """What would do for one container, on each of its GPUs."""

    container: str
    memory_mib: int | None = msgspec.field(name="memoryMiB")
    cores: int | None


class Row(Report, kw_only=True):
    """What a pod and a group both have."""

    name: str
    booked_gpus: float = msgspec.field(name="bookedGPUs")
    spare_gpus: float | None = msgspec.field(name="spareGPUs")
    memory: Amounts = msgspec.field(name="memoryMiB")
    cores: Amounts


class PodRow(Row, kw_only=True):
    """One pod."""

    namespace: str
    queue: str
    node: str
    idle_seconds: int | None
    would_do: list[Size]


class GroupRow(Row, kw_only=True):
    """The pods of a namespace, of a queue, or all of them. Their use sums what is measured."""

    pods: int
    idle_pods: int
    idle_gpus: float = msgspec.field(name="idleGPUs")
    unmeasured_pods: int


class Top(Report, kw_only=True):
    """All that `vgpu top` prints."""

    by: str
    namespace: str | None
    idle_after_seconds: int
    rows: Sequence[PodRow] | Sequence[GroupRow]
    total: GroupRow


def of(cluster: Cluster, by: str, idle_after_s: int) -> Top:
    rows = (_pod_row(pod, cluster, idle_after_s) for pod in cluster.pods)
    pods = sorted(filter(None, rows), key=lambda row: (_by_waste(row), row.namespace, row.name))
    members: dict[str, list[PodRow]] = {}
    for row in pods if by != "pod" else ():
        members.setdefault(getattr(row, by), []).append(row)
    groups = (_group_row(name, members[name], idle_after_s) for name in sorted(members))
    return Top(
        by=by,
        namespace=cluster.namespace,
        idle_after_seconds=idle_after_s,
        rows=pods if by == "pod" else sorted(groups, key=_by_waste),
        total=_group_row("total", pods, idle_after_s),
    )


def _by_waste(row: Row) -> float:
    return math.inf if row.spare_gpus is None else -row.spare_gpus


def _pod_row(pod: Pod, cluster: Cluster, idle_after_s: int) -> PodRow | None:
    """None for a pod without valid slices, and for one that is giving them back."""
    try:
        assignment = slices.assignment_of(pod)
    except InvalidError:
        return None
    if not (held := assignment.containers) or pod.metadata.deletion_timestamp:
        return None
    node, uid, phases = pod.spec.node_name, pod.metadata.uid, pod.spec.phases(held)
    activity = cluster.activities.get((node, uid)) or PodActivity(uid=uid)
    held, sizes = _own_parts(pod, held, activity), _sizes(pod, held, activity)
    needed = {s.container: sizing.cut_to(held[s.container], s.memory_mib, s.cores) for s in sizes}
    loads, sizes_mib = slices.peak_loads(held, phases), cluster.sizes_mib.get(node, {})
    booked_gpus, spare_gpus = _gpus(loads, sizes_mib, cluster.mig_shares), None
    is_sized = all(gpu in sizes_mib for gpu in loads)
    if not is_sized and assignment.charge:
        booked_gpus = assignment.charge / 1000
    if _is_idle(activity.idle_seconds, idle_after_s):
        spare_gpus = booked_gpus
    elif any(map(slices.are_instances, held.values())):
        pass  # NVML does not say how much of an instance's compute is needed.
    elif is_sized and any((size.memory_mib, size.cores) != (None, None) for size in sizes):
        needed_gpus = _gpus(slices.peak_loads({**held, **needed}, phases), sizes_mib, {})
        spare_gpus = round(booked_gpus - needed_gpus, 3)
    used = activity.slices
    return PodRow(
        name=pod.metadata.name,
        namespace=pod.metadata.namespace,
        queue=assignment.queue or pod.metadata.labels.get(names.QUEUE, DEFAULT),
        node=node,
        booked_gpus=booked_gpus,
        spare_gpus=spare_gpus,
        memory=Amounts(
            booked=sum(load.memory_mib for load in loads.values()),
            used=_sum_of_all([each.memory_mib for each in used]),
            peak=_sum_of_all([each.peak_memory_mib for each in used]),
        ),
        cores=Amounts(
            booked=sum(load.cores for load in loads.values()),
            used=_sum_of_all([each.cores for each in used]),
            peak=_sum_of_all([each.peak_cores for each in used]),
        ),
        idle_seconds=activity.idle_seconds,
        would_do=sizes,
    )


def _own_parts(pod: Pod, held: Slices, activity: PodActivity) -> Slices:
    """The containers that share a claim each count for an equal part of it."""
    sharers = {each.container: each.sharers for each in activity.slices}
    parts = {each.name: sharers.get(at, 1) for at, each in enumerate(pod.spec.all_containers)}
    return {
        name: tuple(Slice(s.gpu, s.memory_mib // parts[name], s.cores // parts[name]) for s in own)
        for name, own in held.items()
    }


def _sizes(pod: Pod, held: Mapping[str, tuple[Slice, ...]], activity: PodActivity) -> list[Size]:
    used: dict[int, list[SliceActivity]] = {}
    for each in activity.slices:
        used.setdefault(each.container, []).append(each)
    sizes = []
    for index, container in enumerate(pod.spec.all_containers):
        if index in used and held.get(container.name) and used[index][0].sharers <= 1:
            memory_mib, cores = sizing.enough(held[container.name], used[index])
            sizes.append(Size(container=container.name, memory_mib=memory_mib, cores=cores))
    return sizes


def _gpus(
    loads: Mapping[str, Load], sizes_mib: Mapping[str, int], mig_shares: Mapping[str, float]
) -> float:
    shares = (
        slices.share_of_gpu(load.memory_mib, sizes_mib.get(gpu), load.cores)
        * mig_shares.get(gpu, 1)
        for gpu, load in loads.items()
    )
    return round(sum(shares), 3)


def _is_idle(idle_s: int | None, idle_after_s: int) -> bool:
    return idle_s is not None and idle_s >= max(1, idle_after_s)


def _group_row(name: str, pods: list[PodRow], idle_after_s: int) -> GroupRow:
    idle = [pod for pod in pods if _is_idle(pod.idle_seconds, idle_after_s)]
    spare_gpus = _sum_of_known(pod.spare_gpus for pod in pods)
    return GroupRow(
        name=name,
        booked_gpus=round(sum(pod.booked_gpus for pod in pods), 3),
        spare_gpus=spare_gpus and round(spare_gpus, 3),
        memory=_added([pod.memory for pod in pods]),
        cores=_added([pod.cores for pod in pods]),
        pods=len(pods),
        idle_pods=len(idle),
        idle_gpus=round(sum(pod.booked_gpus for pod in idle), 3),
        unmeasured_pods=sum(pod.memory.used is None or pod.cores.used is None for pod in pods),
    )


def _added(amounts: list[Amounts]) -> Amounts:
    return Amounts(
        booked=sum(each.booked for each in amounts),
        used=_sum_of_known(each.used for each in amounts),
        peak=_sum_of_known(each.peak for each in amounts),
    )


def _sum_of_all(parts: list[int | None]) -> int | None:
    return None if None in parts else _sum_of_known(parts)


def _sum_of_known(parts: Iterable[float | None]) -> Any:
    known = [part for part in parts if part is not None]
    return sum(known) if known else None
