"""Takes up the nominations that an earlier leader recorded."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping

from vgpu_api.holds import HoldRecord
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import State
from vgpu_operator.core.model.prospects import Prospects
from vgpu_operator.core.model.reasons import Eviction, Rule
from vgpu_operator.core.model.requests import Plan, Request, Victim, eviction_of
from vgpu_operator.core.nominations import rechecking
from vgpu_operator.core.placement.placer import Placer, in_order
from vgpu_operator.core.placement.search import Fit
from vgpu_operator.core.preemption.entitlement import Entitlement
from vgpu_operator.core.queue.scheduling_queue import SchedulingQueue

_WHY = "this was planned before the operator restarted"


def plan_ids(records: Iterable[HoldRecord], term: str) -> Iterator[str]:
    """Yields IDs that sort after the recorded ones. They count, as leaders' clocks differ."""
    serials = (re.match(r"[0-9]{12}", record.plan) for record in records)
    last = max((int(serial[0]) for serial in serials if serial), default=0)
    return (f"{serial:012d}-{term}" for serial in itertools.count(last + 1))


def plans_in(
    records: Iterable[HoldRecord], cache: Cache, queue: SchedulingQueue
) -> Iterator[tuple[str, Plan]]:
    """Yields each plan that is still good, with its ID. Open it before asking for the next."""
    recorded: dict[str, dict[str, HoldRecord]] = {}
    for record in records:
        recorded.setdefault(record.plan, {})[record.uid] = record
    # The latest goes first, since it may have replaced an earlier one. But it may also count on the
    # victims of an earlier one, so whatever fails gets a second chance.
    latest_first = sorted(recorded, reverse=True)
    for name in itertools.chain(latest_first, latest_first):
        plan = _plan_of(recorded[name], cache, queue)
        plan = plan and _with_devices(cache, plan)
        if plan and _is_sound(cache, plan) and _is_legal(cache, plan):
            yield name, plan


def _plan_of(parts: Mapping[str, HoldRecord], cache: Cache, queue: SchedulingQueue) -> Plan | None:
    """Returns None for a plan that was not recorded whole, which has evicted nobody."""
    if (entry := queue.entry_of.get(min(parts))) is None:
        return None
    pods = [pod for pod in entry.pods if pod.uid in parts]
    counts = {len(parts), len(pods), *(part.members for part in parts.values())}
    if counts != {len(entry.request.pods)}:
        return None
    placer = Placer(cache.ledger, Request(pods, entry.requester))
    placements = [
        placer.placement(pod, Fit(parts[pod.uid].node, parts[pod.uid].containers))
        for pod in in_order(pods)
    ]
    named = (cache.allocations.get(uid) for part in parts.values() for uid in part.victims)
    survivors = (each for each in named if each and each.state is State.BOUND)
    victims = [
        Victim(each, Rule.MOVE if each.uid in cache.moves.open else Rule.RESUMPTION, _WHY)
        for each in survivors
    ]
    return Plan(placer.request, placements, victims=victims)


def _with_devices(cache: Cache, plan: Plan) -> Plan | None:
    """A record has no devices of other drivers, so those are chosen anew."""
    if not any(pod.shape.resource_claims for pod in plan.request.pods):
        return plan
    with cache.future.without(victim.allocation.uid for victim in plan.victims):
        placements = Placer(cache.future, plan.request).recheck(plan.placements)
    return plan._replace(placements=placements) if placements else None


def _is_sound(cache: Cache, plan: Plan) -> bool:
    with cache.future.without(victim.allocation.uid for victim in plan.victims):
        return rechecking.is_sound(cache, plan, {each.node for each in plan.allocations})


def _is_legal(cache: Cache, plan: Plan) -> bool:
    """Checks it anew, since queues may have changed, and a pod's author can forge a record."""
    if eviction_of(plan.victims) is Eviction.MOVES:
        return True  # Each move is checked again before its eviction, and the limits at the bind.
    charges = cache.queue_usage.charges_of(plan.allocations)
    entitlement = Entitlement(cache, plan.request, Prospects.exactly(charges))
    units = entitlement.units_of(plan.victims)
    return units is not None and entitlement.allows(units, plan.placements)
