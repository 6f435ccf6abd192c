"""Times what people wait for, besides a bind on an idle cluster. The cases share one cluster."""

import argparse
import asyncio
import contextlib
import random
import re
import time
from pathlib import Path

import uvloop

from benchmarks import drain, replicas, rig
from tests.support import builders, chart
from tests.support.builders import pod
from tests.support.cluster import eventually
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_cli.local.processes import free_port

PODS_A_SECOND = 100
BROKEN_NODES = 20


async def timed(call):
    began = time.monotonic()
    await call
    return time.monotonic() - began


async def submit_and_bind(cluster, name, spec=None):
    await cluster.submit(pod(name, memory=1000, spec=spec))
    while not (await cluster.pod(name))["spec"].get("nodeName"):
        await asyncio.sleep(0.005)


async def lead(cluster, *flags):
    operator = await cluster.program("operator", *flags).start(ready=False)
    await eventually(lambda: "leading as" in operator.log, within=120, every_s=0.01)
    return operator


async def webhook(cluster, options):
    """What the webhook adds to creating a pod, and whether its refusals are logged as errors."""
    port, rng = free_port(), random.Random(1)
    configuration, path = await chart.webhooks_at(port), f"{paths.pods('default')}?dryRun=All"

    async def dry_runs():
        with contextlib.suppress(KubeError):
            return [await timed(cluster.create(path, rig.mixed_pod(rng, "p"))) for _ in range(300)]

    print(f"creating a pod without the webhook: {rig.in_ms(await dry_runs())}")
    await cluster.create(paths.WEBHOOKS, configuration)
    operator = await lead(cluster, f"--webhook-port={port}")
    await asyncio.sleep(3)
    print(f"creating a pod with the webhook: {rig.in_ms(await eventually(dry_runs))}")
    bad = (cluster.create(path, pod("p", cores=130)) for _ in range(20))
    refusals = sum(
        isinstance(it, KubeError) for it in await asyncio.gather(*bad, return_exceptions=True)
    )
    print(f"errors in the log after {refusals} refusals: {operator.log.count(' ERROR ')}")
    await cluster.delete(f"{paths.WEBHOOKS}/{configuration['metadata']['name']}")
    await operator.stop()


async def rows(cluster, options):
    """How late `kubectl get vgpunodes` is, while pods come to one node after another."""
    binds, usage, health = [], [], []
    busy = options.nodes - BROKEN_NODES

    async def shown(node, test):
        while not test((await cluster.get(f"{paths.VGPUNODES}/{node}"))["status"].get("usage")):
            await asyncio.sleep(0.05)

    async def arrive(number):
        name, node = f"row-{number}", f"node-{number % busy}"
        spec = {"nodeSelector": {"kubernetes.io/hostname": node}}
        if number % 25:
            await cluster.submit(pod(name, memory=1000, spec=spec))
        else:
            binds.append(await timed(submit_and_bind(cluster, name, spec)))
            usage.append(await timed(shown(node, lambda row: row["pods"] > number // busy)))

    async def fail(node):
        await cluster.set_status(node, gpus=builders.gpus(node, *[rig.GPU_MIB] * 8, healthy=False))
        health.append(await timed(shown(node, lambda row: row["ready"] == "False")))

    async def all_are_written():
        return all("usage" in it["status"] for it in await cluster.kube.list(paths.VGPUNODES, dict))

    operator = await lead(cluster)
    await eventually(all_are_written, within=120, every_s=1)
    began, count = time.monotonic(), 15 * PODS_A_SECOND
    async with asyncio.TaskGroup() as group:
        for number in range(count):
            await asyncio.sleep(began + number / PODS_A_SECOND - time.monotonic())
            group.create_task(arrive(number))
            if not number % (count // BROKEN_NODES):
                group.create_task(fail(f"node-{busy + number // (count // BROKEN_NODES)}"))
    print(f"at {PODS_A_SECOND} pods a second, a row shows health after: {rig.in_ms(health)}")
    print(f"and usage after: {rig.in_ms(usage)}")
    print(f"creation to binding meanwhile: {rig.in_ms(binds)}")
    await operator.stop()


async def flood(cluster, options):
    """Binds behind the backlog, from the moment that the operator leads."""
    operator, times = await lead(cluster, "--kube-qps=20"), []
    for number in range(30):
        if number % 10 == 5:  # Makes every waiting pod's reason worth another look.
            labels = {"n": str(number)}
            await cluster.kube.patch(f"{paths.NODES}/node-0", {"metadata": {"labels": labels}})
        times.append(await timed(submit_and_bind(cluster, f"fits-{number}")))
        await asyncio.sleep(0.2)
    print(f"the first bind behind {options.waiting} unplaceable pods: {1000 * times[0]:.0f} ms")
    print(f"later ones, at 20 writes a second: {rig.in_ms(times[1:])}")
    await operator.stop()


async def takeover(cluster, options):
    """From a leader's end to the next bind, while the backlog's reasons are being written."""
    leader = await lead(cluster)
    for how, kill in ("a clean stop", False), ("a kill", True):
        standby = await cluster.start_operator()
        await standby.logs("standing by")
        began = time.monotonic()
        await leader.stop(kill=kill)
        await submit_and_bind(cluster, f"after-{kill}".lower())
        took_s, leader = time.monotonic() - began, standby
        print(f"first bind after {how}, with {options.waiting} waiting pods: {took_s:.1f} s")
    await leader.stop()


async def memory(cluster, options):
    """The leader's peak, through a start and some scrapes."""
    operator = await lead(cluster)
    scrapes = [await timed(operator.probe("metrics")) for _ in range(5)]
    status = Path(f"/proc/{operator.process.pid}/status").read_text()
    peak_mib = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024
    print(f"/metrics: {rig.in_ms(scrapes)}")
    print(f"memory with {options.bound} bound and {options.waiting} waiting pods: {peak_mib} MiB")
    await operator.stop()


BEFORE_BACKLOG = {"webhook": webhook, "rows": rows}
BEHIND_BACKLOG = {"flood": flood, "takeover": takeover, "memory": memory}
CASES = BEFORE_BACKLOG | BEHIND_BACKLOG


def backlog(count):
    """Each has another size, and none fits."""
    rng = random.Random(1)
    sizes = rng.sample(range(rig.GPU_MIB + 1, rig.GPU_MIB + 1 + count), count)
    return (replicas.dress(pod(f"big-{size}", memory=size), rng) for size in sizes)


async def main(options):
    async def run(cases):
        for name in filter(cases.__contains__, options.cases):
            await cases[name](cluster, options)

    async with rig.cluster_with(options.nodes) as cluster:
        await run(BEFORE_BACKLOG)
        if BEHIND_BACKLOG.keys() & options.cases:
            if options.bound:
                await drain.fill(cluster, options.bound, -1)
            await cluster.submit(*backlog(options.waiting))
            await run(BEHIND_BACKLOG)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    for flag, default in {"--nodes": 1000, "--bound": 0, "--waiting": 20_000}.items():
        parser.add_argument(flag, type=int, default=default)
    uvloop.run(main(parser.parse_args()))
