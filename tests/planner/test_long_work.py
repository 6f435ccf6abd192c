"""A large request does not hold up small ones. The CPU clock ticks at each look, not with time."""

import itertools

import pytest

from tests.sharing.builders import gang_of, indexed_gang, member
from tests.support.planning import Plan
from vgpu_operator.core.decisions import Bind
from vgpu_operator.core.model.allocations import State
from vgpu_operator.core.model.reasons import Code

NODES = 120


@pytest.fixture
def slow():
    ticks = itertools.count()
    plan = Plan(cpu_time=lambda: 0.004 * next(ticks))
    for number in range(NODES):
        plan.add_node(f"n{number}", 1000, 1000)
    return plan


def trying(plan):
    return sum(each.state is State.TRYING for each in plan.view.allocations.values())


def until_under_way(plan):
    while trying(plan) < NODES / 4:
        assert plan.step()


def fill_with_borrowers(plan):
    plan.add_queue("owed", guaranteed=NODES)
    plan.submit(*(member(f"low{n}", memory=600) for n in range(2 * NODES)))
    plan.run()


@pytest.mark.parametrize("evicts", [False, True], ids=["that fits", "that evicts"])
def test_a_stream_of_small_pods_passes_a_large_gang_and_does_not_spoil_its_plan(slow, evicts):
    if evicts:
        fill_with_borrowers(slow)
    slow.submit(*indexed_gang("g", NODES, gpu=1, queue="owed" if evicts else None))
    until_under_way(slow)
    passed = 0
    while trying(slow):
        slow.submit(member(name := f"small{passed}", memory=1))
        while trying(slow) and not slow.view.is_placed(name):
            slow.step()
        passed += slow.view.is_placed(name)
        slow.step()
    assert passed > 10
    assert sum(name.startswith("g") for name in slow.settle()) == NODES
    assert (len(slow.holds), len(slow.evicted)) == ((1, NODES) if evicts else (0, 0))


def test_a_gang_of_middling_size_keeps_its_place_before_later_pods(slow):
    slow.submit(*gang_of("g", 38, gpu=1), member("later", gpu=1))
    while not isinstance(decision := slow.step(), Bind):
        pass
    assert len(decision.placements) == 38


def test_a_plan_that_a_change_has_spoilt_is_made_again(slow):
    slow.submit(*indexed_gang("g", NODES - 1, gpu=1))
    until_under_way(slow)
    taken = next(each.node for each in slow.view.allocations.values())
    slow.add_node(taken, 1000, 1000, spec={"unschedulable": True})
    nodes = {each.node for each in slow.run().values()}
    assert (len(nodes), taken in nodes) == (NODES - 1, False)


def test_a_queue_that_loses_its_guarantee_meanwhile_evicts_nobody(slow):
    fill_with_borrowers(slow)
    slow.submit(*indexed_gang("g", NODES, gpu=1, queue="owed"))
    until_under_way(slow)
    slow.add_queue("owed")
    assert (slow.settle(), slow.evicted, trying(slow)) == ({}, [], 0)


@pytest.mark.parametrize("end", ["a pod is deleted", "the term ends", "it does not fit"])
def test_an_attempt_that_comes_to_nothing_keeps_no_room(slow, end):
    slow.submit(*indexed_gang("g", NODES + (end == "it does not fit"), gpu=1))
    until_under_way(slow)
    if end == "the term ends":
        slow.planner.end_term()
    else:
        if end == "a pod is deleted":
            slow.remove("g7")
        assert slow.run() == {}
        assert slow.diagnoses["g0"].code in (Code.GANG_INCOMPLETE, Code.NO_CAPACITY)
    assert not slow.view.allocations


def test_room_that_comes_free_during_an_attempt_is_not_missed(slow):
    slow.place(member("last", gpu=2))
    slow.submit(*indexed_gang("g", NODES, gpu=1))
    until_under_way(slow)
    slow.remove("last")
    placed = slow.run()
    slow.now += 60  # The failed attempt has earned it a backoff.
    assert len(placed | slow.run()) == NODES


@pytest.mark.parametrize("change", ["the borrowers come within their guarantee", "nodes arrive"])
def test_victims_that_are_no_longer_legal_or_needed_are_not_evicted(slow, change):
    slow.add_queue("default", guaranteed=NODES * 0.6)
    fill_with_borrowers(slow)
    slow.submit(*gang_of("g", NODES // 2, gpu=1, queue="owed"))
    until_under_way(slow)
    for number in range(NODES):
        if change != "nodes arrive":
            slow.terminate(f"low{number}")
        elif number % 2:
            slow.add_node(f"new{number}", 1000)
    assert (sum(name.startswith("g") for name in slow.settle()), slow.evicted) == (NODES // 2, [])


def test_a_pod_takes_the_room_of_an_unfinished_attempt_rather_than_evict(slow):
    slow.submit(*(member(f"low{n}", gpu=1, spec=on(f"n{n}")) for n in range(NODES)))
    slow.run()
    slow.submit(*indexed_gang("g", NODES, gpu=1))
    until_under_way(slow)
    node = next(each.node for each in slow.view.allocations.values() if each.yields)
    slow.submit(member("urgent", gpu=1, priority=5, spec=on(node)))
    assert ("urgent" in slow.settle(), slow.evicted) == (True, [])


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def test_a_node_that_closes_during_the_last_check_gets_no_pod(slow):
    slow.submit(*indexed_gang("g", NODES - 1, gpu=1))
    until_under_way(slow)
    slow.submit(member("small", memory=1))
    while not slow.view.nominations:
        slow.step()
    for _ in range(6):
        slow.step()
    closed = slow.view.allocations["g0"]
    assert closed.is_tentative
    slow.add_node(closed.node, 1000, 1000, spec={"unschedulable": True})
    nodes = {each.node for each in slow.run().values()}
    assert (len(nodes), closed.node in nodes) == (NODES - 1, False)


def test_the_surplus_of_a_large_gang_is_bound_and_confirmed(plan):
    plan.add_node("n", *[1000] * 8)
    plan.submit(*gang_of("g", 120, size=2, memory=10))
    assert len(plan.run()) == 120
    plan.now += 1
    plan.run()
    assert sum(write.kind == "unmark" for write in plan.api.writes) == 120
