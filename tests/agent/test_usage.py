"""Processes on GPUs: whose they are, what is reported, and what is left to book."""

import os

import pytest

from tests.support.builders import pod
from tests.support.cluster import eventually
from vgpu_agent.usage_metrics import UsageCollector

MIB = 2**20


def running(*processes, model="RTX-4090"):
    keys = ("pid", "memoryMiB", "compute")
    return {
        "model": model,
        "processes": [dict(zip(keys, each, strict=False)) for each in processes],
    }


def metric(node, name, **labels):
    samples = (
        sample for family in UsageCollector(node.inside).collect() for sample in family.samples
    )
    return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]


async def test_a_pod_over_its_slice_is_reported_and_far_over_is_evicted(cluster, node):
    await node.set_profile(evictAfterSeconds=1)
    await node.start_as_if_real("RTX-4090")
    for pid, (name, mib) in enumerate([("far", 300), ("near", 4096), ("good", 1000)], 1):
        node.add_process(pid, await node.run(pod(name, memory=mib), main=[(0, mib)]))
    await cluster.start_operator()  # Only now, or it might bind them first.
    node.simulate(running((1, 2000), (2, 5000), (3, 1000, 25)))

    assert "uses 2000 MiB" in await cluster.event("far", "SliceExceeded")
    assert "over its slice of 4096 MiB" in await cluster.event("near", "SliceExceeded")
    await cluster.event("far", "Evicted")
    assert metric(node, "vgpu_slice_violation", pod="near") == [1]
    assert metric(node, "vgpu_slice_violation", pod="good") == []
    assert metric(node, "vgpu_container_memory_used_bytes", pod="good") == [1000 * MIB]
    assert metric(node, "vgpu_container_memory_limit_bytes", pod="near") == [4096 * MIB]
    assert metric(node, "vgpu_container_compute_used_ratio", pod="good") == [0.25]
    assert await cluster.events("near", "Evicted") == []


async def test_a_pod_that_is_not_ours_is_only_reported(cluster, node):
    await node.set_profile(evictAfterSeconds=1)
    await node.start_as_if_real("RTX-4090", "RTX-4090")
    [foreign] = await cluster.submit(pod("foreign", spec={"nodeName": "n"}))
    await node.outcome("foreign")
    node.add_process(1, node.devices.pods[foreign["metadata"]["uid"]])
    node.add_process(2, ours := await node.run(pod("ours", memory=1000), main=[(0, 1000)]))
    node.simulate(running((1, 3000)), running((2, 500)))
    for name in "foreign", "ours":
        assert "which it was not given" in await cluster.event(name, "GPUNotAssigned")
    status = await node.status_when(lambda status: status["violations"])
    assert [each["uid"] for each in status["violations"]] == [ours.pod.metadata.uid]
    await node.set_profile(watchdog="report")
    await node.status_when(lambda status: not status["violations"])


async def test_memory_outside_slices_is_measured_and_not_booked(cluster, node):
    await node.start(running((os.getpid(), 36_336, 90), model="A100-40GB"))
    assert await node.agent.metric("vgpu_gpu_memory_used_bytes") == 36_336 * MIB
    await node.status_when(lambda status: status["load"]["percent"] == {node.uuids[0]: 90})
    await cluster.start_operator()
    await cluster.submit(pod("p", memory=16_000))
    reason = await cluster.waiting("p", "has 4106 MiB free, with 36336 MiB held outside any slice")
    assert reason.startswith("Does not fit now")
    node.simulate("A100-40GB")
    await cluster.bound("p")
    await node.status_when(lambda status: status["load"]["percent"] == {})


async def test_four_quarter_slices_for_an_hour_are_one_gpu_hour(node):
    await node.start_as_if_real("T4")
    for number in range(4):
        await node.run(pod(f"p{number}", memory_percent=25), main=[(0, 3728)])
    await eventually(lambda: len(metric(node, "vgpu_container_gpu_seconds_total")) == 4)
    chargeback = node.inside.reconciler.chargeback
    chargeback.accrue(0)
    before = chargeback.by_namespace["default"]
    chargeback.accrue(3600)
    assert chargeback.by_namespace["default"] - before == pytest.approx(3600)


async def test_a_queue_is_charged_by_model_and_cost_as_the_operator_charges_it(cluster, node):
    await node.start_as_if_real("T4", "L4")
    await node.set_profile(cost=3)
    await node.status_when(lambda status: status["gpus"][0]["cost"] == 3)
    await cluster.start_operator()
    on_t4, on_l4 = ({"vgpu.io/models": each, "vgpu.io/preload": "false"} for each in ("T4", "L4"))
    await cluster.submit(
        pod("quarter", memory_percent=25, annotations=on_t4),
        pod("half", memory=1000, cores=50, annotations=on_l4),
    )
    await eventually(lambda: len(metric(node, "vgpu_queue_gpu_seconds_total")) == 2)
    chargeback = node.inside.reconciler.chargeback
    chargeback.accrue(0)
    before = dict(chargeback.by_queue)
    chargeback.accrue(3600)
    hours = {key: (total - before[key]) / 3600 for key, total in chargeback.by_queue.items()}
    assert hours == pytest.approx({("default", "Tesla T4"): 0.75, ("default", "NVIDIA L4"): 1.5})
