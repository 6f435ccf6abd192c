"""The pods that a gang will make later, as far as its minResources tell."""

import msgspec

from vgpu_api.asks import Ask
from vgpu_operator.core.model.gangs import MAX_GANG
from vgpu_operator.core.model.pods import Footprint, PendingPod, Shape
from vgpu_operator.core.model.requests import Request
from vgpu_operator.core.placement.placer import in_order


def pods_of(request: Request) -> list[PendingPod]:
    """One pod for each GPU of its gang's minResources that no pod asks for yet."""
    declared, model = request.requester.min_resources, in_order(request.pods)[0]
    asks = [ask for pod in request.pods for ask in pod.shape.asks]
    if not declared or (count := declared.gpus - sum(ask.gpus for ask in asks)) <= 0:
        return []

    def part_of(total: int, taken: int) -> int:
        return max(0, total - taken) // count

    mib = part_of(declared.gpu_mib, sum(ask.gpus * ask.memory_mib for ask in asks))
    percent = part_of(declared.gpu_percent, sum(ask.gpus * ask.memory_percent for ask in asks))
    if mib or percent:
        ask = Ask(container="", memory_mib=mib, memory_percent=0 if mib else min(100, percent))
    elif asks:
        ask = msgspec.structs.replace(asks[0], container="", gpus=1)
    else:
        ask = Ask(container="", memory_percent=100, cores=100)
    resources = [dict(pod.shape.footprint.resources) for pod in request.pods]
    amounts = (
        (name, part_of(total, sum(each.get(name, 0) for each in resources)))
        for name, total in (("cpu", declared.cpu), ("memory", declared.memory))
    )
    shape = Shape(
        footprint=Footprint(namespace=model.namespace, resources=(*amounts, ("pods", 1))),
        asks=(ask,),
        phases=(("",),),
        gpu_rules=model.shape.gpu_rules,
        node_rules=model.shape.node_rules,
    )
    return [
        msgspec.structs.replace(model, uid=f"{model.uid}+{number}", shape=shape)
        for number in range(min(count, MAX_GANG))
    ]


def waiting_uid(pod: PendingPod) -> str:
    """The pod's own UID. For one that is not made yet, that of the pod that announced it."""
    return pod.uid.partition("+")[0]
