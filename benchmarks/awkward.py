"""The planner's CPU time for the most awkward pods and gangs, on a large and busy cluster."""

import argparse
import gc
import random
import time

from benchmarks import rig
from tests.sharing.builders import gang_of
from tests.support import awkward
from tests.support.builders import pod
from tests.support.planning import Plan
from vgpu_api.errors import InvalidError
from vgpu_operator.core.model.gangs import MAX_GANG


def busy_cluster(nodes, rng):
    plan = Plan(cpu_time=time.thread_time)
    for node in (f"node-{number}" for number in range(nodes)):
        for at, gpu in enumerate(rng.choices(plan.add_node(node, *[rig.GPU_MIB] * 8)[:6], k=10)):
            held = {"main": [{"gpu": gpu, "memoryMiB": (mib := rng.randint(1000, 8000))}]}
            labels = {"app": f"app-{rng.randrange(500)}"}
            plan.add_running(pod(f"{node}-{at}", memory=mib, cpu=1, labels=labels), node, held)
    return plan


def longest_step(plan, *manifests):
    """In milliseconds. Nothing else is planned meanwhile. Reading the last pod is a step too."""
    plan.submit(*manifests[:-1])
    began, steps = time.process_time(), []
    try:
        plan.submit(manifests[-1])
    except InvalidError:
        return f"refused in {1000 * (time.process_time() - began):.0f}"
    while decision := plan.planner.step():
        steps.append(time.process_time() - began)
        plan.carry_out(decision)
        began = time.process_time()
    return f"{1000 * max(steps):.0f}"


def main(options):
    plan = busy_cluster(options.nodes, random.Random(1))
    gc.freeze()  # As the operator does.
    gc.set_threshold(50_000, 2, 200)
    longest_step(plan, awkward.pod_terms("warm-up", 1))
    plan.remove("warm-up")
    print(f"{'ms':14}{'at the limit':>14}{'at 10,000':>16}{'a pod beside it':>18}")
    for build, most in awkward.MOST.items():
        largest = longest_step(plan, build(name := build.__name__.replace("_", ""), most))
        past = longest_step(plan, huge := build("huge", 10_000))
        plan.add_running(huge, "node-0")  # Another scheduler has no such limits.
        beside = longest_step(plan, pod("plain", memory=1000))
        print(f"{build.__name__:14}{largest:>14}{past:>16}{beside:>18}", flush=True)
        for each in name, "huge", "plain":
            plan.remove(each)
    for title, cpu in ("that fits", 1), ("that nearly fits", 40):
        size = min(MAX_GANG, options.nodes + 1)
        gang = gang_of("gang", size, gpu=1, cpu=cpu)
        if cpu > 1:
            gang[-1]["spec"]["nodeSelector"] = {"nowhere": "true"}
        print(f"a gang of {size} {title}: {longest_step(plan, *gang)} ms", flush=True)
        for each in gang:
            plan.remove(each["metadata"]["name"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    main(parser.parse_args())
