"""A team stays in its queue."""

import pytest

from tests.sharing.builders import member
from tests.support import builders
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.parsing.conventions import VOLCANO


@pytest.fixture
def plan(plan):
    plan.add_node("n", 1000)
    plan.add_queue("org", namespaces=["default", "other"])
    plan.add_queue("team", parent="org")
    plan.add_queue("sibling", parent="org")
    plan.add_queue("shared", namespaces=["default"])
    plan.planner.set_namespace("default", {"vgpu.io/queue": "team"})
    return plan


@pytest.mark.parametrize(
    ("keys", "queue"),
    [
        ({"vgpu.io/queue": "shared"}, "shared"),
        ({"kueue.x-k8s.io/local-queue-name": "shared"}, "shared"),
        ({"kueue.x-k8s.io/queue-name": "only-kueues"}, "team"),
        ({"volcano.sh/queue-name": "default"}, "team"),
        ({"scheduling.k8s.io/group-name": "defaulted"}, "team"),
    ],
)
def test_a_labelled_namespace_uses_its_queue_or_one_that_lists_it(plan, keys, queue):
    plan.set_groups(VOLCANO.group, defaulted={"minMember": 1, "queue": "default"})
    assert plan.place(builders.pod("p", gpu=1, labels=keys)).queue == queue


@pytest.mark.parametrize(
    "keys",
    [
        {"vgpu.io/queue": "default"},
        {"vgpu.io/queue": "sibling"},
        {"kai.scheduler/queue": "default"},
        {"kueue.x-k8s.io/queue-name": "sibling"},
        {"scheduling.k8s.io/group-name": "elsewhere"},
    ],
)
def test_no_key_takes_a_pod_out_of_its_namespaces_queue(plan, keys):
    plan.set_groups(VOLCANO.group, elsewhere={"minMember": 1, "queue": "sibling"})
    assert not plan.place(builders.pod("p", gpu=1, labels=keys))
    assert plan.diagnoses["p"].code is Code.QUEUE_INVALID
    assert "has the label vgpu.io/queue=team" in plan.diagnoses["p"].message
    plan.planner.set_namespace("default", {})
    assert plan.run()


def test_a_namespace_whose_queue_has_children_may_use_them(plan):
    plan.planner.set_namespace("default", {"vgpu.io/queue": "org"})
    assert plan.place(member("p", queue="sibling", gpu=1))
