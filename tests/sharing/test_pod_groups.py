"""What PodGroups ask for: roles, minResources, and the fields of Kubernetes' own."""

import collections
import random
from types import SimpleNamespace

import pytest

from tests.sharing.builders import member
from tests.support import builders
from vgpu_api.k8s.objects import Metadata
from vgpu_api.k8s.policies import ForeignObject
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.parsing.conventions import KAI, KUBERNETES, VOLCANO
from vgpu_operator.status.pod_group_status import PodGroupStatus


def task(name, group="g", role="", convention=VOLCANO, **limits):
    keys = {convention.gang[0]: group, convention.role[0]: role}
    return builders.pod(name, annotations=keys, **limits)


def native(name, **limits):
    return builders.pod(name, spec={"schedulingGroup": {"podGroupName": "g"}}, **limits)


TWO_OF_EACH = [
    (VOLCANO, {"minMember": 5, "minTaskMember": {"a": 2, "b": 2}}),
    (KAI, {"minMember": 5, "subGroups": [{"name": n, "minMember": 2} for n in "ab"]}),
]


@pytest.mark.parametrize(("convention", "spec"), TWO_OF_EACH)
def test_a_core_has_the_minimum_of_each_role_and_keeps_it_through_evictions(plan, convention, spec):
    plan.add_node("n", *[1000] * 6)
    plan.set_groups(convention.group, g=spec)
    plan.submit(*(task(f"a{n}", role="a", convention=convention, gpu=1) for n in range(5)))
    assert not plan.run()
    assert "2 pods of role b" in plan.diagnoses["a0"].message
    plan.submit(*(task(f"b{n}", role="b", convention=convention, gpu=1) for n in range(2)))
    assert plan.run().keys() == {"a0", "a1", "a2", "a3", "b0", "b1"}
    plan.submit(member("urgent", priority=10, gpu=1))
    plan.settle()
    assert plan.evicted == ["a3"]


def test_as_in_volcano_task_minimums_above_the_gangs_do_not_count(plan):
    plan.add_node("n", 1000)
    plan.set_groups(VOLCANO.group, g={"minMember": 1, "minTaskMember": {"a": 2, "b": 2}})
    assert plan.place(task("a0", role="a", gpu=1))


@pytest.mark.parametrize("seed", range(40))
def test_a_gang_with_roles_never_runs_without_one_of_its_minimums(plan, seed):
    dice, roles = random.Random(seed), {}
    plan.add_node("n", *[1000] * dice.randint(4, 8))
    for gang in "xyz":
        roles[gang] = {role: dice.randint(0, 2) for role in "abc"}
    sizes = {gang: max(1, sum(each.values())) + dice.randint(0, 1) for gang, each in roles.items()}
    plan.set_groups(
        VOLCANO.group, **{g: {"minMember": sizes[g], "minTaskMember": roles[g]} for g in roles}
    )
    for number in range(30):
        gang, role = dice.choice("xyz"), dice.choice("abc")
        spec = {"priority": "xyz".index(gang)}
        plan.submit(task(f"{gang}{role}{number}", gang, role, gpu=1, spec=spec))
        plan.settle()
        if dice.random() < 0.1:
            plan = plan.successor()
        bound = [name for name, pod in plan.manifests.items() if "nodeName" in pod["spec"]]
        for running in {name[0] for name in bound}:
            has = collections.Counter(name[1] for name in bound if name[0] == running)
            assert has.total() >= sizes[running]
            assert has >= collections.Counter(roles[running])


@pytest.mark.parametrize(
    ("gpus", "limit", "needs", "code"),
    [
        (8, 2, {"nvidia.com/gpu": "2"}, Code.OVER_LIMIT),
        (8, 3, {"requests.vgpu.io/gpu": "2", "vgpu.io/gpu": "2"}, Code.OVER_LIMIT),
        (8, 3, {"nvidia.com/gpu": "2", "nvidia.com/gpumem": "2k"}, Code.OVER_LIMIT),
        (3, 8, {"volcano.sh/vgpu-number": 2}, Code.MIN_RESOURCES),
        (8, 8, {"cpu": "5"}, Code.MIN_RESOURCES),
    ],
)
def test_a_second_driver_waits_where_it_would_leave_no_room_for_executors(
    plan, gpus, limit, needs, code
):
    plan.add_node("n", *[1000] * gpus, allocatable={"cpu": "8"})
    plan.add_queue("q", limit=limit)
    spec = {"minMember": 1, "queue": "q", "minResources": needs}
    plan.set_groups(VOLCANO.group, a=spec, b=spec)
    plan.submit(*(task(f"{name}-driver", name, gpu=1, cpu=1) for name in "ab"))
    assert plan.run().keys() == {"a-driver"}
    assert plan.diagnoses["b-driver"].code is code
    plan = plan.successor()
    assert not plan.run()
    assert plan.place(task("a-executor", "a", gpu=1, cpu=1))
    plan.remove("a-executor")
    assert not plan.run()
    plan.remove("a-driver")
    assert plan.run().keys() == {"b-driver"}


