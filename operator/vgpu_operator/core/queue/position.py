"""How many requests go before a waiting pod's, were room to come free for each in its turn."""

import dataclasses
import functools

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.prospects import Prospects
from vgpu_operator.core.model.requests import Requester
from vgpu_operator.core.placement import diagnosing
from vgpu_operator.core.queue.fair_order import FairOrder
from vgpu_operator.core.queue.scheduling_queue import Entry, SchedulingQueue


@dataclasses.dataclass(eq=False)
class _Waiter:
    """An entry, of which the first few requests have had their turn."""

    entry: Entry
    requester: Requester
    prospects: Prospects
    served: int = 0

    @property
    def order(self) -> tuple[int, int, str, str]:
        return self.entry.order_of(self.entry.pods[self.served])

    @property
    def is_done(self) -> bool:
        return self.entry.together or self.served == len(self.entry.pods)


def requests_ahead(cache: Cache, queue: SchedulingQueue, uid: str) -> int:
    """Plays the fair order out, charging each queue as it is served. It changes nothing.

    A request does not count if it shares no pool with the pod's, can never be placed, or is held
    back by a limit that the pod is not under.
    """
    own, usage = queue.entry_of[uid], cache.queue_usage.scratch()
    pools = queue.prospects(own).least.keys()
    order = FairOrder[_Waiter](usage, lambda waiter: waiter.prospects)
    for entry in dict.fromkeys(queue.entry_of.values()):
        prospects = queue.prospects(entry)
        if entry is own or not pools.isdisjoint(prospects.least):
            order.put(_Waiter(entry, entry.requester, prospects))

    @functools.cache
    def is_hopeless(entry: Entry) -> bool:
        return diagnosing.lasting_obstacle(cache, entry.request) is not None

    ahead = 0
    while waiter := order.first():
        entry = waiter.entry
        if entry is own and (own.together or own.pods[waiter.served].uid == uid):
            break
        order.discard(waiter)
        if entry is not own and (is_hopeless(entry) or _is_held_back(usage, waiter, own)):
            continue
        if pool := [each for each in waiter.prospects.least if each in pools]:
            usage.charge(entry.requester.queue, pool[0], waiter.prospects.charge_in(pool[0]))
        ahead, waiter.served = ahead + 1, waiter.served + 1
        if not waiter.is_done:
            order.put(waiter)
    return ahead


def _is_held_back(usage: QueueUsage, waiter: _Waiter, own: Entry) -> bool:
    shared = {queue.name for queue in usage.tree.path(own.requester.queue)}
    ceilings = (each for each in usage.ceilings(waiter.requester) if each.queue not in shared)
    return waiter.prospects.exceed(usage.headroom_under(ceilings))
