"""Random histories of moves, resizes, binds, failing writes and crashes, with checks of their own.

The real binder, preemptor and resizer make the writes.
"""

import collections
import itertools
import random

import msgspec
import pytest

from tests.moves.builders import is_stateful, movable, successor_of
from tests.sharing.builders import member
from tests.sharing.test_mixed_trials import limit_of, slices_of
from tests.support.planning import Plan, as_pod
from tests.support.seeds import play, seeds
from vgpu_api import resizes
from vgpu_api.client.failures import KubeError
from vgpu_api.vgpunodes import ResizeReport
from vgpu_operator.core.model.moves import REST_S
from vgpu_operator.core.model.reasons import Rule
from vgpu_operator.core.moves.open_moves import OpenMoves

SEEDS = seeds(20)
GPU, CPUS = 8, 12
NODES = {"n0": 2, "n1": 2, "n2": 1}
LIMIT = 2
ERRORS = [KubeError(429, "too many requests"), KubeError(503, "unavailable"), KubeError(403, "no")]
WRITES = ["dry-run", "record-move", "record", "evict", "bind"]


def name_of(pod):
    return pod["metadata"]["name"]


class History:
    def __init__(self, seed, seen):
        self.rng, self.seen, self.serials = random.Random(seed), seen, itertools.count()
        ticks, is_slow = itertools.count(), seed % 4 == 3  # Slow plans go on in the background.
        self.plan = Plan(cpu_time=lambda: 0.022 * is_slow * next(ticks))
        self.plan.set_server_time(1_800_000_000)
        self.plan.api.on_bind = self.check_bind
        self.priorities = [0, 0, 0, seed % 2]
        for name, count in NODES.items():
            # An agent raises this total by what shrunk pods still request.
            totals = {"cpu": str(CPUS), "vgpu.io/memory": "1Gi"}
            self.plan.add_node(name, *[GPU] * count, allocatable=totals)
        self.plan.add_queue("a", guaranteed=seed % 2)
        self.plan.add_queue("b", limit=LIMIT)
        self.unreplaced = []  # The moved pods whose controllers have not acted yet.
        self.successors = {}  # By name, those that are not bound yet.
        self.arrived = {}  # By UID, when each successor was bound.
        self.writes_seen = self.spent_s = 0

    def play(self, turns):
        odds = {self.submit: 6, self.submit_large: 3, self.end: 6, self.reap: 2, self.replace: 2}
        odds |= {self.crash: 2, self.fail_writes: 2, self.report: 2, self.wait: 1}
        odds |= {self.resize: 2, self.apply_resizes: 2}
        for _ in range(10):
            self.submit()
        for _ in range(turns):
            self.rng.choices(list(odds), list(odds.values()))[0]()
            self.run()
            if self.spent_s > 40:  # Controllers and kubelets act before a hold runs out.
                self.finish_moves()
        self.finish_moves()

    def run(self):
        while self.plan.step():
            self.check_evictions()
        self.check_evictions()
        self.check_room()

    def pass_time(self, seconds):
        self.plan.now += seconds
        self.spent_s += seconds

    # What happens.

    def submit(self):
        rng = self.rng
        fields = {"queue": rng.choice("ab"), "memory": rng.randint(1, 4), "cpu": rng.randint(1, 3)}
        kind = rng.choice(["ReplicaSet", "StatefulSet", None, "ReplicaSet", "StatefulSet"])
        name = f"p{next(self.serials):03}"
        self.plan.submit(movable(name, kind=kind, **fields) if kind else member(name, **fields))

    def submit_large(self):
        """It takes the place of most that wait, so that gaps stay open."""
        rng = self.rng
        for pod in list(self.plan.manifests.values()):
            waits = not ("nodeName" in pod["spec"] or name_of(pod) in self.successors)
            if waits and rng.random() < 0.7:
                self.plan.remove(name_of(pod))
        count = rng.choice([1, 1, 1, 2])
        gang = {"gang": f"g{next(self.serials)}", "size": 2} if count > 1 else {}
        fields = {"queue": rng.choice("aab"), "priority": rng.choice(self.priorities), "cpu": 1}
        fields |= {"memory": rng.choice([5, 6, GPU])}
        for _ in range(count):
            self.plan.submit(member(f"p{next(self.serials):03}", **gang, **fields))

    def end(self):
        if running := self.bound():
            large = [pod for pod in running if limit_of(pod, "vgpu.io/memory") > 4]
            self.plan.remove(name_of(self.rng.choice(running + 3 * large)))

    def resize(self):
        if running := self.bound():
            self.plan.resize(name_of(self.rng.choice(running)), f"main={self.rng.randint(1, 6)}Mi")

    def apply_resizes(self):
        """The agents report that each recorded size is in force."""
        for node in NODES:
            here = (pod for pod in self.bound() if pod["spec"]["nodeName"] == node)
            records = (resizes.record_of(as_pod(pod)) for pod in here)
            reports = [ResizeReport(r.uid, r.revision, done=True) for r in records if r.revision]
            self.plan.planner.set_resize_reports(node, reports)

    def reap(self):
        for name in self.plan.terminating:
            self.plan.remove(name)

    def replace(self):
        for pod in list(self.unreplaced):
            if not (is_stateful(pod) and name_of(pod) in self.plan.manifests):
                self.unreplaced.remove(pod)
                successor = successor_of(pod, f"s{next(self.serials):03}")
                self.successors[name_of(successor)] = successor
                self.seen["early" if name_of(pod) in self.plan.manifests else "late"] += 1
                self.plan.submit(successor)

    def report(self):
        """The summary of each node catches up, which removes the records of finished moves."""
        view = self.plan.view
        self.plan.api.moves = {node: msgspec.to_builtins(view.moves_to(node)) for node in NODES}

    def crash(self):
        """The leader dies after some more writes."""
        old, last = self.plan, len(self.plan.api.writes) + self.rng.randint(0, 5)
        old.api.interfere = lambda write: len(old.api.writes) >= last and old.api.HANG
        self.rng.choice([self.submit_large, self.replace, self.resize])()
        self.run()
        self.plan, self.writes_seen = old.successor(), 0
        self.seen["resumed"] += sum(len(self.plan.view.moves_to(node)) for node in NODES)

    def fail_writes(self):
        self.plan.fail(self.rng.choice(WRITES), self.rng.choice(ERRORS))
        self.rng.choice([self.submit_large, self.replace])()
        self.run()
        self.plan.recover()
        self.pass_time(5)

    def wait(self):
        self.finish_moves()
        self.plan.now += self.rng.choice([100, 310, 4000])

    def finish_moves(self):
        for _ in range(3):
            for act in self.reap, self.replace, lambda: self.pass_time(11):
                act()
                self.run()
        while self.unreplaced:
            for act in self.reap, self.replace, self.reap:
                act()
                self.run()
        assert not self.successors, "a moved pod has no place"
        self.spent_s = 0

    # The checks.

    def bound(self):
        return [pod for pod in self.plan.manifests.values() if "nodeName" in pod["spec"]]

    def check_evictions(self):
        plan = self.plan
        writes, self.writes_seen = plan.api.writes[self.writes_seen :], len(plan.api.writes)
        rules = {v.allocation.uid: v.rule for hold in plan.holds for v in hold.victims}
        for pod in (plan.manifests[write.pod] for write in writes if write.kind == "evict"):
            if rules.get(uid := pod["metadata"]["uid"]) is not Rule.MOVE:
                self.seen["preempted"] += 1
                continue
            assert "vgpu.io/movable" in pod["metadata"]["annotations"], "a fixed pod is moved"
            assert any(uid in each for each in plan.api.moves.values()), "a move has no record"
            assert plan.server_time >= self.arrived.get(uid, 0) + REST_S, "a pod is moved again"
            self.unreplaced.append(pod)

    def check_bind(self, pod):
        if self.successors.pop(name_of(pod), None):
            self.arrived[pod["metadata"]["uid"]] = int(self.plan.server_time)
        here = [
            each for each in self.bound() if each["spec"]["nodeName"] == pod["spec"]["nodeName"]
        ]
        assert sum(limit_of(each, "cpu") for each in here) <= CPUS, "a node is overbooked"
        self.check_room()

    def check_room(self):
        booked = collections.Counter()
        for pod in self.bound():
            [held], asked = slices_of(pod), limit_of(pod, "vgpu.io/memory")
            booked[held["gpu"]] += held["memoryMiB"]
            self.seen.update(grown=held["memoryMiB"] > asked, shrunk=held["memoryMiB"] < asked)
        assert max(booked.values(), default=0) <= GPU, "a GPU is overbooked"
        staying = (each for each in self.bound() if "deletionTimestamp" not in each["metadata"])
        limited = (each for each in staying if each["metadata"]["labels"]["vgpu.io/queue"] == "b")
        used = sum(held["memoryMiB"] for each in limited for held in slices_of(each))
        assert used <= LIMIT * GPU, "a queue is over its limit"


def test_no_history_overbooks_a_gpu_or_leaves_a_moved_pod_without_a_place():
    seen = play(History, SEEDS, turns=60)
    assert all(seen[each] for each in ("early", "late", "resumed", "preempted")), seen
    assert all(seen[each] for each in ("grown", "shrunk")), seen


@pytest.mark.parametrize("omitted", ["resume", "pod_pending"])
def test_the_trials_find_a_leader_that_forgets_moves_or_successors(monkeypatch, omitted):
    monkeypatch.setattr(OpenMoves, omitted, lambda *_: None)
    with pytest.raises(AssertionError, match=r"has no place|is moved again"):
        play(History, range(300), turns=60)
