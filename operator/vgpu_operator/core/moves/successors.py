"""Where the successor of a moved pod can go. It is taken to be like the pod that it replaces."""

import itertools
import operator
from collections.abc import Sequence

import msgspec

from vgpu_api.slices import IDLE
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.requests import Placement, Request, Requester
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.placement.placer import Placer, on_gpus
from vgpu_operator.core.queue import access

_MOST_FITS_TRIED = 64


def uid_of_hold(moved: str) -> str:
    return f"{Owner.SUCCESSOR.name} {moved}"


def request_for(usage: QueueUsage, pod: Allocation) -> Request | None:
    """The request that its successor will make. None where that would not be let into its queue."""
    queue = pod.queue or usage.queue_of(pod.membership, pod.namespace)
    if pod.successor is None or access.diagnose(usage, queue, pod.namespace):
        return None
    own = usage.effective(pod.membership)
    requester = Requester(
        queue=queue,
        priority=own.priority,
        gang=own.gang,
        never_borrows=own.never_borrows,
        topology=next((each for each in usage.topologies_of([own]) if each.required), None),
    )
    successor = PendingPod(
        uid=uid_of_hold(pod.uid), name=pod.name, shape=pod.successor, membership=own
    )
    return Request([successor], requester)


def headroom_for(
    usage: QueueUsage,
    request: Request,
    pod: Allocation,
    *,
    gone: Sequence[Allocation],
    come: Sequence[Allocation],
) -> Headroom | None:
    """Keeps the successor within its limits, and in the pod's pool, where its guarantee is."""
    headroom = usage.headroom_under(usage.ceilings(request.requester, come=come, gone=gone))
    if usage.tree.has_pools:
        return (headroom or Headroom.unlimited(usage.tree.pools)).only([usage.pool_of(pod)])
    return headroom


def hold_for(
    cache: Cache,
    policy: Policy,
    pod: Allocation,
    *,
    gone: Sequence[Allocation],
    come: Sequence[Allocation],
) -> Allocation | None:
    """Finds its successor a place in the future ledger, where a plan has made these changes.

    The room must be free already: the plan may be dropped halfway, and a pod that is leaving may
    get stuck.
    """
    usage = cache.queue_usage
    if (request := request_for(usage, pod)) is None:
        return None
    headroom = headroom_for(usage, request, pod, gone=gone, come=come)
    placer, [successor] = Placer(cache.future, request, policy), request.pods
    fits = placer.search(successor, headroom).fits(every_way=True)
    for fit in itertools.islice(fits, _MOST_FITS_TRIED):
        held = _as_hold(placer.placement(successor, fit).allocation)
        now = cache.ledger.node_info(held.node).without(lambda each: each.uid == pod.uid)
        for other in come:
            if other.owner is Owner.SUCCESSOR and other.node == held.node:
                now = now.with_allocation(other)
        if now.with_allocation(held).bears(held):
            return held
    return None


def placement_in(cache: Cache, held: Allocation, request: Request) -> Placement | None:
    """Puts a lone request in the place of a hold, if it needs no more and the rules allow it."""
    usage, future, [pod] = cache.queue_usage, cache.future, request.pods
    own = [usage.members[held.uid]] if held.uid in usage.members else []
    headroom = usage.headroom(request.requester, own=own)
    there = future.node_info(held.node).allocations.values()
    on_top = [each.uid for each in there if each.state is State.FENCED]
    with future.without([held.uid, pod.uid, *on_top]):
        placer, confined = Placer(future, request), on_gpus(pod, held.loads) if held.loads else pod
        fit = confined and placer.search(confined, headroom).fit_on(held.node)
    placement = placer.placement(pod, fit) if fit else None
    return placement if placement and not _exceeds(placement.allocation, held) else None


def _exceeds(placed: Allocation, held: Allocation) -> bool:
    kept, wanted = dict(held.footprint.resources), placed.tentative(held.state).footprint.resources
    loads = ((load, held.loads.get(uuid, IDLE)) for uuid, load in placed.loads.items())
    return any(amount > kept.get(name, 0) for name, amount in wanted) or any(
        any(map(operator.gt, load, most)) for load, most in loads
    )


def _as_hold(placed: Allocation) -> Allocation:
    """Takes it out of its gang, since a pod that does not exist must not make up the number."""
    return msgspec.structs.replace(
        placed.tentative(State.PLANNED),
        owner=Owner.SUCCESSOR,
        membership=msgspec.structs.replace(placed.membership, gang=""),
    )
