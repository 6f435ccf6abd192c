"""Random small clusters, played through the planner and mirrored for the oracle."""

import itertools
import random

from tests.sharing import oracle
from tests.sharing.builders import MARKS, member
from tests.support import builders
from tests.support.planning import Plan

TREE = {"top": None, "a": "top", "b": "top", "c": None}
UNLIMITED = 10**6


class Trial:
    def __init__(self, seed, *, scale=1):
        self.rng = rng = random.Random(seed)
        self.nodes = {f"n{n}": rng.randint(1, 2) for n in range(rng.randint(1, 2) * scale)}
        shares = {name: rng.choice([0, 0, 500, 750, 1000]) * scale for name in TREE}
        shares["top"] += shares["a"] + shares["b"]
        self.queues = {
            name: (
                parent,
                shares[name],
                shares[name] + rng.choice([1000 * scale, UNLIMITED]),
                rng.randint(1, 2),
            )
            for name, parent in TREE.items()
        }
        self.pods = {}
        self._marks = [None, None, None, *(MARKS if seed % 4 == 3 else ())]
        self._marking = random.Random(-seed)
        self._ages = itertools.count()
        self.plan = plan = Plan()
        for name in self.nodes:
            plan.add_node(
                name, *[oracle.GPU_MIB] * self.nodes[name], allocatable={"cpu": str(oracle.CPU)}
            )
        for name in self.queues:
            parent, guaranteed, limit, weight = self.queues[name]
            plan.add_queue(
                name,
                parent=parent or "",
                guaranteed=f"{guaranteed}m",
                limit=f"{limit}m",
                weight=weight,
            )

    def new_job(self):
        rng, count = self.rng, self.rng.choice([1, 1, 2, 3])
        gang = f"g{next(self._ages)}" if count > 1 else None
        mark = self._marking.choice(self._marks)
        common = rng.choice("abc"), rng.randint(0, 2), gang, rng.randint(1, count), mark
        shapes = [
            (
                rng.choice([0, 1, 1, 1, 1, 2]),
                rng.randint(1, 4),
                rng.choice([25, 50, 75]),
                rng.randint(1, 2),
            )
            for _ in range(count)
        ]
        return [self.add_pod(*common, *shape) for shape in shapes]

    def add_pod(self, *fields):
        age = next(self._ages)
        pod = self.pods[f"p{age:04}"] = oracle.Pod(f"p{age:04}", age, *fields)
        limits = {"gpu": pod.gpus, "memory": pod.memory, "cores": pod.cores} if pod.gpus else {}
        manifest = member(
            pod.name,
            queue=pod.queue,
            gang=pod.gang,
            size=pod.gang and pod.size,
            priority=pod.priority,
            mark=pod.mark,
            cpu=pod.cpu,
            **limits,
        )
        manifest["metadata"]["creationTimestamp"] = (
            f"1960-01-01T{age // 3600:02}:{age // 60 % 60:02}:{age % 60:02}Z"
        )
        return manifest

    def world(self, *, terminating=False):
        started = [
            manifest
            for manifest in self.plan.manifests.values()
            if "nodeName" in manifest["spec"]
            and (terminating or "deletionTimestamp" not in manifest["metadata"])
        ]
        started.sort(key=lambda manifest: manifest["status"]["startTime"])
        names = (manifest["metadata"]["name"] for manifest in started)
        return oracle.World(
            self.nodes,
            self.queues,
            {self.pods[n]: self.place_of(self.plan.view.allocations[n]) for n in names},
        )

    def check_queues(self, world, placed):
        for queue, (_, guaranteed, limit, _) in self.queues.items():
            assert self.plan.view.used_by(queue) == world.used(queue, placed) <= limit
            assert world.used(queue, filter(oracle.never_borrows, placed)) <= guaranteed

    def place_of(self, allocation):
        cards = builders.gpus(allocation.node, *[1] * self.nodes[allocation.node])
        return allocation.node, tuple(
            card["index"] for card in cards if card["uuid"] in allocation.loads
        )

    def requests(self):
        """What the waiting pods may ask for together, by the rules."""
        running = self.world().running
        waiting = [
            self.pods[name] for name in self.plan.manifests if self.pods[name] not in running
        ]
        for gang in dict.fromkeys(pod.gang or pod for pod in waiting):
            pods = sorted(
                (p for p in waiting if (p.gang or p) == gang), key=lambda p: (p.gpus > 0, p.age)
            )
            missing = pods[0].size - sum(pod.gang == gang for pod in running)
            if missing <= 0:
                yield from ([pod] for pod in pods)
            elif missing <= len(pods):
                yield pods[:missing]
