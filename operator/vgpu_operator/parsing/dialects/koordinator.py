"""Koordinator: amounts are totals over all the GPUs, and memory is in bytes."""

from typing import Any, TypeVar

import msgspec

from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.quantity import MIB
from vgpu_operator.parsing.dialects import reading
from vgpu_operator.parsing.dialects.reading import Annotations, Dialect, Given, Limits

T = TypeVar("T")

BOTH = "koordinator.sh/gpu"
COUNT = "koordinator.sh/gpu.shared"
MEMORY = "koordinator.sh/gpu-memory"
PERCENT = "koordinator.sh/gpu-memory-ratio"
CORES = "koordinator.sh/gpu-core"

_HINT = "scheduling.koordinator.sh/device-allocate-hint"
_JOINT = "scheduling.koordinator.sh/device-joint-allocate"
_PARTITION = "scheduling.koordinator.sh/gpu-partition-spec"


def _limits_of(given: Given) -> Limits:
    if BOTH in given and any(name in given for name in (COUNT, MEMORY, PERCENT, CORES)):
        raise given.error(BOTH, "sets both memory and compute; remove the other GPU resources")
    for name in BOTH, COUNT, MEMORY:
        if name in given and not given.number(name):
            raise given.error(name, "asks for nothing; raise it or remove it")
    percent, cores = (BOTH, BOTH) if BOTH in given else (PERCENT, CORES)
    if (MEMORY in given) == bool(given.number(percent)):
        raise InvalidError(f"set exactly one of {MEMORY} and {PERCENT}")
    implied = max(1, (given.number(percent) or given.number(cores)) // 100)
    gpus = given.count(COUNT) if COUNT in given else implied
    total = given.number(MEMORY)
    if 0 < total < gpus * MIB:
        raise given.error(MEMORY, f"means bytes; write {total}Mi")
    return reading.limits(
        gpus,
        mib=-(-total // (gpus * MIB)),
        percent=_on_each(given, percent, gpus),
        cores=_on_each(given, cores, gpus),
    )


def _on_each(given: Given, name: str, gpus: int) -> int:
    share, rest = divmod(given.number(name), gpus)
    if rest or share > 100:
        cure = f"write a multiple of 100, or one of {COUNT} that leaves at most 100 for each"
        raise given.error(name, f"is a total that cannot be dealt out to whole GPUs; {cure}")
    return share


def _translate_placement(pod: Annotations) -> None:
    if pod.take(_JOINT):
        raise reading.unsupported(f"annotation {_JOINT}", "GPUs and other devices together")
    for device, hint in _json(pod, _HINT, dict[str, dict[str, Any]]).items():
        for field, value in hint.items():
            if (device, field, value) == ("gpu", "requiredTopologyScope", "NUMANode"):
                pod.put(names.TOPOLOGY, "numa")
            elif value and (field, value) != ("requiredTopologyScope", "Node"):
                raise reading.unsupported(f"annotation {_HINT}", f"{device[:40]}.{field[:40]}")
    partition = _json(pod, _PARTITION, dict[str, Any])
    if partition.get("ringBusBandwidth"):
        raise reading.unsupported(f"annotation {_PARTITION}", "ringBusBandwidth")
    if partition.get("allocatePolicy") == "Restricted":
        if _HINT in pod.taken and pod.kept.get(names.TOPOLOGY) == "numa":
            raise reading.unsupported(f"annotation {_PARTITION}", "NVLink as well as one NUMA node")
        pod.put(names.TOPOLOGY, "nvlink")


def _json(pod: Annotations, key: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(pod.take(key).strip() or "{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"annotation {key} is malformed ({error}); write JSON") from None


DIALECT = Dialect(
    "koordinator", (BOTH, COUNT, MEMORY, PERCENT, CORES), _limits_of, _translate_placement
)
