"""Large lists are placed up to a limit and refused past it, and costly failures take turns."""

import itertools
import math

import pytest

from tests.sharing.builders import gang_of
from tests.support import awkward
from tests.support.builders import pod
from tests.support.planning import Plan
from vgpu_api.errors import InvalidError
from vgpu_operator.core.model.gangs import MAX_GANG, Group

each_list = pytest.mark.parametrize("build", awkward.MOST, ids=lambda build: build.__name__)


@each_list
def test_a_list_at_its_limit_gets_a_decision_and_a_longer_one_is_refused(plan, build):
    plan.add_node("n", *[81_400] * 8)
    most = awkward.MOST[build]
    placed = plan.place(build("largest", most))
    assert placed or plan.diagnoses["largest"].code in ("NeverFits", "VolumeNotReady")
    with pytest.raises(InvalidError, match=rf"{most} (at most|do)|at most {most}"):
        plan.submit(build("longer", most + 1))


@each_list
def test_another_schedulers_pod_past_the_limit_keeps_nobody_out(plan, build):
    plan.add_node("n", 81_400)
    plan.add_node("other")
    plan.add_running(build("theirs", 3000), "other")
    assert plan.place(pod("ours", memory=1000)).node == "n"


def test_a_group_over_the_size_of_a_gang_is_refused(plan):
    plan.planner.set_groups({"podgroups.scheduling.x-k8s.io default/g": Group(size=MAX_GANG + 1)})
    plan.place(pod("p", gpu=1, labels={"scheduling.x-k8s.io/pod-group": "g"}))
    assert plan.diagnoses["p"].text.endswith(f"lower that to {MAX_GANG} at most. [Invalid]")


def test_a_namespace_whose_failures_are_costly_backs_off_and_loses_nothing():
    plan = Plan(cpu_time=itertools.count().__next__)  # Each look at the clock takes a second.
    plan.add_node("n", 1000, 1000)
    plan.submit(*(pod(f"big-{n}", memory=2000 + n) for n in range(20)), pod("last", memory=500))
    plan.submit(*gang_of("gang", 2, memory=100))
    neighbour = pod("neighbour", memory=500)
    neighbour["metadata"]["namespace"] = "other"
    plan.submit(neighbour)

    assert plan.run().keys() == {"gang0", "gang1", "neighbour"}
    placed = {}
    while plan.planner.due < math.inf:
        plan.now = plan.planner.due
        placed |= plan.run()
    assert placed.keys() == {"last"}
    assert [wait.code for wait in plan.diagnoses.values()] == ["NeverFits"] * 20
    assert plan.now >= 5 * 20


def test_a_victims_grace_period_holds_a_request_for_an_hour_at_most(plan):
    plan.add_node("n", 1000)
    plan.place(pod("slow", gpu=1, spec={"terminationGracePeriodSeconds": 10**12}))
    plan.place(pod("urgent", gpu=1, spec={"priority": 9}))
    assert plan.evicted == ["slow"]
    assert plan.planner.due == 3600 + 120
