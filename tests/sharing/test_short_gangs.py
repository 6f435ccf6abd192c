"""Gangs that lose a member, and gang names that are used again. On virtual time."""

import pytest

from tests.sharing.builders import gang_of, member
from tests.support.planning import Plan, as_pod
from vgpu_api.k8s.selectors import Requirement
from vgpu_operator.core.model.gangs import Group
from vgpu_operator.core.model.policies import Pdb
from vgpu_operator.core.model.reasons import Code, Rule

GROUP = "scheduling.x-k8s.io/pod-group"


def after(plan, seconds):
    placed = plan.run()
    plan.now += seconds
    return placed | plan.settle()


def in_group(name, group, **fields):
    manifest = member(name, gpu=1, **fields)
    manifest["metadata"]["labels"][GROUP] = group
    return manifest


def set_sizes(plan, **sizes):
    groups = {f"podgroups.scheduling.x-k8s.io default/{g}": Group(size=n) for g, n in sizes.items()}
    plan.planner.set_groups(groups)


def drained(**fields_of_b):
    """Two gangs of three have each lost a pod with its node, and its replacement waits."""
    plan = Plan()
    set_sizes(plan, a=3, b=3)
    for queue in "ab":
        plan.add_queue(queue, guaranteed=3)
    for gang, fields in ("a", {}), ("b", fields_of_b):
        for number in range(3):
            plan.add_node(f"{gang}{number}", 1000)
        plan.submit(*(in_group(f"{gang}{n}", gang, queue=gang, **fields) for n in range(3)))
        plan.run()
    for gang, fields in ("a", {}), ("b", fields_of_b):
        plan.add_node(plan.view.allocations[f"{gang}0"].node, 1000, spec={"unschedulable": True})
        plan.remove(f"{gang}0")
        plan.submit(in_group(f"{gang}-again", gang, queue=gang, **fields))
    return plan


@pytest.mark.parametrize(
    ("fields_of_b", "repaired", "evicted"),
    [({}, "a-again", ["b1", "b2"]), ({"priority": 1}, "b-again", ["a1", "a2"])],
    ids=["the older one", "the one of higher priority"],
)
def test_one_of_two_short_gangs_runs_whole_again(fields_of_b, repaired, evicted):
    plan = drained(**fields_of_b)
    assert (after(plan, 59), plan.evicted) == ({}, [])
    assert (list(after(plan, 1)), sorted(plan.evicted)) == ([repaired], evicted)
    assert {victim.rule for victim in plan.holds[-1].victims} == {Rule.GANG_REPAIR}


def test_a_new_leader_repairs_gangs_that_it_never_saw_whole():
    successor = drained().successor()
    set_sizes(successor, a=3, b=3)
    assert list(after(successor, 60)) == ["a-again"]


def test_a_repair_keeps_to_disruption_budgets():
    plan = drained()
    pdb = Pdb("default/b", "default", (Requirement(GROUP, "In", ("b",)),), 1)
    plan.planner.set_pdbs({pdb.key: pdb})
    assert (after(plan, 600), plan.evicted) == ({}, [])


def test_a_short_gang_with_no_replacement_waiting_is_left_alone():
    plan = drained()
    plan.remove("b-again")
    assert (after(plan, 600), plan.evicted) == ({}, [])


@pytest.mark.parametrize("failover", [False, True])
def test_a_gang_that_is_short_only_because_its_size_rose_is_left_alone(failover):
    plan = drained()
    plan.remove("b-again")
    for name in "b1", "b2":
        plan.remove(name)
    set_sizes(plan, a=3, c=2)
    plan.remove("a-again")
    plan.submit(*(in_group(f"c{n}", "c", queue="b") for n in range(2)))
    assert after(plan, 60).keys() == {"c0", "c1"}
    plan = plan.successor() if failover else plan
    set_sizes(plan, a=3, c=3)
    plan.submit(in_group("c2", "c", queue="b"), in_group("a-again", "a", queue="a"))
    assert (after(plan, 600), plan.evicted) == ({}, [])


@pytest.fixture
def running(plan):
    """A gang of two fills the cluster, and another pod waits."""
    plan.add_node("n", 1000, 1000)
    plan.submit(*gang_of("g", 2, gpu=1))
    plan.run()
    plan.place(member("other", gpu=1))
    return plan


