"""The `vgpu.io/slices` annotation, and the load that slices put on GPUs."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from vgpu_api import mig, names
from vgpu_api.asks import MAX_CONTAINERS, MAX_GPUS, MAX_MEMORY_MIB
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod


class Slice(msgspec.Struct, frozen=True, gc=False):
    """The memory and compute that one container has on one GPU."""

    gpu: str
    memory_mib: Annotated[int, msgspec.Meta(ge=1, le=MAX_MEMORY_MIB)] = msgspec.field(
        name="memoryMiB"
    )
    cores: Annotated[int, msgspec.Meta(ge=0, le=100)] = 0


Slices = Mapping[str, tuple[Slice, ...]]
"""A pod's slices, by the name of their container."""

Phases = tuple[tuple[str, ...], ...]
"""The names of containers that run together, as in `PodSpec.phases`."""


class Assignment(msgspec.Struct, gc=False, omit_defaults=True):
    """The content of the annotation: a pod's slices, and the queue that is charged for them."""

    v: Literal[1]
    uid: str
    containers: Mapping[str, Annotated[tuple[Slice, ...], msgspec.Meta(max_length=MAX_GPUS)]]
    queue: str = ""
    charge: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = None  # In thousandths of a GPU.
    gang_size: int = msgspec.field(default=0, name="gangSize")
    gang_started: int = msgspec.field(default=0, name="gangStarted")
    replaces: str = ""  # The UID of the moved pod whose successor it is.


class Load(NamedTuple):
    """The memory, compute and slots that slices take of one GPU."""

    memory_mib: int = 0
    cores: int = 0
    slots: int = 0

    def plus(self, other: "Load", sign: int = 1) -> "Load":
        return Load(
            self.memory_mib + sign * other.memory_mib,
            self.cores + sign * other.cores,
            self.slots + sign * other.slots,
        )


IDLE = Load()


def dominant_share(
    memory_mib: Any, size_mib: Any, cores: Any, whole: Any = 1, larger: Callable[..., Any] = max
) -> Any:
    """The larger of a slice's shares of memory and compute, where a GPU is worth `whole`.

    It multiplies before it divides, so that a whole number stays exact. For arrays, give
    numpy's `maximum` as `larger`.
    """
    return larger(whole * memory_mib / size_mib, whole * cores / 100)


def share_of_gpu(memory_mib: int, size_mib: int | None, cores: int) -> float:
    """From 0 to 1. Of a GPU of unknown size, only the compute counts."""
    return float(min(1, dominant_share(memory_mib, size_mib or math.inf, cores)))


def are_instances(held: Iterable[Slice]) -> bool:
    """Whether one container's slices are MIG instances. It never has both kinds."""
    return any(mig.is_instance(each.gpu) for each in held)


def encode(assignment: Assignment) -> str:
    return msgspec.json.encode(assignment).decode()


def of_pod(pod: Pod) -> Slices:
    return assignment_of(pod).containers


def assignment_of(pod: Pod) -> Assignment:
    """Returns an assignment without slices if the pod has no annotation."""
    text = pod.metadata.annotations.get(names.SLICES)
    if text is None:
        return Assignment(1, pod.metadata.uid, {})
    try:
        annotation = msgspec.json.decode(text, type=Assignment)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _invalid(f"is malformed ({error})") from None
    if annotation.uid != pod.metadata.uid:
        raise _invalid("was copied from another pod")
    if len(annotation.containers) > MAX_CONTAINERS:
        raise _invalid(f"names over {MAX_CONTAINERS} containers")
    containers = {each.name for each in pod.spec.all_containers}
    if not containers.issuperset(annotation.containers):
        raise _invalid("names a container that the pod does not have")
    return annotation


def _invalid(problem: str) -> InvalidError:
    return InvalidError(
        f"annotation {names.SLICES} {problem}; only the operator writes it, so recreate the pod "
        f"with schedulerName: {names.SCHEDULER} and without the annotation"
    )


def peak_loads(slices: Slices, phases: Phases) -> dict[str, Load]:
    """Returns, for each GPU, the most that the pod takes in any of its phases."""
    peak: dict[str, Load] = {}
    for phase in phases:
        held = (each for name in phase for each in slices.get(name, ()))
        for gpu, load in loads(held).items():
            peak[gpu] = Load(*map(max, peak[gpu], load)) if gpu in peak else load
    return peak


def loads(slices: Iterable[Slice]) -> dict[str, Load]:
    total: dict[str, Load] = {}
    for each in slices:
        total[each.gpu] = total.get(each.gpu, IDLE).plus(Load(each.memory_mib, each.cores, 1))
    return total


def describe(slices: Slices) -> str:
    return "; ".join(
        f"{container}: "
        + ", ".join(f"{each.gpu} ({each.memory_mib} MiB, {each.cores}% compute)" for each in held)
        for container, held in slices.items()
    )
