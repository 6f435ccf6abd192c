"""How long the leader's /metrics takes, and for how long it holds up the event loop. Offline."""

import asyncio
import gc
import gzip
import sys
import time
import urllib.request

import uvloop

from benchmarks import rig
from tests.support import builders
from tests.support.planning import Plan, as_pod
from vgpu_api.process import probes
from vgpu_cli.local.processes import free_port
from vgpu_operator import metrics
from vgpu_operator.actions import dispatcher
from vgpu_operator.core.model.reasons import Code, Diagnosis
from vgpu_operator.status.state_metrics import StateMetrics

GPUS, PODS, WAITING = 8, 10, 2  # For each node.
NAMESPACES, SCRAPES = 1000, 7


def filled(nodes):
    plan, diagnoses = Plan(), {}
    for node in range(nodes):
        uuids = plan.add_node(f"node-{node}", *[rig.GPU_MIB] * GPUS)
        for n in range(PODS):
            pod = builders.pod(f"p-{node}-{n}", memory=4000)
            pod["metadata"]["namespace"] = f"team-{(node * PODS + n) % NAMESPACES}"
            held = {"main": [{"gpu": uuids[n % GPUS], "memoryMiB": 4000}]}
            plan.add_running(pod, f"node-{node}", held)
    for n in range(WAITING * nodes):
        plan.handlers.pending_pod(as_pod(builders.pod(f"w-{n}", memory=4000)))
        diagnoses[f"w-{n}"] = Diagnosis(Code.NO_CAPACITY, "")
    plan.manifests.clear()  # The operator keeps none, and the collector would walk them.
    return StateMetrics(plan.handlers, diagnoses)


def scrape(port):
    """Compressed, as Prometheus asks for it."""
    url, began = f"http://127.0.0.1:{port}/metrics", time.monotonic()
    request = urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})
    with urllib.request.urlopen(request) as response:
        body = response.read()
    return time.monotonic() - began, body


async def scrape_beside(port, work_s):
    """Also returns the longest wait of a task that works for `work_s` in each of its turns."""
    scraping, stall = asyncio.create_task(asyncio.to_thread(scrape, port)), 0
    while not scraping.done():
        quantum_ends = time.monotonic() + work_s
        while (began := time.monotonic()) < quantum_ends:
            pass
        await asyncio.sleep(0 if work_s else 0.001)
        stall = max(stall, time.monotonic() - began)
    return *scraping.result(), stall


async def main(nodes):
    state, endpoint = filled(nodes), probes.Endpoint("127.0.0.1", free_port())
    gc.collect()
    gc.set_threshold(50_000, 2, 200)  # As the operator does.
    async with probes.serve(endpoint, metrics.REGISTRY, ready=lambda: None, more=state.text):
        for name, work_s in ("idle", 0), ("always busy", dispatcher._QUANTUM_S):
            results = [await scrape_beside(endpoint.port, work_s) for _ in range(SCRAPES)]
            times, bodies, stalls = zip(*results, strict=True)
            print(f"{nodes} nodes, planner {name}: a scrape takes {rig.in_ms(times)}")
            print(f"{nodes} nodes, planner {name}: its longest stall is {rig.in_ms(stalls)}")
    lines = gzip.decompress(bodies[0]).splitlines()
    series = sum(not line.startswith(b"#") for line in lines)
    print(f"{nodes} nodes: {series} series in {len(bodies[0]) / 2**20:.1f} MiB, compressed")


if __name__ == "__main__":
    for nodes in map(int, sys.argv[1:] or (1000, 5000)):
        uvloop.run(main(nodes))
