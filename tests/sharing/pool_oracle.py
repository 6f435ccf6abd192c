"""The rules of sharing by brute force, where what is legal depends on the pool of each place."""

import dataclasses
import itertools
from fractions import Fraction

from tests.sharing import oracle

NAMED = "x", "y"  # The pools that the queues name.


@dataclasses.dataclass
class World(oracle.World):
    pools: dict  # Node to the pool of its profile.
    shares: dict  # (queue, pool) to (guaranteed, limit). The pool "" is for the GPUs in none.

    def pool_at(self, node):
        return self.pools[node] if self.pools[node] in NAMED else ""

    def guaranteed(self, queue, pool):
        return self.shares.get((queue, pool), (0,))[0]

    def pools_of(self, pods, placed):
        return {self.pool_at(placed[pod][0]) for pod in pods if pod.gpus}

    def charged_in(self, pool, placed):
        return [pod for pod, (node, _) in placed.items() if pod.gpus and self.pool_at(node) == pool]

    def covered_in(self, pool, queue, placed):
        """A gang counts with the part of it that is in the pool."""
        here = set(self.charged_in(pool, placed))
        children = (name for name, (parent, *_) in self.queues.items() if parent == queue)
        safe = {pod for child in children for pod in self.covered_in(pool, child, placed)}
        for work, core in self.works([pod for pod in placed if queue in self.path(pod.queue)]):
            more = safe | here.intersection(work)
            fits = sum(pod.charge for pod in more) <= self.guaranteed(queue, pool)
            if fits and safe >= here.intersection(core or ()):
                safe = more
        return safe

    def is_covered(self, unit, queue):
        pools = self.pools_of(unit, self.running)
        return any(unit & self.covered_in(pool, queue, self.running) for pool in pools)

    def allows(self, placements, units):
        requester, gone = next(iter(placements)), frozenset().union(*units)
        after = {pod: place for pod, place in self.running.items() if pod not in gone} | placements
        by_pool = {pool: self.charged_in(pool, after) for pool in self.pools_of(placements, after)}
        leaf = requester.queue
        for (pool, pods), queue in itertools.product(by_pool.items(), self.path(leaf)):
            limit = self.shares.get((queue, pool), (0, float("inf")))[1]
            if self.used(queue, after) > self.queues[queue][2] or self.used(queue, pods) > limit:
                return False
            is_over = self.marked(leaf, pods) > self.guaranteed(leaf, pool)
            if is_over and oracle.never_borrows(requester):
                return False
        return all(self._may_evict(unit, placements, after, by_pool) for unit in units)

    def _may_evict(self, unit, placements, after, by_pool):
        requester, pod = next(iter(placements)), next(iter(unit))
        pools = self.pools_of(unit, self.running)
        if requester.gang and pod.gang == requester.gang:
            return False
        if pod.queue == requester.queue:
            guarding = [queue for queue in self.path(pod.queue) if self.is_covered(unit, queue)]
            return (pod.priority < requester.priority and not pod.mark) and all(
                any(
                    placements.keys() & pods <= self.covered_in(pool, queue, after)
                    for pool, pods in by_pool.items()
                )
                for queue in guarding
            )
        if pod.mark and any(
            self.marked(pod.queue, self.charged_in(pool, self.running))
            <= self.guaranteed(pod.queue, pool)
            for pool in pools
        ):
            return False
        ours, theirs = self.fork(requester.queue, pod.queue)
        shared = pools & by_pool.keys()
        is_owed = all(self.used(ours, by_pool[p]) <= self.guaranteed(ours, p) for p in shared)
        return bool(shared) and is_owed and not self.is_covered(unit, theirs)

    def ways(self, request, placed):
        """Yields every set of places in which the request fits beside these pods."""
        if not request:
            yield {}
            return
        pod, *others = request
        for node, count in self.nodes.items():
            if not pod.gpus or pod.pool in ("", self.pools[node]):
                for gpus in itertools.combinations(range(count), pod.gpus):
                    if self.is_sound(placed | (own := {pod: (node, gpus)})):
                        yield from (own | rest for rest in self.ways(others, placed | own))

    def legal_ways(self, request, units):
        left = {p: at for p, at in self.running.items() if not any(p in unit for unit in units)}
        return (way for way in self.ways(request, left) if self.allows(way, units))

    def works_out(self, request, units):
        return any(self.legal_ways(request, units))

    def tier(self, requester, unit):
        pod = next(iter(unit))
        if pod.queue == requester.queue:
            return 1, 0, 0, pod.priority

        def owed(queue, pool):
            used = self.used(queue, self.charged_in(pool, self.running))
            return Fraction(self.guaranteed(queue, pool) - used, self.queues[queue][3])

        theirs = self.fork(requester.queue, pod.queue)[1]
        pools = self.pools_of(unit, self.running)
        return min((0, owed(theirs, pool), owed(pod.queue, pool), pod.priority) for pool in pools)

    def least_cost(self, request):
        """A gang spans pools only where no plan keeps it in one."""

        def spans(units):
            ways = self.legal_ways(request, units)
            return all(len(self.pools_of(way, way)) > 1 for way in ways)

        return min((spans(units), self.cost(request, units)) for units in self.plans(request))[1]
