"""The nodes to which a pod's ResourceClaims tie it. `DeviceAssigner` chooses their devices."""

from collections.abc import Iterator

from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.model.resource_claims import ClaimNeed
from vgpu_operator.core.placement.filters import gpus
from vgpu_operator.core.placement.filters.protocol import Query, Verdict

TAKES_NO_CLAIMS = Reason("not taking claims for GPUs")


def check(ledger: Ledger, query: Query) -> Iterator[Verdict]:
    nodes = ledger.nodes
    for need in query.shape.resource_claims:
        holders = ledger.holders_of(need.key)
        why = problem(ledger, need, query.queue)
        if need.follows and not holders:
            why = f"no pod of its gang has room for claim {need.key}"
        if why:
            yield Verdict(
                Reason(f"of no use while {why}", ClusterEvent.CLAIMS), ~nodes.everywhere()
            )
        if need.gpus:
            yield Verdict(gpus.NOT_READY, nodes.ready)
            yield Verdict(TAKES_NO_CLAIMS, _taking_claims(nodes))
        away = Reason(f"out of reach of the devices of claim {need.name}", ClusterEvent.CLAIMS)
        if need.allocated is not None:
            yield Verdict(away, nodes.selected_by(need.node_selector))
        elif holders:
            yield Verdict(away, nodes.only([holders[0].node]))


def problem(ledger: Ledger, need: ClaimNeed, queue: str) -> str:
    """Why the pod can use this claim on no node for now. It is empty where it might."""
    if need.problem or not need.gpus:
        return need.problem
    holders, claim = ledger.holders_of(need.key), f"claim {need.key}"
    if need.asks_for_gpus and holders:
        return f"{claim} is being allocated for another pod"
    if need.allocated is None:
        return ""
    if not (staying := [each for each in holders if each.counts.future]):
        return f"{claim} is about to be freed"
    if any(each.hold_of(need.key).is_resized for each in staying):
        return f"{claim} is resized, and so takes no more pods; give this one a claim of its own"
    if queue and (other := next((e.queue for e in staying if e.queue not in ("", queue)), "")):
        return f"{claim} is charged to queue {other}; use that queue, or a claim of its own"
    return ""


def _taking_claims(nodes: NodeTable) -> Mask:
    def compute() -> Mask:
        return nodes.only(n.name for n in nodes.node_infos if n.inventory and n.inventory.claims)

    return nodes.memo("taking claims", compute)
