"""What becomes of the running pods of a queue that goes missing or invalid. On virtual time."""

import pytest

from tests.sharing.builders import member

MISHAPS = {
    "it is deleted": lambda plan, queue: plan.remove_queue(queue),
    "it becomes invalid": lambda plan, queue: plan.add_queue(queue, guaranteed=2, limit=1),
    "its parent is missing": lambda plan, queue: plan.add_queue(queue, parent="ghost"),
}


@pytest.fixture(params=["team", "default"])
def queue(request, plan):
    """Its pod has the only GPU, and a pod of another queue is owed one."""
    plan.add_node("n", 1000)
    plan.add_queue(request.param, guaranteed=1)
    plan.add_queue("rival", guaranteed=1)
    plan.place(member("running", gpu=1, queue=request.param))
    plan.place(member("p", gpu=1, queue="rival"))
    return request.param


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
def test_a_queue_that_is_lost_for_a_moment_loses_no_pods(plan, queue, mishap):
    for plan.now in 0, 298, 596:
        mishap(plan, queue)
        plan.run()
        plan.now += 3
        plan.run()
        plan.add_queue(queue, guaranteed=1)
        plan.run()
    plan.now += 1000
    assert (plan.settle(), plan.evicted) == ({}, [])


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
def test_after_five_minutes_its_pods_can_be_reclaimed(plan, queue, mishap):
    mishap(plan, queue)
    plan.now = 299
    plan.run()
    assert f"Queue {queue} is missing or invalid" in plan.diagnoses["p"].message
    plan.now = 300
    assert (plan.settle().keys(), plan.evicted) == ({"p"}, ["running"])


def test_a_leader_that_never_saw_the_queue_waits_too(plan):
    plan.add_node("n", 1000)
    plan.add_queue("team", guaranteed=1)
    plan.place(member("running", gpu=1, queue="team"))
    plan.remove_queue("team")
    successor = plan.successor(rival={"guaranteed": 1})
    successor.place(member("p", gpu=1, queue="rival"))
    assert successor.evicted == []
    successor.now += 300
    assert successor.settle().keys() == {"p"}


def test_the_pods_of_a_missing_queue_still_count_against_its_parents_limit(plan):
    plan.add_node("n", 1000, 1000)
    plan.add_queue("org", limit=1)
    for name in "ab":
        plan.add_queue(name, parent="org")
    plan.place(member("running", gpu=1, queue="a"))
    plan.remove_queue("a")
    assert not plan.place(member("p", gpu=1, queue="b"))
