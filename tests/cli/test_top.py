"""`vgpu top`: its sums, what it does not know, and the way from a GPU to the screen."""

import json

import msgspec
import pytest

from tests.support.builders import container, pod
from tests.support.cluster import eventually
from tests.support.gpu_node import GpuNode
from tests.support.planning import as_pod
from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.vgpuactivities import PodActivity
from vgpu_cli.top import reading, report, table


def used(mib, peak_mib, cores, peak_cores, *, container=0, gpu="a"):
    amounts = {"memoryMiB": mib, "peakMemoryMiB": peak_mib, "cores": cores, "peakCores": peak_cores}
    return {"container": container, "gpu": gpu, **amounts}


class Shop:
    """One node with GPUs of 10,240 MiB, and what its agent says."""

    def __init__(self):
        self.cluster = reading.Cluster(None, [], {"n": dict.fromkeys("ab", 10_240)}, {})

    def add(self, name, held, *slices, idle_s=0, queue="q", namespace="default", init=()):
        keys = ("gpu", "memoryMiB", "cores")
        containers = {c: [dict(zip(keys, s, strict=True)) for s in its] for c, its in held.items()}
        annotation = json.dumps({"v": 1, "uid": name, "containers": containers, "queue": queue})
        manifest = pod(
            name,
            *(container(each) for each in held if each not in init),
            init=map(container, init),
            annotations={names.SLICES: annotation},
            spec={"nodeName": "n"},
        )
        manifest["metadata"]["namespace"] = namespace
        self.cluster.pods.append(as_pod(manifest))
        if slices:
            activity = {"uid": name, "idleSeconds": idle_s, "slices": slices}
            self.cluster.activities["n", name] = msgspec.convert(activity, PodActivity)

    def top(self, by="pod"):
        return report.of(self.cluster, by, 1800)

    def lines(self, by="pod"):
        return [" ".join(line.split()) for line in table.draw(self.top(by))]


@pytest.fixture
def shop():
    shop = Shop()
    shop.add("snug", {"main": [("a", 1024, 10)]}, used(1000, 1000, 10, 12))
    shop.add("silent", {"main": [("a", 1024, 0)]}, queue="other")
    shop.add("roomy", {"main": [("a", 5120, 0)]}, used(500, 800, 3, 9), idle_s=1799)
    asleep = used(9000, 9000, 0, 99, gpu="b")
    shop.add("asleep", {"main": [("b", 10_240, 100)]}, asleep, idle_s=7290, namespace="ml")
    return shop


def test_the_most_wasteful_pod_comes_first_and_the_unmeasured_last(shop):
    assert shop.lines() == [
        "NAMESPACE POD GPUS SPARE MEMORY USED PEAK COMPUTE USED PEAK IDLE WOULD DO",
        "ml asleep 1.00 1.00 10Gi 8.8Gi 8.8Gi 100% 0% 99% 2h1m 10240Mi, 100%",
        "default roomy 0.50 0.40 5Gi 500Mi 800Mi 0% 3% 9% 29m 1024Mi",
        "default snug 0.10 0.00 1Gi 1000Mi 1000Mi 10% 10% 12% 0s 1024Mi, 10%",
        "default silent 0.10 ? 1Gi ? ? 0% ? ? ? ?",
        "",
        "1.40 of 1.70 booked GPUs could be had back: 1.00 from 1 pod idle for 30m or more, and "
        "0.40 by smaller slices.",
        "? is not measured, for 1 pod: it has not started, its agent does not report, or NVML does "
        "not say.",
    ]


def test_a_group_sums_what_is_measured_and_counts_the_rest(shop):
    assert shop.lines("namespace")[1:3] == [
        "ml 1.00 1.00 10Gi 8.8Gi 8.8Gi 100% 0% 99% 1 1 0",
        "default 0.70 0.40 7Gi 1.5Gi 1.8Gi 10% 13% 21% 3 0 1",
    ]
    assert shop.lines("queue")[2] == "other 0.10 ? 1Gi ? ? 0% ? ? 1 0 1"


