"""Pods that KAI or Koordinator marks non-preemptible never borrow. On virtual time."""

import pytest

from tests.sharing.builders import MARKS, gang_of, member
from tests.support.planning import as_pod
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.parsing import pods as parse_pods


def marked(name, mark="kai", **fields):
    return member(name, queue="q", mark=mark, **fields)


def is_held_back(plan, name):
    diagnosis = plan.diagnoses[name]
    return diagnosis.code is Code.OVER_LIMIT and "cannot borrow" in diagnosis.message


@pytest.fixture(autouse=True)
def _two_gpus_and_a_guarantee_of_one(plan):
    plan.add_node("n", 1000, 1000)
    plan.add_queue("q", guaranteed=1)


@pytest.mark.parametrize("mark", ["kai", "koordinator"])
def test_a_marked_pod_waits_beside_idle_gpus_and_explain_says_the_same(plan, mark):
    assert plan.place(marked("first", mark, memory=600))
    assert not plan.place(manifest := marked("second", mark, memory=600))
    assert plan.diagnoses["second"].message == (
        "Non-preemptible pods cannot borrow: those of queue q use 0.6 of its 1 guaranteed GPUs, "
        "and this would add 0.6 or more. Raise the guarantee, or make it preemptible."
    )
    assert plan.view.foresee(parse_pods.waiting(as_pod(manifest))) == plan.diagnoses["second"]


def test_volcanos_mark_may_borrow_but_counts_for_the_others(plan):
    assert plan.place(marked("large", "volcano", gpu=2, memory=600))
    assert not plan.place(marked("small", memory=100))
    assert is_held_back(plan, "small")


def test_unmarked_pods_use_up_nothing_of_it(plan):
    assert plan.place(marked("plain", None, gpu=1))
    assert plan.place(marked("p", gpu=1))


def test_a_pod_without_gpus_is_never_held_back(plan):
    plan.place(marked("large", "volcano", gpu=2))
    assert plan.place(marked("launcher", cpu=1))


def test_the_default_queue_holds_nobody_back_until_it_is_declared(plan):
    assert plan.place(member("first", mark="koordinator", gpu=1))
    plan.add_queue("default")
    assert not plan.place(member("second", mark="koordinator", gpu=1))
    plan.remove_queue("default")
    assert plan.run().keys() == {"second"}


def test_a_child_cannot_use_its_parents_guarantee(plan):
    plan.add_queue("parent", guaranteed=2)
    plan.add_queue("q", parent="parent", guaranteed=1)
    assert not plan.place(marked("p", gpu=2))


@pytest.mark.parametrize("change", ["a pod ends", "a mark is lifted", "the guarantee rises"])
def test_it_wakes_when_there_is_room_in_the_guarantee(plan, change):
    first = marked("first", None, gpu=1)
    first["metadata"]["annotations"] |= MARKS["kai"]
    plan.place(first)
    assert not plan.place(marked("second", gpu=1))
    if change == "a pod ends":
        plan.remove("first")
    elif change == "a mark is lifted":
        del plan.manifests["first"]["metadata"]["annotations"]["kai.scheduler/preemptibility"]
        plan.submit(plan.manifests["first"])
    else:
        plan.add_queue("q", guaranteed=2)
    assert plan.run().keys() == {"second"}


def test_a_core_waits_as_a_whole_and_surplus_pods_one_by_one(plan):
    plan.submit(*gang_of("large", 3, queue="q", mark="kai", memory=400))
    assert plan.run() == {}
    plan.submit(*gang_of("elastic", 3, size=1, queue="q", mark="kai", memory=400))
    assert plan.run().keys() == {"elastic0", "elastic1"}
    assert all(is_held_back(plan, name) for name in ("large0", "large2", "elastic2"))


def test_it_takes_the_gpu_on_which_it_stays_within_the_guarantee(plan):
    plan.add_queue("q", guaranteed="500m")
    assert not plan.place(marked("p", memory=800))
    plan.add_node("large", 2000)
    assert plan.run()["p"].node == "large"


@pytest.mark.parametrize(("gpus", "evicted"), [(1, 1), (2, 0)])
def test_it_preempts_only_for_what_the_guarantee_allows(plan, gpus, evicted):
    plan.submit(*(marked(name, None, gpu=1) for name in "ab"))
    plan.run()
    plan.submit(marked("p", gpu=gpus, priority=9))
    assert (len(plan.settle()), len(plan.evicted)) == (evicted, evicted)


def test_a_hold_uses_up_the_guarantee_and_ends_when_that_is_lowered(plan):
    plan.place(member("borrower", gpu=2))
    plan.place(marked("first", gpu=1))
    plan.place(marked("second", gpu=1))
    assert plan.diagnoses["first"].code is Code.WAITING_FOR_VICTIMS
    assert is_held_back(plan, "second")
    plan.add_queue("q", guaranteed="500m")
    assert plan.settle() == {}
    assert is_held_back(plan, "first")


def test_a_new_leader_does_not_resume_a_hold_that_would_borrow(plan):
    plan.place(marked("low", None, gpu=2))
    plan.place(marked("p", gpu=1, priority=9))
    assert plan.successor().settle().keys() == {"p"}
    assert plan.successor(q={"guaranteed": "500m"}).settle() == {}


def test_it_gets_no_fence_and_loses_the_one_it_had(plan):
    plan.add_queue("other", guaranteed=2)
    plan.place(member("small", queue="other", gpu=2, memory=100))
    plan.place(marked("p", gpu=1))
    plan.now += 300
    plan.run()
    assert plan.view.fence_count == 1
    plan.add_queue("q", guaranteed="500m")
    plan.run()
    assert plan.view.fence_count == 0
    plan.now += 600
    plan.run()
    assert plan.view.fence_count == 0


def test_of_two_short_gangs_that_share_a_lowered_guarantee_one_is_repaired(plan):
    for gang in "ab":
        plan.submit(*gang_of(gang, 2, queue="q", mark="kai", memory=250))
        plan.run()
    plan.add_queue("q", guaranteed="500m")
    for gang in "ab":
        plan.remove(f"{gang}0")
        plan.submit(marked(f"{gang}-again", gang=gang, size=2, memory=250))
    assert plan.run() == {}
    plan.now += 60
    assert (list(plan.settle()), plan.evicted) == (["a-again"], ["b1"])
