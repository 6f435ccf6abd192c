"""Random histories that mix every feature, judged at each write by checks of their own.

The real binder and preemptor make the writes.
"""

import itertools
import json
import random

import pytest

from tests.sharing.builders import REQUIRED, apart, member, near, spread
from tests.support.planning import Plan
from tests.support.seeds import play, seeds
from vgpu_api.client.failures import KubeError
from vgpu_operator.core.model.allocations import State
from vgpu_operator.core.nominations.starvation import Starvation
from vgpu_operator.core.placement.filters import affinity
from vgpu_operator.core.placement.filters import spread as spreading

SEEDS = seeds(30)
CPUS = 6
ZONES = {"n0": "x", "n1": "x", "n2": "y"}
QUEUES = {"a": {"guaranteed": 1}, "b": {"guaranteed": 2}, "c": {"limit": 3}}
ERRORS = [KubeError(429, "too many requests"), KubeError(503, "unavailable")]


def labels_of(pod):
    return pod["metadata"]["labels"]


def zone_of(pod):
    return ZONES[pod["spec"]["nodeName"]]


def terms_of(pod, kind):
    terms = pod["spec"].get("affinity", {}).get(kind, {}).get(REQUIRED, ())
    return [term["labelSelector"]["matchLabels"].items() for term in terms]


def limit_of(pod, resource):
    limits = pod["spec"]["containers"][0]["resources"]["limits"]
    return int(limits.get(resource, "0").removesuffix("Mi"))


def slices_of(pod):
    return json.loads(pod["metadata"]["annotations"]["vgpu.io/slices"])["containers"]["main"]


