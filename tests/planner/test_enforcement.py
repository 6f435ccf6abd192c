"""Which nodes hold a pod to its slices firmly enough."""

import pytest

from tests.support.builders import container, gpus, pod, vgpunode
from vgpu_api.errors import InvalidError

MISSING = {"type": "NotEnforcing", "status": "True", "message": "the library is missing"}
AWAITING = {"enforcement": "watchdog", "conditions": [MISSING]}
NODES = {
    "awaiting": AWAITING,
    "watchdog": {"enforcement": "watchdog", "conditions": [{"type": "RuntimeLeak"}]},
    "preload": {"enforcement": "preload", "conditions": [MISSING]},  # It lacks driver limits.
    "unknown": {"enforcement": "preload", "conditions": [MISSING | {"reason": "UnknownLibrary"}]},
    "driver": {"enforcement": "driver"},
}
HARD, NO_LIBRARY = {"vgpu.io/isolation": "hard"}, {"vgpu.io/preload": "False"}
WILLING = {"watchdog", "unknown", "preload", "driver"}


@pytest.mark.parametrize(
    ("manifest", "nodes"),
    [
        pytest.param(pod("p"), set(NODES), id="no GPU"),
        pytest.param(pod("p", annotations=HARD), set(NODES), id="no GPU, hard"),
        pytest.param(pod("p", gpu=2), set(NODES), id="whole GPUs"),
        pytest.param(pod("p", memory=100), WILLING, id="a part"),
        pytest.param(
            pod("p", container(gpu=1), init=[container("init", cores=10)]),
            WILLING,
            id="a part in an init container",
        ),
        pytest.param(pod("p", memory=100, annotations=NO_LIBRARY), set(NODES), id="no library"),
        pytest.param(
            pod("p", memory=100, annotations={"vgpu.io/preload": "true"}), WILLING, id="the library"
        ),
        pytest.param(pod("p", memory=100, annotations=HARD), {"preload", "driver"}, id="hard"),
        pytest.param(
            pod("p", container(memory=100), container("b", memory=100), annotations=HARD),
            {"preload", "driver"},
            id="hard, on one GPU for each container",
        ),
        pytest.param(pod("p", gpu=2, annotations=HARD), {"preload", "driver"}, id="hard, whole"),
        pytest.param(pod("p", gpu=2, memory=100, annotations=HARD), {"driver"}, id="hard, several"),
        pytest.param(
            pod("p", memory=100, annotations=HARD | NO_LIBRARY), {"driver"}, id="hard, no library"
        ),
    ],
)
def test_a_pod_goes_only_where_its_cap_holds(plan, manifest, nodes):
    for name, status in NODES.items():
        plan.add_node(name, 1000, 1000, status=status)
    assert plan.feasible(manifest) == nodes


@pytest.mark.parametrize("annotations", [{}, HARD])
def test_a_pod_waits_with_the_agents_words_until_the_node_can_cap(plan, annotations):
    plan.add_node("n", 1000, status=AWAITING)
    assert not plan.place(pod("p", memory=100, annotations=annotations))
    assert plan.diagnoses["p"].code == "NoCapacity"
    assert "only whole GPUs (n: the library is missing)" in plan.diagnoses["p"].message
    plan.set_vgpunode(vgpunode("n", gpus("n", 1000), enforcement="preload"))
    assert plan.run().keys() == {"p"}


def test_hard_isolation_on_several_gpus_names_driver_limits(plan):
    plan.add_node("n", 1000, 1000, status=NODES["preload"])
    plan.place(pod("p", gpu=2, memory=100, annotations=HARD))
    assert plan.diagnoses["p"].code == "NeverFits"
    assert "driver limits, which hard isolation needs for part of" in plan.diagnoses["p"].message


def test_room_on_a_node_that_cannot_cap_does_not_count_as_fragments(plan):
    plan.add_node("awaiting", 1000, status=AWAITING)
    plan.add_node("full", 1000)
    plan.place(pod("first", memory=900))
    plan.place(pod("p", memory=500))
    assert plan.diagnoses["p"].code == "NoCapacity"


def test_nobody_is_evicted_from_a_node_that_cannot_cap(plan):
    plan.add_node("n", 1000, status=AWAITING)
    plan.place(pod("low", gpu=1))
    plan.place(pod("urgent", memory=100, spec={"priority": 9}))
    assert plan.evicted == []
    plan.set_vgpunode(vgpunode("n", gpus("n", 1000), enforcement="preload"))
    assert plan.settle().keys() == {"urgent"}


def test_the_victim_is_on_a_node_that_can_cap_though_cheaper_ones_are_not(plan):
    for number in range(20):
        plan.add_node(f"awaiting-{number}", 1000, status=AWAITING)
        plan.place(pod(f"low-{number}", gpu=1))
    plan.add_node("n", 1000)
    plan.place(pod("victim", gpu=1, spec={"priority": 1}))
    plan.place(pod("urgent", memory=100, spec={"priority": 9}))
    assert plan.evicted == ["victim"]


def test_room_that_is_held_is_given_up_when_its_node_stops_capping(plan):
    plan.add_node("n", 1000, status=NODES["preload"])
    plan.place(pod("low", gpu=1))
    plan.place(pod("urgent", memory=100, spec={"priority": 9}))
    plan.set_vgpunode(vgpunode("n", gpus("n", 1000), **AWAITING))
    assert plan.settle() == {}
    assert "unable to cap" in plan.diagnoses["urgent"].message


def test_a_pod_without_the_library_prefers_driver_limits(plan):
    plan.add_node("a", 1000, status=NODES["preload"])
    plan.place(pod("first", memory=100))
    plan.add_node("b", 1000, status=NODES["driver"])
    assert plan.place(pod("with", memory=100)).node == "a"
    assert plan.place(pod("without", memory=100, annotations=NO_LIBRARY)).node == "b"


def test_another_word_than_true_or_false_is_refused(plan):
    with pytest.raises(InvalidError, match="preload is 'off'; write true or false"):
        plan.submit(pod("p", memory=100, annotations={"vgpu.io/preload": "off"}))
