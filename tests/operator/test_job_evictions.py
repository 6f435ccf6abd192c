"""What an eviction costs a Job, with the real Job controller."""

import asyncio
import contextlib
import itertools
from unittest import mock

import pytest
from aiohttp import web

from tests.support import builders
from tests.support import jobs as support
from tests.support.cluster import eventually
from tests.support.jobs import is_tracked, subject
from tests.support.proxy import hang_up
from vgpu_api.client import paths
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.client.kubeconfig import Target
from vgpu_operator.actions import evicting, job_tracking
from vgpu_operator.writing.writer import Writer

BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
INDEXED = {"completionMode": "Indexed", "completions": 1}
DISRUPTION = {"onPodConditions": [{"type": "DisruptionTarget"}]}


def policy(action, **match):
    return {"podFailurePolicy": {"rules": [{"action": action, **match}]}}


def on_codes(action, operator, *values):
    return policy(action, onExitCodes={"operator": operator, "values": values})


@pytest.fixture(scope="module")
async def job_controller(plane):
    async with support.controller(plane):
        yield


@pytest.fixture
async def jobs(cluster, job_controller):
    jobs = support.Jobs(cluster)
    yield jobs
    await jobs.clear()


@pytest.fixture
async def kube(proxy):
    """A connection whose requests the test can disturb."""
    async with Kube.connect(Target(str(proxy.kubeconfig))) as kube:
        yield kube


def at_eviction(proxy, act):
    """`act(request, forward)` answers each eviction but the dry runs."""

    async def interfere(request, forward):
        is_real = request.path.endswith("/eviction") and b'"All"' not in await request.read()
        return await (act(request, forward) if is_real else forward())

    proxy.interfere = interfere


@contextlib.asynccontextmanager
async def repair(cluster, is_victim=lambda uid: False):
    with mock.patch.object(job_tracking, "_EVICTION_S", 0.1):
        writer = Writer(cluster.kube, mock.AsyncMock())
        task = asyncio.create_task(job_tracking.FinalizerRepair(writer, is_victim).run())
        yield
        task.cancel()


async def test_a_job_of_any_kind_replaces_its_evicted_pod_and_counts_nothing(cluster, jobs):
    kinds = {
        "no-retries": {},
        "indexed": INDEXED,
        "per-index": INDEXED | {"backoffLimitPerIndex": 0},
        "replace-failed": {"podReplacementPolicy": "Failed"},
        "fail-on-42": on_codes("FailJob", "In", 42),
        "fail-on-143": on_codes("FailJob", "In", 143),
        "fail-unless-1": on_codes("FailJob", "NotIn", 1),
        "count-143": on_codes("Count", "In", 143),
        "fail-index": INDEXED | {"backoffLimitPerIndex": 0} | on_codes("FailIndex", "In", 143),
    }

    async def live(name):
        pod = await jobs.start(name, **kinds[name])
        assert await evicting.evict(cluster.kube, subject(pod))
        await jobs.finish(pod, 143)  # It stays there, so that the controller surely sees it.
        [successor] = await jobs.active(name)
        await jobs.finish(successor, 0)
        return name, await jobs.outcome(name)

    assert dict(await asyncio.gather(*map(live, kinds))) == dict.fromkeys(kinds, ("Complete", 0))


async def test_a_job_keeps_its_own_rule_and_pays_for_a_pod_that_is_to_blame(cluster, jobs):
    async def live(name, spec, **options):
        pod = await jobs.start(name, **spec)
        assert await evicting.evict(cluster.kube, subject(pod), **options)
        assert "vgpu.io/untracked" not in str(await cluster.pod(subject(pod).name))
        await jobs.finish(pod, 143)
        return await jobs.outcome(name)

    outcomes = await asyncio.gather(
        live("fail", policy("FailJob", **DISRUPTION)),
        live("count", policy("Count", **DISRUPTION)),
        live("culprit", {}, to_blame=True),
    )
    assert outcomes == [("Failed", 1)] * 3


async def test_a_job_that_replaces_only_failed_pods_waits_for_its_evicted_one(cluster, jobs):
    pod = await jobs.start("j", **on_codes("FailJob", "In", 42))
    await evicting.evict(cluster.kube, subject(pod))

    async def noticed():
        return (await jobs.status("j")).get("terminating")

    await eventually(noticed)
    assert len(await cluster.pods()) == 1


