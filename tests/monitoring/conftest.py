"""The demo cluster under a real Prometheus, with one more node where things go wrong."""

import shutil
import tempfile
import types
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from tests.monitoring import rendered
from tests.monitoring.prometheus import Prometheus
from tests.support.builders import pod
from tests.support.chart import REPO
from tests.support.cluster import Cluster, Program, eventually
from tests.support.gpu_node import GpuNode
from vgpu_agent.usage_metrics import UsageCollector
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.process import probes
from vgpu_cli.demo import cluster as demo
from vgpu_cli.demo import workload
from vgpu_cli.local.control_plane import ControlPlane
from vgpu_cli.local.processes import free_port


@pytest.fixture(scope="module")
async def watched():
    plane = ControlPlane(Path(tempfile.mkdtemp(prefix="vgpu-")))  # Short: it holds sockets.
    objects = await rendered.objects()
    prometheus, registry = Prometheus(objects), CollectorRegistry()
    endpoint = probes.Endpoint("127.0.0.1", free_port())
    try:
        await plane.start()
        await plane.apply_crds(REPO / "crds")
        async with (
            Kube.connect(plane.target) as kube,
            probes.serve(endpoint, registry, ready=lambda: None),
        ):
            cluster = Cluster(plane, kube, plane.folder / "n")
            ports = {"operator": await demo.start_operator(plane, kube), "n": endpoint.port}
            ports |= await demo.add_nodes(plane, kube, workload.NODES)
            await demo.until_pods_are_admitted(plane, kube)
            standby = Program(plane.processes, "standby", ["operator"], plane.kubeconfig)
            await start_scraping(plane.processes, prometheus, ports, standby)
            await demo.run_workload(plane, kube)
            await cluster.submit(pod("chatbot", memory=4096, annotations={"vgpu.io/models": "T4"}))
            await demo.run_gang(plane, kube)
            node = GpuNode(cluster)
            try:
                await make_trouble(cluster, node)
                registry.register(UsageCollector(node.inside))
                yield types.SimpleNamespace(
                    prometheus=prometheus,
                    dashboard=rendered.dashboard(objects),
                    standby=standby,
                    node=node,
                )
            finally:
                await node.stop()
    finally:
        plane.processes.kill_all()
        shutil.rmtree(plane.folder)


async def start_scraping(processes, prometheus, ports, standby):
    """Before the workload, so that rates see it.

    Each is scraped as two pods, which is how a change of leader or a new agent looks for a while.
    """
    agents = [(node, port) for node, port in ports.items() if node != "operator"]
    operators = [("big", ports["operator"])] * 2 + [("small", standby.port)]
    await prometheus.start(processes, {"vgpu-operator": operators, "vgpu-agent": agents * 2})
    await standby.start()
    await processes.until(
        lambda: prometheus.has_scraped(len(operators) + 2 * len(agents)), "scrapes"
    )


async def make_trouble(cluster, node):
    """The demo has no processes on its GPUs, no faults and no quota. Here the library is missing,
    GPU 0 fails, and a pod on the other two exceeds its slice by too little to be evicted."""
    broken = {"model": "L4", "xids": [79]}
    await node.start_as_if_real("L4", "L4", "L4")
    node.simulate(broken, "L4", "L4")
    await node.until_health(False, True, True)
    await cluster.create("/api/v1/namespaces", {"metadata": {"name": "ml"}})
    quota = {"metadata": {"name": "q"}, "spec": {"hard": {"limits.vgpu.io/memory": "8000Mi"}}}
    await cluster.create("/api/v1/namespaces/ml/resourcequotas", quota)
    rules = {"vgpu.io/models": "L4", "vgpu.io/preload": "false"}
    greedy = pod("greedy", gpu=2, memory=1000, cores=10, annotations=rules)
    greedy["metadata"]["namespace"] = "ml"
    [created] = await cluster.submit(greedy)
    node.add_process(1, await eventually(lambda: node.devices.pods.get(created["metadata"]["uid"])))
    busy = {"model": "L4", "processes": [{"pid": 1, "memoryMiB": 1200, "compute": 25}]}
    node.simulate(broken, busy, busy)
    await cluster.add_node("agentless", 10_000)
    pooled = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUQueue", "metadata": {"name": "pooled"}}
    pooled["spec"] = {"pools": {"h100": {"guaranteed": 1, "limit": 2}}}
    await cluster.create(paths.VGPUQUEUES, pooled)