class History:
    def __init__(self, seed, seen):
        self.rng, self.seen = random.Random(seed), seen
        self.serials, self.kinds = itertools.count(), []
        # Where planning is slow, it goes on in the background, and failures earn a backoff.
        ticks, self.is_slow = itertools.count(), seed % 3 == 2
        self.plan = Plan(cpu_time=lambda: 0.022 * self.is_slow * next(ticks))
        self.plan.api.on_bind = self.check_bind
        self.sizes = {}
        for name, zone in ZONES.items():
            # Large GPUs are scarce, so that large pods starve.
            sizes = [4] if name == "n0" else self.rng.choice([[2], [2], [2, 2], [4, 2]])
            node = {"labels": {"zone": zone}, "allocatable": {"cpu": str(CPUS)}}
            self.sizes |= zip(self.plan.add_node(name, *sizes, **node), sizes, strict=True)
        for name, spec in QUEUES.items():
            self.plan.add_queue(name, **spec)

    def play(self, moves):
        odds = {self.submit: 9, self.end: 4, self.reap: 2, self.ungate: 1, self.wait: 3}
        odds |= {self.crash: 1, self.fail_writes: 1, self.replace_queue: 1}
        for _ in range(moves):
            self.rng.choices(list(odds), list(odds.values()))[0]()
            self.run()
            self.check_fences()
        self.drain()

    def run(self):
        while self.plan.step():
            self.seen.update({each.state for each in self.plan.view.allocations.values()})

    # The moves.

    def submit(self):
        rng = self.rng
        if not self.kinds or rng.random() < 0.35:
            rule = rng.choice([near, near, apart, spread, None, None, None])
            role = rng.choice("uv")
            target = role if rule is spread else rng.choice("uv")
            fields = {"queue": rng.choice("abc"), "priority": rng.randint(0, 2)}
            fields |= {"memory": rng.choice([1, 2, 4]), "cpu": rng.randint(1, 2)}
            self.kinds.append((role, rule("role", target, "zone") if rule else {}, fields))
        role, rules, fields = rng.choice(self.kinds[-3:])
        count = 1 if rules else rng.choice([1, 1, 2, 3])
        gang = {"gang": f"g{next(self.serials)}", "size": 2} if count > 1 else {}
        for _ in range(count):
            gates = {"schedulingGates": [{"name": "gate"}]} if rng.random() < 0.25 else {}
            pod = member(f"p{next(self.serials):03}", spec=rules | gates, **gang, **fields)
            labels_of(pod)["role"] = role
            self.plan.submit(pod)

    def end(self):
        if running := self.bound():
            self.plan.remove(self.rng.choice(running)["metadata"]["name"])

    def reap(self):
        for name in self.plan.terminating:
            self.plan.remove(name)

    def ungate(self, most=1):
        gated = [pod for pod in self.plan.manifests.values() if "schedulingGates" in pod["spec"]]
        for pod in gated[:most]:
            del pod["spec"]["schedulingGates"]
            self.plan.submit(pod)
            self.seen["ungated"] += 1

    def wait(self):
        self.plan.now += self.rng.choice([10, 100, 310, 310, 1800])

    def crash(self):
        """The leader dies after some more writes."""
        old, last = self.plan, len(self.plan.api.writes) + self.rng.randint(0, 4)
        old.api.interfere = lambda write: len(old.api.writes) >= last and old.api.HANG
        self.submit()
        self.run()
        self.plan = old.successor()
        self.seen["resumed"] += len(self.plan.view.nominations)

    def fail_writes(self):
        self.plan.fail(self.rng.choice(["dry-run", "record", "evict"]), self.rng.choice(ERRORS))
        self.submit()
        self.run()
        self.plan.recover()
        self.plan.now += 5

    def replace_queue(self):
        name = self.rng.choice("ab")
        self.plan.remove_queue(name)
        self.run()
        self.plan.add_queue(name, **QUEUES[name])

    def drain(self):
        """While no time passes, every pod without rules gets its turn once the others end."""
        self.plan.now += 400
        self.run()
        self.ungate(most=None)
        self.run()
        while running := self.bound():
            self.plan.remove(self.rng.choice(running)["metadata"]["name"])
            self.run()
            self.check_fences()
        if not (self.is_slow or self.plan.view.fence_count):
            waiting = self.plan.manifests.values()
            assert not any(map(self.is_plain, waiting)), "a pod waits on empty nodes"

    # The checks.

    def bound(self):
        return [pod for pod in self.plan.manifests.values() if "nodeName" in pod["spec"]]

    def check_fences(self):
        """No plain pod waits once the room that is kept for it has drained."""
        for node in ZONES:
            here = [pod for pod in self.bound() if pod["spec"]["nodeName"] == node]
            fences = self.plan.view.fences_on(node)
            if self.is_slow or self.plan.view.nominations or self.plan.view.fence_count > 1:
                continue
            for fence in (each for each in fences if not each.gang):
                pod, [kept] = self.plan.manifests[fence.uid], fence.containers["main"]
                on_gpu = (held for each in here for held in slices_of(each))
                mib = sum(held["memoryMiB"] for held in on_gpu if held["gpu"] == kept.gpu)
                cpus = sum(limit_of(each, "cpu") for each in (pod, *here))
                has_room = mib + kept.memory_mib <= self.sizes[kept.gpu] and cpus <= CPUS
                assert not (has_room and self.is_plain(pod)), "a pod waits behind its own fence"

    def is_plain(self, pod):
        """Whether only room can keep it waiting."""
        avoided = (term for each in self.bound() for term in terms_of(each, "podAntiAffinity"))
        return not (
            pod["spec"].keys() & {"affinity", "topologySpreadConstraints"}
            or "vgpu.io/gang" in labels_of(pod)
            or "limit" in QUEUES[labels_of(pod)["vgpu.io/queue"]]
            or any(term <= labels_of(pod).items() for term in avoided)
        )

    def check_bind(self, pod):
        self.seen["bound"] += 1
        others = [each for each in self.bound() if each is not pod]
        here = [pod, *(p for p in others if p["spec"]["nodeName"] == pod["spec"]["nodeName"])]
        assert sum(limit_of(each, "cpu") for each in here) <= CPUS, "a node is overbooked"
        [own] = slices_of(pod)
        sharing = [held for each in here for held in slices_of(each) if held["gpu"] == own["gpu"]]
        booked = sum(held["memoryMiB"] for held in sharing)
        assert booked <= self.sizes[own["gpu"]], "a GPU is overbooked"

        nearby = [each for each in others if zone_of(each) == zone_of(pod)]
        for one, other in (pair for each in nearby for pair in ((pod, each), (each, pod))):
            for term in terms_of(one, "podAntiAffinity"):
                assert not term <= labels_of(other).items(), "anti-affinity is broken"
        for term in terms_of(pod, "podAffinity"):
            self.seen["affinity"] += 1
            matching = [each for each in others if term <= labels_of(each).items()]
            is_first = not matching and term <= labels_of(pod).items()
            assert is_first or any(each in nearby for each in matching), "affinity is not met"
        if "topologySpreadConstraints" in pod["spec"]:
            self.seen["spread"] += 1
            staying = (each for each in others if "deletionTimestamp" not in each["metadata"])
            peers = [zone_of(p) for p in staying if labels_of(p)["role"] == labels_of(pod)["role"]]
            assert peers.count(zone_of(pod)) == min(map(peers.count, "xy")), "spread is not met"


def test_every_bind_keeps_every_rule_and_no_pod_is_left_waiting():
    seen = play(History, SEEDS, turns=40)
    states = State.FENCED, State.TRYING, State.NOMINATED, State.EVICTING, State.STUCK
    assert all(seen[each] for each in (*states, "affinity", "spread", "ungated", "resumed")), seen


def test_the_trials_find_a_hold_that_attracts(monkeypatch):
    monkeypatch.setattr(affinity, "ATTRACTING", affinity.REPELLING)
    monkeypatch.setattr(spreading, "FILLING", spreading.SKEWING)
    with pytest.raises(AssertionError, match=r"(affinity|spread) is not met"):
        play(History, range(300), turns=40)


def test_the_trials_find_a_fence_that_is_open_only_to_its_own_pod(monkeypatch):
    def by_uid(starvation, entry):
        standing = starvation.by_queue.values()
        return next((fence for fence in standing if entry.pods[0].uid in fence.kept_for), None)

    monkeypatch.setattr(Starvation, "fence_of", by_uid)
    with pytest.raises(AssertionError, match="behind its own fence"):
        play(History, range(300), turns=40)
