"""Whom a fence keeps out, whom it lets in, and who gets to see it. On virtual time."""

import msgspec
import pytest

from tests.sharing.builders import member
from vgpu_api.fences import FenceRecord
from vgpu_operator.core.decisions import Bind
from vgpu_operator.core.model.reasons import Code


def starve(plan, *manifests):
    plan.submit(*manifests)
    plan.run()
    plan.now += 300
    plan.run()
    assert plan.view.fence_count == 1


def test_an_older_pod_of_the_same_kind_may_take_the_fence(plan):
    plan.add_node("n", 1000)
    older = member("older", gpu=1, spec={"schedulingGates": [{"name": "later"}]})
    plan.submit(older)
    plan.place(member("small", memory=100))
    starve(plan, member("younger", gpu=1))
    del older["spec"]["schedulingGates"]
    plan.submit(older)
    plan.remove("small")
    assert plan.run().keys() == {"older"}


@pytest.mark.parametrize("ask", [{"memory": 5000}, {"memory_percent": 33}, {"cores": 30}])
def test_a_fence_leaves_the_nodes_other_gpu_open(plan, ask):
    plan.add_node("n", 15_000, 15_000)
    plan.submit(*(member(name, memory=9000, cores=60) for name in "ab"))
    starve(plan, member("surge", memory=9000, cores=60))
    [fence] = plan.view.fences_on("n")
    assert fence.containers["main"][0].gpu not in plan.place(member("p", **ask)).loads


@pytest.mark.parametrize(
    ("namespace", "owner"), [("default", "pod default/large"), ("other", "a pod of queue default")]
)
def test_a_fenced_pod_is_told_whose_fence_it_is(plan, namespace, owner):
    plan.add_node("n", 1000)
    plan.place(member("small", memory=100))
    starve(plan, member("large", gpu=1))
    manifest = member("p", memory=100)
    manifest["metadata"]["namespace"] = namespace
    plan.place(manifest)
    assert plan.diagnoses["p"].code is Code.FENCED
    assert f"kept for {owner}, " in plan.diagnoses["p"].message


def test_a_pod_that_fits_is_bound_before_any_fence_is_built(plan):
    plan.add_node("n", 1000)
    plan.place(member("small", memory=100))
    plan.submit(*(member(f"large{n}", memory=950 + n) for n in range(20)))
    plan.run()
    plan.now = 300
    plan.submit(member("fits", memory=10))
    assert isinstance(plan.step(), Bind)


def test_a_new_leader_takes_up_the_published_fences(plan):
    plan.add_node("n", 1000)
    plan.place(member("small", memory=100))
    starve(plan, member("large", gpu=1))
    published = msgspec.json.encode(plan.view.fences_on("n"))
    successor = plan.successor()
    successor.planner.begin_term([], {"n": msgspec.json.decode(published, type=list[FenceRecord])})
    assert not successor.place(member("p", memory=100))
    successor.remove("small")
    assert list(successor.run()) == ["large"]


def test_changes_to_its_node_do_not_lengthen_a_fences_life(plan):
    for name in "ab":
        plan.add_node(name, 1000)
        plan.place(member(name, memory=600))
    starve(plan, member("large", gpu=1))
    [first] = [name for name in "ab" if plan.view.fences_on(name)]
    for number in range(7):
        plan.now += 300
        plan.add_node(first, 1000, labels={"n": str(number)})
        plan.run()
    assert (plan.view.fences_on(first), plan.view.fence_count) == ([], 1)
