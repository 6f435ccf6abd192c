"""Times what people wait for: a bind behind a flood, a scrape, failover and the webhook."""

import argparse
import asyncio
import random
import time

import uvloop

from benchmarks import rig
from tests.support import chart
from tests.support.builders import pod
from tests.support.cluster import eventually
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_cli.local.processes import free_port


async def timed(call):
    began = time.monotonic()
    await call
    return time.monotonic() - began


async def submit_and_bind(cluster, name):
    await cluster.submit(pod(name, memory=1000))
    while not (await cluster.pod(name))["spec"].get("nodeName"):
        await asyncio.sleep(0.005)


async def flood(cluster, pods):
    await cluster.submit(*(pod(f"big-{n}", memory=rig.GPU_MIB + 1 + n) for n in range(pods)))
    operator = await cluster.start_operator("--kube-qps=20")
    await operator.logs("leading as")
    times = []
    for number in range(30):
        if number % 10 == 5:  # Makes every waiting pod's reason worth another look.
            await cluster.kube.patch(
                f"{paths.NODES}/node-0", {"metadata": {"labels": {"n": str(number)}}}
            )
        times.append(await timed(submit_and_bind(cluster, f"fits-{number}")))
        await asyncio.sleep(0.2)
    print(f"a bind behind {pods} unplaceable pods at 20 writes/s: {rig.in_ms(times)}")
    await operator.stop()
    await cluster.kube.request(
        "DELETE", paths.pods("default"), {"gracePeriodSeconds": 0}, timeout_s=120
    )


async def failover(cluster, leader, *, kill):
    standby = await cluster.start_operator()
    await standby.logs("standing by")
    await asyncio.sleep(3)
    leader.process.kill() if kill else leader.process.terminate()
    began = time.monotonic()
    await leader.stop(kill=kill)
    await submit_and_bind(cluster, f"after-{kill}".lower())
    print(f"failover after a {'kill' if kill else 'clean stop'}: {time.monotonic() - began:.1f} s")
    return standby


async def webhook(cluster):
    port, rng = free_port(), random.Random(1)
    configuration = await chart.webhooks_at(port)

    async def dry_runs(count):
        path = f"{paths.pods('default')}?dryRun=All"
        try:
            return [
                await timed(cluster.create(path, rig.mixed_pod(rng, "p"))) for _ in range(count)
            ]
        except KubeError:
            return None

    print(f"creating a pod without the webhook: {rig.in_ms(await dry_runs(300))}")
    await cluster.create(paths.WEBHOOKS, configuration)
    await cluster.start_operator(f"--webhook-port={port}")
    await asyncio.sleep(3)
    print(f"creating a pod with the webhook: {rig.in_ms(await eventually(lambda: dry_runs(300)))}")


async def main(options):
    async with rig.cluster_with(options.nodes) as cluster:
        await flood(cluster, options.pods)
        rng = random.Random(1)
        await cluster.submit(*(rig.mixed_pod(rng, f"pod-{n}") for n in range(options.pods)))
        operator = await cluster.start_operator()
        await operator.logs(f"bound default/pod-{options.pods - 1} ")
        await asyncio.sleep(options.pods / 300)  # Its reports follow.
        scrapes = [await timed(operator.probe("metrics")) for _ in range(5)]
        print(f"/metrics: {rig.in_ms(scrapes)}")
        await failover(cluster, await failover(cluster, operator, kill=False), kill=True)
        await webhook(cluster)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=5000)
    uvloop.run(main(parser.parse_args()))
