"""Two racks of four GPUs on a real API server, and the trial that each workload goes through."""

import asyncio
import contextlib
import json

from tests.controllers import cases
from tests.sharing.builders import member
from tests.support import builders, webhook
from tests.support.cluster import Cluster, eventually, reason_of
from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.client.watching import Store
from vgpu_api.k8s.pods import Pod
from vgpu_api.process import tasks

PODS = paths.pods("default")
NODE_LABELS = {"model": "H100-80GB"}
CLAIMANTS = 5  # They leave a workload one GPU short.
_CLUSTER_SCOPED = ("ClusterQueue", "ResourceFlavor", "Topology", "VGPUQueue", "Validating", "Muta")
_MADE_BY_CONTROLLERS = ("/apis/batch/v1/{}/jobs", "/apis/apps/v1/{}/replicasets")
_ADOPTED = builders.pod("probe", spec=cases.template()["spec"] | webhook.PLAIN)


def collection_of(manifest):
    kind = manifest["kind"]
    scope = "" if kind.startswith(_CLUSTER_SCOPED) else "/namespaces/default"
    plural = f"{kind.removesuffix('y')}ies" if kind.endswith("y") else f"{kind}s"
    return f"/apis/{manifest['apiVersion']}{scope}/{plural.lower()}"


def path_of(manifest):
    return f"{collection_of(manifest)}/{manifest['metadata']['name']}"


def has_gpus(pod):
    return any(names.GPU in c["resources"].get("limits", {}) for c in pod["spec"]["containers"])


def is_bound(pod):
    return "nodeName" in pod["spec"]


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


async def play_kubelets(kube):
    """A bound pod is ready at once, and one that is told to stop fails, as on SIGTERM."""
    changes = tasks.Changes()
    pods = Store(kube, paths.PODS, Pod, fields="spec.nodeName!=", notify=changes.notify)

    async def report(pod):
        path, uid = paths.pod(pod.metadata.namespace, pod.metadata.name), {"uid": pod.metadata.uid}
        stops = pod.metadata.deletion_timestamp
        if pod.status.phase == "Pending" or (stops and not pod.finished):
            status = {
                "phase": "Failed" if stops else "Running",
                "startTime": pod.metadata.creation_timestamp,
                "conditions": [{"type": "Ready", "status": str(not stops)}],
            }
            body = {"metadata": {"resourceVersion": pod.metadata.resource_version}}
            await kube.patch(f"{path}/status", body | {"status": status}, "strategic-merge")
        elif stops:
            await kube.request("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": uid})

    async def keep_reporting():
        async for _ in changes.follow():
            for pod in list(pods.items.values()):
                try:
                    await report(pod)
                except KubeError as error:
                    if not error.is_outdated:  # A controller's webhook may be restarting.
                        changes.notify()

    await tasks.race(pods.run(), keep_reporting())


@contextlib.asynccontextmanager
async def set_up(plane, folder):
    """The operator runs with its webhooks, and has adopted the default namespace."""

    async def is_adopted():
        return webhook.mutates(await webhook.dry_run(cluster, _ADOPTED))

    async with contextlib.AsyncExitStack() as stack:
        kube = await stack.enter_async_context(Kube.connect(plane.target))
        cluster = Cluster(plane, kube, folder)
        stack.push_async_callback(cluster.empty)
        for name in "a", "b":
            cards = builders.gpus(name, *[80_000] * 4, model="NVIDIA H100 80GB HBM3")
            await cluster.add_node(name, cards=cards, labels={"rack": name, **NODE_LABELS})
            ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
            await kube.patch(f"{paths.NODES}/{name}/status", ready)
        stack.callback(asyncio.create_task(play_kubelets(kube)).cancel)
        start = await stack.enter_async_context(webhook.starter(cluster))
        operator = await start(f"--scheduler-alias={cases.PLUGINS}")
        label = await stack.enter_async_context(webhook.namespace_labels(cluster))
        await label(adopt="true")
        await eventually(is_adopted)
        yield Stage(cluster, operator, label)
    assert "Traceback" not in operator.log


