"""Properties of sharing, on seeded random cases."""

import collections
import dataclasses
import random

import pytest

from tests.sharing.builders import member
from tests.sharing.trials import Trial
from tests.support.planning import as_pod
from tests.support.seeds import seeds
from vgpu_operator.core.decisions import Bind, Nominate, Unschedulable
from vgpu_operator.core.placement import placer
from vgpu_operator.core.preemption import victims
from vgpu_operator.parsing import pods as parse_pods

SEEDS = seeds(100)


@pytest.fixture(params=["exact", "greedy"])
def search(request, monkeypatch):
    if request.param == "greedy":
        monkeypatch.setattr(victims, "_MOST_UNITS_FOR_EXACT", -1)
    return request.param


def filled(seed, jobs=6, **options):
    trial = Trial(seed, **options)
    for _ in range(jobs):
        trial.plan.submit(*trial.new_job())
        trial.plan.settle()
    return trial


def check_room(trial):
    """Neither ledger is overcommitted, no limit is passed, and `used` equals a recount."""
    plan, now, future = trial.plan, trial.world(terminating=True), trial.world()
    held = {
        trial.pods[each.name]: trial.place_of(each)
        for each in plan.view.allocations.values()
        if each.is_tentative
    }
    assert now.is_sound(now.running)
    assert future.is_sound(future.running | held)
    trial.check_queues(future, future.running | held)


def check_gangs(trial):
    running = trial.world().running
    counts = collections.Counter(pod.gang for pod in running)
    assert all(counts[pod.gang] >= pod.size for pod in running if pod.gang)


@pytest.mark.usefixtures("search")
def test_nothing_is_overbooked_and_gangs_stay_whole_while_victims_linger():
    evictions = 0
    for seed in SEEDS:
        trial = Trial(seed, scale=1 + seed % 3)
        plan = trial.plan
        for _ in range(12):
            if plan.terminating and trial.rng.random() < 0.4:
                plan.remove(plan.terminating.pop(0))
            else:
                plan.submit(*trial.new_job())
            while decision := plan.step():
                if isinstance(decision, Bind | Nominate):
                    check_room(trial)
                    check_gangs(trial)
            before = plan.evicted
            plan.planner._nominator.doubt_all()
            for entry in plan.planner._queue.refused():
                plan.planner._queue.activate(entry)
            assert (plan.run(), plan.evicted) == ({}, before), seed
        evictions += len(plan.evicted)
    assert evictions > len(SEEDS)


def test_victims_are_legal_needed_and_on_small_cases_the_best(search):
    checked = 0
    for seed in SEEDS:
        trial = filled(seed)
        plan = trial.plan
        for _ in range(6):
            plan.submit(*trial.new_job())
            world = trial.world()
            while (decision := plan.planner.step()) and not isinstance(decision, Bind | Nominate):
                plan.carry_out(decision)
            if isinstance(decision, Nominate):
                check_victims(trial, world, decision, exact=search == "exact", seed=seed)
                checked += 1
            if decision:
                plan.carry_out(decision)
            plan.settle()
    assert checked > len(SEEDS) / 2


def check_victims(trial, world, hold, *, exact, seed):
    request = sorted(
        (trial.pods[placement.pod.name] for placement in hold.placements), key=lambda pod: pod.age
    )
    evicted = {trial.pods[victim.allocation.name] for victim in hold.victims}
    inside = [unit for unit in world.units() if unit <= evicted]
    units = [unit for unit in inside if not any(unit < other for other in inside)]
    assert frozenset().union(*units) == evicted, seed
    assert world.works_out(request, units), seed
    assert not world.works_out(request, []), seed
    placements = {
        trial.pods[placement.pod.name]: trial.place_of(placement.allocation)
        for placement in hold.placements
    }
    placements = {pod: placements[pod] for pod in request}
    assert world.allows(placements, units), seed
    for spared in units:
        fewer = [unit for unit in units if unit != spared]
        left = {pod: place for pod, place in world.running.items() if pod not in evicted - spared}
        assert not (world.allows(placements, fewer) and world.is_sound(left | placements)), seed
    if exact and len(world.units()) <= 10:
        assert world.cost(request, units) == world.least_cost(request), seed


def state_of(planner):
    cache = planner._cache
    ledgers = [
        (dict(each.allocations), dict(each.node_infos), each.nodes.free_mib.tolist())
        for each in (cache.ledger, cache.future)
    ]
    return ledgers, dict(cache.queue_usage.members), +cache.queue_usage.used, set(cache.leaving)


