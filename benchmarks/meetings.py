"""How often a new pod of ours and a new one of kube-scheduler are given the same room."""

import argparse
import asyncio
import collections
import contextlib
import random

import uvloop

from benchmarks import rig
from tests.support import builders, webhook
from tests.support.cluster import eventually, reason_of
from tests.support.vacancies import OURS, THEIRS, start_kube_scheduler
from vgpu_api.client import paths
from vgpu_api.client.watching import Watch
from vgpu_api.k8s.pods import Pod

PLACES = 4
CPUS = 64
GAPS_MS = (0, 10, 30, 100)


def manifest(name, scheduler, places=1, node=None):
    limits = {"memory": 1000} if scheduler == OURS else {}
    spec = {"schedulerName": scheduler, "nodeSelector": node and {"kubernetes.io/hostname": node}}
    return builders.pod(name, cpu=places * CPUS // PLACES, spec=spec, **limits)


async def pairs(cluster, gap_ms, count):
    """Two pods are created for one node's last place. They take turns in being the first."""

    async def create(name, scheduler, after_ms):
        await asyncio.sleep(after_ms / 1000)
        await cluster.submit(manifest(name, scheduler, PLACES, "node-0"))

    async def settled():
        pods = await cluster.pods()
        bound = sum("nodeName" in pod["spec"] for pod in pods)
        return all("nodeName" in pod["spec"] or reason_of(pod) for pod in pods) and bound

    met = 0
    for number in range(count):
        first, second = [OURS, THEIRS][:: -1 if number % 2 else 1]
        await asyncio.gather(create("first", first, 0), create("second", second, gap_ms))
        met += await eventually(settled) == 2
        for pod in sorted(await cluster.pods(), key=lambda pod: "nodeName" in pod["spec"]):
            await cluster.delete_pod(pod["metadata"]["name"])
        await asyncio.sleep(
            2.2
        )  # We count a deleted rival for 2 s, which would help the next pair.
    print(f"created {gap_ms} ms apart for the last place: {met} of {count} pairs met", flush=True)


async def stream(cluster, options, load):
    """Pods of both come at random, and stay so long that they want this share of all places."""
    rng, lifetime_s = random.Random(options.seed), load * options.nodes * PLACES / options.rate
    node_of, failed = {}, set()
    is_bound = collections.defaultdict(asyncio.Event)

    def admit(pod):
        """Judges each pod as its kubelet would, in the order of the Bindings."""
        if not is_bound[pod.key].is_set():
            if list(node_of.values()).count(pod.spec.node_name) < PLACES:
                node_of[pod.key] = pod.spec.node_name
            else:
                failed.add(pod.key)
            is_bound[pod.key].set()

    async def live(name, scheduler, seconds):
        await cluster.submit(manifest(name, scheduler))
        await is_bound[key := f"default/{name}"].wait()
        await asyncio.sleep(0 if key in failed else seconds)
        await cluster.delete_pod(name)

    def release(key):
        node_of.pop(key, None)

    watch = Watch(
        cluster.kube, paths.PODS, Pod, on_change=admit, on_gone=release, fields="spec.nodeName!="
    )
    watching = asyncio.create_task(watch.run())
    async with asyncio.TaskGroup() as lives:
        for number in range(options.pods):
            await asyncio.sleep(rng.expovariate(options.rate))
            seconds = rng.uniform(0.5, 1.5) * lifetime_s
            lives.create_task(live(f"pod-{number}", rng.choice([OURS, THEIRS]), seconds))
    watching.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await watching
    print(f"{load:.0%} of the CPU wanted: {len(failed)} of {options.pods} pods failed", flush=True)


async def main(options):
    async with rig.cluster_with(options.nodes) as cluster, webhook.starter(cluster) as start:
        start_kube_scheduler(cluster)
        await start()
        for load in options.loads:
            await stream(cluster, options, load / 100)
        for gap_ms in GAPS_MS if options.pairs else ():
            await pairs(cluster, gap_ms, options.pairs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"--nodes": 10, "--rate": 5, "--pods": 500, "--pairs": 20, "--seed": 1}
    for flag, default in defaults.items():
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--loads", type=int, nargs="*", default=[50, 90, 120], metavar="PERCENT")
    uvloop.run(main(parser.parse_args()))
