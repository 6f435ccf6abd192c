"""Drains waiting pods onto empty nodes, taking turns with the real kube-scheduler."""

import argparse
import asyncio
import random
import statistics
import time

import psutil
import uvloop
import yaml

from benchmarks import rig
from tests.support.cluster import eventually
from vgpu_api import paths
from vgpu_cli.local.processes import VGPU

QPS = 5000


def command_of(cluster, scheduler):
    if scheduler == "vgpu":
        return [*VGPU, "operator", f"--kube-qps={QPS}", f"--kube-burst={QPS}"]
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(cluster.plane.kubeconfig), "qps": QPS, "burst": QPS},
        "leaderElection": {"leaderElect": False},
    }
    (file := cluster.folder / "scheduler.yaml").write_text(yaml.dump(settings))
    return [cluster.plane.programs / "kube-scheduler", f"--config={file}", "--secure-port=0"]


async def bind_times(kube, count, watching):
    """Watches in protobuf: the server then shares its encoding with kube-scheduler, not with us."""
    params = {"watch": "true", "fieldSelector": "spec.nodeName!="}
    headers = {"Accept": "application/vnd.kubernetes.protobuf;stream=watch"}
    times = []
    async with (
        kube.session() as session,
        session.get(kube.server + paths.PODS, params=params, headers=headers) as response,
    ):
        watching.set()
        while len(times) < count:
            size = int.from_bytes(await response.content.readexactly(4))
            await response.content.readexactly(size)
            times.append(time.monotonic())
    return times


async def drain(cluster, scheduler, pods, seed, leaves):
    rng = random.Random(seed)
    manifests = [rig.mixed_pod(rng, f"pod-{n}", scheduler) for n in range(pods)]
    for manifest in manifests if leaves else ():
        manifest["metadata"]["labels"]["vgpu.io/queue"] = rng.choice(leaves)
    await cluster.submit(*manifests)
    observer = asyncio.create_task(bind_times(cluster.kube, pods, watching := asyncio.Event()))
    await watching.wait()
    await asyncio.sleep(2)

    began = time.monotonic()
    env = {"KUBECONFIG": str(cluster.plane.kubeconfig)}
    cluster.processes.start(scheduler, command_of(cluster, scheduler), env)
    first, *_, last = await observer
    process = psutil.Process(cluster.processes.running[scheduler].pid)
    cpu_s, rss = sum(process.cpu_times()[:2]), process.memory_info().rss
    events_by_then = await count_events(cluster)

    if scheduler == "vgpu":
        await eventually(lambda: has_events(cluster, pods), within=120)
    print(
        f"{scheduler:18} {(pods - 1) / (last - first):5.0f} binds/s   start to last bind "
        f"{last - began:4.1f} s   CPU {cpu_s / pods * 1000:.2f} ms/pod   {rss / 2**20:.0f} MiB   "
        f"events by then {events_by_then}",
        flush=True,
    )
    await cluster.processes.stop(scheduler)
    for path in paths.pods("default"), paths.events("default"):
        await cluster.kube.request("DELETE", path, {"gracePeriodSeconds": 0}, timeout_s=120)
    return (pods - 1) / (last - first), last - began


async def count_events(cluster):
    page = await cluster.kube.get(paths.events("default"), dict, {"limit": 1})
    return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)


async def has_events(cluster, count):
    await asyncio.sleep(0.5)
    return await count_events(cluster) >= count


async def main(options):
    speed, whole = [], []
    async with rig.cluster_with(options.nodes) as cluster:
        queues, leaves = rig.queues(options.nodes) if options.queues else ({}, [])
        for name, spec in queues.items():
            body = {
                "apiVersion": "vgpu.io/v1alpha1",
                "kind": "VGPUQueue",
                "metadata": {"name": name},
            }
            await cluster.create(paths.VGPUQUEUES, body | {"spec": spec})
        for turn in range(options.rounds):
            order = ["default-scheduler", "vgpu"][:: -1 if turn % 2 else 1]
            results = {
                name: await drain(cluster, name, options.pods, options.seed + turn, leaves)
                for name in order
            }
            (ours, ours_s), (theirs, theirs_s) = results["vgpu"], results["default-scheduler"]
            speed.append(ours / theirs)
            whole.append(theirs_s / ours_s)
    for title, ratios in ("first bind to last", speed), ("start to last bind", whole):
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"vgpu / kube-scheduler, {title}: median {statistics.median(ratios):.2f} ({each})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in ("--nodes", 1000), ("--pods", 5000), ("--rounds", 3), ("--seed", 1):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--queues", action="store_true", help="spread the pods over 100 queues")
    uvloop.run(main(parser.parse_args()))