def test_min_resources_do_not_keep_a_gang_from_its_guarantee(plan):
    plan.add_node("n", 1000, 1000)
    plan.add_queue("q", guaranteed=2)
    plan.submit(member("x", gpu=1), member("y", gpu=1))
    plan.run()
    spec = {"minMember": 1, "queue": "q", "minResources": {"nvidia.com/gpu": 2}}
    plan.set_groups(VOLCANO.group, g=spec)
    plan.submit(task("driver", gpu=1))
    assert plan.settle().keys() == {"driver"}


@pytest.mark.parametrize(
    ("convention", "spec", "named"),
    [
        (VOLCANO, {"networkTopology": {"highestTierAllowed": 1}}, "spec.networkTopology"),
        (VOLCANO, {"subGroupPolicy": [{"subGroupSize": 2}]}, "spec.subGroupPolicy"),
        (VOLCANO, {"minMember": "two"}, "minMember"),
        (VOLCANO, {"minResources": {"cpu": "lots"}}, "lots"),
        (
            KAI,
            {"subGroups": [{"name": "a", "topologyConstraint": {"requiredTopologyLevel": "rack"}}]},
            "spec.subGroups[].topologyConstraint",
        ),
        (KAI, {"minSubGroup": 1, "subGroups": [{"name": "a"}, {"name": "b"}]}, "spec.minSubGroup"),
    ],
)
def test_a_constraint_that_cannot_be_met_keeps_the_pods_waiting_and_is_named(
    plan, convention, spec, named
):
    plan.add_node("n", 1000)
    plan.set_groups(convention.group, g=spec)
    assert not plan.place(task("p", convention=convention, gpu=1))
    assert named in plan.diagnoses["p"].message


@pytest.mark.parametrize("group_first", [True, False])
def test_the_pods_of_a_basic_podgroup_are_placed_and_evicted_one_by_one(plan, group_first):
    plan.add_node("n", 1000, 1000)
    if group_first:
        plan.set_groups(KUBERNETES.group, g={"schedulingPolicy": {"basic": {}}})
    plan.submit(*(native(name, gpu=1) for name in "abc"))
    if not group_first:
        assert not plan.run()
        assert plan.diagnoses["a"].code is Code.GROUP_MISSING
        plan.set_groups(KUBERNETES.group, g={"schedulingPolicy": {"basic": {}}})
    assert plan.run().keys() == {"a", "b"}
    assert not plan.view.gangs


@pytest.mark.parametrize(
    ("mode", "victims"),
    [("Pod", "c"), ({"single": {}}, "c"), ("PodGroup", "abc"), ({"all": {}}, "abc")],
)
def test_kubernetes_own_gang_starts_together_and_keeps_its_disruption_mode(plan, mode, victims):
    plan.add_node("n", 1000, 1000, 1000)
    spec = {"schedulingPolicy": {"gang": {"minCount": 2}}, "disruptionMode": mode, "priority": 5}
    plan.set_groups(KUBERNETES.group, g=spec)
    assert not plan.place(native("a", gpu=1))
    plan.submit(native("b", gpu=1), native("c", gpu=1))
    assert len(plan.run()) == 3
    assert not plan.place(member("equal", priority=5, gpu=1))
    plan.submit(member("urgent", priority=6, gpu=1))
    plan.run()
    assert sorted(plan.evicted) == list(victims)


def test_an_unknown_constraint_of_kubernetes_own_podgroup_is_refused_by_name(plan):
    plan.add_node("n", 1000)
    constraints = {"antiTopology": [{"key": "rack"}]}
    spec = {"schedulingPolicy": {"basic": {}}, "schedulingConstraints": constraints}
    plan.set_groups(KUBERNETES.group, g=spec)
    assert not plan.place(native("a", gpu=1))
    assert "spec.schedulingConstraints" in plan.diagnoses["a"].message


@pytest.mark.parametrize(
    ("version", "kind"),
    [("v1alpha2", "PodGroupScheduled"), ("v1beta1", "PodGroupInitiallyScheduled")],
)
def test_kubernetes_own_podgroup_is_told_once_that_it_waits_and_once_that_it_runs(
    plan, version, kind
):
    plan.add_node("n", 1000, 1000)
    plan.set_groups(KUBERNETES.group, g={"schedulingPolicy": {"gang": {"minCount": 2}}})
    source, written = ForeignObject(Metadata("g", "default"), status={}), []

    def patch_status(path, status):
        source.status.update(status)
        written.extend((path, each["type"], each["status"]) for each in status["conditions"])

    base = f"/apis/scheduling.k8s.io/{version}"
    served = SimpleNamespace(
        kind=KUBERNETES.group, items={"g": source}, base=base, neighbours={"podgroups/status"}
    )
    status = PodGroupStatus(plan.view, [served], (), SimpleNamespace(patch_status=patch_status))
    for name in "ab":
        plan.place(native(name, gpu=1))
        status.report()
        status.report()
    plan.remove("a")
    status.report()
    path = f"{base}/namespaces/default/podgroups/g/status"
    assert written == [(path, kind, "False"), (path, kind, "True")]
