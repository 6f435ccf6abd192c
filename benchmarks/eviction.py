"""Times the planner alone on 1,000 full eight-GPU nodes with 100 queues."""

import gc
import random
import time

from benchmarks import rig
from tests.sharing.builders import gang_of, member
from tests.support.planning import Plan
from vgpu_operator.core.holds import Hold

NODES = 1000
SHARES = [[100], [50, 50], [25, 25, 50], [25] * 4]


def full_cluster(rng):
    plan = Plan()
    queues, leaves = rig.queues(NODES)
    for name, spec in (queues | {"owed": {"guaranteed": 3000}}).items():
        plan.add_queue(name, **spec)
    for node in (f"node-{number}" for number in range(NODES)):
        for gpu in plan.add_node(node, *[rig.GPU_MIB] * 8):
            for at, share in enumerate(rng.choice(SHARES)):
                fields = {"queue": rng.choice(leaves), "priority": rng.randrange(3), "cpu": 1}
                held = {
                    "main": [{"gpu": gpu, "memoryMiB": rig.GPU_MIB * share // 100, "cores": share}]
                }
                plan.add_running(member(f"{gpu}-{at}", cores=share, **fields), node, held)
    plan.run()
    return plan, leaves


def time_to_plan(plan, *manifests):
    """Its victims then go, so that the next request finds the cluster full and changed."""
    plan.submit(*manifests)
    began = time.monotonic()
    while not isinstance(decision := plan.planner.step(0), Hold):
        assert decision, plan.waits
        plan.carry_out(decision)
    seconds = time.monotonic() - began
    plan.carry_out(decision)
    plan.settle()
    return seconds, len(decision.victims)


def main():
    rng = random.Random(1)
    plan, leaves = full_cluster(rng)
    gc.freeze()  # As the operator does.
    gc.set_threshold(50_000, 20, 20)
    print(f"{len(plan.ledger.bookings)} running pods")
    first, _ = time_to_plan(plan, member("first", gpu=1, queue="owed"))
    print(f"the first eviction after a start, which builds the indexes: {first * 1000:.0f} ms")

    for title, limits in (
        ("a slice", {"cores": 50}),
        ("one GPU", {"gpu": 1}),
        ("8 GPUs", {"gpu": 8}),
    ):
        for rule in "preempting", "reclaiming":
            if rule == "preempting" and limits == {"gpu": 8}:
                continue  # No team has a node to itself.
            queues = [rng.choice(leaves) if rule == "preempting" else "owed" for _ in range(20)]
            pods = (
                member(f"{title}{rule}{n}", queue=q, priority=9, **limits)
                for n, q in enumerate(queues)
            )
            print(
                f"one pod {rule} {title}: {rig.in_ms([time_to_plan(plan, pod)[0] for pod in pods])}"
            )
    for gpus in 1, 4:
        seconds, victims = time_to_plan(plan, *gang_of(f"gang{gpus}-", 256, gpu=gpus, queue="owed"))
        print(f"a gang of 256 x {gpus} GPUs, evicting {victims} pods: {seconds * 1000:.0f} ms")

    plan.submit(
        *(member(f"w{n}", memory=40_000 + n, queue=rng.choice(leaves)) for n in range(5000))
    )
    plan.run()
    steps = [plan.planner.step(now) for now in range(1, 300)]
    print(f"{len(plan.waits)} pods wait: {sum(map(bool, steps))} steps of work in the next 299 s")


if __name__ == "__main__":
    main()
