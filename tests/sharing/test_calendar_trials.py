"""Random histories with pools, reservations, racks and minRuntime, failing writes and failovers.

The checks read only the pods and the reservations' statuses.
"""

import collections
import datetime
import itertools
import random

import pytest

from tests.sharing.builders import member
from tests.sharing.calendars import EPOCH, Calendar
from tests.sharing.test_mixed_trials import SEEDS, labels_of, limit_of, slices_of
from tests.support.seeds import play
from vgpu_api.client.failures import KubeError
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.decisions import Bind, Nominate
from vgpu_operator.core.model.allocations import Owner, State
from vgpu_operator.core.model.queue_tree import QueueTree
from vgpu_operator.core.model.reasons import Rule

MIB, CPUS, GRACE_S, MIN_RUNTIME_S = 4, 8, 30, 120
NODES = {"n0": ("h100", "r"), "n1": ("h100", "s"), "n2": ("t4", "r"), "n3": ("t4", "s")}
QUEUES = {
    "a": {"pools": {"h100": {"guaranteed": 2}}, "minRuntime": f"{MIN_RUNTIME_S}s"},
    "b": {"pools": {"t4": {"guaranteed": 2}, "h100": {"guaranteed": 1, "limit": 2}}},
    "c": {"limit": 6},
}
ERRORS = [KubeError(status, "planted") for status in (403, 429, 500, 503)]


def name_of(pod):
    return pod["metadata"]["name"]


def queue_of(pod):
    return labels_of(pod).get("vgpu.io/queue")


def gpus_of(pod):
    return {held["gpu"] for held in slices_of(pod)}


def home_of(pod):
    """Its node's pool and rack."""
    return NODES[pod["spec"]["nodeName"]]


def seconds(timestamp):
    return datetime.datetime.fromisoformat(timestamp).timestamp() - EPOCH