@pytest.mark.parametrize("exit_code", [0, 1], ids=["a success counts", "a failure does not"])
async def test_a_pod_that_ends_between_the_two_writes_is_not_evicted(
    cluster, jobs, proxy, kube, exit_code
):
    async def end_first(request, forward):
        await jobs.finish(pod, exit_code)
        return await forward()

    pod = await jobs.start("j")
    at_eviction(proxy, end_first)
    assert not await evicting.evict(kube, subject(pod))
    assert "deletionTimestamp" not in (await cluster.pod(subject(pod).name))["metadata"]
    if exit_code:
        await jobs.finish(*await jobs.active("j"), 0)
    assert await jobs.failures_before_success("j") == 0


async def test_a_budget_leaves_the_finalizer_however_late_it_comes(cluster, jobs, proxy, kube):
    async def budget_first(request, forward):
        assert not is_tracked(await cluster.pod(subject(pod).name))
        budget = {"metadata": {"name": "all"}, "spec": {"selector": {}, "minAvailable": 1}}
        await cluster.create(BUDGETS, budget)
        await cluster.kube.patch(f"{BUDGETS}/all/status", {"status": {"observedGeneration": 1}})
        return await forward()

    pod = await jobs.start("j")
    at_eviction(proxy, budget_first)
    versions = set()
    for _ in range(2):
        with pytest.raises(KubeError) as refusal:
            await evicting.evict(kube, subject(pod))
        assert refusal.value.failure is Failure.DISRUPTION_BUDGET
        pod = await cluster.pod(subject(pod).name)
        assert is_tracked(pod)
        versions.add(pod["metadata"]["resourceVersion"])
    assert len(versions) == 1


async def test_a_pod_stays_if_its_plan_ends_between_the_two_writes(cluster, jobs):
    pod = await jobs.start("j")
    with pytest.raises(KubeError) as refusal:
        await evicting.evict(cluster.kube, subject(pod), wanted=lambda: False)
    assert not refusal.value.may_have_landed
    pod = await cluster.pod(subject(pod).name)
    assert is_tracked(pod)
    assert "deletionTimestamp" not in pod["metadata"]


async def test_an_eviction_without_an_answer_cannot_land_once_the_finalizer_is_back(
    cluster, jobs, proxy, kube
):
    async def hold_up(request, forward):
        late.append(forward)
        return web.Response(status=504)

    async def lose_the_answer(request, forward):
        await forward()
        return hang_up(request)

    late, pod = [], await jobs.start("j")
    at_eviction(proxy, hold_up)
    with pytest.raises(KubeError):
        await evicting.evict(kube, subject(pod))
    assert (await late[0]()).status == 409
    assert is_tracked(await cluster.pod(subject(pod).name))

    at_eviction(proxy, lose_the_answer)
    with pytest.raises(KubeError):
        await evicting.evict(kube, subject(pod))
    assert await evicting.evict(cluster.kube, subject(pod))
    await jobs.finish(*await jobs.active("j"), 0)
    assert await jobs.failures_before_success("j") == 0


async def test_a_pod_cannot_escape_by_changing_all_the_time(cluster, jobs, proxy, kube):
    async def change_first(request, forward):
        patch = {"metadata": {"annotations": {"n": str(next(numbers))}}}
        await cluster.kube.patch(paths.pod("default", subject(pod).name), patch)
        return await forward()

    numbers, pod = itertools.count(), await jobs.start("j")
    proxy.interfere = change_first
    assert await evicting.evict(kube, subject(pod))
    assert not is_tracked(await cluster.pod(subject(pod).name))


async def test_a_pod_is_evicted_even_where_its_job_may_not_be_spared(
    cluster, jobs, proxy, kube, caplog
):
    async def forbid(request, forward):
        is_forbidden = request.method == "PATCH" or request.path.endswith("/jobs/unread")
        return web.Response(status=403) if is_forbidden else await forward()

    proxy.interfere = forbid
    for pod in await asyncio.gather(jobs.start("unread"), jobs.start("unwritten")):
        assert await evicting.evict(kube, subject(pod))
        assert f"{subject(pod).name} may count its eviction" in caplog.text


