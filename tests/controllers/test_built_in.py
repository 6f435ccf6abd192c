"""Kubernetes' own Job, CronJob and Deployment controllers, and the policies for Kueue."""

import pytest

from tests.controllers import cases, recipe
from tests.controllers import stage as stages
from tests.support import jobs
from tests.support.cluster import eventually
from vgpu_api.client.failures import KubeError


@pytest.fixture(scope="module")
async def shared_stage(plane, tmp_path_factory):
    async with (
        jobs.controller(plane, "cronjob", "deployment", "replicaset"),
        stages.set_up(plane, tmp_path_factory.mktemp("stage")) as stage,
    ):
        yield stage


@pytest.mark.parametrize("case", cases.BUILT_IN.values(), ids=cases.BUILT_IN)
async def test_a_workload_keeps_to_its_limit_and_comes_back_from_a_reclaim(stage, case):
    await stage.go_through(case)


async def test_a_cronjobs_second_run_does_not_start_in_part(stage):
    await stage.apply(cron_job := cases.cron_job(size=4))
    await stage.set_queue("default", limit=6)
    await stage.fire(cron_job, day=1)
    await stage.until_running(4)
    await stage.fire(cron_job, day=2)
    await stage.until(lambda pods: len(pods) == 8)
    await stage.until_short(4, "[OverLimit")


async def test_the_policy_refuses_only_what_kueue_would_not_count(stage):
    async def refusal(manifest):
        try:
            await stage.cluster.create(f"{stages.collection_of(manifest)}?dryRun=All", manifest)
        except KubeError as error:
            return str(error)

    await stage.apply(*recipe.policies())
    uncounted, labels = {"vgpu.io/cores": "100"}, cases.UNDER_KUEUE
    why = await eventually(lambda: refusal(cases.job(1, uncounted, labels=labels)))
    assert "counts no GPU for container main" in why
    hamis = {"nvidia.com/gpumem": "3000"}
    assert await refusal(cases.replicated("StatefulSet", 1, hamis, labels=labels))
    for fine in (
        cases.job(1, uncounted),
        cases.job(1, {}, labels=labels),
        cases.job(1, uncounted | {"vgpu.io/gpu": "1"}, labels=labels),
        cases.replicated("Deployment", 1, uncounted, labels=labels),
    ):
        assert not await refusal(fine)
