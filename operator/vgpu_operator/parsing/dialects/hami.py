"""HAMi: amounts are for each GPU, in MiB. A count alone is also NVIDIA's own way to ask."""

from collections.abc import Sequence

import msgspec

from vgpu_api import asks, names, pods
from vgpu_api.objects import Body
from vgpu_operator.parsing import visibility
from vgpu_operator.parsing.dialects import reading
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
_WEIGHTS = "hami.io/device-scoring-weights"


def _limits_of(given: Given) -> Limits:
    options = given.options
    if _PRIORITY in given:
        given.warn(f"{_PRIORITY} has no effect: slices on one GPU are throttled alike")
    if not any(name in given for name in (COUNT, MEMORY, PERCENT, CORES)):
        return {}
    mib, percent = given.mib(MEMORY, options.hami_memory_factor), given.percent(PERCENT)
    whole = percent == 100 or not (mib or percent)
    cores = given.number(CORES, 100 if whole else options.hami_default_cores)
    if cores > 100:
        given.warn(f"{CORES} is for each GPU, so {cores} counts as 100")
    mib = mib or (0 if percent else options.hami_default_memory)
    return reading.limits(given.count(COUNT), mib=mib, percent=percent, cores=min(cores, 100))


def _translate_placement(pod: Annotations) -> None:
    if (mode := pod.take(_MODE).strip()) and "hami-core" not in mode:
        raise reading.unsupported(f"annotation {_MODE}", mode[:40].upper())
    for theirs, ours in (MODELS, names.MODELS), (NOT_MODELS, names.NOT_MODELS):
        pod.put(ours, *reading.model_patterns([each.strip() for each in pod.entries(theirs)]))
    pod.put(names.GPUS, *pod.entries(_UUIDS))
    pod.put(names.NOT_GPUS, *pod.entries(_NOT_UUIDS))
    if pod.take(_NUMA).casefold() in ("true", "t", "1"):
        pod.put(names.TOPOLOGY, "numa")
    policies = pod.entries("hami.io/node-scheduler-policy") + pod.entries(_GPU_POLICY)
    if "mutex" in (wishes := {policy.strip().casefold() for policy in policies}):
        raise reading.unsupported(f"annotation {_GPU_POLICY}", "mutex (idle GPUs only)")
    if "spread" in wishes:
        pod.put(names.PLACEMENT, "spread")
    if pod.take(_WEIGHTS):
        pod.warn(f"annotation {_WEIGHTS} has no effect: packing needs no weights")
    pod.warn_of_slips(MODELS, NOT_MODELS, _UUIDS, _NOT_UUIDS, _NUMA, _MODE)


def translate_opt_out(containers: Sequence[Body], pod: Annotations) -> None:
    """HAMi's switch is for a container and ours for the pod, so all that it reaches must agree."""
    if names.PRELOAD in pod.kept or not any(map(visibility.disables_control, containers)):
        return
    parts = [each for each in containers if _has_part_of_a_gpu(each)]
    if parts and all(map(visibility.disables_control, parts)):
        pod.put(names.PRELOAD, "false")
        pod.warn(
            f"with {visibility.DISABLE_CONTROL} nothing caps the pod's memory, and it is evicted "
            "if it stays above its slice"
        )


def _has_part_of_a_gpu(body: Body) -> bool:
    container = msgspec.convert(body, pods.Container)
    limits = pods.Resources(limits={names.GPU: "1", **container.requests})
    ask = asks.of_container(pods.Container(container.name, limits))
    return ask is not None and not ask.whole


DIALECT = Dialect(
    "hami", (COUNT, MEMORY, PERCENT, CORES, _PRIORITY), _limits_of, _translate_placement
)