class Stage:
    """Applies workloads, and follows their pods."""

    def __init__(self, cluster, operator, label):
        self.cluster, self.operator = cluster, operator
        self._label = label
        self._applied = {}

    async def apply(self, *manifests):
        for manifest in manifests:
            self._applied[path_of(manifest)] = manifest
            await self.cluster.kube.apply(path_of(manifest), manifest, "test")

    async def set_queue(self, name, **spec):
        kind = {"apiVersion": names.API_VERSION, "kind": "VGPUQueue"}
        await self.apply(kind | {"metadata": {"name": name}, "spec": spec})

    async def fire(self, cron_job, day=1):
        """The CronJob controller makes up for a run that it seems to have missed."""
        kube, path = self.cluster.kube, path_of(cron_job)
        await kube.patch(path, {"spec": {"schedule": f"0 0 {day} 1 *"}})
        await kube.patch(f"{path}/status", {"status": {"lastScheduleTime": "2020-06-01T00:00:00Z"}})

    async def pods(self):
        """The workloads' pods that are not leaving."""
        found = await self.cluster.kube.list(PODS, dict, {"labelSelector": f"{names.QUEUE}!=owner"})
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    async def until(self, test):
        async def check():
            return test(pods := await self.pods()) and pods

        return await eventually(check, within=90, every_s=0.2)

    async def until_running(self, gpu_pods):
        return await self.until(
            lambda pods: (
                sum(map(has_gpus, pods)) == gpu_pods
                and all(pod["status"]["phase"] == "Running" for pod in pods)
            )
        )

    async def until_short(self, gpu_pods, why):
        """Waits until so many GPU pods are bound, and all the others give this reason."""

        def is_short(pods):
            waiting = [reason_of(p) or "" for p in pods if has_gpus(p) and not is_bound(p)]
            bound = sum(map(has_gpus, pods)) - len(waiting)
            return bound == gpu_pods and waiting and all(why in reason for reason in waiting)

        return await self.until(is_short)

    async def go_through(self, case):
        """Under its queue's limit, within it, through a reclaim, and back. Returns its pods."""
        await self._label(adopt="true", queue=None if case.names_its_queue else cases.TEAM)
        await self.set_queue("owner", guaranteed=CLAIMANTS, namespaces=["default"])
        await self.set_queue(cases.TEAM, limit=cases.GPUS - 1)
        await self.apply(case.manifest)
        if case.manifest["kind"] == "CronJob":
            await self.fire(case.manifest)
        await self.until_short(case.bound, "[OverLimit")

        await self.set_queue(cases.TEAM, limit=cases.GPUS)
        before = await self.until_running(cases.GPUS)
        await self._until_started()
        booked = (pod["metadata"]["annotations"][names.SLICES] for pod in filter(has_gpus, before))
        assert {json.loads(each)["queue"] for each in booked} == {cases.TEAM}

        await self._reclaim(case, before)
        return await self.until_running(cases.GPUS)

    async def _until_started(self):
        await self.until(
            lambda pods: (
                not any(names.PROVISIONAL in p["metadata"].get("annotations", {}) for p in pods)
            )
        )

    async def _reclaim(self, case, before):
        claims = [member(f"claim-{n}", queue="owner", gpu=1) for n in range(CLAIMANTS)]
        for claim in await self.cluster.submit(*claims):
            await self.cluster.bound(claim["metadata"]["name"])
        lost = uids(before if case.is_gang else ())
        after = await self.until(
            lambda pods: (
                lost.isdisjoint(uids(pods)) and any(has_gpus(p) and reason_of(p) for p in pods)
            )
        )
        assert len(uids(before) - uids(after)) == (len(before) if case.is_gang else 1)
        assert sum(has_gpus(pod) and is_bound(pod) for pod in after) <= case.bound
        for claim in claims:
            await self.cluster.delete_pod(claim["metadata"]["name"])

    async def clear(self):
        kube, background = self.cluster.kube, {"propagationPolicy": "Background"}

        async def is_empty():
            for path in reversed(self._applied):
                with contextlib.suppress(KubeError):
                    await kube.request("DELETE", path, background)
            for path in _MADE_BY_CONTROLLERS:
                await kube.request("DELETE", path.format("namespaces/default"), background)
            await kube.request("DELETE", PODS, {"gracePeriodSeconds": 0})
            left = [path for path in self._applied if await self.cluster.get(path)]
            return not (left or await kube.list(PODS, dict))

        await eventually(is_empty, every_s=0.2)
        self._applied.clear()
        await self._label(adopt="true")

    async def describe(self):
        """What pytest shows of a test that failed."""
        for pod in await self.cluster.kube.list(PODS, dict):
            where = pod["spec"].get("nodeName") or pod["spec"].get("schedulingGates")
            print(pod["metadata"]["name"], pod["status"]["phase"], where or reason_of(pod))
        print(self.operator.log[-6000:])
