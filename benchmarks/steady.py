"""Creation to binding, while pods come and go at a steady rate, beside the real kube-scheduler."""

import argparse
import asyncio
import random
import statistics
import time

import psutil
import uvloop

from benchmarks import contest, rig

WARM_UP_S = 5
LIFETIME_S = 10


async def stream(cluster, scheduler, options):
    rng, count = random.Random(options.seed), options.rate * (WARM_UP_S + options.seconds)
    process = contest.start(cluster, scheduler)
    await asyncio.sleep(5)
    observer = asyncio.create_task(
        contest.bind_times(cluster.kube, count, watching := asyncio.Event())
    )
    await watching.wait()
    created, began, cpu_before = {}, time.monotonic(), sum(process.cpu_times()[:2])

    async def live(number):
        manifest = rig.mixed_pod(rng, f"pod-{number}", scheduler)
        created[number] = time.monotonic()
        await cluster.submit(manifest)
        if number + LIFETIME_S * options.rate < count:
            await asyncio.sleep(LIFETIME_S)
            await cluster.delete_pod(f"pod-{number}")

    psutil.cpu_percent()
    async with asyncio.TaskGroup() as lives:
        for number in range(count):
            await asyncio.sleep(began + number / options.rate - time.monotonic())
            lives.create_task(live(number))
    idle = 100 - psutil.cpu_percent()
    bound, cpu_s = await observer, sum(process.cpu_times()[:2]) - cpu_before
    waits = [1000 * (bound[n] - created[n]) for n in range(options.rate * WARM_UP_S, count)]
    report(scheduler, waits, f"CPU {cpu_s / count * 1000:.2f} ms/pod   cores {idle:.0f}% idle")
    await cluster.processes.stop(scheduler)
    await contest.clear(cluster)
    return waits


def report(scheduler, waits, note):
    print(
        f"{scheduler:18} median {statistics.median(waits):.1f} ms   99th percentile "
        f"{statistics.quantiles(waits, n=100)[-1]:.1f} ms   {note}",
        flush=True,
    )


async def main(options):
    waits = {contest.THEIRS: [], contest.OURS: []}
    async with rig.cluster_with(options.nodes) as cluster:
        for turn in range(options.rounds):
            for scheduler in list(waits)[:: -1 if turn % 2 else 1]:
                waits[scheduler] += await stream(cluster, scheduler, options)
    for scheduler, pooled in waits.items():
        report(scheduler, pooled, "over all rounds")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"--nodes": 1000, "--rate": 60, "--seconds": 15, "--rounds": 3, "--seed": 1}
    for flag, default in defaults.items():
        parser.add_argument(flag, type=int, default=default)
    uvloop.run(main(parser.parse_args()))
