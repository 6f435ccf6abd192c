"""The nodes to which a pod's ResourceClaims tie it. `DeviceAssigner` chooses their devices."""

from collections.abc import Iterator, Sequence

import msgspec

from vgpu_api import mig, names
from vgpu_api.asks import Ask
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model import gpu_links
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.nodes import Gpu, Inventory
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.model.resource_claims import ClaimNeed
from vgpu_operator.core.placement.filters import enforcement, gpus
from vgpu_operator.core.placement.filters.protocol import Query, Verdict

TAKES_NO_CLAIMS = Reason("not taking claims for GPUs")


def check(ledger: Ledger, query: Query) -> Iterator[Verdict]:
    nodes = ledger.nodes
    for need in query.shape.resource_claims:
        holders = ledger.holders_of(need.key)
        why = problem(ledger, query.shape, need, query.queue)
        if need.follows and not holders:
            why = f"no pod of its gang has room for claim {need.key}"
        if why:
            yield Verdict(Reason(f"of no use while {why}", need.retry_on), ~nodes.everywhere())
        if need.gpus:
            yield Verdict(gpus.NOT_READY, nodes.ready)
            yield Verdict(TAKES_NO_CLAIMS, _taking_claims(nodes))
        away = Reason(f"out of reach of the devices of claim {need.name}", ClusterEvent.CLAIMS)
        if need.allocated is not None:
            yield Verdict(away, nodes.selected_by(need.node_selector))
        elif holders:
            yield Verdict(away, nodes.only([holders[0].node]))


def problem(ledger: Ledger, shape: Shape, need: ClaimNeed, queue: str) -> str:
    """Why the pod can use this claim on no node for now. It is empty where it might."""
    if need.problem or not need.gpus:
        return need.problem
    holders, claim = ledger.holders_of(need.key), f"claim {need.key}"
    if need.asks_for_gpus and holders:
        return f"{claim} is being allocated for another pod"
    if why := next(_objections(ledger, shape, need, holders), ""):
        return f"{claim} has GPUs that {why}; change the annotation, or use a claim of its own"
    if need.allocated is None:
        return ""
    if not (staying := [each for each in holders if each.counts.future]):
        return f"{claim} is about to be freed"
    if any(each.hold_of(need.key).is_resized for each in staying):
        return f"{claim} is resized, and so takes no more pods; give this one a claim of its own"
    if queue and (other := next((e.queue for e in staying if e.queue not in ("", queue)), "")):
        return f"{claim} is charged to queue {other}; use that queue, or a claim of its own"
    return ""


def _objections(
    ledger: Ledger, shape: Shape, need: ClaimNeed, holders: Sequence[Allocation]
) -> Iterator[str]:
    """How the GPUs that another pod chose for a claim go against this pod's annotations."""
    asks = {ask.container: ask for ask in need.joins}
    for holder in holders:
        inventory = ledger.node_info(holder.node).inventory
        for request, name in holder.hold_of(need.key).gpus:
            if inventory and request in asks and name in holder.slices:
                uuids = {each.gpu for each in holder.slices[name]}
                chosen = [gpu for gpu in inventory.gpus if gpu.uuid in uuids]
                yield from _objections_to(chosen, inventory, shape, asks[request])


def _objections_to(
    chosen: Sequence[Gpu], inventory: Inventory, shape: Shape, ask: Ask
) -> Iterator[str]:
    for gpu in chosen:
        if not shape.gpu_rules.allows(gpu):
            yield f"its pool, models or UUIDs rule out ({gpu.model}, {gpu.uuid})"
        if ask.mig and ask.mig not in ((mig.ANY, gpu.mig.profile) if gpu.mig else (mig.NONE,)):
            yield f"{names.MIG} rules out"
    needs_cap = shape.needs_memory_cap and not all(gpu.mig for gpu in chosen)
    if needs_cap and not enforcement.suffices(
        inventory, msgspec.structs.replace(shape, asks=(ask,))
    ):
        yield f"are not capped as {names.ISOLATION} asks"
    if len(chosen) > 1 and not gpu_links.best_sets(chosen, len(chosen), shape.needs_topology):
        yield f"are not linked as {names.TOPOLOGY} asks"


def _taking_claims(nodes: NodeTable) -> Mask:
    def compute() -> Mask:
        return nodes.only(n.name for n in nodes.node_infos if n.inventory and n.inventory.claims)

    return nodes.memo("taking claims", compute)