def test_a_container_needs_on_each_gpu_what_its_fullest_has_needed():
    shop = Shop()
    held = {"main": [("a", 8192, 80), ("b", 8192, 80)]}
    shop.add("p", held, used(10, 100, 1, 1), used(10, 2000, 1, 20, gpu="b"))
    [row] = shop.top().rows
    assert [(size.memory_mib, size.cores) for size in row.would_do] == [(2560, 25)]
    assert (row.booked_gpus, row.spare_gpus, row.memory.peak) == (1.6, 1.1, 2100)


def test_what_an_init_container_needed_is_not_spare():
    shop = Shop()
    held = {"load": [("a", 4096, 0)], "main": [("a", 5120, 0)]}
    shop.add("p", held, used(100, 100, 1, 1, container=1), init=["load"])
    assert shop.top().total.spare_gpus == 0.1


def test_compute_that_is_not_measured_is_not_spare():
    shop = Shop()
    shop.add("p", {"main": [("a", 10_240, 70)]}, used(100, 100, None, 5), idle_s=None)
    assert shop.lines()[1] == "default p 1.00 0.30 10Gi 100Mi 100Mi 70% ? 5% ? 256Mi"


async def top(cluster, *flags):
    code, output = await cluster.vgpu("top", "-o", "json", *flags)
    assert code == 0, output
    return json.loads(output)


async def test_it_shows_what_a_real_agent_measures_and_nothing_once_nvml_fails(cluster):
    async def reported(test):
        async def check():
            found = await cluster.get(f"{paths.VGPUACTIVITIES}/n")
            return found and test(found["status"]["pods"]) and found

        return await eventually(check)

    node = GpuNode(cluster)
    try:
        await node.start_as_if_real("T4")
        secret = pod("secret", container("secret", memory=8000))
        node.add_process(1, await node.run(secret, secret=[(0, 8000)]), "secret")
        for mib, compute in (2000, 40), (500, 0):
            process = {"pid": 1, "memoryMiB": mib, "compute": compute}
            node.simulate({"model": "T4", "processes": [process]})
            await reported(lambda pods, mib=mib: f"'memoryMiB': {mib}," in str(pods))
        assert "secret" not in str(await reported(lambda pods: pods[0]["idleSeconds"]))
        [row] = (await top(cluster))["rows"]
        assert row["memoryMiB"] == {"booked": 8000, "used": 500, "peak": 2000}
        assert row["cores"] == {"booked": 0, "used": 0, "peak": 40}
        assert row["wouldDo"] == [{"container": "secret", "memoryMiB": 2560, "cores": 0}]
        assert (row["bookedGPUs"], row["spareGPUs"]) == (0.536, 0.364)
        assert row["idleSeconds"] > 0
        node.simulate("T4", init="DRIVER_NOT_LOADED")
        await reported(lambda pods: not pods)
    finally:
        await node.stop()


async def test_a_report_that_is_old_or_from_the_future_or_another_node_is_missing_data(cluster):
    ages = {"fresh": 0, "old": 60, "future": -600, "elsewhere": 0}
    for name, age_s in ages.items():
        [gpu] = await cluster.add_node(name, 1000)
        [created] = await cluster.submit(pod(name, memory=1000))
        await cluster.bind(name, name, {"main": [{"gpu": gpu, "memoryMiB": 1000}]})
        activity = {"uid": created["metadata"]["uid"], "idleSeconds": 70}
        reporter = "another" if name == "elsewhere" else name
        await cluster.report_activity(reporter, activity, age_s=age_s, gpus={gpu: 1000})
    shown = await top(cluster, "--idle-after=1m")
    spare = {row["name"]: row["spareGPUs"] for row in shown["rows"]}
    assert spare == dict.fromkeys(ages) | {"fresh": 1}
    assert await cluster.vgpu("top", "-n", "ml") == (0, "No pod in namespace ml has a slice.\n")
