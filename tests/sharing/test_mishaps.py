"""Plans that go wrong on the way: refused binds, stuck victims, restarts. On virtual time."""

import pytest

from tests.sharing.builders import gang_of, member
from tests.support.planning import Plan
from vgpu_api.client.failures import KubeError

GPU = 10_000
BUDGET_REFUSES = KubeError(429, "it would violate a budget", causes=["DisruptionBudget"])


def cluster(gpus, **queues):
    plan = Plan()
    plan.add_node("n", *[GPU] * gpus)
    for name, spec in queues.items():
        plan.add_queue(name, **spec)
    return plan


def test_a_hold_that_expires_leaves_the_victims_of_another_alone():
    plan = cluster(4)
    plan.submit(*(member(name, memory=GPU) for name in "abcd"))
    plan.run()
    plan.place(member("first", memory=GPU, priority=5))
    plan.now = 145
    plan.place(member("second", memory=GPU, priority=5))
    plan.now = 151
    plan.run()
    assert len(plan.evicted) == 3  # One more, for the victim that is stuck.
    assert plan.settle().keys() == {"first", "second"}


def test_quota_is_not_spent_before_its_victim_is_evicted():
    plan = cluster(3, q={"limit": "1"})
    plan.place(member("victim", memory=GPU, queue="q"))
    plan.fail("dry-run", KubeError(503, "unavailable"))
    plan.submit(
        member("high", memory=3000, queue="q", priority=5), member("low", memory=7000, queue="q")
    )
    assert plan.run() == {}
    plan.fail("dry-run", BUDGET_REFUSES)
    plan.now += 1
    assert plan.run() == {}
    assert plan.view.used_by("q") == 1000


@pytest.mark.parametrize(
    ("error", "victim"),
    [
        pytest.param(KubeError(429, "too many requests", 1), "low", id="overload"),
        pytest.param(KubeError(500, "etcdserver: leader changed"), "low", id="a server error"),
        pytest.param(KubeError(500, "failed calling webhook"), "low", id="a webhook that is down"),
        pytest.param(KubeError(409, "the budget was modified"), "low", id="a conflict"),
        pytest.param(KubeError(401, "unauthorized"), "low", id="an expired token"),
        pytest.param(BUDGET_REFUSES, "high", id="a disruption budget"),
        pytest.param(KubeError(429, 'admission webhook "a" denied it'), "high", id="a denial"),
    ],
)
def test_only_a_refusal_of_that_pod_changes_the_victim(error, victim):
    plan = cluster(2)
    plan.submit(member("low", gpu=1), member("high", gpu=1, priority=90))
    plan.run()
    plan.fail("dry-run", error, "low")
    plan.place(member("p", gpu=1, priority=100))
    plan.recover()
    plan.now += 2
    assert (plan.settle().keys(), plan.evicted) == ({"p"}, [victim])


def test_a_gang_whose_last_bind_is_refused_again_and_again_is_disbanded():
    plan = cluster(2)
    plan.fail("bind", KubeError(403, "forbidden"), "g1")
    plan.submit(*gang_of("g", 2, memory=GPU))
    for plan.now in range(0, 80, 5):
        plan.run()
    assert plan.evicted == ["g0"]


def test_a_refused_bind_frees_its_room_and_is_tried_again_after_a_backoff():
    plan = cluster(1)
    plan.fail("bind", KubeError(403, "forbidden"), "refused")
    plan.submit(member("refused", memory=GPU), member("next", memory=GPU))
    assert list(plan.run()) == ["refused", "next"]
    plan.recover()
    plan.remove("next")
    plan.now = 9
    assert not plan.run()
    plan.now = 10
    assert plan.run().keys() == {"refused"}


def test_a_bind_in_flight_only_puts_a_fence_off():
    plan = cluster(1)
    plan.place(member("small0", memory=3000))
    plan.place(member("large", memory=GPU))
    plan.now = 299
    plan.fail("bind", KubeError(503, "unavailable"))
    plan.place(member("small1", memory=3000))
    plan.now = 300
    plan.run()
    plan.recover()
    plan.now = 600
    plan.run()
    assert plan.place(member("small2", memory=3000)) is None


@pytest.mark.parametrize(
    ("queues", "evicted"), [({}, ["victim"]), ({"a": {}, "b": {"guaranteed": "1"}}, [])]
)
def test_a_recorded_plan_is_resumed_only_if_the_queues_still_allow_it(queues, evicted):
    plan = cluster(1, a={"guaranteed": "1"}, b={})
    plan.place(member("victim", memory=GPU, queue="b"))
    plan.hang("evict")
    plan.place(member("p", memory=GPU, queue="a"))
    successor = plan.successor(**queues)
    assert len(successor.view.nominations) == len(evicted)
    successor.settle()
    assert successor.evicted == evicted


