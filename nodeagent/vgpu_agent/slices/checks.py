"""The checks that still hold if the operator went wrong, or was bypassed."""

from collections.abc import Iterable, Mapping, Sequence

from vgpu_agent.slices.checkpoint import Grant, Holdings, claim_keys
from vgpu_api import asks, claims, mig, names, slices
from vgpu_api.asks import Ask
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.slices import IDLE, Load, Slice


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


def check_uses(
    pod: Pod, key: str, grants: Sequence[Grant], prepared: Mapping[str, Mapping[str, Grant]]
) -> None:
    """Raises InvalidError unless the pod can use this claim beside its `prepared` ones."""
    whole = {
        own: {name: each.whole for name, each in held.items()} for own, held in prepared.items()
    }
    for own, named in claim_keys(pod).items():
        if named == key:
            whole[own] = {grant.name: grant.whole for grant in grants}
    for container in pod.spec.all_containers:
        claims.check_uses(container, whole)


def check_room(wanted: Holdings, held: Holdings, ceilings_mib: Mapping[str, int]) -> None:
    """Raises InvalidError unless `wanted` fits beside what the other holders have.

    The ceilings are the physical GPUs', since what can be booked may have shrunk since the bind.
    """
    taken = _total(loads for holder, loads in held.items() if holder not in wanted)
    for uuid, load in _total(wanted.values()).items():
        if (ceiling_mib := ceilings_mib.get(uuid)) is None:
            raise InvalidError(f"GPU {uuid} is not on this node; recreate the pod")
        before = taken.get(uuid, IDLE)
        after = before.plus(load)
        if after.slots > 1 and mig.is_instance(uuid):
            raise InvalidError(f"instance {uuid} is for one container only; recreate the pod")
        if after.memory_mib > ceiling_mib or after.cores > 100:
            raise InvalidError(
                f"its {load.memory_mib} MiB and {load.cores}% of compute would overcommit GPU "
                f"{uuid}, where {before.memory_mib} of {ceiling_mib} MiB and {before.cores}% "
                "are taken; recreate the pod"
            )


def _total(holdings: Iterable[Mapping[str, Load]]) -> dict[str, Load]:
    total: dict[str, Load] = {}
    for loads in holdings:
        for uuid, load in loads.items():
            total[uuid] = total.get(uuid, IDLE).plus(load)
    return total
