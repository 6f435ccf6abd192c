"""Gangs that contend for a ResourceQuota, on virtual time."""

import math
import random

import pytest

from tests.quota_order.world import GPUS, Shape, World
from tests.support.seeds import seeds
from vgpu_operator.actions import quota_ordering
from vgpu_operator.core.quota_order.going_first import DOUBT_S, FIRST_S
from vgpu_operator.core.quota_order.history import STARVED_AFTER_S
from vgpu_operator.core.quota_order.standing_back import LONG_STAY_S, SHORT_STAY_S

SEEDS = seeds(60)


@pytest.fixture(autouse=True)
def _reviews_take_no_time(monkeypatch):
    monkeypatch.setattr(quota_ordering, "_PAUSE_PER_SECOND", 0)


def split(world, **counts):
    """Has each workload get so many of its pods, in this order."""
    for name, count in counts.items():
        for _ in range(count):
            assert world.create_one(world.workloads[name])


def two_gangs(hard=6, *, kind="Job", runs_s=300, **options):
    world = World({GPUS: hard}, **options)
    first, second = (world.add(name, 4, kind=kind, runs_s=runs_s) for name in "ab")
    split(world, a=hard // 2, b=hard // 2)
    return world, first, second


@pytest.mark.parametrize("kind", ["Job", "ReplicaSet"])
@pytest.mark.parametrize("hard", [6, 4], ids=["a pod can stay", "no pod can stay"])
def test_the_older_gang_runs_and_the_other_starts_right_after_it(hard, kind):
    world, first, second = two_gangs(hard, kind=kind)
    assert world.run(5, lambda: first.started)
    assert world.run(310, lambda: first.is_done)
    assert world.run(5, lambda: second.started)
    assert all(name.startswith("b-") for name in world.evicted)
    world.run(1)
    assert world.marked == []


def test_a_higher_priority_goes_before_an_older_gang():
    world = World({GPUS: 6})
    _, urgent = world.add("a", 4), world.add("b", 4, priority=1)
    split(world, a=3, b=3)
    assert world.run(5, lambda: urgent.started)


def test_two_jobs_get_through_without_any_webhook():
    world, first, second = two_gangs(webhook=False)
    assert world.run(310, lambda: first.is_done)
    assert world.run(5, lambda: second.started)
    assert len(world.evicted) < 15


def test_the_gang_that_waits_is_told_why_and_so_is_its_controller():
    world, _, second = two_gangs()
    world.run(60)
    assert f"Too little is left of {GPUS} of ResourceQuota all" in world.reason_of(second)
    assert "created only once they all fit. Too little is left" in second.last_refusal


@pytest.mark.parametrize(
    "size", [0, 4, 6], ids=["lone pods", "a gang", "a gang of the whole quota"]
)
def test_a_gang_that_can_never_fit_says_so_and_blocks_nobody(size):
    world = World({GPUS: 6})
    huge = world.add("huge", 8)
    world.run(10)
    assert "allows 6, and the gang needs 8. Raise the quota" in world.reason_of(huge)
    later = world.add("later", size or 5, size)
    assert world.run(5, lambda: later.started)
    world.quotas["all"][0][GPUS] = 8
    assert world.run(20, lambda: huge.started)


@pytest.mark.parametrize(
    ("gpus", "stay_s"),
    [(4, SHORT_STAY_S), (1, LONG_STAY_S)],
    ids=["large", "small"],
)
def test_its_last_pod_goes_too_and_it_is_recalled_when_the_quota_is_raised(gpus, stay_s):
    world = World({GPUS: 6})
    huge = world.add("huge", [Shape(gpus)] * (8 // gpus))
    world.run(1)
    lone = world.add("lone", [Shape(6)], 0)
    assert world.run(stay_s + 70, lambda: not huge.pods)
    assert world.run(60, lambda: lone.is_done or lone.started)
    assert "allows 6, and the gang needs 8" in huge.last_refusal
    world.quotas["all"][0][GPUS] = 14
    assert world.run(3, lambda: huge.started)


def test_a_gang_that_is_made_smaller_is_not_refused_for_its_old_size():
    world = World({GPUS: 6})
    gang = world.add("a", [Shape(3)] * 3)
    assert world.run(SHORT_STAY_S + 10, lambda: world.evicted and not gang.pods)
    gang.shapes, gang.size = gang.shapes[:2], 2
    assert world.run(60, lambda: gang.started)


def test_a_gang_that_a_lasting_pod_keeps_out_lets_a_smaller_one_pass():
    world = World({GPUS: 6})
    world.add("server", 2, 0, runs_s=math.inf)
    world.add("large", 6, syncs_at=1)
    world.run(10)
    small = world.add("small", 4)
    assert world.run(5, lambda: small.started)


def test_a_stream_of_small_gangs_does_not_starve_a_large_one():
    world = World({GPUS: 6})
    for number in range(40):
        world.add(f"s{number}", 2, runs_s=30, syncs_at=20 * number)
    large = world.add("large", 6, syncs_at=5)
    assert world.run(5 + STARVED_AFTER_S + 100, lambda: large.started)


def test_bare_pods_stay_and_their_gang_does_not_keep_a_job_waiting():
    world = World({GPUS: 7})
    world.add("other", 4)
    bare, job = world.add("bare", 4, kind=None), world.add("job", 4, priority=1)
    split(world, bare=3, other=2, job=2)
    assert world.run(5, lambda: job.started)
    world.run(100)
    assert len(bare.pods) == 3


@pytest.mark.parametrize("size", [4, 3], ids=["that is incomplete", "that waits for its room"])
def test_a_running_gang_gets_its_lost_pod_back_from_another(size):
    world = World({GPUS: 6}, gpus=4)
    running = world.add("a", 4, runs_s=math.inf)
    world.run(2)
    world.add("b", size)
    world.run(1)
    world.lose(running, 0)
    world.publish()
    split(world, b=1)
    assert world.run(5, lambda: len(running.pods) == 4)


def test_gangs_get_through_whose_missing_pods_are_larger_than_any_that_exists():
    world = World({"requests.cpu": 11})
    gangs = [world.add(name, [Shape(0, 2), Shape(1, 8)], kind="Other") for name in "ab"]
    split(world, a=1, b=1)
    assert world.run(DOUBT_S + 5, lambda: gangs[0].started)
    assert world.run(60, lambda: gangs[1].started)


def test_a_gang_gets_through_whose_missing_pods_are_smaller_than_those_that_exist():
    world = World({"requests.cpu": 12})
    world.add("server", [Shape(0, 4)], 0, runs_s=30)
    gang = world.add("a", [Shape(0, 8), *[Shape(1, 1)] * 4])
    split(world, server=1, a=1)
    assert world.run(100, lambda: gang.started)


@pytest.mark.parametrize(("hard", "runs_s", "delay_s"), [(6, 400, 5), (4, 20, 30)])
def test_gangs_get_through_whose_launcher_comes_last_and_needs_no_gpu(hard, runs_s, delay_s):
    world = World({GPUS: hard})
    shapes = [*[Shape()] * 4, Shape(0)]
    first, second = (world.add(name, shapes, kind="Other", runs_s=runs_s) for name in "ab")
    split(world, a=hard // 2, b=hard // 2)
    assert world.run(5, lambda: first.started)
    assert world.run(runs_s + 1, lambda: first.is_done)
    assert world.run(delay_s, lambda: second.started)


def test_a_gang_that_seems_too_large_is_tried_after_a_while():
    world = World({GPUS: 4})
    world.add("huge", 8)
    gang = world.add("a", [*[Shape()] * 4, Shape(0), Shape(0)])
    split(world, a=2, huge=2)
    assert world.run(STARVED_AFTER_S + 100, lambda: gang.started)


def test_a_gang_whose_size_is_wrong_has_only_a_short_turn():
    world = World({GPUS: 6})
    world.add("wrong", 3, 4)
    other = world.add("other", 4)
    split(world, wrong=3, other=3)
    assert world.run(FIRST_S + 10, lambda: other.started)


def test_only_the_pods_in_a_quotas_scope_make_way():
    world = World({"pods": 100})
    world.quotas["urgent"] = {GPUS: 6}, True
    world.publish()
    first = world.add("a", [Shape(urgent=True)] * 4)
    world.add("b", [Shape(urgent=True)] * 4)
    world.add("outside", 3, 4)
    split(world, a=3, b=3, outside=3)
    assert world.run(5, lambda: first.started)
    assert [name[0] for name in world.evicted] == ["b"]


@pytest.mark.parametrize("hard", [{}, {GPUS: 1000, "pods": 1000}], ids=["no quota", "a large one"])
def test_nothing_is_written_where_no_quota_is_in_the_way(hard):
    world = World(hard)
    for name in "ab":
        world.add(name, 3, 4)
    world.add("whole", 4)
    world.run(120)
    assert world.writes == 0


def test_the_marks_go_when_the_quota_is_raised():
    world, _, second = two_gangs()
    world.run(60)
    assert world.marked
    world.quotas["all"][0][GPUS] = 8
    assert world.run(3, lambda: second.started)
    world.run(1)
    assert world.marked == []


@pytest.mark.parametrize("after_s", [1.5, 2, 2.5, 3, 60])
def test_a_new_leader_carries_on(after_s):
    world, first, second = two_gangs(runs_s=100)
    world.run(after_s)
    world.fail_over()
    assert world.run(110, lambda: first.is_done)
    assert world.run(5, lambda: second.started)


def random_world(seed):
    rng = random.Random(seed)
    keys = {GPUS: rng.randint(4, 9), "requests.cpu": rng.randint(8, 20), "pods": rng.randint(4, 9)}
    world = World(dict(rng.sample(sorted(keys.items()), rng.randint(1, 3))), seed=seed, gpus=12)
    if rng.random() < 0.3:
        world.quotas["urgent"] = {GPUS: rng.randint(3, 6)}, True
    for number in range(rng.randint(2, 6)):
        urgent = rng.random() < 0.5
        shapes = [Shape(rng.choice([1, 1, 2]), rng.randint(1, 3), urgent)] * rng.randint(2, 5)
        if is_mixed := rng.random() < 0.3:
            shapes.insert(rng.choice([0, len(shapes)]), Shape(0, rng.randint(1, 4), urgent))
        world.add(
            f"g{number}",
            shapes,
            kind="Other" if is_mixed else rng.choice(["Job", "Job", "ReplicaSet", "Other"]),
            runs_s=rng.randint(1, 20),
            syncs_at=rng.choice([0, 0, rng.randint(0, 20)]),
        )
    return world


def test_every_gang_that_fits_the_quota_runs_and_only_waiting_pods_are_evicted():
    evictions = 0
    for seed in SEEDS:
        world = random_world(seed)
        fitting = list(filter(world.can_ever_fit, world.workloads.values()))
        world.run(world.rng.randint(1, 10))
        if seed % 3 == 0:
            world.fail_over()
        assert world.run(3600, lambda: all(each.is_done for each in fitting)), seed  # noqa: B023
        assert world.plan.evicted == [], seed
        assert len(world.evicted) <= 20 * len(world.workloads), seed
        evictions += len(world.evicted)
    assert evictions > len(SEEDS)