@pytest.mark.parametrize("graceful", [False, True])
def test_a_lost_members_room_is_kept_for_its_replacement(running, graceful):
    if graceful:
        running.terminate("g0")
        running.run()
        running.now += 29
    running.remove("g0")
    assert after(running, 44) == {}
    running.submit(member("g2", gang="g", size=2, gpu=1))
    assert running.run().keys() == {"g2"}
    assert running.view.fence_count == 0


def test_the_room_is_not_kept_for_long(running):
    running.remove("g0")
    running.run()
    assert running.diagnoses["other"].code is Code.FENCED
    assert "replacement of pod default/g0" in running.diagnoses["other"].message
    assert after(running, 45).keys() == {"other"}


@pytest.mark.parametrize("end", ["the gang is deleted", "the member succeeds"])
def test_no_room_is_kept_where_nobody_is_missed(running, end):
    done = as_pod(running.manifests["g0"])
    running.remove("g0")
    running.run()
    if end == "the member succeeds":
        running.handlers.succeeded_pod(done)
    else:
        running.remove("g1")
    assert running.run().keys() == {"other"}


def test_a_pod_that_could_evict_the_gang_may_take_the_kept_room(running):
    running.remove("g0")
    assert running.place(member("urgent", gpu=1, priority=1))


def test_a_new_leader_goes_on_keeping_the_room(running):
    running.remove("g0")
    running.run()
    successor = running.successor()
    successor.planner.begin_term([], {"n": running.view.fences_on("n")})
    assert successor.run() == {}


def test_a_gang_whose_member_the_kubelet_failed_never_started(plan):
    def admit(manifest):
        if manifest["metadata"]["name"] == "g1":
            del manifest["status"]["startTime"]

    plan.add_node("n", 1000, 1000)
    plan.api.on_bind = admit
    plan.submit(*gang_of("g", 2, gpu=1))
    plan.run()
    plan.remove("g1")
    after(plan, 60)
    assert plan.evicted == ["g0"]


@pytest.mark.parametrize("failover", [False, True])
def test_a_plan_that_ends_between_marking_and_evicting_leaves_a_short_gang_alone(plan, failover):
    plan.add_node("n", 1000, 1000, 1000)
    plan.submit(*gang_of("g", 3, gpu=1))
    plan.run()
    plan.remove("g0")
    plan.hang("evict")
    plan.place(member("p", gpu=3, priority=1))
    assert [write.pod for write in plan.api.writes if write.kind == "mark"] == ["g1", "g2"]
    plan.recover()
    plan.remove("p")
    if failover:
        plan = plan.successor()
    else:
        plan.planner.victims_spared(["g1", "g2"])
    after(plan, 600)
    assert plan.evicted == []


def finish(plan, name):
    done = as_pod(plan.manifests[name])
    plan.remove(name)
    plan.handlers.succeeded_pod(done)
    return done


def run_of(names, owner=None, size=2):
    pods = [member(name, gang="g", size=size, gpu=1) for name in names]
    for manifest in pods if owner else ():
        manifest["metadata"]["ownerReferences"] = [{"uid": owner, "controller": True}]
    return pods


@pytest.mark.parametrize("failover", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "succeeded"),
    [(None, None, "ab"), ("job-1", "job-2", "ab"), ("job-1", "job-2", "a"), (None, "job-2", "a")],
)
def test_a_gang_name_that_is_used_again_starts_together_again(
    plan, first, second, succeeded, failover
):
    plan.add_node("n", 1000, 1000)
    plan.submit(*run_of("ab", first))
    plan.run()
    done = [finish(plan, name) for name in succeeded]
    for name in list(plan.manifests):
        plan.remove(name)
    plan.run()
    if failover:
        plan = plan.successor()
    early, late = run_of("cd", second)
    for _ in range(2):  # A new listing reports them again.
        for each in done:
            plan.handlers.succeeded_pod(each)
        assert not plan.place(early)
    plan.submit(late)
    assert plan.run().keys() == {"c", "d"}


@pytest.mark.parametrize(
    ("finished", "retried"), [(None, None), ("job", "job"), ("launcher", "workers")]
)
def test_a_retry_still_counts_the_pods_of_its_own_run(plan, finished, retried):
    plan.add_node("n", 1000, 1000)
    plan.submit(*run_of("a", finished), *run_of("b", retried))
    plan.run()
    finish(plan, "a")
    plan.remove("b")
    plan.run()
    assert plan.place(*run_of("c", retried))
