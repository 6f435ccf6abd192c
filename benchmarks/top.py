"""How long `vgpu top` takes, from its start to its exit, against a real API server."""

import argparse
import functools
import json
import os
import random
import time

import psutil
import uvloop

from benchmarks import rig
from tests.support import builders
from tests.support.cluster import in_parallel
from vgpu_api import names
from vgpu_api.client import paths

RUNS = 5
FORMS = ((), ("-o", "json"), ("--by", "queue"), ("-n", "team-0"))
NAMESPACES = 100
NOW = "2027-01-01T00:00:00Z"
# What a kubelet writes, which is most of a running pod's bytes.
RUNNING = {
    "phase": "Running",
    "startTime": NOW,
    "hostIP": "10.0.0.1",
    "podIP": "10.1.0.1",
    "conditions": [
        {"type": kind, "status": "True", "lastTransitionTime": NOW}
        for kind in ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady")
    ],
    "containerStatuses": [
        {
            "name": "main",
            "ready": True,
            "started": True,
            "image": "app",
            "imageID": f"app@sha256:{'0' * 64}",
            "containerID": f"containerd://{'0' * 64}",
            "state": {"running": {"startedAt": NOW}},
        }
    ],
}


@functools.cache
def gpus_of(node):
    return {gpu["uuid"]: rig.GPU_MIB for gpu in builders.gpus(node, *[rig.GPU_MIB] * 8)}


async def add_pod(cluster, number, nodes):
    """Returns its node, and what an agent would report of it."""
    rng, node = random.Random(number), f"node-{number % nodes}"
    gpu = list(gpus_of(node))[number // nodes % 8]
    mib, team = rng.randint(1000, 40_000), f"team-{number % NAMESPACES}"
    pod = builders.pod(f"p-{number}", memory=mib, cores=30, spec={"nodeName": node})
    pod["metadata"]["namespace"] = team
    uid = (await cluster.create(paths.pods(team), pod))["metadata"]["uid"]
    held = {"main": [{"gpu": gpu, "memoryMiB": mib, "cores": 30}]}
    annotation = json.dumps({"v": 1, "uid": uid, "containers": held, "queue": team})
    patch = {"metadata": {"annotations": {names.SLICES: annotation}}, "status": RUNNING}
    await cluster.kube.patch(f"{paths.pod(team, f'p-{number}')}/status", patch)
    peak, cores = rng.randint(0, mib), rng.choice([0, 5, 20])
    used = {"memoryMiB": peak // 2, "peakMemoryMiB": peak, "cores": cores, "peakCores": 20}
    idle_s = 0 if cores else rng.randint(0, 7200)
    slices = [{"container": 0, "gpu": gpu, **used}]
    return node, {"uid": uid, "idleSeconds": idle_s, "watchedSeconds": 7200, "slices": slices}


def cpu_seconds(cluster):
    server = psutil.Process(cluster.plane.processes.running["kube-apiserver"].pid)
    return sum(os.times()[2:4]), sum(server.cpu_times()[:2])


async def main(nodes, pods):
    async with rig.cluster_with(nodes) as cluster:
        for n in range(NAMESPACES):
            await cluster.create(paths.NAMESPACES, {"metadata": {"name": f"team-{n}"}})
        reports = {}
        for node, pod in await in_parallel(add_pod(cluster, n, nodes) for n in range(pods)):
            reports.setdefault(node, []).append(pod)
        for form in FORMS:
            await in_parallel(
                cluster.report_activity(n, *each, gpus=gpus_of(n)) for n, each in reports.items()
            )
            seconds, before = [], cpu_seconds(cluster)
            for _ in range(RUNS):
                began = time.monotonic()
                code, output = await cluster.vgpu("top", *form)
                seconds.append(time.monotonic() - began)
                assert code == 0, output
                assert "is not measured" not in output, "the reports grew stale meanwhile"
            own, served = (
                (b - a) / RUNS for a, b in zip(before, cpu_seconds(cluster), strict=True)
            )
            print(f"{nodes} nodes, {pods} pods: vgpu top {' '.join(form)}: {rig.in_ms(seconds)}")
            print(f"  CPU for each run: {own:.2f} s of its own, {served:.2f} s of the API server's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=10_000)
    uvloop.run(main(**vars(parser.parse_args())))
