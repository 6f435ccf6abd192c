"""Properties of sharing, on seeded random cases. SHARING_SEEDS=20000 searches more widely."""

import collections
import dataclasses
import os
import random

import pytest

from tests.sharing.builders import member
from tests.sharing.trials import Trial
from tests.support.planning import as_pod
from vgpu_operator.core import placing, recovery
from vgpu_operator.core.decisions import Bind, Refused
from vgpu_operator.core.eviction import victims
from vgpu_operator.core.holds import Hold
from vgpu_operator.parsing import pods as parse_pods

SEEDS = range(int(os.environ.get("SHARING_SEEDS", "100")))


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


def check_books(trial):
    """Neither ledger is overcommitted, no limit is passed, and `used` equals a recount."""
    plan, now, future = trial.plan, trial.world(terminating=True), trial.world()
    held = {
        trial.pods[s.pod.name]: trial.place_of(s.booking)
        for h in plan.planner.holds
        for s in h.seats
    }
    assert now.is_sound(now.running)
    assert future.is_sound(future.running | held)
    for queue, (_, _, limit, _) in trial.queues.items():
        used = future.used(queue, [*future.running, *held])
        assert plan.planner.books.tenancy.used[queue] == used <= limit


def check_gangs(trial):
    running = trial.world().running
    counts = collections.Counter(pod.gang for pod in running)
    assert all(counts[pod.gang] >= pod.size for pod in running if pod.gang)


@pytest.mark.usefixtures("search")
def test_1_2_3_8_the_books_and_gangs_stay_whole_while_victims_linger():
    evictions = 0
    for seed in SEEDS:
        trial = Trial(seed, scale=1 + seed % 3)
        plan = trial.plan
        for _ in range(12):
            if plan.terminating and trial.rng.random() < 0.4:
                plan.remove(plan.terminating.pop(0))
            else:
                plan.submit(*trial.new_job())
            while decision := plan.planner.step(0):
                plan.carry_out(decision)
                if isinstance(decision, Bind | Hold) and not plan.planner.books.doomed:
                    check_books(trial)
                    check_gangs(trial)
            before = list(plan.evicted)
            plan.planner.holds.doubt()
            for line in plan.planner.backlog.refused():
                plan.planner.backlog.wake(line)
            assert (plan.run(), plan.evicted) == ({}, before), seed
        evictions += len(plan.evicted)
    assert evictions > len(SEEDS)


def test_4_5_victims_are_legal_needed_and_on_small_cases_the_best(search):
    checked = 0
    for seed in SEEDS:
        trial = filled(seed)
        plan = trial.plan
        for _ in range(6):
            plan.submit(*trial.new_job())
            world = trial.world()
            while (decision := plan.planner.step(0)) and not isinstance(decision, Bind | Hold):
                plan.carry_out(decision)
            if isinstance(decision, Hold):
                check_victims(trial, world, decision, exact=search == "exact", seed=seed)
                checked += 1
            if decision:
                plan.carry_out(decision)
            plan.settle()
    assert checked > len(SEEDS) / 2


def check_victims(trial, world, hold, *, exact, seed):
    request = sorted((trial.pods[seat.pod.name] for seat in hold.seats), key=lambda pod: pod.age)
    evicted = {trial.pods[victim.member.name] for victim in hold.victims}
    inside = [unit for unit in world.units() if unit <= evicted]
    units = [unit for unit in inside if not any(unit < other for other in inside)]
    assert frozenset().union(*units) == evicted, seed
    assert world.works_out(request, units), seed
    assert not world.works_out(request, []), seed
    seats = {trial.pods[seat.pod.name]: trial.place_of(seat.booking) for seat in hold.seats}
    for spared in units:
        fewer = [unit for unit in units if unit != spared]
        left = {pod: place for pod, place in world.running.items() if pod not in evicted - spared}
        assert not (world.is_legal(request, fewer) and world.is_sound(left | seats)), seed
    if exact and len(world.units()) <= 10:
        assert world.cost(request, units) == min(
            world.cost(request, p) for p in world.plans(request)
        ), seed


def state_of(planner):
    books = planner.books
    ledgers = [
        (dict(each.bookings), dict(each.hosts), each.nodes.free_mib.tolist())
        for each in (books.ledger, books.future)
    ]
    return ledgers, dict(books.tenancy.members), +books.tenancy.used, set(books.leaving)


