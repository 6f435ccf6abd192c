"""Among the places that fit."""

import pytest

from tests.support import builders
from tests.support.builders import pod

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
HOSTNAME = "kubernetes.io/hostname"
DB = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": HOSTNAME}


def leaning(kind, term):
    return {"affinity": {kind: {PREFERRED: [{"weight": 1, "podAffinityTerm": term}]}}}


@pytest.fixture
def two_nodes(plan):
    """Packing alone would choose `full`."""
    [gpu] = plan.add_node("full", 10_000)
    plan.add_node("empty", 10_000, labels={"disk": "ssd"})
    db = pod("db", memory=5000, labels={"app": "db"})
    plan.add_running(db, "full", {"main": [{"gpu": gpu, "memoryMiB": 5000}]})
    return plan


SSD = {"matchExpressions": [{"key": "disk", "operator": "Exists"}]}
SPREAD = DB | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}


@pytest.mark.parametrize(
    ("spec", "node"),
    [
        ({}, "full"),
        ({"affinity": {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": SSD}]}}}, "empty"),
        (leaning("podAntiAffinity", DB), "empty"),
        ({"topologySpreadConstraints": [SPREAD]}, "empty"),
    ],
)
def test_preferred_terms_outweigh_packing(two_nodes, spec, node):
    assert two_nodes.place(pod("p", memory=1000, spec=spec)).node == node


def test_a_running_pod_draws_those_that_it_prefers(two_nodes):
    web = {"labelSelector": {"matchLabels": {"app": "web"}}, "topologyKey": HOSTNAME}
    two_nodes.add_running(pod("cache", spec=leaning("podAffinity", web)), "empty")
    assert two_nodes.place(pod("p", memory=1000, labels={"app": "web"})).node == "empty"


def test_a_soft_taint_is_a_last_resort(plan):
    plan.add_node("a", 1000, spec={"taints": [{"key": "spot", "effect": "PreferNoSchedule"}]})
    plan.add_node("b", 1000)
    assert [plan.place(pod(name, gpu=1)).node for name in ("first", "second")] == ["b", "a"]


def test_fractional_pods_prefer_a_hard_cap_and_may_require_it(plan):
    plan.add_node("a-watchdog", 1000)
    plan.add_node("b-preload", 9000, status={"enforcement": "preload"})
    plan.add_node("c-driver", 9000, status={"enforcement": "driver"})
    hard = pod("hard", memory=1000, annotations={"vgpu.io/isolation": "hard"})
    assert plan.feasible(hard) == {"b-preload", "c-driver"}
    assert plan.place(pod("part", memory=1000)).node == "b-preload"
    assert plan.place(pod("whole", gpu=1)).node == "a-watchdog"


def test_hot_gpus_are_avoided_but_never_ruled_out(plan):
    hot, warm = plan.add_node("n", 10_000, 20_000)
    plan.planner.set_load("n", {hot: 90, warm: 70})
    assert plan.place(pod("a", memory=1000, cores=20)).loads.keys() == {warm}
    assert plan.view.node("n").measured[warm] == 90
    [cool] = plan.add_node("other", 80_000)
    assert plan.place(pod("b", memory=1000)).loads.keys() == {cool}
    assert plan.place(pod("c", gpu=2, memory=1000)).loads.keys() == {hot, warm}


def islands(node, size=4):
    """Pairs share a PCIe switch. Even and odd GPUs form two NVLink islands."""
    cards = builders.gpus(node, *[1000] * size)
    for index, card in enumerate(cards):
        card["topology"] = {
            "numaNode": index // 2,
            "nvlinks": [2 * (other != index and other % 2 == index % 2) for other in range(size)],
            "pcie": [10 if other // 2 == index // 2 else 50 for other in range(size)],
        }
    return cards


def indexes(plan, allocation):
    return [
        gpu.index for gpu in plan.view.node(allocation.node).gpus if gpu.uuid in allocation.loads
    ]


def test_several_gpus_are_the_best_connected_free_set(plan):
    plan.add_node("n", cards=islands("n"))
    assert indexes(plan, plan.place(pod("one", gpu=1))) == [0]
    assert indexes(plan, plan.place(pod("two", gpu=2))) == [1, 3]


def test_a_large_node_gets_a_connected_set_too(plan):
    plan.add_node("n", cards=islands("n", 16))
    assert indexes(plan, plan.place(pod("p", gpu=8))) == list(range(0, 16, 2))


def test_a_fuller_node_loses_to_one_with_linked_gpus(plan):
    for name in "a", "b":
        plan.add_node(name, cards=islands(name))
    held = [{"gpu": card["uuid"], "memoryMiB": 1000} for card in islands("a")[:2]]
    plan.add_running(pod("old", gpu=2), "a", {"main": held})
    assert plan.place(pod("p", gpu=2)).node == "b"


@pytest.mark.parametrize(("kind", "pair"), [("nvlink", [0, 2]), ("NUMA", [0, 1])])
def test_topology_can_be_a_requirement(plan, kind, pair):
    plan.add_node("n", cards=islands("n"))
    plan.add_node("unknown", 1000, 1000, 1000)
    annotations = {"vgpu.io/topology": kind}
    assert not plan.place(pod("three", gpu=3, annotations=annotations))
    assert "vgpu.io/topology" in plan.diagnoses["three"].message
    assert indexes(plan, plan.place(pod("two", gpu=2, annotations=annotations))) == pair
