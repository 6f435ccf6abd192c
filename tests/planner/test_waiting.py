"""Who is next, what a waiting pod is told, and when it is tried again."""

import pytest

from tests.sharing.builders import apart
from tests.support import builders
from tests.support.builders import container, pod
from tests.support.planning import as_pod
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import selectors
from vgpu_api.k8s.storage import Claim
from vgpu_operator.core.decisions import Bind, Unschedulable
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.core.model.requests import Request, Requester
from vgpu_operator.core.placement import placer
from vgpu_operator.parsing import pods as parse_pods


@pytest.fixture
def searches(monkeypatch):
    made, search = [], placer.Search
    monkeypatch.setattr(placer, "Search", lambda *given: made.append(given) or search(*given))
    return made


def test_freed_room_goes_to_the_highest_priority_and_then_the_oldest(plan):
    plan.add_node("n", 1000)
    plan.place(pod("holder", gpu=1))
    for name, priority, created in ("young", 0, 2), ("old", 0, 1), ("urgent", 5, 3):
        manifest = pod(
            name, memory=900 + len(name), spec={"priority": priority, "preemptionPolicy": "Never"}
        )
        manifest["metadata"]["creationTimestamp"] = f"2027-01-0{created}T00:00:00Z"
        plan.place(manifest)
    order = ["holder"]
    for _ in range(3):
        plan.remove(order[-1])
        order += plan.run()
    assert order == ["holder", "urgent", "old", "young"]


def test_the_reason_has_numbers_and_counts(plan):
    plan.add_node("n", 24_576)
    for name in "abc":
        plan.add_node(
            name, 24_576, spec={"taints": [{"key": "team", "value": "x", "effect": "NoSchedule"}]}
        )
    plan.place(pod("holder", memory=12_000))
    plan.place(pod("p", memory=16_000))
    assert plan.diagnoses["p"].message == (
        "Does not fit now: 1 node without enough GPU room (wants 16000 MiB; the best GPU has "
        "12576 MiB free); 3 nodes tainted (team=x:NoSchedule)."
    )


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (pod("p", memory=30_000), "the best GPU has 24576 MiB in all"),
        (pod("p", gpu=3), "wants 3 whole GPUs; the best node has 2 such GPUs in all"),
        (pod("p", memory=1, cpu=100), "short of cpu (wants 100; the best node has 64 in all)"),
        (pod("p", memory=1, ram="9Ei"), "short of memory"),
        (pod("p", memory=1, spec={"nodeSelector": {"zone": "z"}}), "node selector"),
        (pod("p", memory=1, annotations={"vgpu.io/models": "T4"}), "allowed model"),
        (pod("p", *(container(n, memory=13_000) for n in "abc")), "not for all at once"),
    ],
)
def test_never_reads_differently_from_not_now(plan, manifest, words):
    plan.add_node("n", 24_576, 24_576)
    plan.place(manifest)
    assert plan.diagnoses["p"].code is Code.NEVER_FITS
    assert plan.diagnoses["p"].message.startswith("Can never fit")
    assert words in plan.diagnoses["p"].message


