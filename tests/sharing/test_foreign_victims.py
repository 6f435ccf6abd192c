"""Other schedulers' pods are preempted where kube-scheduler would preempt them."""

import copy

import pytest

from tests.sharing.builders import apart, gang_of, member
from tests.support import builders
from vgpu_api.k8s.selectors import Requirement
from vgpu_operator.core.model.policies import Pdb
from vgpu_operator.core.model.reasons import Eviction


def foreign(name, *, priority=0, spec=None, **fields):
    spec = {"schedulerName": "default-scheduler", "priority": priority, **(spec or {})}
    return builders.pod(name, labels={"app": name}, spec=spec, **fields)


def with_port(manifest):
    manifest["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
    return manifest


@pytest.fixture(params=[0, 12], ids=["exact search", "greedy search"])
def node(request, plan):
    """It has an idle GPU, and some harmless pods of the lowest priority."""
    plan.add_node("n", 1000, allocatable={"cpu": "8", "memory": "8Gi", "pods": "20"})
    plan.add_node("full", 1000, allocatable={"cpu": "1"})
    plan.add_running(foreign("elsewhere", cpu=1), "full")
    plan.place(
        member("ours", gpu=1, priority=9, spec={"nodeSelector": {"kubernetes.io/hostname": "full"}})
    )
    for number in range(request.param):
        plan.add_running(foreign(f"small{number}", cpu="1m", ram="1Mi", priority=4), "n")
    return plan


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        pytest.param(foreign("x", cpu=7), member("p", gpu=1, cpu=2, priority=5), id="CPU"),
        pytest.param(foreign("x", ram="7Gi"), member("p", gpu=1, ram="2Gi", priority=5), id="RAM"),
        pytest.param(with_port(foreign("x")), with_port(member("p", gpu=1, priority=5)), id="port"),
        pytest.param(
            foreign("x", spec=apart("app", "p")), member("p", gpu=1, priority=5), id="its rule"
        ),
        pytest.param(
            foreign("x"), member("p", gpu=1, priority=5, spec=apart("app", "x")), id="our rule"
        ),
    ],
)
def test_the_one_lower_pod_that_is_in_the_way_is_evicted(node, theirs, ours):
    node.add_running(copy.deepcopy(theirs), "n")
    node.submit(copy.deepcopy(ours))
    assert (node.settle().keys(), node.evicted) == ({"p"}, ["x"])


def test_the_lowest_priority_goes_first(node):
    for priority in 3, 1, 2:
        node.add_running(foreign(f"x{priority}", cpu=2, priority=priority), "n")
    node.submit(member("p", gpu=1, cpu=3, priority=5))
    assert (node.settle().keys(), node.evicted) == ({"p"}, ["x1"])


def test_a_gang_makes_room_for_all_of_its_pods(node):
    for name in "xy":
        node.add_running(foreign(name, cpu=3), "n")
    node.submit(*gang_of("g", 3, memory=100, cpu=2, priority=5))
    assert (len(node.settle()), sorted(node.evicted)) == (3, ["x", "y"])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        pytest.param({"priority": 5}, {}, id="it has the same priority"),
        pytest.param({"annotations": {"kubernetes.io/config.mirror": "1"}}, {}, id="it is static"),
        pytest.param({}, {"spec": {"preemptionPolicy": "Never"}}, id="we may not evict"),
        pytest.param({}, {"gpu": 2}, id="the GPUs are lacking too"),
        pytest.param({}, {"queue": "spent"}, id="our queue is at its limit"),
    ],
)
def test_nobody_is_evicted_where(node, theirs, ours):
    node.add_queue("spent", limit=0)
    node.add_running(foreign("x", cpu=7, **theirs), "n")
    node.submit(member("p", cpu=2, priority=5, **{"gpu": 1} | ours))
    assert (node.settle(), node.evicted) == ({}, [])


def test_its_disruption_budget_holds(node):
    pdb = Pdb("default/x", "default", (Requirement("app", "In", ("x",)),), 0)
    node.planner.set_pdbs({pdb.key: pdb})
    node.add_running(foreign("x", cpu=7), "n")
    node.place(member("p", gpu=1, cpu=2, priority=5))
    assert node.diagnoses["p"].eviction is Eviction.BLOCKED_BY_PDB


def test_the_launcher_of_a_gang_of_ours_is_no_victim(node):
    launcher, worker = gang_of("g", 2, cpu=3, priority=9)
    launcher["spec"] |= {"schedulerName": "default-scheduler", "priority": 0}
    node.add_running(launcher, "n")
    node.place(worker)
    assert not node.place(member("p", gpu=1, cpu=4, priority=5))
    assert node.evicted == []


def test_it_is_evicted_once_a_gpu_comes_free_beside_it(node):
    node.place(member("busy", gpu=1, priority=9))
    node.add_running(foreign("x", cpu=7), "n")
    node.place(member("p", gpu=1, cpu=2, priority=5))
    assert node.evicted == []
    node.remove("busy")
    assert (node.settle().keys(), node.evicted) == ({"p"}, ["x"])


def test_a_new_leader_resumes_its_eviction(node):
    node.add_running(foreign("x", cpu=7), "n")
    node.hang("evict")
    node.place(member("p", gpu=1, cpu=2, priority=5))
    successor = node.successor()
    assert len(successor.view.nominations) == 1
    assert (successor.settle().keys(), successor.evicted) == ({"p"}, ["x"])
