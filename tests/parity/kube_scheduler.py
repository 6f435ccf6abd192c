"""Asks the real kube-scheduler which nodes it finds feasible.

An extender is shown the nodes that passed every filter. Ours refuses them all, so no pod is bound.
"""

import contextlib
import json

from aiohttp import web

from tests.parity import staging
from tests.parity.scenario import NAMESPACES
from tests.support.cluster import in_parallel
from vgpu_api.client import paths
from vgpu_api.k8s import storage
from vgpu_api.k8s.pods import Pod
from vgpu_cli.local.processes import free_port

_CANARY = "zz-canary"
_PROFILES = [
    {
        "schedulerName": "default-scheduler",
        "plugins": {"multiPoint": {"disabled": [{"name": "DefaultPreemption"}]}},
    },
    {
        "schedulerName": _CANARY,
        "plugins": {
            "multiPoint": {
                "disabled": [{"name": "*"}],
                "enabled": [
                    {"name": name} for name in ("PrioritySort", "VolumeBinding", "DefaultBinder")
                ],
            }
        },
    },
]


class KubeScheduler:
    def __init__(self, plane, kube):
        self._plane = plane
        self._kube = kube
        self._port = free_port()
        self._shown = {}

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.router.add_post("/filter", self._filter)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", self._port).start()
            yield self
        finally:
            await runner.cleanup()

    async def judge(self, scenario):
        """For each probe of a staged scenario, the feasible nodes and what the pod was told.

        A new process lists everything before it schedules, so it cannot have a stale view.
        """
        self._shown = {}
        self._start()
        try:
            await self._until_volumes_are_cached()
            probes = [pod for pod in scenario.all("pods") if pod.name in scenario.probes]
            ungated = {"spec": {"schedulingGates": None}}
            await in_parallel(self._kube.patch(staging.path_of(pod), ungated) for pod in probes)
            messages = await self._plane.processes.until(self._messages, "kube-scheduler")
        finally:
            await self._plane.processes.stop("kube-scheduler", kill=True)
        return {name: (self._shown.get(name, set()), messages[name]) for name in scenario.probes}

    async def _filter(self, request):
        question = await request.json()
        self._shown[question["Pod"]["metadata"]["name"]] = set(question["NodeNames"])
        return web.json_response({"NodeNames": []})

    def _start(self):
        extender = {
            "urlPrefix": f"http://127.0.0.1:{self._port}",
            "filterVerb": "filter",
            "nodeCacheCapable": True,
            "httpTimeout": "5m",
        }
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self._plane.kubeconfig), "qps": -1},
            "leaderElection": {"leaderElect": False},
            "percentageOfNodesToScore": 100,
            "profiles": _PROFILES,
            "extenders": [extender],
        }
        path = self._plane.folder / "kube-scheduler.json"
        path.write_text(json.dumps(config))
        command = [self._plane.programs / "kube-scheduler", f"--config={path}", "--secure-port=0"]
        self._plane.processes.start("kube-scheduler", command)

    async def _until_volumes_are_cached(self):
        """The volume binder copies claims and volumes into a cache that start-up does not await.

        It copies them in order, so it has them all once a pod can use the last of each.
        """
        namespace = max(NAMESPACES)
        path = paths.pod(namespace, _CANARY)
        common = {"accessModes": ["ReadWriteOnce"]}
        size = {"storage": "1"}
        volume = common | {"capacity": size, "hostPath": {"path": "/data"}}
        claim = common | {"resources": {"requests": size}, "volumeName": _CANARY}
        pod = {
            "schedulerName": _CANARY,
            "containers": [{"name": "main", "image": "app"}],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": _CANARY}}],
        }
        metadata = {"name": _CANARY, "annotations": {storage.BIND_COMPLETED: "yes"}}
        claim_path = paths.claim(namespace, _CANARY)
        specs = {f"{paths.VOLUMES}/{_CANARY}": volume, claim_path: claim, path: pod}
        for each, spec in specs.items():
            await self._kube.post(each.rpartition("/")[0], {"metadata": metadata, "spec": spec})

        async def shown():
            return _CANARY in self._shown

        await self._plane.processes.until(shown, "kube-scheduler's caches")
        for each in reversed(specs):
            await self._kube.request("DELETE", each)

    async def _messages(self):
        """None until each probe has had its turn. The extender hears of none that fits nowhere."""
        pods = await self._kube.list(paths.PODS, Pod, {"fieldSelector": "spec.nodeName="})
        conditions = {pod.metadata.name: pod.status.condition("PodScheduled") for pod in pods}
        if any(each.reason == "SchedulingGated" for each in conditions.values()):
            return None
        return {name: condition.message for name, condition in conditions.items()}
