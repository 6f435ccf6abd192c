"""A Job with no policy of its own outlives reclaims. VGPU_TEST_RECLAIMS says how many."""

import os

import pytest

from tests.real_node import workloads
from tests.real_node.rig import GPUS
from tests.support.jobs import JOBS, Jobs, is_tracked
from vgpu_api import names
from vgpu_api.client import paths

pytestmark = [pytest.mark.root, pytest.mark.timeout(1800)]

RECLAIMS = int(os.environ.get("VGPU_TEST_RECLAIMS", "1"))
DONE = "/tmp/done"


@pytest.fixture
async def jobs(rig):
    queue = {"apiVersion": names.API_VERSION, "kind": "VGPUQueue", "metadata": {"name": "serving"}}
    await rig.create(paths.VGPUQUEUES, queue | {"spec": {"guaranteed": "2"}})
    yield Jobs(rig)
    await rig.kube.request("DELETE", JOBS, {"propagationPolicy": "Background"})
    await rig.delete(f"{paths.VGPUQUEUES}/serving")


def worker():
    """It runs until the test tells it to finish, and dies of SIGKILL when it is evicted."""
    template = workloads.pod("", gpu=1)
    template["metadata"] = {
        "labels": {names.GANG: "gang"},
        "annotations": {names.GANG_MIN: str(GPUS)},
    }
    template["spec"]["containers"][0]["command"][-1] = f"until [ -e {DONE} ]; do sleep 1; done"
    return template


async def test_a_gang_job_with_the_default_retries_outlives_reclaims_and_completes(rig, jobs):
    async def running():
        pods = await jobs.active("gang", GPUS)
        return [await rig.running(pod["metadata"]["name"]) for pod in pods]

    async def server_has_gone():
        return await rig.pod("server") is None

    size = {"completions": GPUS, "parallelism": GPUS}
    await jobs.create("gang", worker(), completionMode="Indexed", backoffLimit=None, **size)
    lives = {pod["metadata"]["uid"] for pod in await running()}
    for _ in range(RECLAIMS):
        server = workloads.pod("server", memory=12_000)
        server["metadata"]["labels"] = {names.QUEUE: "serving"}
        await rig.run(server)
        await jobs.active("gang", GPUS, bound=False)
        await rig.kube.request("DELETE", paths.pod("default", "server"))
        await rig.until(server_has_gone, "the server to go")
        pods = await running()
        lives |= {pod["metadata"]["uid"] for pod in pods}
    assert len(lives) == GPUS * (RECLAIMS + 1)
    assert all(map(is_tracked, pods))
    for pod in pods:
        rig.plane.kubectl("exec", pod["metadata"]["name"], "--", "touch", DONE)
    assert await jobs.outcome("gang") == ("Complete", 0)
