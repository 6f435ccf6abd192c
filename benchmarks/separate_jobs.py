"""What the end of one pod costs the planner while many wait, from one Job or from many."""

import time

from benchmarks import rig
from tests.support.builders import pod
from tests.support.planning import Plan

NODES, WAITING, ENDS = 100, 20_000, 100


def seconds_for_each_end(labels_of):
    plan = Plan()
    for number in range(NODES):
        plan.add_node(f"node-{number}", *[rig.GPU_MIB] * 8)
    plan.submit(*(pod(f"p{n}", gpu=1, labels=labels_of(n)) for n in range(8 * NODES + WAITING)))
    for name in list(plan.run())[:ENDS]:
        began = time.thread_time()
        plan.remove(name)
        assert len(plan.run()) == 1
        yield time.thread_time() - began


if __name__ == "__main__":
    for title, labels_of in {
        "one template": lambda number: {"job-name": "job"},
        "separate Jobs": lambda number: {"job-name": f"job-{number}"},
    }.items():
        print(f"{title}: {rig.in_ms(seconds_for_each_end(labels_of))}")
