"""A gang's succeeded pods still count once Kubernetes has deleted them."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.sharing.builders import member
from tests.sharing.test_owners import after, owned, owner
from tests.support.planning import as_pod
from vgpu_operator.core.model.allocations import Owner
from vgpu_operator.status import gang_progress


def pods(names, job=None):
    made = [member(name, gang="g", size=3, gpu=1) for name in names]
    return [owned(each, job) for each in made] if job else made


def collect(plan, *names):
    for name in names:
        done = as_pod(plan.manifests[name])
        plan.remove(name)
        plan.handlers.succeeded_pod(done)
        plan.handlers.succeeded_pod_gone(name)
    plan.run()


def record(plan):
    jobs = []
    outbox = SimpleNamespace(
        put=lambda lane, key, job: jobs.append(job), permit=lambda: asyncio.sleep(0), kube=plan.api
    )
    gang_progress.report(plan.view, outbox)
    for job in jobs:
        asyncio.run(job())
    return len(jobs)


@pytest.fixture
def plan(plan):
    plan.add_node("n", 1000, 1000, 1000)
    return plan


@pytest.mark.parametrize("failover", [False, True])
def test_a_replacement_does_not_wait_for_pods_that_succeeded_and_were_deleted(plan, failover):
    plan.submit(*pods("abc"))
    plan.run()
    collect(plan, "a")
    assert (record(plan), record(plan)) == (1, 0)
    if failover:
        plan = plan.successor()
    plan.remove("b")
    plan.run()
    assert plan.place(*pods("d"))


@pytest.mark.parametrize("failover", [False, True])
def test_the_last_pod_of_a_job_is_replaced_after_a_long_backoff(plan, failover):
    plan.add_owner(job := owner("Job", "job"))
    plan.submit(*pods("abc", job))
    plan.run()
    collect(plan, "a", "b")
    plan.remove("c")
    after(plan, 600)
    if failover:
        job["status"] = {"succeeded": 2}
        plan = plan.successor()
    assert plan.place(*pods("d", job))


@pytest.mark.parametrize(
    ("first", "second"), [(None, None), (owner("Job", "1"), owner("Job", "2"))]
)
def test_the_next_run_under_the_same_name_starts_together(plan, first, second):
    plan.submit(*pods("abc", first))
    plan.run()
    collect(plan, "a", "b")
    plan.remove("c")
    plan.run()
    plan.submit(*pods("de", second))
    assert not plan.run()


def test_a_pod_that_is_made_again_under_its_name_counts_once(plan):
    plan.submit(*pods("abc"))
    plan.run()
    collect(plan, "a")
    plan.remove("b")
    assert not plan.place(*pods("a"))


def test_a_pod_that_exits_with_zero_when_it_is_evicted_has_achieved_nothing(plan):
    plan.submit(*pods("abc", job := owner("Job", "job")))
    plan.run()
    for name in "abc":
        plan.terminate(name)
    collect(plan, *"abc")
    plan.submit(*pods("de", job))
    assert not plan.run()


def test_nothing_is_kept_of_a_gang_that_has_ended(plan):
    plan.submit(*pods("abc", owner("Job", "job")))
    plan.run()
    collect(plan, *"abc")
    assert {each.owner for each in plan.view.allocations.values()} == {Owner.COLLECTED_POD}
    after(plan, 901)
    after(plan, 901)
    assert not plan.view.allocations
