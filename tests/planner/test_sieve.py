"""Pods that plainly do not fit cost no attempt before one that does, and lose nothing by that."""

import heapq
import random
from unittest import mock

import pytest

from tests.sharing.builders import member
from tests.support.builders import pod
from tests.support.planning import Plan
from vgpu_operator.core import cycle
from vgpu_operator.core.decisions import Bind
from vgpu_operator.core.model.reasons import Diagnosis
from vgpu_operator.core.nominations.fence import Fencing
from vgpu_operator.core.placement.packing.policy import BEST_FIT
from vgpu_operator.core.queue.changed_nodes import MOST_LOOKS

WAITING = 100
ELSEWHERE = {"nodeSelector": {"kubernetes.io/hostname": "full"}}


@pytest.fixture
def attempts(monkeypatch):
    made, attempt_of = [], cycle.attempt_of
    monkeypatch.setattr(cycle, "attempt_of", lambda *all: made.append(1) or attempt_of(*all))
    return made


def new_leader(plan):
    successor = plan.successor()
    successor.planner.warm_up()
    return successor


def until_bound(plan):
    while not isinstance(decision := plan.step(), Bind):
        assert decision
    return decision.placements[0].pod.name


@pytest.mark.parametrize(
    "misfit",
    [
        pytest.param(lambda n: pod(f"p{n}", memory=20_000 - n), id="too large for any GPU"),
        pytest.param(lambda n: pod(f"p{n}", memory=9000 - n), id="too large for what is free"),
        pytest.param(lambda n: pod(f"p{n}", memory=1 + n, cores=60), id="short of compute"),
        pytest.param(lambda n: pod(f"p{n}", memory=1, cpu=500 - n), id="short of CPU"),
        pytest.param(lambda n: pod(f"p{n}", memory=1 + n, gpu=2), id="short of GPUs"),
        pytest.param(lambda n: pod(f"p{n}", memory=1 + n, spec=ELSEWHERE), id="for a full node"),
        pytest.param(lambda n: member(f"p{n}", queue="small", memory=2000 + n), id="over a limit"),
    ],
)
@pytest.mark.parametrize(("new_term", "most"), [(True, 1), (False, 19)], ids=["start", "burst"])
def test_a_pod_that_fits_waits_for_few_attempts(plan, attempts, misfit, new_term, most):
    for number in range(MOST_LOOKS):
        plan.add_node(f"without-gpus-{number}")
    plan.add_node("full", 10_000)
    plan.place(pod("all", gpu=1))
    plan.add_node("half", 10_000)
    plan.place(pod("half", memory=5000, cores=50))
    plan.add_queue("small", limit="100m")
    plan.submit(*map(misfit, range(WAITING)), member("fits", queue="small", memory=100))
    plan = new_leader(plan) if new_term else plan
    attempts.clear()
    assert until_bound(plan) == "fits"
    assert len(attempts) <= most
    plan.run()
    assert len(plan.diagnoses) == WAITING


def test_what_it_refuses_leaves_the_queue_in_bulk(plan):
    plan.add_node("n", 1000)
    plan.submit(*(pod(f"p{n}", memory=2000 + n) for n in range(400)), pod("fits", gpu=1))
    plan = new_leader(plan)
    with mock.patch.object(heapq, "heappop", wraps=heapq.heappop) as pops:
        assert until_bound(plan) == "fits"
    assert pops.call_count < 100


def history(seed, queues):
    """The binds and evictions of a crowded cluster, through changes of leader."""
    rng, plan, seen = random.Random(seed), Plan(), []
    for number in range(3):
        plan.add_node(f"n{number}", 1000, rng.choice([1000, 2000]), allocatable={"cpu": "8"})
    plan.add_queue("a", guaranteed=rng.choice([0, 2]), limit=rng.choice([2, 6]))
    plan.add_queue("b")
    for turn in range(6):
        for number in range(8):
            size = {"memory": rng.randint(200, 2200), "gpu": rng.choice([1, 1, 2])}
            size |= {"cpu": rng.randint(1, 5), "cores": rng.choice([None, 30, 60])}
            priority = rng.choice([0, 0, seed % 2])
            name, queue = f"p{turn}-{number}", rng.choice(queues)
            plan.submit(member(name, queue=queue, priority=priority, **size))
        plan = new_leader(plan)
        seen += [*plan.settle(), plan.evicted]
        assert all(isinstance(plan.view.foresee(it), Diagnosis) for it in plan.view.waiting_pods())
        running = [name for name, it in plan.manifests.items() if "nodeName" in it["spec"]]
        for name in rng.sample(running, len(running) // 3):
            plan.remove(name)
            seen += plan.settle()
    return seen


@pytest.mark.parametrize("seed", range(4))
def test_within_a_queue_the_sieve_changes_no_decision(monkeypatch, seed):
    sieved = history(seed, "a")
    monkeypatch.setattr(cycle.sieve, "sure_refusals", lambda *_: {})
    assert sieved == history(seed, "a")


@pytest.mark.parametrize("seed", range(4, 10))
def test_among_queues_it_refuses_only_what_an_attempt_would(monkeypatch, seed):
    def checked(cache, *rest):
        for entry in (refused := sure_refusals(cache, *rest)):
            plans.append(cycle.attempt_of(cache, BEST_FIT, entry.request, Fencing()).plan)
        return refused

    plans, sure_refusals = [], cycle.sieve.sure_refusals
    monkeypatch.setattr(cycle.sieve, "sure_refusals", checked)
    history(seed, "ab")
    assert plans
    assert not any(plans)
