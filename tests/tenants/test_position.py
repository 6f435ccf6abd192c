"""How many requests go before a waiting pod's."""

import random

import pytest

from tests.sharing.builders import gang_of, member
from tests.support.planning import Plan
from vgpu_operator.core.decisions import Bind


def full_cluster(**queues):
    plan = Plan()
    plan.add_node("n", 1000, 1000, 1000)
    for name, spec in queues.items():
        plan.add_queue(name, **spec)
    plan.add_queue("default", guaranteed=3)
    plan.submit(member("full", gpu=3))
    plan.run()
    return plan


@pytest.mark.parametrize("seed", range(20))
def test_it_is_the_number_that_the_planner_binds_first_once_there_is_room(seed):
    rng = random.Random(seed)
    plan = full_cluster(
        top={"guaranteed": 4},
        a={"parent": "top", "guaranteed": rng.randint(0, 2), "weight": rng.randint(1, 3)},
        b={"parent": "top", "guaranteed": rng.randint(0, 2)},
        c={"guaranteed": rng.randint(0, 3), "weight": rng.randint(1, 3)},
    )
    for number in range(15):
        fields = {"queue": rng.choice("abc"), "priority": rng.randint(0, 1)}
        fields["memory"] = rng.choice([250, 1000, 1000])
        is_gang = rng.random() < 0.25
        plan.submit(
            *gang_of(f"g{number}-", 2, **fields) if is_gang else [member(f"p{number}", **fields)]
        )
    plan.run()
    foretold = {uid: plan.view.requests_ahead_of(uid) for uid in plan.handlers.pending}

    plan.add_node("new", *[1000] * 32)
    binds = [each for each in iter(plan.step, None) if isinstance(each, Bind)]
    assert len(binds) == 15
    assert foretold == {pod.uid: at for at, bind in enumerate(binds) for pod, _ in bind.placements}


def test_requests_that_could_not_take_its_room_do_not_count():
    plan = full_cluster(a={"limit": 1, "guaranteed": 1}, b={})
    plan.submit(*(member(f"a{n}", queue="a", gpu=1) for n in range(3)))
    plan.submit(member("huge", queue="b", gpu=9))
    plan.submit(member("p", queue="b", gpu=3))
    plan.submit(member("late", queue="b", gpu=3))
    plan.run()
    assert [plan.view.requests_ahead_of(uid) for uid in ("a2", "p", "late")] == [2, 1, 2]


def test_requests_for_another_pool_do_not_count():
    plan = Plan()
    plan.add_queue("default", pools={"t4": {"guaranteed": 1}, "h100": {"guaranteed": 1}})
    for pool in "t4", "h100":
        plan.add_node(pool, 1000, status={"pool": pool})
    for number, pool in enumerate(["t4", "h100", "t4", "t4", "h100", "h100"]):
        pod = member(f"p{number}", gpu=1)
        pod["metadata"]["annotations"]["vgpu.io/pool"] = pool
        plan.submit(pod)
    plan.run()
    assert [plan.view.requests_ahead_of(f"p{n}") for n in range(2, 6)] == [0, 1, 0, 1]
