"""The rules of sharing by brute force, for small cases. It shares no code with the planner."""

import dataclasses
import functools
import itertools
import math
from fractions import Fraction

GPU_MIB = 4
CPU = 6


@dataclasses.dataclass(frozen=True)
class Pod:
    name: str
    age: int
    queue: str
    priority: int
    gang: str | None
    size: int
    mark: str | None  # Whose mark makes it non-preemptible.
    gpus: int
    memory: int
    cores: int
    cpu: int
    pool: str = ""

    @functools.cached_property
    def charge(self):
        return self.gpus * math.ceil(
            1000 * max(Fraction(self.memory, GPU_MIB), Fraction(self.cores, 100))
        )


def never_borrows(pod):
    return pod.mark in ("kai", "koordinator")


@dataclasses.dataclass
class World:
    nodes: dict  # Name to number of GPUs.
    queues: dict  # Name to (parent, guaranteed, limit, weight), in thousandths.
    running: dict  # Pod to (node, GPU indexes), in order of start.

    def path(self, queue):
        return [queue, *self.path(self.queues[queue][0])] if queue else []

    def used(self, queue, pods):
        return sum(pod.charge for pod in pods if queue in self.path(pod.queue))

    def marked(self, leaf, pods):
        return self.used(leaf, [pod for pod in pods if pod.mark])

    def is_sound(self, placed):
        for node, count in self.nodes.items():
            here = {pod: gpus for pod, (where, gpus) in placed.items() if where == node}
            if sum(pod.cpu for pod in here) > CPU:
                return False
            for gpu in range(count):
                on = [pod for pod, gpus in here.items() if gpu in gpus]
                if sum(p.memory for p in on) > GPU_MIB or sum(p.cores for p in on) > 100:
                    return False
        return True

    def fits(self, request, placed):
        if not request:
            return True
        pod, *others = request
        ways = (
            placed | {pod: (node, gpus)}
            for node, count in self.nodes.items()
            for gpus in itertools.combinations(range(count), pod.gpus)
        )
        return any(self.is_sound(way) and self.fits(others, way) for way in ways)

    def works(self, pods):
        """Cores and surplus pods, the most protected first. `pods` are in order of start."""
        found = []
        for gang in dict.fromkeys(pod.gang or pod for pod in pods):
            members = sorted(
                (p for p in pods if (p.gang or p) == gang), key=lambda p: (p.gpus > 0, p.age)
            )
            core = members[: members[0].size]
            found += [(core, None), *(([pod], core) for pod in members[len(core) :])]
        return sorted(
            found, key=lambda w: (-w[0][0].priority, bool(w[1]), max(map(pods.index, w[0])))
        )

    def covered(self, queue, pods):
        children = (name for name, (parent, *_) in self.queues.items() if parent == queue)
        safe = {pod for child in children for pod in self.covered(child, pods)}
        for work, core in self.works([pod for pod in pods if queue in self.path(pod.queue)]):
            total = sum(pod.charge for pod in safe | set(work))
            if total <= self.queues[queue][1] and safe.issuperset(core or ()):
                safe |= set(work)
        return safe

    def units(self):
        works = self.works(list(self.running))
        return [
            frozenset(
                work
                if core
                else [p for p in self.running if (p.gang or p) == (work[0].gang or work[0])]
            )
            for work, core in works
        ]

    def fork(self, ours, theirs):
        pairs = zip(self.path(ours)[::-1], self.path(theirs)[::-1], strict=False)
        return next(pair for pair in pairs if pair[0] != pair[1])

    def tier(self, requester, unit):
        pod = min(unit, key=lambda pod: pod.name)
        if pod.queue == requester.queue:
            return 1, 0, 0, pod.priority

        def borrowed(queue):
            return Fraction(
                self.used(queue, self.running) - self.queues[queue][1], self.queues[queue][3]
            )

        return (
            0,
            -borrowed(self.fork(requester.queue, pod.queue)[1]),
            -borrowed(pod.queue),
            pod.priority,
        )

    def is_legal(self, request, units):
        requester, before = request[0], list(self.running)
        after = [pod for pod in before if not any(pod in unit for unit in units)] + list(request)
        charged = {pod for pod in request if pod.gpus}
        for queue in self.path(requester.queue) if charged else ():
            if self.used(queue, after) > self.queues[queue][2]:
                return False
        is_held = charged and never_borrows(requester)
        if is_held and self.marked(requester.queue, after) > self.queues[requester.queue][1]:
            return False
        for unit in units:
            pod, gpu_pods = min(unit, key=lambda pod: pod.name), {pod for pod in unit if pod.gpus}
            if requester.gang and pod.gang == requester.gang:
                return False
            if pod.mark and (
                pod.queue == requester.queue
                or self.marked(pod.queue, before) <= self.queues[pod.queue][1]
            ):
                return False
            if pod.queue == requester.queue:
                guarding = [q for q in self.path(pod.queue) if gpu_pods & self.covered(q, before)]
                if pod.priority >= requester.priority or not all(
                    charged and charged <= self.covered(q, after) for q in guarding
                ):
                    return False
                continue
            ours, theirs = self.fork(requester.queue, pod.queue)
            entitled = charged and gpu_pods and self.used(ours, after) <= self.queues[ours][1]
            if not entitled or gpu_pods & self.covered(theirs, before):
                return False
        return True

    def allows(self, placements, units):
        """Whether the plan is legal with the request's pods, oldest first, in these places."""
        return self.is_legal(list(placements), units)

    def works_out(self, request, units):
        left = {
            pod: place for pod, place in self.running.items() if not any(pod in u for u in units)
        }
        return self.is_legal(request, units) and self.fits(request, left)

    def plans(self, request):
        """Every set of units, none a part of another, with which the request may run."""
        units = self.units()
        for count in range(len(units) + 1):
            for chosen in itertools.combinations(units, count):
                if sum(map(len, chosen)) == len(frozenset().union(*chosen)) and self.works_out(
                    request, chosen
                ):
                    yield chosen

    def cost(self, request, units):
        pods = [pod for unit in units for pod in unit]
        last = max((self.tier(request[0], unit) for unit in units), default=())
        return last, sum(pod.charge for pod in pods), len(pods)

    def least_cost(self, request):
        return min(self.cost(request, units) for units in self.plans(request))