def test_a_new_leaders_plans_come_after_the_recorded_ones_whatever_its_clock_says():
    plan = cluster(2)
    plan.now = 10**6
    plan.submit(*(member(name, memory=GPU) for name in "ab"))
    plan.run()
    plan.place(member("first", memory=GPU, priority=5))
    successor = plan.successor()
    successor.place(member("second", memory=GPU, priority=5))
    first, second = successor.holds
    assert plan.holds[0].id == first.id < second.id


def test_two_leaders_that_never_saw_each_others_records_name_their_plans_apart():
    ids = set()
    for plan in cluster(1).successor(), cluster(1).successor():
        plan.place(member("victim", memory=GPU))
        plan.place(member("p", memory=GPU, priority=5))
        ids.add(plan.holds[0].id)
    assert len(ids) == 2


def test_a_resumed_plan_that_is_dropped_before_it_evicts_spares_its_victims():
    plan = cluster(1)
    plan.place(member("victim", memory=GPU))
    plan.hang("evict")
    plan.place(member("p", memory=GPU, priority=5))
    successor = plan.successor()
    successor.remove("p")
    successor.submit(member("next", memory=GPU, priority=5))
    assert (list(successor.settle()), successor.evicted) == (["next"], ["victim"])


def evicted_after_a_minute(plan):
    plan.run()
    plan.now += 60
    plan.run()
    return plan.evicted


def half_evicted():
    """The eviction of g1 does not get through."""
    plan = cluster(2)
    plan.submit(*gang_of("g", 2, memory=GPU))
    plan.run()
    plan.hang("evict", "g1")
    plan.place(member("p", gpu=2, priority=5))
    assert plan.evicted == ["g0"]
    plan.recover()
    return plan


def test_a_half_evicted_gang_is_finished_off_after_a_restart():
    successor = half_evicted().successor()
    successor.run()
    assert successor.evicted == ["g1"]


def test_a_half_evicted_gang_is_disbanded_when_the_hold_has_expired():
    plan = half_evicted()
    plan.now = 30 + 120
    plan.planner.eviction_refused("g1")
    assert evicted_after_a_minute(plan) == ["g0", "g1"]


def test_a_half_evicted_gang_is_disbanded_by_a_leader_that_finds_no_plan():
    plan = half_evicted()
    plan.remove("p")
    assert evicted_after_a_minute(plan.successor()) == ["g1"]


def test_a_surplus_pod_that_one_plan_spares_does_not_outlive_the_core_that_another_evicts():
    plan = cluster(3)
    plan.submit(*gang_of("g", 3, size=2, memory=GPU))
    plan.run()
    plan.hang("dry-run", "g2")
    plan.place(member("first", memory=GPU, priority=5))
    plan.place(member("second", memory=GPU, priority=5))
    assert plan.evicted == ["g0", "g1"]
    plan.recover()
    plan.remove("first")
    assert evicted_after_a_minute(plan) == ["g0", "g1", "g2"]


def test_a_gang_that_was_marked_but_lost_nobody_is_left_alone_again():
    plan = cluster(2)
    plan.submit(*gang_of("g", 2, memory=GPU))
    plan.run()
    for name in "g0", "g1":
        plan.mark(name, "a plan that came to nothing")
    plan.run()
    plan.remove("g0")
    assert evicted_after_a_minute(plan.successor()) == []


def test_an_elastic_gang_that_ran_is_left_alone_by_the_next_leader():
    plan = cluster(2)
    plan.submit(*gang_of("g", 2, memory=GPU), member("g2", gang="g", size=2, gpu=2))
    assert plan.run().keys() == {"g0", "g1"}
    plan.remove("g1")
    assert evicted_after_a_minute(plan.successor()) == []


def test_a_gang_that_loses_a_pod_before_its_marks_are_lifted_is_left_alone():
    plan = cluster(2)
    plan.hang("unmark")
    plan.submit(*gang_of("g", 2, memory=GPU))
    plan.run()
    plan.remove("g1")
    assert evicted_after_a_minute(plan) == []


def test_a_gang_cut_short_is_disbanded_by_the_next_leader_though_its_other_pods_are_gone():
    plan = cluster(2)
    plan.hang("bind", "g1")
    plan.submit(*gang_of("g", 2, memory=GPU))
    plan.run()
    plan.remove("g1")
    assert evicted_after_a_minute(plan.successor()) == ["g0"]
