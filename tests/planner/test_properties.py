"""Random clusters and histories, checked by loops that share no code with the planner."""

import collections
import itertools
import random

import pytest

from tests.support import builders
from tests.support.builders import container, pod
from tests.support.planning import Plan
from vgpu_operator.core.model.allocations import State

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def random_limits(rng):
    memory = rng.choice([{"memory": rng.randint(1, 12)}, {"memory_percent": rng.randint(10, 100)}])
    share = memory | {"cores": rng.choice([0, 0, 30, 60, 100])}
    return {"gpu": rng.choice([1, 1, 1, 2])} | rng.choice([share, share, share, {}])


def random_pod(rng, name):
    containers = [
        container(f"c{n}", cpu=rng.randint(1, 3), **random_limits(rng))
        for n in range(rng.choice([1, 1, 2]))
    ]
    init = [
        container(f"i{n}", sidecar=rng.random() < 0.3, **random_limits(rng))
        for n in range(rng.choice([0, 0, 1]))
    ]
    term = {"labelSelector": {"matchLabels": {"app": rng.choice("ab")}}, "topologyKey": "zone"}
    rules = [
        {"affinity": {"podAntiAffinity": {REQUIRED: [term]}}},
        {"affinity": {"podAffinity": {REQUIRED: [term]}}},
        {
            "topologySpreadConstraints": [
                term | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
            ]
        },
        *[{}] * 6,
    ]
    return pod(
        name, *containers, init=init, labels={"app": rng.choice("abc")}, spec=rng.choice(rules)
    )


def random_node(rng, name):
    cards = builders.gpus(name, *(rng.choice([10, 16]) for _ in range(rng.randint(1, 4))), slots=3)
    for card in cards:
        card["healthy"] = rng.random() < 0.9
    return {"cards": cards, "labels": {"zone": rng.choice("xy")}, "allocatable": {"cpu": "12"}}


class History:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.plan = Plan()
        self.nodes, self.pods, self.bound = {}, {}, {}

    def play(self, steps):
        for step in range(steps):
            self._change(step)
            self.bound |= self.plan.run()
            yield

    def _change(self, step):
        rng, name = self.rng, f"n{self.rng.randrange(4)}"
        if step < 3 or rng.random() < 0.1:
            if all(allocation.node != name for allocation in self.bound.values()):
                self.nodes[name] = random_node(rng, name)
            self.nodes[name]["labels"] = {"zone": rng.choice("xy")}
            self.plan.add_node(name, **self.nodes[name])
        elif self.bound and rng.random() < 0.35:
            gone = rng.choice(sorted(self.bound))
            del self.bound[gone], self.pods[gone]
            self.plan.remove(gone)
        else:
            self.pods[f"p{step}"] = random_pod(rng, f"p{step}")
            self.plan.submit(self.pods[f"p{step}"])

    def rebuilt(self):
        plan = Plan()
        for name in sorted(self.nodes, reverse=True):
            plan.add_node(name, **self.nodes[name])
        for allocation in self.bound.values():
            plan.planner.pod_seen(allocation.in_state(State.BOUND))
        return plan


def phases_of(manifest):
    init, apps = manifest["spec"]["initContainers"], manifest["spec"]["containers"]
    sidecars = [each for each in init if "restartPolicy" in each]
    return [sidecars + apps, *([each] for each in init if each not in sidecars)]


@pytest.mark.parametrize("seed", range(40))
def test_no_gpu_is_overbooked_in_any_combination_of_phases(seed):
    history = History(seed)
    for _ in history.play(60):
        cards = {card["uuid"]: card for node in history.nodes.values() for card in node["cards"]}
        worst = collections.defaultdict(collections.Counter)
        for name, allocation in history.bound.items():
            peak = collections.defaultdict(collections.Counter)
            for phase in phases_of(history.pods[name]):
                held = [each for member in phase for each in allocation.slices[member["name"]]]
                for gpu in {each.gpu for each in held}:
                    here = [each for each in held if each.gpu == gpu]
                    peak[gpu] |= collections.Counter(
                        mib=sum(each.memory_mib for each in here),
                        cores=sum(each.cores for each in here),
                        slots=len(here),
                        exclusive=any(each.cores == 100 for each in here),
                    )
            for gpu, load in peak.items():
                worst[gpu].update(load, pods=1)
        for gpu, load in worst.items():
            assert cards[gpu]["healthy"]
            assert load["mib"] <= cards[gpu]["memoryMiB"]
            assert load["cores"] <= 100
            assert load["slots"] <= 3
            assert not load["exclusive"] or load["pods"] == 1
    assert history.bound


@pytest.mark.parametrize("seed", range(40))
def test_no_pod_waits_that_a_planner_without_history_could_place(seed):
    history = History(seed)
    for _ in history.play(50):
        fresh = history.rebuilt()
        for name in history.pods.keys() - history.bound.keys():
            assert name in history.plan.diagnoses
            assert not fresh.feasible(history.pods[name])
        probe = random_pod(history.rng, "probe")
        assert history.plan.feasible(probe) == fresh.feasible(probe)


@pytest.mark.parametrize("seed", range(300))
def test_containers_fit_exactly_when_brute_force_finds_a_way(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(4, 12) for _ in range(rng.randint(2, 4))]
    asks = [
        (rng.choice([1, 1, 2]), rng.randint(1, 6), rng.choice([10, 40, 60]))
        for _ in range(rng.randint(2, 4))
    ]

    def holds(choice):
        on = [
            [ask for ask, gpus in zip(asks, choice, strict=True) if at in gpus]
            for at in range(len(sizes))
        ]
        return all(
            sum(mib for _, mib, _ in here) <= size and sum(cores for *_, cores in here) <= 100
            for here, size in zip(on, sizes, strict=True)
        )

    choices = itertools.product(*(itertools.combinations(range(len(sizes)), n) for n, *_ in asks))
    plan = Plan()
    plan.add_node("n", *sizes)
    containers = (
        container(f"c{at}", gpu=n, memory=mib, cores=cores)
        for at, (n, mib, cores) in enumerate(asks)
    )
    assert bool(plan.place(pod("p", *containers))) is any(map(holds, choices))
