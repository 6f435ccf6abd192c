"""Racks in seeded random cases, against brute force."""

import collections
import dataclasses
import random

import pytest

from tests.sharing import oracle
from tests.sharing.test_invariants import SEEDS, check_gangs, check_room, check_victims, crash_after
from tests.sharing.trials import Trial
from tests.support.planning import as_pod
from vgpu_api import names
from vgpu_operator.core.decisions import Bind, Nominate
from vgpu_operator.core.preemption import victims
from vgpu_operator.parsing import pods as parse_pods

REQUIRED, PREFERRED = names.GANG_TOPOLOGY, names.GANG_TOPOLOGY_PREFERRED
SEEDS = SEEDS[: len(SEEDS) * 2 // 5]


@dataclasses.dataclass
class World(oracle.World):
    racks: dict  # Node to rack, or to None.
    confined: set  # The gangs that require one rack.

    def fits_in(self, racks, request, placed):
        nodes = {node: gpus for node, gpus in self.nodes.items() if self.racks[node] in racks}
        return oracle.World(nodes, self.queues, self.running).fits(request, placed)

    def racks_of(self, gang):
        return {self.racks[node] for pod, (node, _) in self.running.items() if pod.gang == gang}

    def fits(self, request, placed):
        if (gang := request[0].gang) not in self.confined:
            return self.fits_in(set(self.racks.values()), request, placed)
        racks = self.racks_of(gang) or set(self.racks.values()) - {None}
        return any(self.fits_in({rack}, request, placed) for rack in racks)


class RackTrial(Trial):
    def __init__(self, seed):
        super().__init__(seed, scale=2)
        self._dice, self.keys = random.Random(f"racks {seed}"), {}
        self.racks = {
            node: self._dice.choice(["r", "r", "s", "s", "t", None]) for node in self.nodes
        }
        for node, rack in self.racks.items():
            sizes, labels = [oracle.GPU_MIB] * self.nodes[node], {"rack": rack} if rack else {}
            self.plan.add_node(node, *sizes, labels=labels, allocatable={"cpu": str(oracle.CPU)})

    def add_pod(self, *fields):
        manifest = super().add_pod(*fields)
        if gang := self.pods[manifest["metadata"]["name"]].gang:
            key = self.keys.setdefault(gang, self._dice.choice([REQUIRED, REQUIRED, PREFERRED]))
            manifest["metadata"]["annotations"][key] = "rack"
        return manifest

    def world(self, **options):
        confined = {gang for gang, key in self.keys.items() if key == REQUIRED}
        return World(**vars(super().world(**options)), racks=self.racks, confined=confined)

    def bring_back(self, pods):
        self.plan.submit(*(self.add_pod(*dataclasses.astuple(self.pods[n])[2:]) for n in pods))


@pytest.fixture(params=["exact", "greedy"])
def search(request, monkeypatch):
    if request.param == "greedy":
        monkeypatch.setattr(victims, "_MOST_UNITS_FOR_EXACT", -1)
    return request.param


def filled(seed, jobs=6):
    trial = RackTrial(seed)
    for _ in range(jobs):
        trial.plan.submit(*trial.new_job())
        trial.plan.settle()
    return trial


def check_racks(trial):
    """Counts holds and fences too. Returns how many gangs are on several nodes of one rack."""
    nodes = collections.defaultdict(set)
    for each in trial.plan.view.allocations.values():
        gang = each.membership.gang.removeprefix("default/")
        if trial.keys.get(gang) == REQUIRED and each.state.name not in ("TERMINATING", "STUCK"):
            nodes[gang, each.state.name == "FENCED"].add(each.node)
    for gang, used in nodes.items():
        racks = {trial.racks[node] for node in used}
        assert len(racks) == 1, gang
        assert None not in racks, gang
    return sum(len(used) > 1 for used in nodes.values())


@pytest.mark.usefixtures("search")
def test_no_gang_spans_two_racks_through_evictions_losses_fences_and_failovers():
    seen = collections.Counter()
    for seed in SEEDS:
        trial = RackTrial(seed)
        for _ in range(16):
            plan, luck = trial.plan, trial.rng.random()
            running = sorted(pod.name for pod in trial.world().running)
            if luck < 0.2 and plan.terminating:
                plan.remove(gone := plan.terminating[0])
                trial.bring_back([gone])
            elif luck < 0.3 and running:
                plan.terminate(trial.rng.choice(running))
            elif luck < 0.4:
                plan.now += 301
            elif luck < 0.55:
                plan = trial.plan = plan.successor()
                seen["failovers"] += 1
            else:
                plan.submit(*trial.new_job())
            while decision := plan.step():
                seen["holds"] += isinstance(decision, Nominate)
                if isinstance(decision, Bind | Nominate):
                    check_room_beside_fences(trial)
                seen["on several nodes"] += check_racks(trial)
    assert min(seen.values()) > len(SEEDS) / 4, seen


def check_room_beside_fences(trial):
    """A fence lies on top of the pods that are there."""
    if not trial.plan.view.fence_count:
        check_room(trial)
    world = trial.world(terminating=True)
    assert world.is_sound(world.running)


def test_victims_are_legal_needed_and_on_small_cases_the_best_of_all_racks(search):
    checked = 0
    for seed in SEEDS:
        trial = filled(seed)
        plan = trial.plan
        for _ in range(8):
            plan.submit(*trial.new_job())
            world = trial.world()
            while (decision := plan.planner.step()) and not isinstance(decision, Bind | Nominate):
                plan.carry_out(decision)
            if isinstance(decision, Nominate) and decision.placements[0].pod.membership.gang:
                check_victims(trial, world, decision, exact=search == "exact", seed=seed)
                checked += 1
            if decision:
                plan.carry_out(decision)
            plan.settle()
            check_gangs(trial)
    assert checked > len(SEEDS) / 4


def test_a_gang_takes_as_few_racks_as_brute_force_can():
    checked = 0
    for seed in SEEDS:
        trial = filled(seed, jobs=2)
        for name in trial.plan.manifests.keys() - trial.plan.view.allocations.keys():
            trial.plan.remove(name)
        for _ in range(6):
            trial.plan.submit(*(job := trial.new_job()))
            world = trial.world()
            while (decision := trial.plan.step()) and not isinstance(decision, Bind | Nominate):
                pass
            request = [trial.pods[pod.name] for pod, _ in getattr(decision, "placements", ())]
            if isinstance(decision, Bind) and len(request) > 1:
                used = {trial.racks[each.node] for _, each in decision.placements}
                can_gather = any(world.fits_in({r}, request, world.running) for r in "rst")
                assert (len(used) == 1 and None not in used) == can_gather, seed
                checked += 1
            trial.plan.settle()
            for manifest in job:
                if (name := manifest["metadata"]["name"]) in trial.plan.manifests:
                    trial.plan.remove(name)
    assert checked > len(SEEDS) / 2


def test_at_rest_no_request_has_a_plan_in_any_rack_and_explain_agrees():
    waiting = 0
    for seed in SEEDS:
        trial = filled(seed, jobs=8)
        world, fresh = trial.world(), trial.plan.successor()
        for request in trial.requests() if len(world.units()) <= 10 else ():
            assert next(world.plans(request), None) is None, seed
        assert fresh.run() == {}, seed
        for name in trial.plan.manifests.keys() - {pod.name for pod in world.running}:
            foreseen = fresh.view.foresee(parse_pods.waiting(as_pod(fresh.manifests[name])))
            assert foreseen == fresh.diagnoses[name], seed
            waiting += trial.keys.get(trial.pods[name].gang) == REQUIRED
    assert waiting > len(SEEDS)


def test_evictions_stop_though_every_victim_comes_back():
    for seed in SEEDS:
        trial, seen = filled(seed, jobs=9), 0
        for _ in range(30):
            evicted, seen = trial.plan.evicted[seen:], len(trial.plan.evicted)
            trial.bring_back(evicted)
            trial.plan.settle()
            check_racks(trial)
        assert trial.plan.evicted[seen:] == [], seed


def test_the_order_of_input_changes_nothing():
    for seed in SEEDS:
        trial = filled(seed)
        for _ in range(3):
            trial.plan.submit(*trial.new_job())
        rng, plain = random.Random(seed), trial.plan.successor()
        shuffled = trial.plan.successor(lambda items, rng=rng: rng.sample(list(items), len(items)))
        for name in plain.manifests:  # The victims leave in this order, which does matter.
            shuffled.manifests[name] = shuffled.manifests.pop(name)
        assert (shuffled.settle(), shuffled.evicted) == (plain.settle(), plain.evicted), seed


def test_a_crash_after_any_write_adds_no_victims_and_splits_no_gang():
    crashes = 0
    for seed in SEEDS:
        trial = filled(seed)
        origin = trial.plan
        for name in origin.manifests.keys() - origin.view.allocations.keys():
            origin.remove(name)
        while len(job := trial.new_job()) == 1:
            pass
        origin.submit(*job[: trial.pods[job[0]["metadata"]["name"]].size])
        undisturbed = origin.successor()
        bound = undisturbed.settle()
        for writes in range(len(undisturbed.api.writes)):
            first = origin.successor()
            crash_after(first, writes)
            second = trial.plan = first.successor()
            second.settle()
            assert sorted(first.evicted + second.evicted) == sorted(undisturbed.evicted), seed
            assert bound.keys() <= second.view.allocations.keys(), seed
            check_room(trial)
            check_gangs(trial)
            check_racks(trial)
            crashes += 1
    assert crashes > len(SEEDS)
