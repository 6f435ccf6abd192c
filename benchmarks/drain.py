"""Drains waiting pods onto empty nodes, taking turns with the real kube-scheduler."""

import argparse
import asyncio
import random
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks import contest, rig
from benchmarks.contest import OURS, THEIRS
from tests.support.cluster import eventually, in_parallel
from vgpu_api.client import paths

POD_RULES = ["anti-affinity", "spread"]
PODS_IN_AN_APP = 50


class Result(NamedTuple):
    rate: float
    first_s: float
    last_s: float


def workload(options, scheduler, seed, leaves):
    rng = random.Random(seed)
    for number in range(options.pods):
        manifest = rig.mixed_pod(rng, f"pod-{number}", scheduler)
        app = {"app": f"app-{rng.randrange(options.pods // PODS_IN_AN_APP + 1)}"}
        term = {"labelSelector": {"matchLabels": app}, "topologyKey": "kubernetes.io/hostname"}
        manifest["metadata"]["labels"] |= app
        if leaves:
            manifest["metadata"]["labels"]["vgpu.io/queue"] = rng.choice(leaves)
        if options.rule == "anti-affinity":
            apart = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
            manifest["spec"]["affinity"] = {"podAntiAffinity": apart}
        if options.rule == "spread":
            even = term | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
            manifest["spec"]["topologySpreadConstraints"] = [even]
        yield manifest


async def drain(cluster, scheduler, manifests, checkout=None):
    pods = len(await cluster.submit(*manifests))
    observer = asyncio.create_task(
        contest.bind_times(cluster.kube, pods, watching := asyncio.Event())
    )
    await watching.wait()
    await asyncio.sleep(2)

    server_s = contest.server_cpu_s(cluster)
    began, process = time.monotonic(), contest.start(cluster, scheduler, checkout)
    first, *_, last = (await observer).values()
    cpu_s, rss = sum(process.cpu_times()[:2]), process.memory_info().rss
    server_s = contest.server_cpu_s(cluster) - server_s
    events_by_then = await count_events(cluster)

    title = checkout.name if checkout else scheduler
    if scheduler == OURS:
        await eventually(lambda: has_events(cluster, pods), within=120)
    print(
        f"{title:18} {(pods - 1) / (last - first):5.0f} binds/s   first bind after "
        f"{first - began:4.1f} s, last after {last - began:4.1f} s   "
        f"CPU {cpu_s / pods * 1000:.2f} ms/pod, and {server_s / pods * 1000:.2f} in the server   "
        f"{rss / 2**20:.0f} MiB   events by then {events_by_then}",
        flush=True,
    )
    await cluster.processes.stop(scheduler)
    await contest.clear(cluster)
    return Result((pods - 1) / (last - first), first - began, last - began)


async def bare_loop(cluster, manifests, nodes):
    """Bindings with no decision behind them and nobody watching: the API server's own limit."""
    names = [each["metadata"]["name"] for each in await cluster.submit(*manifests)]
    began, server_s = time.monotonic(), contest.server_cpu_s(cluster)
    await in_parallel(
        cluster.kube.post(
            f"{paths.pod('default', name)}/binding",
            {"metadata": {"name": name}, "target": {"name": f"node-{number % nodes}"}},
        )
        for number, name in enumerate(names)
    )
    rate, server_s = (
        len(names) / (time.monotonic() - began),
        contest.server_cpu_s(cluster) - server_s,
    )
    print(
        f"{'bare Binding loop':18} {rate:5.0f} binds/s   "
        f"CPU {server_s / len(names) * 1000:.2f} ms/pod in the server"
    )


async def fill(cluster, pods, seed):
    """Our operator binds these, so that they have slices."""
    rng = random.Random(seed)
    for start in range(0, pods, 1000):
        numbers = range(start, min(pods, start + 1000))
        await cluster.submit(*(rig.mixed_pod(rng, f"old-{n}", timed=False) for n in numbers))
    operator = await cluster.start_operator(f"--kube-qps={contest.QPS}")

    async def all_bound():
        await asyncio.sleep(2)
        return operator.log.count("bound default/") >= pods

    await eventually(all_bound, within=600)
    await operator.stop()
    await contest.clear(cluster)


async def count_events(cluster):
    page = await cluster.kube.get(paths.events("default"), dict, {"limit": 1})
    return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)


async def has_events(cluster, count):
    await asyncio.sleep(0.5)
    return await count_events(cluster) >= count


async def main(options):
    speed, whole, start, against_baseline = [], [], [], []
    contestants = [(THEIRS, None), (OURS, None)]
    if options.baseline:
        contestants.append((OURS, options.baseline))
    async with rig.cluster_with(options.nodes) as cluster:
        queues, leaves = rig.queues(options.nodes) if options.queues else ({}, [])
        for name, spec in queues.items():
            body = {
                "apiVersion": "vgpu.io/v1alpha1",
                "kind": "VGPUQueue",
                "metadata": {"name": name},
            }
            await cluster.create(paths.VGPUQUEUES, body | {"spec": spec})
        if options.bound:
            await fill(cluster, options.bound, -options.seed)
        for turn in range(options.rounds):
            results = {}
            for name, checkout in contestants[:: -1 if turn % 2 else 1]:
                manifests = workload(options, name, options.seed + turn, leaves)
                results[name, checkout] = await drain(cluster, name, manifests, checkout)
            ours, theirs = results[OURS, None], results[THEIRS, None]
            speed.append(ours.rate / theirs.rate)
            whole.append(theirs.last_s / ours.last_s)
            start.append(ours.first_s / theirs.first_s)
            if options.baseline:
                against_baseline.append(ours.rate / results[OURS, options.baseline].rate)
        if options.bare:
            await bare_loop(cluster, workload(options, OURS, options.seed, leaves), options.nodes)
    for title, ratios in {
        "kube-scheduler, first bind to last": speed,
        "kube-scheduler, start to last bind": whole,
        "kube-scheduler, time to the first bind": start,
        "the baseline, first bind to last": against_baseline,
    }.items():
        if ratios:
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"vgpu / {title}: median {statistics.median(ratios):.2f} ({each})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in ("--nodes", 1000), ("--pods", 5000), ("--rounds", 3), ("--seed", 1):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--queues", action="store_true", help="spread the pods over 100 queues")
    parser.add_argument("--rule", choices=POD_RULES, help="put this on every pod")
    parser.add_argument("--bound", type=int, default=0, help="pods that are there beforehand")
    parser.add_argument("--bare", action="store_true", help="also time a bare loop of Bindings")
    parser.add_argument("--baseline", type=Path, help="also run the operator of this checkout")
    uvloop.run(main(parser.parse_args()))
