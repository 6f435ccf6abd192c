"""The checks that still hold if the operator went wrong, or was bypassed."""

from collections.abc import Iterable, Mapping

from vgpu_api import asks, names, slices
from vgpu_api.asks import Ask
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.slices import IDLE, Load, Slice, Slices


def slices_for(pod: Pod, container: str) -> tuple[Ask, tuple[Slice, ...]]:
    held = slices.of_pod(pod).get(container, ())
    ask = next(ask for ask in asks.of_pod(pod.spec) if ask.container == container)
    if len({each.gpu for each in held}) != ask.gpus or len(held) != ask.gpus:
        raise InvalidError(
            f"annotation {names.SLICES} gives container {container} {len(held)} of its {ask.gpus} "
            f"GPUs; only the operator assigns them, so recreate the pod with schedulerName: "
            f"{names.SCHEDULER} and without nodeName"
        )
    return ask, held


def check_room(
    pod: Pod, admitted: Iterable[tuple[Pod, Slices]], ceilings_mib: Mapping[str, int]
) -> None:
    """It compares with the physical GPU, as what can be booked may have shrunk since the bind."""
    taken: dict[str, Load] = {}
    for other, held in admitted:
        for uuid, load in slices.peak_loads(held, other.spec.phases(held)).items():
            taken[uuid] = taken.get(uuid, IDLE).plus(load)
    own = slices.of_pod(pod)
    for uuid, load in slices.peak_loads(own, pod.spec.phases(own)).items():
        if (ceiling_mib := ceilings_mib.get(uuid)) is None:
            raise InvalidError(f"GPU {uuid} is not on this node; recreate the pod")
        before = taken.get(uuid, IDLE)
        after = before.plus(load)
        if after.memory_mib > ceiling_mib or after.cores > 100:
            raise InvalidError(
                f"its {load.memory_mib} MiB and {load.cores}% of compute would overcommit GPU "
                f"{uuid}, where {before.memory_mib} of {ceiling_mib} MiB and {before.cores}% "
                "are taken; recreate the pod"
            )
