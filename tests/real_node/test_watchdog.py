"""NVML is simulated, but the processes that it lists and their cgroups are real."""

import pytest

from tests.real_node import workloads
from tests.real_node.kubernetes import NODE
from vgpu_api import names
from vgpu_api.client import paths

pytestmark = [pytest.mark.root, pytest.mark.timeout(900)]


@pytest.fixture
async def pids(rig):
    """Of two pods with 2000 MiB each of GPU 0, and of one that is not ours."""
    await evict_after(rig, 3600)
    ours = [workloads.pod(name, memory=2000) for name in ("culprit", "neighbour")]
    for pod in ours:
        pod["metadata"]["annotations"]["vgpu.io/gpus"] = (await rig.gpus())[0]
    pods = await rig.run(*ours, workloads.pod("stranger"))
    running = rig.kubernetes.running_containers()
    return {pod["metadata"]["name"]: running[workloads.container_id(pod)] for pod in pods}


async def evict_after(rig, seconds):
    profile = {
        "apiVersion": names.API_VERSION,
        "kind": "VGPUProfile",
        "metadata": {"name": "watchdog"},
        "spec": {"evictAfterSeconds": seconds},
    }
    await rig.kube.apply(f"{paths.VGPUPROFILES}/watchdog", profile, "test")


async def violations(rig):
    samples = await rig.agent_samples("vgpu_slice_violation")
    return {(s.labels["pod"], s.labels["gpu"], s.labels["kind"]) for s in samples}


async def evicted(rig, name):
    """Returns the reason that the operator gave."""

    async def gone():
        return await rig.pod(name) is None

    await rig.until(gone, f"pod {name} to be evicted")
    return await rig.event(name, "Evicted")


async def is_untouched(rig, name, pid):
    pod = await rig.pod(name)
    alive = rig.kubernetes.running_containers().get(workloads.container_id(pod)) == pid
    return alive and "deletionTimestamp" not in pod["metadata"]


async def test_a_pod_over_its_slice_is_reported_and_then_evicted_alone(rig, pids):
    gpus = await rig.gpus()
    rig.simulate({0: {pids["culprit"]: 5000, pids["neighbour"]: 2000}})

    assert "uses 5000 MiB" in await rig.event("culprit", "SliceExceeded")
    assert await violations(rig) == {("culprit", gpus[0], "SliceExceeded")}
    assert await is_untouched(rig, "culprit", pids["culprit"])

    await evict_after(rig, 1)
    assert "over its slice of 2000 MiB" in await evicted(rig, "culprit")
    assert await is_untouched(rig, "neighbour", pids["neighbour"])
    assert not await rig.events("neighbour", "SliceExceeded")


async def test_a_pod_on_a_gpu_that_it_was_not_given_is_reported_and_then_evicted(rig, pids):
    gpus = await rig.gpus()
    rig.simulate({3: {pids["culprit"]: 100}})

    assert gpus[3] in await rig.event("culprit", "GPUNotAssigned")
    assert await violations(rig) == {("culprit", gpus[3], "GPUNotAssigned")}

    await evict_after(rig, 1)
    assert "which it was not given" in await evicted(rig, "culprit")


async def test_a_pod_that_is_not_ours_is_reported_but_never_evicted(rig, pids):
    gpus = await rig.gpus()
    await evict_after(rig, 1)
    rig.simulate({3: {pids["stranger"]: 9000}})
    assert gpus[3] in await rig.event("stranger", "GPUNotAssigned")

    # A slice pod does the same, later. Its eviction shows that the stranger's time has passed.
    rig.simulate({3: {pids["stranger"]: 9000, pids["culprit"]: 9000}})
    await evicted(rig, "culprit")

    assert await is_untouched(rig, "stranger", pids["stranger"])
    assert ("stranger", gpus[3], "GPUNotAssigned") in await violations(rig)
    status = (await rig.get(f"{paths.VGPUNODES}/{NODE}"))["status"]
    stranger = (await rig.pod("stranger"))["metadata"]["uid"]
    assert stranger not in [each["uid"] for each in status.get("violations", ())]