async def test_a_leader_that_loses_its_permit_writes_no_more_and_the_next_one_repairs(
    cluster, jobs, proxy, kube
):
    async def permit():
        if not is_tracked(await cluster.pod(subject(pod).name)):
            deposed.set()
            await asyncio.Event().wait()

    template = builders.pod("", spec={"nodeName": "n"})
    template["metadata"]["finalizers"] = ["example.com/theirs"]
    deposed, pod = asyncio.Event(), await jobs.start("j", template)
    eviction = asyncio.create_task(evicting.evict(kube, subject(pod), permit=permit))
    await deposed.wait()
    proxy.writes.clear()
    eviction.cancel()
    await asyncio.wait([eviction])
    assert not proxy.writes
    async with repair(cluster):
        pod = await cluster.pod_when(subject(pod).name, is_tracked)
    assert "example.com/theirs" in pod["metadata"]["finalizers"]
    await cluster.kube.patch(
        paths.pod("default", subject(pod).name), {"metadata": {"finalizers": [support.FINALIZER]}}
    )
    await jobs.finish(pod, 0)
    assert await jobs.failures_before_success("j") == 0


async def test_the_repair_passes_over_victims_failed_pods_and_copies(cluster, jobs):
    names = "a-victim", "b-failed", "c-succeeded"
    victim, failed, succeeded = pods = await asyncio.gather(*map(jobs.start, names))
    for pod in pods:
        await evicting.prepare(cluster.kube, subject(pod))
    await jobs.finish(failed, 1)
    await jobs.finish(succeeded, 0)
    labels = {"vgpu.io/untracked": subject(victim).uid}
    await cluster.submit(builders.pod("a-copy", labels=labels))
    victims = {subject(victim).uid}
    async with repair(cluster, victims.__contains__):
        assert await jobs.failures_before_success("c-succeeded") == 0
        for name in subject(victim).name, subject(failed).name, "a-copy":
            assert "finalizers" not in (await cluster.pod(name))["metadata"]
        victims.clear()
        await cluster.pod_when(subject(victim).name, is_tracked)


async def test_a_reclaimed_gang_costs_its_job_nothing_though_its_pods_crash_one_another(
    cluster, jobs, proxy
):
    """The operator is real here. The first eviction makes every other worker fail at once."""

    async def crash_the_others(request, forward):
        if not crashed:
            crashed.extend(
                each for each in workers if f"/{subject(each).name}/" not in request.path
            )
            for each in crashed:
                await jobs.finish(each, 1)
        return await forward()

    async def delay_one_worker(request, forward):
        """In a large gang, some pod's turn always comes after the first eviction."""
        if (
            f"/{subject(workers[-1]).name}/" in request.path
            and b"untracked" in await request.read()
        ):
            await asyncio.sleep(2)
        return await undelayed(request, forward)

    def is_confirmed(pod):
        return "vgpu.io/provisional" not in pod["metadata"]["annotations"]

    crashed = []
    await cluster.add_node("n", *[1000] * 8)
    queue = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUQueue", "metadata": {"name": "q"}}
    await cluster.create(paths.VGPUQUEUES, queue | {"spec": {"guaranteed": "2"}})
    gang = {"labels": {"vgpu.io/gang": "g"}, "annotations": {"vgpu.io/gang-min": "8"}}
    size = {"completionMode": "Indexed", "completions": 8, "parallelism": 8}
    await jobs.create("j", builders.pod("", gpu=1, **gang), **size)
    await cluster.start_operator(kubeconfig=proxy.kubeconfig)
    workers = await jobs.active("j", 8)
    for each in workers:
        await cluster.set_phase(subject(each).name, "Running")
    for each in workers:
        await cluster.pod_when(subject(each).name, is_confirmed)
    at_eviction(proxy, crash_the_others)
    undelayed, proxy.interfere = proxy.interfere, delay_one_worker
    await cluster.submit(builders.pod("server", memory=100, labels={"vgpu.io/queue": "q"}))
    await jobs.active("j", 8, bound=False)
    for each in workers:
        await cluster.delete_pod(subject(each).name)
    await cluster.bound("server")
    await cluster.delete_pod("server")
    for each in await jobs.active("j", 8):
        await jobs.finish(each, 0)
    assert await jobs.outcome("j") == ("Complete", 0)


async def test_the_operator_repairs_what_it_finds_and_its_watchdog_costs_a_retry(cluster, jobs):
    await cluster.add_node("n", 1000)
    left = await jobs.start("left")
    await evicting.prepare(cluster.kube, subject(left))
    await cluster.start_operator()
    await jobs.create("culprit", builders.pod("", memory=1))
    [culprit] = await jobs.active("culprit")
    violation = {"uid": subject(culprit).uid, "message": "uses too much", "seconds": 60}
    await cluster.set_status("n", violations=[violation])
    await cluster.event(subject(culprit).name, "Evicted")
    await jobs.finish(culprit, 143)
    assert await jobs.outcome("culprit") == ("Failed", 1)
    await cluster.pod_when(subject(left).name, is_tracked)
