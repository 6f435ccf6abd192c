"""Node-hours over a day's rise and fall of mixed slices, against the fewest possible.

It runs the real planner on virtual time, beside the tests' model of Cluster Autoscaler.
"""

import argparse
import collections
import math
import random
import statistics
import time

from tests.autoscaling.cloud import Cloud
from tests.autoscaling.kinds import GIB, Kind
from tests.moves.builders import owned
from tests.sharing.builders import member
from vgpu_cli.node_template import sources

NODE = Kind(sources.of_model("A100-80GB", 4, "", ""))
SIZES_GIB = {4: 20, 8: 22, 12: 14, 16: 14, 24: 12, 36: 8, 48: 6, 79: 4}  # With their weights.
DAY = 24 * 60


def day_of_pods(seed, peak):
    """Returns each pod's first and last minute, its MiB, and whether a controller replaces it.

    Arrivals follow a sine, from a twentieth of `peak` an hour at night. Four in five are replicas.
    """
    rng, pods, minute = random.Random(seed), [], 0.0
    while (minute := minute + rng.expovariate(peak / 60)) < DAY:
        if rng.random() < 0.05 + 0.95 * math.sin(math.pi * minute / DAY) ** 2:
            [gib] = rng.choices(list(SIZES_GIB), list(SIZES_GIB.values()))
            lasts = 10 + rng.lognormvariate(math.log(80), 0.8)
            pods.append((int(minute), int(minute + lasts), gib * GIB, rng.random() < 0.8))
    return pods


def fewest_nodes(sizes):
    """No packing needs fewer: this is the bound L2 of Martello and Toth."""
    gpu, gpus = NODE.template.memory_mib, 0
    for least in {0, *(size for size in sizes if size <= gpu / 2)}:
        large = [size for size in sizes if size > gpu / 2]
        gaps = sum(gpu - size for size in large if gpu - size >= least)
        small = sum(size for size in sizes if least <= size <= gpu / 2)
        gpus = max(gpus, len(large) + max(0, math.ceil((small - gaps) / gpu)))
    return math.ceil(gpus / NODE.template.gpus)


def play(pods, *, steered):
    """A pod ends at its time, however long it has waited."""
    cloud = Cloud([NODE], boot_s=180, steered=steered)
    starts, ends = collections.defaultdict(list), collections.defaultdict(list)
    for number, (first, last, *_) in enumerate(pods):
        starts[first].append(number)
        ends[last].append(number)
    node_minutes, waits = 0, collections.Counter()
    for minute in range(DAY):
        names = {int(name.rstrip("'")): name for name in cloud.plan.manifests}
        for number in ends[minute]:
            cloud.plan.remove(names[number])
        for number in starts[minute]:
            _, _, mib, is_replica = pods[number]
            cloud.plan.submit((owned if is_replica else member)(str(number), memory=mib))
        cloud.run(60, every_s=60)
        node_minutes += len(cloud.machines)
        waits.update(name.rstrip("'") for name in cloud.waiting)
    return {
        "node-hours": node_minutes / 60,
        "pod-hours waited": waits.total() / 60,
        "longest wait, min": max(waits.values(), default=0),
        "evictions": len(cloud.evicted),
        "evicted into waiting": len(cloud.stranded),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=3, help="each has its own seed")
    parser.add_argument("--peak", type=int, default=150, help="pods an hour, at noon")
    options, began = parser.parse_args(), time.process_time()
    rows = collections.defaultdict(list)
    for seed in range(options.days):
        pods = day_of_pods(seed, options.peak)
        needed = [
            fewest_nodes([mib for first, last, mib, _ in pods if first <= minute < last])
            for minute in range(DAY)
        ]
        rows["fewest possible"].append({"node-hours": sum(needed) / 60, "pods": len(pods)})
        rows["fixed at the peak"].append({"node-hours": max(needed) * 24})
        rows["steered"].append(play(pods, steered=True))
        rows["left to itself"].append(play(pods, steered=False))
    fewest = statistics.mean(day["node-hours"] for day in rows["fewest possible"])
    print(f"Means of {options.days} days, on nodes of {NODE.name}:")
    for name, days in rows.items():
        means = {key: statistics.mean(day[key] for day in days) for key in days[0]}
        figures = ", ".join(f"{key} {value:.1f}" for key, value in means.items())
        print(f"{name:18} {means['node-hours'] / fewest:.3f}x  {figures}")
    print(f"{time.process_time() - began:.0f} s of CPU")


if __name__ == "__main__":
    main()
