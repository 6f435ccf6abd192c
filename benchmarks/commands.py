"""How long each command takes, from its start to its exit, against a real API server."""

import argparse
import asyncio
import os
import random
import time

import psutil
import uvloop
import yaml

from benchmarks import rig
from tests.support import builders
from tests.support.cluster import in_parallel, slices_of
from vgpu_api.client import paths

RUNS = 5
NAMESPACES = 100
# `top` is first, since the agents' reports go stale.
COMMANDS = ("top", "top -n team-0", "status", "explain waiter", "doctor", "--help")


async def fill(cluster, pods):
    """Has the operator bind the pods and report on them. One more pod waits."""
    for n in range(NAMESPACES):
        await cluster.create(paths.NAMESPACES, {"metadata": {"name": f"team-{n}"}})
    rng = random.Random(1)
    manifests = [rig.mixed_pod(rng, f"pod-{n}") for n in range(pods)]
    for n, manifest in enumerate(manifests):
        manifest["metadata"]["namespace"] = f"team-{n % NAMESPACES}"
    await cluster.submit(builders.pod("waiter", gpu=9), *manifests)
    operator = await cluster.start_operator()
    unbound = {"fieldSelector": "spec.nodeName="}
    while len(await cluster.kube.list_cached(paths.PODS, dict, unbound)) > 1:
        await asyncio.sleep(3)
    process = psutil.Process(operator.process.pid)
    while await asyncio.to_thread(process.cpu_percent, 2) > 5:  # Its reports follow.
        pass
    return operator


async def report_activity(cluster):
    """As the agents would."""
    rng, by_node = random.Random(1), {}
    for pod in await cluster.pods():
        if node := pod["spec"].get("nodeName"):
            by_node.setdefault(node, []).append(activity_of(pod, rng))
    await in_parallel(
        cluster.report_activity(node, *pods, gpus=sizes_on(node)) for node, pods in by_node.items()
    )


def activity_of(pod, rng):
    cores, slices = rng.choice([0, 5, 20]), []
    for held in slices_of(pod)["main"]:
        peak = rng.randint(0, held["memoryMiB"])
        used = {"memoryMiB": peak // 2, "peakMemoryMiB": peak, "cores": cores, "peakCores": 20}
        slices.append({"container": 0, "gpu": held["gpu"], **used})
    times = {"idleSeconds": 0 if cores else rng.randint(0, 7200), "watchedSeconds": 7200}
    return {"uid": pod["metadata"]["uid"], "slices": slices, **times}


def sizes_on(node):
    return {gpu["uuid"]: rig.GPU_MIB for gpu in builders.gpus(node, *[rig.GPU_MIB] * 8)}


def cpu_seconds(cluster):
    server = psutil.Process(cluster.plane.processes.running["kube-apiserver"].pid)
    return sum(os.times()[2:4]), sum(server.cpu_times()[:2])


async def measure(cluster, command, title="", stdin=b"", runs=RUNS):
    seconds, before = [], cpu_seconds(cluster)
    for _ in range(runs):
        began = time.monotonic()
        code, output = await cluster.vgpu(*command.split(), stdin=stdin)
        seconds.append(time.monotonic() - began)
        assert code == 0, output
        assert "is not measured" not in output, "the reports grew stale meanwhile"
    own, served = ((b - a) / runs for a, b in zip(before, cpu_seconds(cluster), strict=True))
    print(
        f"vgpu {command}{title}: {rig.in_ms(seconds)}; "
        f"CPU {own:.2f} s of its own, {served:.2f} s of the API server's"
    )


async def main(nodes, pods):
    async with rig.cluster_with(nodes) as cluster:
        await fill(cluster, pods)
        await report_activity(cluster)
        print(f"{nodes} nodes, {pods} bound pods")
        for command in COMMANDS:
            await measure(cluster, command)
        rng = random.Random(1)
        for count in 1, pods:
            manifests = (rig.mixed_pod(rng, f"pod-{n}") for n in range(count))
            text = yaml.dump_all(manifests, Dumper=yaml.CSafeDumper).encode()
            await measure(cluster, "check", f" of {count}", stdin=text, runs=3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=5000)
    uvloop.run(main(**vars(parser.parse_args())))
