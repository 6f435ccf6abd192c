"""Times the probe, the webhook and small pods while a huge gang reclaims on full nodes."""

import argparse
import asyncio
import itertools
import ssl
import time

import aiohttp
import uvloop

from benchmarks import rig
from benchmarks.responsiveness import submit_and_bind, timed
from tests.sharing.builders import indexed_gang, member
from tests.support import builders, chart
from tests.support.cluster import eventually, in_parallel
from vgpu_api.client import paths
from vgpu_cli.local.processes import free_port

GPUS = 8


async def fill(cluster, nodes):
    """One borrower on each node leaves a little room on every GPU, but none free."""

    async def borrow(node):
        await cluster.submit(builders.pod(f"low-{node}", gpu=GPUS, memory=rig.GPU_MIB - 3000))
        cards = builders.gpus(node, *[rig.GPU_MIB] * GPUS)
        held = [{"gpu": card["uuid"], "memoryMiB": rig.GPU_MIB - 3000} for card in cards]
        await cluster.bind(f"low-{node}", node, {"main": held})

    await in_parallel(borrow(f"node-{number}") for number in range(nodes))
    queue = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUQueue", "metadata": {"name": "owed"}}
    await cluster.create(paths.VGPUQUEUES, queue | {"spec": {"guaranteed": str(nodes)}})


async def repeat(call, times, pause_s):
    while True:
        times.append(await timed(call()))
        await asyncio.sleep(pause_s)


async def review(session, port):
    """Calls the webhook as the API server would, so that the server's own load is left out."""
    request = {"uid": "1", "namespace": "default", "object": member("p", memory=1000)}
    body = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
    async with session.post(f"https://127.0.0.1:{port}/pods", json=body) as response:
        assert (await response.json())["response"]["allowed"]


async def reap(cluster, operator, count):
    """Plays the kubelets, which end each victim."""
    await eventually(lambda: has_logged(operator, "by reclaim", count), within=600, every_s=1)
    ending = [pod for pod in await cluster.pods() if "deletionTimestamp" in pod["metadata"]]
    await in_parallel((cluster.delete_pod(pod["metadata"]["name"]) for pod in ending), at_once=4)


async def has_logged(operator, words, count=1):
    return operator.log.count(words) >= count


async def main(options):
    async with rig.cluster_with(options.nodes) as cluster:
        await fill(cluster, options.nodes)
        *gang, last = indexed_gang("g", options.pods, gpu=1, queue="owed")
        await cluster.submit(*gang)
        await cluster.create(paths.WEBHOOKS, await chart.webhooks_at(port := free_port()))
        operator = await cluster.start_operator(f"--webhook-port={port}")
        await submit_and_bind(cluster, "warm-up")
        await asyncio.sleep(options.nodes / 150)  # Its first reports are written meanwhile.

        anything = ssl.create_default_context()
        anything.check_hostname, anything.verify_mode = False, ssl.CERT_NONE
        session, serials = (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=anything)),
            itertools.count(),
        )
        calls = {
            "/healthz": (lambda: operator.probe("healthz"), 0.05),
            "the webhook": (lambda: review(session, port), 0.05),
            "a small pod": (lambda: submit_and_bind(cluster, f"small-{next(serials)}"), 0.2),
        }
        phases = {
            "planned": lambda: eventually(
                lambda: has_logged(operator, "WaitingForVictims"), within=300, every_s=0.2
            ),
            "its victims have gone": lambda: reap(cluster, operator, options.pods),
            "bound": lambda: eventually(
                lambda: has_logged(operator, "bound default/g", options.pods), within=600, every_s=1
            ),
        }
        await cluster.submit(last)
        times = {name: [] for name in calls}
        async with session, asyncio.TaskGroup() as group:
            callers = [
                group.create_task(repeat(call, times[name], pause_s))
                for name, (call, pause_s) in calls.items()
            ]
            for phase, wait in phases.items():
                began, before = time.monotonic(), {name: len(each) for name, each in times.items()}
                await wait()
                print(f"until {phase}: {time.monotonic() - began:.1f} s", flush=True)
                for name, each in times.items():
                    if ended := each[before[name] :]:
                        print(f"  {name}: {rig.in_ms(ended)}", flush=True)
            for caller in callers:
                caller.cancel()
        evicted, terms = map(operator.log.count, ("by reclaim", "leading as"))
        print(f"pods evicted: {evicted}; terms as leader: {terms}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--pods", type=int, default=2500)
    uvloop.run(main(parser.parse_args()))
