"""What one poll says of one pod. None stands for what it cannot tell."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vgpu_agent.enforcement.attribution import ContainerUsage, MeasuredUsage
from vgpu_agent.gpus.cards import Reading
from vgpu_agent.slices.checkpoint import Checkpoint, Key
from vgpu_api.k8s.pods import Pod
from vgpu_api.vgpuactivities import SliceActivity


class Sample(NamedTuple):
    """Whether any GPU works for a pod, and what its slices use. `History` adds the peaks."""

    works: bool | None
    slices: tuple[SliceActivity, ...]


def take(
    pods: list[Pod],
    checkpoint: Checkpoint,
    readings: Mapping[str, Reading],
    measured: MeasuredUsage,
) -> Iterator[tuple[str, Sample]]:
    """Yields a sample for each pod that has started a container with a slice, with its UID."""
    uses = {(use.pod.metadata.uid, use.container, use.gpu): use for use in measured.uses}
    working = {use.pod.metadata.uid for use in measured.uses if use.works}
    started = [(pod, list(_started_slices(pod, checkpoint))) for pod in pods]
    sharers = collections.Counter((key, gpu) for _, own in started for _, _, key, gpu in own)
    for pod, own in started:
        uid, slices = pod.metadata.uid, []
        for index, name, key, gpu in own:
            use, reading = uses.get((uid, name, gpu)), readings.get(gpu, Reading())
            memory_mib, cores = _amounts(use, reading, measured, gpu)
            slices.append(
                SliceActivity(
                    container=index,
                    gpu=gpu,
                    memory_mib=memory_mib,
                    cores=cores,
                    sharers=sharers[key, gpu],
                )
            )
        if slices:
            is_known = uid in working or all(each.cores is not None for each in slices)
            yield uid, Sample(uid in working if is_known else None, tuple(slices))


def _started_slices(pod: Pod, checkpoint: Checkpoint) -> Iterator[tuple[int, str, Key, str]]:
    """Yields nothing while the pod still pulls its image, since that is not idleness."""
    phase, grants = checkpoint.current_phase(pod), checkpoint.grants_of(pod)
    started = {status.name for status in pod.status.containers if status.container_id}
    if pod.status.phase == "Running" or not started.isdisjoint(phase):
        for index, container in enumerate(pod.spec.all_containers):
            if container.name in phase and (grant := grants.get(container.name)):
                yield from ((index, container.name, grant.key, held.gpu) for held in grant.slices)


def _amounts(
    use: ContainerUsage | None, reading: Reading, measured: MeasuredUsage, gpu: str
) -> tuple[int | None, int | None]:
    """A container's memory and compute, or None where a process of no known owner may be its."""
    if reading.processes is None:
        return None, None
    ownerless = measured.ownerless.get(gpu, ())
    may_work = reading.has_stray_work or any(each.works is not False for each in ownerless)
    if use is None:
        return None if ownerless else 0, None if may_work else 0
    sizes = [each.memory_mib for each in reading.processes if each.pid in use.pids]
    is_known = use.works or (use.works is not None and not may_work)
    return None if None in sizes else use.memory_mib, use.compute_percent if is_known else None
