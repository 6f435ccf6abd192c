"""Whether a plan that was made earlier is still good."""

from collections.abc import Collection, Iterable, Iterator

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.requests import Placement, Plan
from vgpu_operator.core.placement.placer import Placer
from vgpu_operator.core.queue import access


def has_room(cache: Cache, plan: Plan) -> bool:
    """A quick look at whether the room and the quota that are held for it are free by now."""
    own = {pod.uid for pod in plan.request.pods}

    def is_borne(allocation: Allocation) -> bool:
        node = cache.ledger.node_info(allocation.node)
        return node.without(lambda each: each.is_tentative and each.uid not in own).bears(
            allocation
        )

    # Other nominations wait for their own victims, so only the pods that are there count.
    return all(map(is_borne, plan.allocations)) and may_use_queue(
        cache, plan, cache.evicting.values()
    )


def may_use_queue(cache: Cache, plan: Plan, evicting: Collection[Allocation] = ()) -> bool:
    """Whether its queue admits the plan, and is within its limits with the plan charged."""
    usage, requester = cache.queue_usage, plan.request.requester
    left = usage.headroom(requester, evicting)
    if left and any(left.on(pool) < 0 for pool in usage.charges_of(plan.allocations)):
        return False
    return access.diagnose(usage, requester.queue, plan.request.namespace) is None


def fits_now(cache: Cache, plan: Plan) -> list[Placement] | None:
    """Returns its placements, if they pass every filter among the pods that are really there."""
    tentative = [each.uid for each in _beside(cache.ledger, plan.placements) if each.is_tentative]
    with cache.ledger.without(tentative):
        return Placer(cache.ledger, plan.request).recheck(plan.placements)


def is_sound(cache: Cache, plan: Plan, nodes: Collection[str]) -> bool:
    """Whether its placements on these nodes will pass every filter, once the leaving have left."""
    placements = plan.placements
    # Pods that need each other near, or spread, can only be judged all together.
    if not any(pod.shape.required_affinity or pod.shape.spreads for pod, _ in placements):
        placements = [each for each in placements if each.allocation.node in nodes]
    fences = [each.uid for each in _beside(cache.future, placements) if each.state is State.FENCED]
    with cache.future.without([*fences, *(pod.uid for pod, _ in placements)]):
        return Placer(cache.future, plan.request).recheck(placements) is not None


def _beside(ledger: Ledger, placements: Iterable[Placement]) -> Iterator[Allocation]:
    for node in {allocation.node for _, allocation in placements}:
        yield from ledger.node_info(node).allocations.values()