@pytest.mark.usefixtures("search")
def test_6_a_failed_attempt_leaves_no_trace_even_when_it_raises(monkeypatch):
    search, errors = placing.Search, 0
    for seed in SEEDS:
        trial = filled(seed)
        fuse = iter(range(seed % 7))
        monkeypatch.setattr(
            placing,
            "Search",
            lambda *given, fuse=fuse: search(*given) if next(fuse, None) is not None else 1 / 0,
        )
        before = state_of(trial.plan.planner)
        trial.plan.submit(*trial.new_job())
        while (
            (decision := trial.plan.planner.step(0))
            and not trial.plan.planner.holds.by_pod
            and not isinstance(decision, Bind)
        ):
            errors += isinstance(decision, Refused) and decision.error is not None
            assert state_of(trial.plan.planner) == before, seed
        monkeypatch.setattr(placing, "Search", search)
    assert errors > len(SEEDS) / 4


@pytest.mark.usefixtures("search")
def test_7_the_order_of_input_changes_nothing():
    for seed in SEEDS:
        trial = filled(seed)
        for _ in range(3):
            trial.plan.submit(*trial.new_job())
        shuffled = trial.restarted(
            lambda items, seed=seed: random.Random(seed).sample(list(items), len(items))
        )
        plain = trial.restarted()
        assert (shuffled.settle(), shuffled.evicted) == (plain.settle(), plain.evicted), seed


@pytest.mark.usefixtures("search")
def test_9_evictions_stop_though_every_victim_comes_back():
    for seed in SEEDS:
        trial = filled(seed, jobs=8)
        for _ in range(30):
            evicted, trial.plan.evicted = trial.plan.evicted, []
            again = (dataclasses.astuple(trial.pods[name])[2:] for name in evicted)
            trial.plan.submit(*(trial.add_pod(*fields) for fields in again))
            trial.plan.settle()
        assert trial.plan.evicted == [], seed


def test_10_13_at_rest_no_request_has_a_plan_and_explain_agrees_with_each_reason():
    waiting = 0
    for seed in SEEDS:
        trial = filled(seed, jobs=7)
        world, plan = trial.world(), trial.plan
        for request in trial.requests() if len(world.units()) <= 10 else ():
            assert next(world.plans(request), None) is None, seed
        fresh = trial.restarted()
        assert fresh.run() == {}, seed
        for name in plan.manifests.keys() - {pod.name for pod in world.running}:
            foreseen = fresh.planner.foresee(parse_pods.waiting(as_pod(plan.manifests[name])))
            assert foreseen == fresh.waits[name], seed
            assert name in plan.waits, seed
            waiting += 1
    assert waiting > len(SEEDS)


@pytest.mark.parametrize("seed", range(5))
def test_11_a_large_pod_is_not_starved_by_a_stream_of_small_ones(plan, seed):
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


def test_12_a_crash_after_any_write_adds_no_victims():
    crashes = 0
    for seed in SEEDS:
        trial = filled(seed)
        trial.plan.submit(*trial.new_job())
        while (hold := trial.plan.planner.step(0)) and not isinstance(hold, Bind | Hold):
            trial.plan.carry_out(hold)
        if not isinstance(hold, Hold):
            continue
        records, planned = recovery.records_of(hold), [each.member.name for each in hold.victims]
        writes = len(records) + len(planned) + len(hold.seats)
        for done in range(len(records), writes):
            crashes += 1
            check_restart(trial, hold, records, planned, done - len(records))
        partial = trial.restarted()
        partial.planner.resume(records[1:], 0)
        assert not partial.planner.holds.by_pod
    assert crashes > len(SEEDS) / 4


def check_restart(trial, hold, records, planned, writes_after_records):
    """Only the claimant waits, so that any victim is its own."""
    original, claimants = trial.plan, {seat.pod.name for seat in hold.seats}
    before = trial.plan = trial.restarted()
    for name in [
        name
        for name in before.manifests
        if name not in claimants and name not in before.ledger.bookings
    ]:
        before.remove(name)
    for name in planned[:writes_after_records]:
        before.terminate(name)
    if bound := hold.seats[: max(0, writes_after_records - len(planned))]:
        while before.terminating:
            before.remove(before.terminating.pop())
        before.carry_out(Bind(bound, hold.claimant))

    after = trial.plan = trial.restarted()
    after.planner.resume([each for each in records if each.uid not in after.ledger.bookings], 0)
    after.settle()
    assert sorted(after.evicted) == sorted(planned[writes_after_records:])
    assert claimants <= after.ledger.bookings.keys()
    check_books(trial)
    check_gangs(trial)
    trial.plan = original