class History:
    def __init__(self, seed, seen):
        self.rng, self.seen, self.serials = random.Random(seed), seen, itertools.count()
        self.calendar = Calendar()
        self.plan.api.on_bind = self.check_binding
        for name, (pool, rack) in NODES.items():
            node = {"labels": {"rack": rack}, "allocatable": {"cpu": str(CPUS)}}
            self.plan.add_node(name, MIB, MIB, status={"pool": pool}, **node)
        for name, spec in QUEUES.items():
            self.plan.add_queue(name, **spec)
        self.evicted = set()

    @property
    def plan(self):
        return self.calendar.plan

    def play(self, moves):
        odds = {self.submit: 10, self.end: 2, self.wait: 6, self.reserve: 3, self.cancel: 1}
        odds |= {self.fail_writes: 3, self.lose_answers: 1, self.crash: 2}
        for _ in range(moves):
            self.rng.choices(list(odds), list(odds.values()))[0]()
            self.run()
            self.check_at_rest()
        self.drain()

    def run(self):
        while True:
            decision = self.plan.step()
            has_reported = self.calendar.writes_status and self.calendar.report()
            if isinstance(decision, Bind | Nominate):
                self.check_plan(decision)
            self.check_evictions()
            if not (decision or has_reported):
                return

    # The moves.

    def submit(self):
        rng, count = self.rng, self.rng.choice([1, 1, 1, 2, 3])
        fields = {"queue": rng.choice("abc"), "priority": rng.randint(0, 2)}
        fields |= {"memory": rng.choice([2, 4, 4]), "cpu": rng.randint(1, 3)}
        fields |= {"gang": f"g{next(self.serials)}", "size": 2} if count > 1 else {}
        wishes = {"vgpu.io/pool": rng.choice(["", "h100", "t4"])}
        wishes |= {"vgpu.io/gang-topology": "rack"} if count > 1 and rng.random() < 0.7 else {}
        for _ in range(count):
            pod = member(f"p{next(self.serials):03}", **fields)
            pod["metadata"]["annotations"] |= wishes
            self.plan.submit(pod)

    def end(self):
        if self.plan.manifests:
            self.remove(self.rng.choice(sorted(self.plan.manifests)))

    def remove(self, name):
        self.plan.handlers.pending_pod_gone(name)
        self.plan.remove(name)

    def wait(self, duration=None):
        """The planner is woken when it asks to be, and evicted pods use their grace period."""
        end = self.plan.now + (duration or self.rng.choice([10, 40, 130, 310]))
        while self.plan.now < end:
            self.plan.now = max(
                self.plan.now + 1, min(end, self.plan.planner.due, self.plan.now + 10)
            )
            for name in self.plan.terminating:
                since = seconds(self.plan.manifests[name]["metadata"]["deletionTimestamp"])
                if since + GRACE_S <= self.calendar.now:
                    self.remove(name)
            self.run()

    def reserve(self):
        """Under a name that is taken, it is an edit."""
        rng = self.rng
        start = int(self.calendar.now) + rng.choice([0, 60, 200])
        name, queue = rng.choice(["ra", "rb", "rc"]), rng.choice("abc")
        times = {"start": start, "end": start + rng.choice([100, 600, 3000])}
        pool = rng.choice(["", "h100", "t4"])
        self.calendar.reserve(name, queue=queue, gpus=rng.randint(1, 3), pool=pool, **times)

    def cancel(self):
        if self.calendar.bodies:
            self.calendar.cancel(self.rng.choice(sorted(self.calendar.bodies)))

    def disturb(self):
        for _ in range(2):
            self.rng.choice([self.submit, self.submit, self.reserve, lambda: self.wait(40)])()
            self.run()

    def fail_writes(self):
        kind = self.rng.choice(["bind", "bind", "bind", "record", "evict"])
        error = self.rng.choice(ERRORS)

        def interfere(write):
            self.seen[f"failed {kind}"] += write.kind == kind
            return error if write.kind == kind else None

        self.plan.api.interfere = interfere
        self.disturb()
        self.plan.recover()
        self.wait(70)

    def lose_answers(self):
        api, post = self.plan.api, self.plan.api.post

        async def unanswered(path, body):
            await post(path, body)
            raise KubeError(504, "timed out")

        api.post = unanswered
        self.disturb()
        del api.post
        self.wait(70)

    def crash(self):
        """The leader dies after some more writes, perhaps before it has written a status."""
        api, last = self.plan.api, len(self.plan.api.writes) + self.rng.randint(0, 4)
        api.interfere = lambda write: len(api.writes) >= last and api.HANG
        self.calendar.writes_status = self.rng.random() < 0.5
        self.rng.choice([self.submit, self.reserve])()
        self.run()
        self.calendar.fail_over()
        self.calendar.writes_status = True
        self.seen["resumed"] += len(self.plan.view.nominations)

    def drain(self):
        """The owners can fill what is reserved. Then anybody can fill all of the cluster."""
        self.empty()
        reserved = {queue: len(gpus) for queue, gpus in self.reserved().items()}
        for queue, count in reserved.items():
            self.fill(count, queue=queue)
        self.empty()
        for name in list(self.calendar.bodies)[::2]:
            self.calendar.cancel(name)
        self.plan.now += 4000
        self.run()
        assert not self.plan.view.allocations, "room has leaked"
        self.fill(2 * len(NODES))

    def empty(self):
        for name in list(self.plan.manifests):
            self.remove(name)
        self.wait(60)

    def fill(self, count, **fields):
        pods = [
            member(f"p{next(self.serials)}", gpu=1, cpu=CPUS // 2, **fields) for _ in range(count)
        ]
        self.plan.submit(*pods)
        self.run()
        assert all("nodeName" in pod["spec"] for pod in pods), "room has leaked"

    # The checks.

    def bound(self):
        return [pod for pod in self.plan.manifests.values() if "nodeName" in pod["spec"]]

    def staying(self):
        return [pod for pod in self.bound() if "deletionTimestamp" not in pod["metadata"]]

    def bookings(self, *, ahead=0):
        """The spec, the status and the GPUs of each reservation that has started by then."""
        for name, body in self.calendar.bodies.items():
            spec, now = body["spec"], self.calendar.now
            if seconds(spec["start"]) - ahead <= now < seconds(spec["end"]):
                yield (
                    spec,
                    self.calendar.status(name),
                    set().union(*self.calendar.gpus(name).values()),
                )

    def reserved(self):
        by_queue = collections.defaultdict(set)
        for spec, _, gpus in self.bookings() if self.calendar.writes_status else ():
            by_queue[spec["queue"]] |= gpus
        return by_queue

    def check_plan(self, decision):
        pods = [self.plan.manifests[pod.name] for pod, _ in decision.placements]
        queue, reserved = queue_of(pods[0]), self.reserved()
        taken = {gpu for _, allocation in decision.placements for gpu in allocation.loads}
        for owner, gpus in reserved.items():
            assert owner == queue or not taken & gpus, "a stranger takes reserved room"
            self.seen["owners"] += bool(taken & gpus)
        for victim in decision.victims if isinstance(decision, Nominate) else ():
            self.seen[victim.rule] += 1
            if victim.rule is Rule.RECLAIM:
                own = reserved[victim.allocation.queue]
                assert own.isdisjoint(victim.allocation.loads), "an owner is reclaimed"
        pools = {NODES[allocation.node][0] for _, allocation in decision.placements}
        victims = (v for v in getattr(decision, "victims", ()) if v.rule is Rule.RECLAIM)
        for pool in pools & {NODES[victim.allocation.node][0] for victim in victims}:
            guaranteed = QUEUES[queue]["pools"][pool]["guaranteed"]
            assert self.plan.view.used_by(queue, pool) <= 1000 * guaranteed, "it was not owed"

    def check_binding(self, pod):
        others = [each for each in self.bound() if each is not pod]
        here = [pod, *(p for p in others if p["spec"]["nodeName"] == pod["spec"]["nodeName"])]
        assert sum(limit_of(each, "cpu") for each in here) <= CPUS, "a node is overbooked"
        sharing = (slices_of(each)[0] for each in here if gpus_of(each) == gpus_of(pod))
        assert sum(held["memoryMiB"] for held in sharing) <= MIB, "a GPU is overbooked"
        wishes, (pool, rack) = pod["metadata"]["annotations"], home_of(pod)
        assert wishes.get("vgpu.io/pool", "") in ("", pool), "a pod is outside its pool"
        peers = [each for each in self.staying() if queue_of(each) == queue_of(pod)]
        spec = QUEUES.get(queue_of(pod), {})
        for limits, pods in (
            (spec, peers),
            (spec.get("pools", {}).get(pool, {}), [p for p in peers if home_of(p)[0] == pool]),
        ):
            used = sum(slices_of(each)[0]["memoryMiB"] for each in pods) / MIB
            assert used <= limits.get("limit", used), "a limit is passed"
        if "vgpu.io/gang-topology" in wishes:
            self.seen["racks"] += 1
            gang = (
                p
                for p in peers
                if labels_of(p).get("vgpu.io/gang") == labels_of(pod)["vgpu.io/gang"]
            )
            assert {home_of(each)[1] for each in gang} == {rack}, "a gang spans racks"

    def check_evictions(self):
        """A short gang is evicted at any age, so only lone pods are judged."""
        for name in set(self.plan.terminating) - self.evicted:
            self.evicted.add(name)
            pod = self.plan.manifests[name]
            if queue_of(pod) == "a" and "vgpu.io/gang" not in labels_of(pod):
                self.seen["old enough"] += 1
                age = self.calendar.now - seconds(pod["status"]["startTime"])
                assert age >= MIN_RUNTIME_S, "a young pod is evicted"

    def check_at_rest(self):
        view = self.plan.view
        for spec, status, gpus in self.bookings(ahead=GRACE_S):
            self.seen[status["state"]] += 1
            if status["state"] != "Short":
                assert len(gpus) == spec["gpus"]
                assert all(spec["pool"] in ("", NODES[n["name"]][0]) for n in status["nodes"])
                welcome = {
                    spec["queue"],
                    *(q for q, held in self.reserved().items() if held & gpus),
                }
                there = {queue_of(pod) for pod in self.staying() if gpus_of(pod) & gpus}
                assert there <= welcome, "a stranger stays in reserved room"
        lots = (each for each in view.allocations.values() if each.owner is Owner.RESERVATION)
        recorded = set().union(*(gpus for _, _, gpus in self.bookings(ahead=10**6)))
        assert {gpu for lot in lots for gpu in lot.loads} == recorded, "room has leaked"
        for name, pod in self.plan.manifests.items():
            is_bound = view.state_of(name) is not None and view.state_of(name) >= State.BOUND
            assert is_bound == ("nodeName" in pod["spec"])
            assert is_bound or name in self.plan.diagnoses, "a pod waits without a reason"
        pods = {uid for uid, each in view.allocations.items() if each.owner is Owner.POD}
        assert pods <= self.plan.manifests.keys(), "room has leaked"


def test_reserved_room_is_neither_taken_nor_leaked_and_every_other_rule_holds():
    seen = play(History, SEEDS[: len(SEEDS) // 5], turns=30)
    kinds = "owners", "racks", "old enough", "failed bind", "resumed", "Active", "Clearing"
    assert all(seen[each] for each in (*kinds, Rule.RECLAIM, Rule.PREEMPTION)), seen


def test_the_trials_find_a_stranger_in_reserved_room(monkeypatch):
    monkeypatch.setattr(QueueTree, "is_under", lambda *_: True)
    with pytest.raises(AssertionError, match="a stranger"):
        play(History, range(20), turns=30)


def test_the_trials_find_reserved_room_that_leaks(monkeypatch):
    remove = Cache.remove

    def but_for_lots(cache, uid):
        if uid in cache.allocations and cache.allocations[uid].owner is not Owner.RESERVATION:
            remove(cache, uid)

    monkeypatch.setattr(Cache, "remove", but_for_lots)
    with pytest.raises(AssertionError, match="room has leaked"):
        play(History, range(20), turns=30)
