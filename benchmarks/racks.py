"""Times the planner alone for gangs that must reclaim within a rack or a zone."""

import argparse
import gc
import random
import time

from benchmarks import rig
from benchmarks.eviction import NODES, fill_node, time_to_plan
from tests.sharing.builders import annotated, gang_of
from tests.support.planning import Plan
from vgpu_api.names import GANG_TOPOLOGY as REQUIRED
from vgpu_api.names import GANG_TOPOLOGY_PREFERRED as PREFERRED

POOLS = ["a100", "h100", "l40", "t4"]
RACK, ZONE = 20, 300  # In nodes.

GANGS = {
    "128 in one rack, just after a start": (128, {REQUIRED: "rack"}, {"gpu": 1}),
    "128 in one rack": (128, {REQUIRED: "rack"}, {"gpu": 1}),
    "128 halves in one rack": (128, {REQUIRED: "rack"}, {"cores": 50}),
    "8 in one rack": (8, {REQUIRED: "rack"}, {"gpu": 1}),
    "8 of 8 GPUs in one rack": (8, {REQUIRED: "rack"}, {"gpu": 8}),
    "128 in one zone": (128, {REQUIRED: "zone"}, {"gpu": 1}),
    "128 in few racks": (128, {PREFERRED: "rack"}, {"gpu": 1}),
    "128 in few racks of one zone": (128, {REQUIRED: "zone", PREFERRED: "rack"}, {"gpu": 1}),
    "128 anywhere": (128, {}, {"gpu": 1}),
    "1,000 in one zone": (1000, {REQUIRED: "zone"}, {"gpu": 1}),
    "1,000 in few racks": (1000, {PREFERRED: "rack"}, {"gpu": 1}),
    "1,000 anywhere": (1000, {}, {"gpu": 1}),
}


def full_cluster(rng, *, mixed):
    """The teams are guaranteed an eighth of each pool, and borrow the rest."""
    plan = Plan(cpu_time=time.thread_time)
    queues, leaves = rig.queues(NODES // len(POOLS) // 2)
    for name, spec in (queues | {"owed": {"guaranteed": NODES * 3 // 2}}).items():
        in_each = {"guaranteed": spec["guaranteed"]}
        plan.add_queue(name, parent=spec.get("parent", ""), pools=dict.fromkeys(POOLS, in_each))
    for number in range(NODES):
        labels = {"rack": f"rack-{number // RACK}", "zone": f"zone-{number // ZONE}"}
        pool = POOLS[(number if mixed else number // RACK) % len(POOLS)]
        fill_node(plan, rng, f"node-{number}", leaves, labels=labels, status={"pool": pool})
    plan.run()
    return plan


def main(options):
    plan = full_cluster(random.Random(1), mixed=options.mixed)
    gc.freeze()  # As the operator does.
    gc.set_threshold(50_000, 2, 200)
    print(f"{len(plan.view.allocations)} running pods")
    for serial, (title, (size, keys, limits)) in enumerate(GANGS.items()):
        gang = annotated(gang_of(f"gang{serial}-", size, queue="owed", **limits), keys)
        seconds, victims = time_to_plan(plan, *gang)
        nodes = (plan.view.allocations[pod["metadata"]["uid"]].node for pod in gang)
        racks = len({plan.view.node(name).node.labels["rack"] for name in nodes})
        print(f"{title}: {seconds * 1000:.0f} ms; victims: {victims}; racks: {racks}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixed", action="store_true", help="each rack has nodes of every pool")
    main(parser.parse_args())
