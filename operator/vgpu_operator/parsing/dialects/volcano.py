"""Volcano's vGPU plugin: amounts are for each GPU, and memory is in units that a setting sizes."""

from vgpu_api import names
from vgpu_operator.parsing.dialects import models, reading
from vgpu_operator.parsing.dialects.hami import MODELS, NOT_MODELS, translate_mode
from vgpu_operator.parsing.dialects.reading import Annotations, Dialect, Given, Limits

COUNT = "volcano.sh/vgpu-number"
MEMORY = "volcano.sh/vgpu-memory"
PERCENT = "volcano.sh/vgpu-memory-percentage"
CORES = "volcano.sh/vgpu-cores"

_UNSET_PERCENT = 101
_MODE = "volcano.sh/vgpu-mode"
_GROUP_POLICY = "volcano.sh/vgpu-podgroup-policy"


def _limits_of(given: Given) -> Limits:
    if not (given.number(CORES) or any(name in given for name in (COUNT, MEMORY, PERCENT))):
        return reading.NO_GPUS
    mib = given.mib(MEMORY, given.options.volcano_memory_factor)
    percent = 0 if given.number(PERCENT) == _UNSET_PERCENT else given.percent(PERCENT)
    return reading.limits(
        given.count(COUNT), mib=0 if percent else mib, percent=percent, cores=given.percent(CORES)
    )


def _translate_placement(pod: Annotations) -> None:
    translate_mode(pod, _MODE)
    if pod.take(_GROUP_POLICY).strip() == "spread":
        raise reading.unsupported(f"annotation {_GROUP_POLICY}", "a GPU apart for each member")
    allowed, denied = pod.entries(MODELS), pod.entries(NOT_MODELS)
    if allowed and denied:
        pod.warn(f"as in Volcano, annotation {NOT_MODELS} has no effect beside {MODELS}")
    pod.put(names.MODELS if allowed else names.NOT_MODELS, *models.entries(allowed or denied))
    pod.put(names.GPUS, *pod.entries("volcano.sh/vgpu-use-gpuuuid"))
    pod.put(names.NOT_GPUS, *pod.entries("volcano.sh/vgpu-nouse-gpuuuid"))


DIALECT = Dialect("volcano", (COUNT, MEMORY, PERCENT, CORES), _limits_of, _translate_placement)
