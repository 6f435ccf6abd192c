"""Random histories on nodes with MIG instances, judged by rules that are written out again here."""

import collections
import itertools
import json
import random

import pytest

from tests.mig.builders import MIB, MIXED, SEVEN, asking, cards, profile_of
from tests.moves.builders import movable
from tests.support.planning import Plan
from tests.support.seeds import play, seeds
from vgpu_operator.core.model import gpu_fit
from vgpu_operator.core.placement import instances
from vgpu_operator.core.placement.packing.room import RoomPolicy

SEEDS = seeds(12)
LAYOUTS = ["", "", MIXED, MIXED, SEVEN, "4g.40gb 3g.40gb", "7g.80gb", "1g.20gb 2g.20gb"]
QUEUES = {"a": {"guaranteed": "1"}, "b": {"guaranteed": "500m"}, "c": {"limit": "1"}}
SIZES = [
    *({"memory": mib} for mib in (500, 6000, 9856, 15_000, 30_000, 60_000)),
    {"memory": 2000, "cores": 25},
    {"memory_percent": 20},
    {"gpu": 1},
    {"gpu": 2, "memory": 3000},
]


def slices_of(pod):
    return json.loads(pod["metadata"]["annotations"]["vgpu.io/slices"])["containers"]["main"]


def may_have(card, fields):
    profile, wanted = profile_of(card), fields.get("mig")
    if not profile:
        return wanted in (None, "none") and (card["capped"] or not fields.get("hard"))
    if wanted not in (None, "any", profile) or (fields.get("gpu") == 2 and not wanted):
        return False
    if fields.keys().isdisjoint(["memory", "memory_percent"]):
        return card["single"] or wanted == profile or (wanted, profile) == ("any", "7g.80gb")
    mib = fields.get("memory") or MIB[""] * fields["memory_percent"] / 100
    return mib <= MIB[profile] and fields.get("cores", 0) <= 100 * int(profile[0]) / 7


class History:
    def __init__(self, seed, seen):
        self.rng, self.seen, self.serials = random.Random(seed), seen, itertools.count()
        self.plan, self.fields, self.cards = Plan(RoomPolicy()), {}, {}
        self.plan.api.on_bind = self.check_bind
        for name in "n0", "n1", "n2":
            self.lay_out(name)
        for name, spec in QUEUES.items():
            self.plan.add_queue(name, **spec)

    def play(self, moves):
        odds = {self.submit: 12, self.end: 5, self.wait: 1, self.change: 1, self.fail_over: 1}
        for _ in range(moves):
            self.rng.choices(list(odds), list(odds.values()))[0]()
            before = len(self.plan.evicted)
            self.plan.settle()
            self.seen["evicted"] += len(self.plan.evicted) - before
            self.check_rest()

    def lay_out(self, node):
        rng = self.rng
        single, capped = rng.random() < 0.3, rng.random() < 0.5
        layouts = rng.choices(LAYOUTS, k=rng.randint(1, 2))
        listed = cards(node, *layouts, migStrategy="single" if single else "mixed")
        status = {"enforcement": "driver" if capped else "watchdog"}
        self.plan.add_node(node, cards=listed, status=status)
        self.cards[node] = {c["uuid"]: c | {"single": single, "capped": capped} for c in listed}

    def submit(self):
        rng = self.rng
        fields = rng.choice(SIZES) | {"queue": rng.choice("abc"), "priority": rng.randint(0, 2)}
        fields["mig"] = rng.choice([None, None, None, None, "any", "none", "1g.10gb", "3g.40gb"])
        fields["hard"] = rng.random() < 0.25
        if (count := rng.choice([1, 1, 1, 2, 3])) > 1:
            fields |= {"gang": f"g{next(self.serials)}", "size": count}
        for _ in range(count):
            self.fields[name := f"p{next(self.serials):03}"] = fields
            pod = asking(name, **fields)
            if count == 1 and rng.random() < 0.3:
                owner = movable(name)["metadata"]
                pod["metadata"]["ownerReferences"] = owner["ownerReferences"]
                pod["metadata"]["annotations"] |= owner["annotations"]
            self.plan.submit(pod)

    def end(self):
        if running := self.bound():
            self.plan.remove(self.rng.choice(running)["metadata"]["name"])

    def wait(self):
        self.plan.now += self.rng.choice([30, 310])

    def change(self):
        """An administrator drains a node, and gives it another layout."""
        node = self.rng.choice(list(self.cards))
        for pod in self.bound():
            if pod["spec"]["nodeName"] == node:
                self.plan.remove(pod["metadata"]["name"])
        self.lay_out(node)

    def fail_over(self):
        self.plan = self.plan.successor()

    def bound(self):
        return [pod for pod in self.plan.manifests.values() if "nodeName" in pod["spec"]]

    def taken(self):
        return collections.Counter(held["gpu"] for pod in self.bound() for held in slices_of(pod))

    def free_instances(self, fields):
        listed = (card for node in self.cards.values() for card in node.values() if "mig" in card)
        taken = self.taken()
        return [card for card in listed if not taken[card["uuid"]] and may_have(card, fields)]

    def is_plain(self, fields):
        """Whether nothing but free room decides where it goes."""
        view = self.plan.view
        is_kept = view.fence_count or view.nominations or any(map(view.moves_to, self.cards))
        is_alone = "gang" not in fields and fields.get("gpu", 1) == 1
        return is_alone and fields["queue"] != "c" and not is_kept

    def check_bind(self, pod):
        fields = self.fields[pod["metadata"]["name"]]
        for held in slices_of(pod):
            card = self.cards[pod["spec"]["nodeName"]][held["gpu"]]
            assert may_have(card, fields), "a pod has a GPU that does not suit it"
            self.seen[profile_of(card)] += 1
            if "mig" in card:
                assert self.taken()[held["gpu"]] == 1, "an instance is shared"
                assert held["memoryMiB"] == card["memoryMiB"], "a slice is not all of its instance"
                was_held = "vgpu.io/hold" in pod["metadata"]["annotations"]
                if self.is_plain(fields) and not was_held:
                    sizes = [each["memoryMiB"] for each in self.free_instances(fields)]
                    assert card["memoryMiB"] <= min(sizes, default=2**24), "a smaller one was free"
            else:
                all_slices = (each for other in self.bound() for each in slices_of(other))
                booked = sum(s["memoryMiB"] for s in all_slices if s["gpu"] == held["gpu"])
                assert booked <= card["memoryMiB"], "a GPU is overbooked"

    def check_rest(self):
        assert self.plan.view.used_by("c") <= 1000, "a queue is over its limit"
        for name, pod in self.plan.manifests.items():
            fields = self.fields[name]
            if "nodeName" not in pod["spec"] and self.is_plain(fields):
                self.seen["waited"] += 1
                assert not self.free_instances(fields), "a pod waits beside a free instance"


def test_every_pod_gets_the_smallest_instance_that_suits_it_and_none_waits_beside_one():
    seen = play(History, SEEDS, turns=40)
    assert all(seen[each] for each in (*MIB, "evicted", "waited")), seen


@pytest.mark.parametrize(
    ("module", "name", "fault", "words"),
    [
        (instances, "rank", lambda gpu, ask: -gpu.size_mib, "a smaller one was free"),
        (gpu_fit, "_suits", lambda instance, ask: True, "does not suit it"),
    ],
)
def test_the_trials_find_a_broken_rule(monkeypatch, module, name, fault, words):
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(AssertionError, match=words):
        play(History, range(50), turns=40)
