"""Times the planner alone on 1,000 full eight-GPU nodes with 100 queues."""

import gc
import random
import time

from benchmarks import rig
from tests.sharing.builders import gang_of, indexed_gang, member
from tests.support.planning import Plan
from vgpu_operator.core.decisions import Nominate

NODES = 1000
SHARES = [[100], [50, 50], [25, 25, 50], [25] * 4]


def full_cluster(rng, nodes=NODES, *, guarantees=True):
    """The guarantees cover the oldest pods, and so all of the first nodes."""
    plan = Plan(cpu_time=time.thread_time)
    queues, leaves = rig.queues(nodes)
    if not guarantees:
        queues = {name: spec | {"guaranteed": 0} for name, spec in queues.items()}
    for name, spec in (queues | {"owed": {"guaranteed": 4 * nodes}}).items():
        plan.add_queue(name, **spec)
    for number in range(nodes):
        fill_node(plan, rng, f"node-{number}", leaves)
    plan.run()
    return plan, leaves


def fill_node(plan, rng, node, leaves, **described):
    for gpu in plan.add_node(node, *[rig.GPU_MIB] * 8, **described):
        for at, share in enumerate(rng.choice(SHARES)):
            fields = {"queue": rng.choice(leaves), "priority": rng.randrange(3), "cpu": 1}
            held = {"main": [{"gpu": gpu, "memoryMiB": rig.GPU_MIB * share // 100, "cores": share}]}
            plan.add_running(member(f"{gpu}-{at}", cores=share, **fields), node, held)


def time_to_plan(plan, *manifests):
    """Its victims then go, so that the next request finds the cluster full and changed."""
    plan.submit(*manifests)
    began = time.thread_time()
    while not isinstance(decision := plan.planner.step(), Nominate):
        assert decision, next(iter(plan.diagnoses.values()))
        plan.carry_out(decision)
    seconds = time.thread_time() - began
    plan.carry_out(decision)
    for victim in decision.victims:
        plan.remove(victim.allocation.name)
    plan.settle()
    return seconds, len(decision.victims)


def main():
    rng = random.Random(1)
    plan, leaves = full_cluster(rng)
    gc.freeze()  # As the operator does.
    gc.set_threshold(50_000, 2, 200)
    print(f"{len(plan.view.allocations)} running pods")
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
    borrowed, _ = full_cluster(rng, guarantees=False)
    seconds, victims = time_to_plan(borrowed, *indexed_gang("indexed", NODES, gpu=1, queue="owed"))
    print(f"a gang of {NODES}, one to a node, evicting {victims} pods: {seconds * 1000:.0f} ms")

    plan.submit(
        *(member(f"w{n}", memory=40_000 + n, queue=rng.choice(leaves)) for n in range(5000))
    )
    plan.run()
    steps = [plan.step() for plan.now in range(1, 300)]
    print(
        f"{len(plan.diagnoses)} pods wait: {sum(map(bool, steps))} steps of work in the next 299 s"
    )


if __name__ == "__main__":
    main()