@pytest.mark.usefixtures("search")
def test_a_failed_attempt_leaves_no_trace_even_when_it_raises(monkeypatch):
    search, errors = placer.Search, 0
    for seed in SEEDS:
        trial = filled(seed)
        fuse = iter(range(seed % 7))
        monkeypatch.setattr(
            placer,
            "Search",
            lambda *given, fuse=fuse: search(*given) if next(fuse, None) is not None else 1 / 0,
        )
        before = state_of(trial.plan.planner)
        trial.plan.submit(*trial.new_job())
        while (
            (decision := trial.plan.planner.step())
            and not trial.plan.view.nominations
            and not isinstance(decision, Bind)
        ):
            errors += isinstance(decision, Unschedulable) and decision.error is not None
            assert state_of(trial.plan.planner) == before, seed
        monkeypatch.setattr(placer, "Search", search)
    assert errors > len(SEEDS) / 4


@pytest.mark.usefixtures("search")
def test_the_order_of_input_changes_nothing():
    for seed in SEEDS:
        trial = filled(seed)
        for _ in range(3):
            trial.plan.submit(*trial.new_job())
        shuffled = trial.plan.successor(
            lambda items, seed=seed: random.Random(seed).sample(list(items), len(items))
        )
        plain = trial.plan.successor()
        for name in plain.manifests:  # The victims leave in this order, which does matter.
            shuffled.manifests[name] = shuffled.manifests.pop(name)
        assert (shuffled.settle(), shuffled.evicted) == (plain.settle(), plain.evicted), seed


@pytest.mark.usefixtures("search")
def test_evictions_stop_though_every_victim_comes_back():
    for seed in SEEDS:
        trial = filled(seed, jobs=8)
        seen = 0
        for _ in range(30):
            evicted, seen = trial.plan.evicted[seen:], len(trial.plan.evicted)
            again = (dataclasses.astuple(trial.pods[name])[2:] for name in evicted)
            trial.plan.submit(*(trial.add_pod(*fields) for fields in again))
            trial.plan.settle()
        assert trial.plan.evicted[seen:] == [], seed


def test_at_rest_no_request_has_a_plan_and_explain_agrees_with_each_reason():
    waiting = 0
    for seed in SEEDS:
        trial = filled(seed, jobs=7)
        world, plan = trial.world(), trial.plan
        for request in trial.requests() if len(world.units()) <= 10 else ():
            assert next(world.plans(request), None) is None, seed
        fresh = trial.plan.successor()
        assert fresh.run() == {}, seed
        for name in plan.manifests.keys() - {pod.name for pod in world.running}:
            foreseen = fresh.view.foresee(parse_pods.waiting(as_pod(plan.manifests[name])))
            assert foreseen == fresh.diagnoses[name], seed
            assert name in plan.diagnoses, seed
            waiting += 1
    assert waiting > len(SEEDS)


@pytest.mark.parametrize("seed", range(5))
def test_a_large_pod_is_not_starved_by_a_stream_of_small_ones(plan, seed):
    rng, ends = random.Random(seed), {}
    for name in "ab":
        plan.add_node(name, 1000, 1000)
    for plan.now in range(0, 1500, 10):
        plan.submit(*(member(f"s{plan.now}-{n}", memory=rng.choice([200, 300])) for n in range(2)))
        if plan.now == 60:
            plan.submit(member("large", gpu=2))
        for name in [name for name, end in ends.items() if end <= plan.now]:
            del ends[name]
            plan.remove(name)
        placed = plan.run()
        if "large" in placed:
            break
        ends |= {name: plan.now + rng.randint(100, 400) for name in placed}
    assert 60 + 300 <= plan.now <= 60 + 300 + 400 + 10
    assert plan.evicted == []


def test_a_crash_after_any_write_adds_no_victims():
    crashes = 0
    for seed in SEEDS:
        trial = filled(seed)
        origin = trial.plan
        for name in origin.manifests.keys() - origin.view.allocations.keys():
            origin.remove(name)  # Only the new job waits, so that any victim is its own.
        job = trial.new_job()
        origin.submit(*job[: trial.pods[job[0]["metadata"]["name"]].size])
        undisturbed = origin.successor()
        bound = undisturbed.settle()
        for writes in range(len(undisturbed.api.writes)) if undisturbed.evicted else ():
            first = origin.successor()
            crash_after(first, writes)
            second = trial.plan = first.successor()
            second.settle()
            assert sorted(first.evicted + second.evicted) == sorted(undisturbed.evicted), seed
            assert bound.keys() <= second.view.allocations.keys(), seed
            check_room(trial)
            check_gangs(trial)
            crashes += 1
    assert crashes > len(SEEDS) / 2


def crash_after(plan, writes):
    plan.api.interfere = lambda write: len(plan.api.writes) >= writes and plan.api.HANG
    plan.settle()
