"""The real kube-scheduler and the operator want the same room on an untainted node."""

import functools

import pytest

from tests.support.builders import pod
from tests.support.cluster import LEASE, eventually
from tests.support.vacancies import OURS, THEIRS, Vacancies, start_kube_scheduler
from tests.support.webhook import CONFIGURATIONS
from vgpu_api import names
from vgpu_api.client import paths


def manifest(name, scheduler, cpu=4, **more):
    limits = {"memory": 1000} if scheduler == OURS else {}
    return pod(name, cpu=cpu, spec={"schedulerName": scheduler}, **limits, **more)


@pytest.fixture
async def vacancies(cluster):
    await cluster.add_node("n", 10_000, allocatable={"cpu": "5"})
    start_kube_scheduler(cluster)
    return Vacancies(cluster, manifest)


async def webhooks(cluster):
    configuration = await cluster.get(f"{CONFIGURATIONS}/{names.WEBHOOK}")
    return {each["name"]: each.get("rules") for each in configuration["webhooks"]}


async def test_each_vacancy_is_given_once_and_to_either_in_turn(cluster, start_webhook, vacancies):
    operator = await start_webhook()
    at_rest = await webhooks(cluster)
    finish = functools.partial(cluster.set_phase, phase="Succeeded")
    await vacancies.run(6, cluster.delete_pod, finish, finish)
    assert min(vacancies.winners[OURS], vacancies.winners[THEIRS]) >= 2

    await operator.reports("vgpu_barred_nodes", 1)
    assert list(await webhooks(cluster)) == list(at_rest)
    await cluster.submit(manifest("small", THEIRS, cpu=1))
    await cluster.bound("small")


async def test_the_room_that_we_evict_for_is_ours_every_time(cluster, start_webhook, vacancies):
    queue = {"apiVersion": names.API_VERSION, "kind": "VGPUQueue", "metadata": {"name": "q"}}
    await cluster.create(paths.VGPUQUEUES, queue | {"spec": {"guaranteed": "1"}})
    await start_webhook()
    await cluster.submit(manifest("a", OURS, cpu=2), manifest("b", OURS, cpu=2))
    for name in "a", "b":
        await cluster.bound(name)
    await cluster.submit(manifest("rival", THEIRS, cpu=2))
    await cluster.waiting("rival")
    await cluster.submit(manifest("claimant", OURS, labels={names.QUEUE: "q"}))
    for name in "a", "b":
        await cluster.pod_when(name, lambda pod: "deletionTimestamp" in pod["metadata"])

    await cluster.delete_pod("a")
    await cluster.submit(manifest("new", THEIRS, cpu=2))
    for name in "rival", "new":
        await cluster.pod_when(name, lambda pod: "bar.vgpu.io" in str(pod["status"]))
    await cluster.delete_pod("b")
    await cluster.bound("claimant")
    await cluster.waiting("rival")
    await cluster.waiting("new")


async def test_a_crash_keeps_nobody_out_and_the_next_leader_tidies_up(
    cluster, start_webhook, vacancies
):
    async def is_tidy():
        return await webhooks(cluster) == at_rest

    operator = await start_webhook()
    at_rest = await webhooks(cluster)
    await cluster.submit(manifest("first", OURS))
    await cluster.bound("first")
    await cluster.submit(manifest("ours", OURS), manifest("theirs", THEIRS))
    await operator.reports("vgpu_barred_nodes", 1)
    await operator.stop(kill=True)
    assert not await is_tidy()
    await cluster.delete_pod("first")
    await cluster.bound("theirs")

    await cluster.delete(LEASE)  # So that the test need not wait for it to expire.
    await operator.start()
    await eventually(is_tidy)


async def test_without_the_webhook_kube_scheduler_goes_first(cluster, vacancies):
    operator = await cluster.start_operator()
    await vacancies.run(4, cluster.delete_pod)
    assert vacancies.winners == {THEIRS: 4}
    await operator.logs("other schedulers go first")