@pytest.mark.parametrize(
    "node",
    [
        {"spec": {"unschedulable": True}},
        {"spec": {"taints": [{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]}},
        {"allocatable": {"vgpu.io/gpu": "0"}},
        {"cards": builders.gpus("n", 1000, healthy=False)},
    ],
)
def test_a_node_that_is_only_unwell_is_not_never(plan, node):
    plan.add_node("n", 1000, **node)
    plan.place(pod("p", gpu=1))
    assert plan.diagnoses["p"].code is Code.NO_CAPACITY


def test_a_reason_follows_the_nodes(plan):
    plan.place(pod("p", memory=2000))
    assert "none has reported its GPUs" in plan.diagnoses["p"].message
    plan.add_node("small", 1000)
    plan.run()
    assert plan.diagnoses["p"].code is Code.NEVER_FITS


def test_pods_of_one_shape_share_their_searches(plan, searches):
    plan.add_node("n", 1000)
    plan.submit(*(pod(f"p{number}", memory=2000) for number in range(500)))
    plan.run()
    assert len(searches) < 5
    assert len(plan.diagnoses) == 500


def test_a_change_that_cannot_help_causes_no_search(plan, searches):
    plan.add_node("n", 10_000)
    plan.submit(pod("a-large", memory=7000), pod("a-small", memory=1000))
    plan.submit(*(pod(f"p{number}", memory=4000 + number) for number in range(200)))
    plan.run()
    searches.clear()
    plan.remove("a-small")
    assert (plan.run(), searches) == ({}, [])
    plan.remove("a-large")
    assert len(plan.run()) == 2
    assert len(searches) <= 3


def test_a_pod_that_breaks_the_planner_does_not_stop_the_next(plan, monkeypatch):
    plan.add_node("n", 1000)
    plan.submit(pod("a", memory=1), pod("b", memory=2))
    with monkeypatch.context() as patch:
        patch.setattr(placer, "Search", lambda *_: 1 / 0)
        assert isinstance(plan.planner.step().error, ZeroDivisionError)
    assert plan.run().keys() == {"b"}


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (
            pod("p", spec={"workloadRef": {"name": "w"}}),
            "spec.workloadRef is not supported",
        ),
        (pod("p", spec={"volumes": [{"name": "v", "iscsi": {}}]}), r"spec.volumes\[0\].iscsi"),
        (
            pod("p", annotations={"vgpu.io/model": "T4"}),
            "did you mean the annotation vgpu.io/models",
        ),
        (pod("p", labels={"vgpu.io/models": "T4"}), "did you mean the annotation vgpu.io/models"),
        (pod("p", mem=1), "did you mean the resource vgpu.io/memory"),
        (pod("p", annotations={"vgpu.io/placement": "binpack"}), "write pack or spread"),
    ],
)
def test_what_is_not_understood_is_named(plan, manifest, words):
    with pytest.raises(InvalidError, match=words):
        plan.submit(manifest)


def test_storage_changes_do_not_wake_pods_without_claims(plan):
    plan.add_node("n", 1000)
    plan.submit(*(pod(f"big-{number}", memory=2000 + number) for number in range(5)))
    plan.submit(pod("fits", memory=1))
    for _ in range(6):
        plan.planner.set_storage(Claim, "default/gone", None)
        plan.planner.step()
    assert "fits" in plan.view.allocations


def test_labels_that_no_rule_reads_cost_no_searches(plan, searches):
    plan.add_node("n", 1000)
    plan.place(pod("other", memory=1, spec=apart("job-name", "elsewhere")))
    plan.submit(*(pod(f"p{n}", memory=900, labels={"job-name": f"job-{n}"}) for n in range(300)))
    plan.run()
    searches.clear()
    plan.remove("p0")
    assert plan.run().keys() == {"p1"}
    assert len(searches) < 6


@pytest.mark.parametrize("rule_comes_first", [True, False])
def test_a_pod_that_a_rule_singles_out_does_not_hold_up_its_like(plan, rule_comes_first):
    hostile = pod("hostile", memory=1, spec=apart("job-name", "job-0"))
    plan.add_node("n", 1000)
    plan.place(pod("holder", memory=900))
    if rule_comes_first:
        plan.place(hostile)
    plan.submit(*(pod(f"p{n}", memory=900, labels={"job-name": f"job-{n}"}) for n in range(3)))
    plan.run()
    if not rule_comes_first:
        plan.place(hostile)
    plan.remove("holder")
    assert plan.run().keys() == {"p1"}


def test_a_request_keeps_to_the_nodes_that_it_is_confined_to(plan):
    for rack in "ab":
        plan.add_node(rack, 1000, 1000, labels={"rack": rack})
    pods = [parse_pods.waiting(as_pod(pod(name, gpu=1))) for name in "xyz"]

    def nodes_for(count):
        request = Request(pods[:count], Requester(queue="q"), selectors.equal_to({"rack": "b"}))
        placements = placer.Placer(plan.planner._cache.ledger, request).place()
        return [allocation.node for _, allocation in placements or ()]

    assert (nodes_for(2), nodes_for(3)) == (["b", "b"], [])


def test_a_bind_tells_only_the_next_pod_and_the_newcomers_why_they_wait(plan):
    plan.add_node("n", 1000)
    plan.submit(*(pod(f"p{number}", gpu=1) for number in range(50)))
    plan.run()
    plan.remove("p0")
    assert isinstance(plan.step(), Bind)
    plan.submit(pod("newcomer", gpu=1))
    told = [each for each in iter(plan.step, None) if isinstance(each, Unschedulable)]
    assert [each.name for decision in told for each in decision.pods] == ["p2", "newcomer"]
