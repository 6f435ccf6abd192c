"""HAMi: amounts are for each GPU, in MiB. A count alone is also NVIDIA's own way to ask."""

from collections.abc import Sequence

import msgspec

from vgpu_api import asks, mig, names
from vgpu_api.k8s import pods
from vgpu_api.k8s.objects import Body
from vgpu_operator.parsing import container_env
from vgpu_operator.parsing.dialects import models, reading, verdicts
from vgpu_operator.parsing.dialects.reading import Annotations, Dialect, Given, Limits

COUNT = "nvidia.com/gpu"
MEMORY = "nvidia.com/gpumem"
PERCENT = "nvidia.com/gpumem-percentage"
CORES = "nvidia.com/gpucores"
_PRIORITY = "nvidia.com/priority"

MODELS, NOT_MODELS = "nvidia.com/use-gputype", "nvidia.com/nouse-gputype"
_UUIDS, _NOT_UUIDS = "nvidia.com/use-gpuuuid", "nvidia.com/nouse-gpuuuid"
_NUMA = "nvidia.com/numa-bind"
_MODE = "nvidia.com/vgpu-mode"
_GPU_POLICY = "hami.io/gpu-scheduler-policy"
# Every container gets the best-connected free GPUs, which is what the last two wish for.
_POLICIES = {"binpack", "spread", "numa", "topology-aware"}


def _limits_of(given: Given) -> Limits:
    options = given.options
    if _PRIORITY in given and (row := verdicts.row_of("resource", _PRIORITY)):
        given.warn(verdicts.warning(_PRIORITY, row))
    if not any(name in given for name in (COUNT, MEMORY, PERCENT, CORES)):
        return {}
    mib, percent = given.mib(MEMORY, options.hami_memory_factor), given.percent(PERCENT)
    whole = percent == 100 or not (mib or percent)
    cores = given.number(CORES, 100 if whole else options.hami_default_cores)
    if cores > 100:
        given.warn(f"{CORES} is for each GPU, so {cores} counts as 100")
    if not mib and not percent:
        mib = options.hami_default_memory
    return reading.limits(given.count(COUNT), mib=mib, percent=percent, cores=min(cores, 100))


def _translate_placement(pod: Annotations) -> None:
    translate_mode(pod, _MODE)
    for theirs, ours in (MODELS, names.MODELS), (NOT_MODELS, names.NOT_MODELS):
        pod.put(ours, *models.entries([each.strip() for each in pod.entries(theirs)]))
    pod.put(names.GPUS, *pod.entries(_UUIDS))
    pod.put(names.NOT_GPUS, *pod.entries(_NOT_UUIDS))
    if pod.take(_NUMA).casefold() in ("true", "t", "1"):
        pod.put(names.TOPOLOGY, "numa")
    policies = pod.entries("hami.io/node-scheduler-policy") + pod.entries(_GPU_POLICY)
    wishes = {policy.strip().casefold() for policy in policies}
    if "mutex" in wishes:
        raise reading.unsupported(f"annotation {_GPU_POLICY}", "mutex (idle GPUs only)")
    if "spread" in wishes:
        pod.put(names.PLACEMENT, "spread")
    for wish in sorted(wishes - _POLICIES)[:1]:
        pod.warn(f"HAMi's scheduler policy {wish[:40]!r} is unknown; write binpack or spread")


def translate_mode(pod: Annotations, key: str) -> None:
    """A mode lists the ways of sharing that will do. MPS is none of ours."""
    if not (mode := pod.take(key).strip()):
        return
    takes_slices, takes_instances = "hami-core" in mode, "mig" in mode
    if not (takes_slices or takes_instances):
        raise reading.unsupported(f"annotation {key}", mode[:40].upper())
    if not takes_instances:
        pod.put(names.MIG, mig.NONE)
    elif not (takes_slices or mig.profile_in(pod.kept.get(names.MIG, ""))):
        pod.put(names.MIG, mig.ANY)


def translate_opt_out(containers: Sequence[Body], pod: Annotations) -> None:
    """Turns CUDA_DISABLE_CONTROL into our annotation.

    HAMi's switch is for one container and ours is for the pod, so every container with part of a
    GPU must set it.
    """
    if names.PRELOAD in pod.kept or not any(map(container_env.disables_control, containers)):
        return
    parts = [each for each in containers if _has_part_of_a_gpu(each)]
    if parts and all(map(container_env.disables_control, parts)):
        pod.put(names.PRELOAD, "false")
        pod.warn(
            f"with {container_env.DISABLE_CONTROL} nothing caps the pod's memory, and it is "
            "evicted if it stays above its slice"
        )


def _has_part_of_a_gpu(body: Body) -> bool:
    container = msgspec.convert(body, pods.Container)
    limits = pods.Resources(limits={names.GPU: "1", **container.requests})
    ask = asks.of_container(pods.Container(container.name, limits))
    return ask is not None and not ask.whole


DIALECT = Dialect(
    "hami", (COUNT, MEMORY, PERCENT, CORES, _PRIORITY), _limits_of, _translate_placement
)
