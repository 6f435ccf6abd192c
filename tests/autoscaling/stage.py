"""A real API server with no node, on which the tests play the kubelet and the agent of each."""

import asyncio
import contextlib
import json

from tests.autoscaling import kinds
from tests.controllers.stage import is_bound, play_kubelets
from tests.support import builders, webhook
from tests.support.cluster import eventually
from vgpu_api import autoscaling, names
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.watching import Watch
from vgpu_api.k8s.objects import Node

DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
STAND_INS = paths.pods(autoscaling.STAND_INS)


class Stage:
    """Starts each node that comes, and remembers them all."""

    def __init__(self, cluster, autoscaler, start_operator):
        self.cluster, self.autoscaler = cluster, autoscaler
        self.came = {}
        """By name, the template of each node that has ever come."""
        self.agents_may_start = asyncio.Event()
        self._start_operator = start_operator
        self._tasks = []

    async def start(self, *flags, groups=kinds.ALL, steered=True):
        cluster, value = self.cluster, kinds.as_json(groups, self.autoscaler.name)
        namespace = {"apiVersion": "v1", "kind": "Namespace"}
        namespace["metadata"] = {"name": autoscaling.STAND_INS}
        await cluster.kube.apply(f"{paths.NAMESPACES}/{autoscaling.STAND_INS}", namespace, "test")
        self._kinds = {kind.name: kind for kind in groups}
        self.agents_may_start.set()
        watch = Watch(cluster.kube, paths.NODES, Node, on_change=self._seen, on_gone=str)
        self._tasks += map(asyncio.create_task, (watch.run(), play_kubelets(cluster.kube)))
        self.operator = await self._start_operator(
            *([f"--autoscaling={value}"] if steered else []),
            *flags,
            values=[f"--set-json=autoscaling={value}"],
        )
        await self.autoscaler.start(groups)

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        await self.autoscaler.stop()
        for kind in DEPLOYMENTS, DEPLOYMENTS.replace("deployments", "replicasets"):
            await self.cluster.kube.request("DELETE", kind, {"propagationPolicy": "Background"})

    async def deploy(self, pod, replicas=1):
        name = pod["metadata"]["name"]
        metadata = pod["metadata"] | {
            "name": "",
            "labels": pod["metadata"]["labels"] | {"app": name},
        }
        template = {"metadata": metadata, "spec": pod["spec"]}
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}}
        body = {"metadata": {"name": name}, "spec": spec | {"template": template}}
        await self.cluster.create(DEPLOYMENTS, body)

    async def remove(self, name):
        await self.cluster.kube.patch(f"{DEPLOYMENTS}/{name}", {"spec": {"replicas": 0}})

    async def set_queue(self, name, **spec):
        body = {"apiVersion": names.API_VERSION, "kind": "VGPUQueue", "metadata": {"name": name}}
        await self.cluster.kube.apply(f"{paths.VGPUQUEUES}/{name}", body | {"spec": spec}, "test")

    async def pods(self):
        found = await self.cluster.kube.list(paths.pods("default"), dict)
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    async def nodes(self):
        return await self.cluster.kube.list(paths.NODES, dict)

    async def until_bound(self, count):
        async def check():
            pods = list(filter(is_bound, await self.pods()))
            return len(pods) == count and pods

        return await eventually(check, within=120, every_s=0.3)

    async def until_nodes(self, count):
        async def check():
            return len(await self.nodes()) == count

        await eventually(check, within=180, every_s=0.3)

    async def has_brought(self):
        """Gives the autoscaler the time to overdo it, and returns all that it ever added."""
        await asyncio.sleep(self.autoscaler.quiet_s)
        return sorted(self.came.values())

    async def describe(self):
        """What pytest shows of a test that failed."""
        print(self.came, json.dumps(await self.cluster.kube.list(STAND_INS, dict))[:3000])
        for node in await self.nodes():
            print(node["metadata"]["name"], node["metadata"].get("annotations"), node["spec"])
        print(self.cluster.plane.processes.log_of(self.autoscaler.name).read_text()[-5000:])

    def _seen(self, node):
        if node.key not in self.came:
            self.came[node.key] = name = node.metadata.labels[autoscaling.TEMPLATE]
            self._tasks.append(asyncio.create_task(self._boot(node.key, self._kinds[name])))

    async def _boot(self, name, kind):
        """It is Ready for a while before it offers anything."""
        kube, path = self.cluster.kube, f"{paths.NODES}/{name}"

        async def offer(amounts, **status):
            status |= {"capacity": amounts, "allocatable": amounts}
            await kube.patch(f"{path}/status", {"status": status})

        with contextlib.suppress(KubeError):
            await kube.patch(path, {"metadata": {"labels": {"kubernetes.io/hostname": name}}})
            await offer(dict.fromkeys(names.RESOURCES))
            await asyncio.sleep(4)
            # Cluster Autoscaler takes a node for its group's picture once it has long been Ready.
            ready = {
                "type": "Ready",
                "status": "True",
                "lastTransitionTime": "2020-01-01T00:00:00Z",
            }
            await offer({}, conditions=[ready])
            await asyncio.sleep(2)
            await self.agents_may_start.wait()
            vgpunode = builders.vgpunode(name, kind.cards(name), pool=kind.template.pool)
            await kube.post(paths.VGPUNODES, vgpunode)
            await self.cluster.set_status(name, **vgpunode["status"])
            await offer(kind.template.capacity)


@contextlib.asynccontextmanager
async def set_up(cluster, autoscaler):
    async with webhook.starter(cluster) as start, webhook.namespace_labels(cluster) as label:
        await label(adopt="true")
        stage = Stage(cluster, autoscaler, start)
        try:
            yield stage
            await stage.describe()
        finally:
            await stage.stop()
