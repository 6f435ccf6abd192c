"""A churning mix of jobs, with a few more of them alive than the cluster has room for."""

import asyncio
import contextlib
import itertools
import json
import math
import random
import time

from tests.soak import jobs
from tests.soak.records import IDLE_AFTER_S, MIN_RUNTIME_S, POOL, Queue, Rules
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.process import tasks

_QUOTAS_MIB = {"metered": 50_000}
_PRIORITIES = {"low": 1, "high": 10}
_PODS_PER_GPU = 5
_LINGERS_S = 2, 8
_WITH_ITS_PODS = {"propagationPolicy": "Background"}


def queues(nodes):
    """Amounts are thousandths of a GPU. A node has two or three GPUs."""

    def pool(guaranteed, limit):
        return {"pools": {POOL: {"guaranteed": guaranteed * nodes, "limit": limit * nodes}}}

    return {
        "org": {"guaranteed": 800 * nodes, "limit": 1400 * nodes} | pool(200, 400),
        "research": {"parent": "org", "guaranteed": 400 * nodes, "limit": 800 * nodes}
        | {"idleAfter": f"{IDLE_AFTER_S['research']}s"},
        "serving": {"parent": "org", "guaranteed": 300 * nodes, "weight": 2} | pool(200, 300),
        "batch": {"guaranteed": 200 * nodes, "limit": 500 * nodes} | pool(0, 150),
        "default": {"minRuntime": f"{MIN_RUNTIME_S['default']}s"} | pool(0, 1000),
        "spare": {},  # Only `starve` uses it.
    }


def rules(queues):
    """The GPUs and the nodes are filled in when the agents have started."""
    tree = {}
    for name, spec in queues.items():
        in_pool = spec.get("pools", {}).get(POOL, {})
        tree[name] = Queue(spec.get("parent", ""), spec.get("limit"), in_pool.get("limit"))
    return Rules({}, {}, tree, _QUOTAS_MIB)


async def create_queue(kube, name, spec):
    def written(spec):
        amounts = {key: f"{spec[key]}m" for key in spec.keys() & {"guaranteed", "limit"}}
        pools = {"pools": {POOL: written(spec["pools"][POOL])}} if "pools" in spec else {}
        return spec | amounts | pools

    body = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUQueue", "metadata": {"name": name}}
    await kube.post(paths.VGPUQUEUES, body | {"spec": written(spec)})


async def prepare(kube, queues):
    profile = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUProfile", "metadata": {"name": POOL}}
    spec = {"nodeSelector": {"matchLabels": {POOL: "true"}}, "pool": POOL}
    await kube.post(paths.VGPUPROFILES, profile | {"spec": spec})
    for name, spec in queues.items():
        await create_queue(kube, name, spec)
    for name, value in _PRIORITIES.items():
        body = {"metadata": {"name": name}, "value": value}
        await kube.post("/apis/scheduling.k8s.io/v1/priorityclasses", body)
    for name, mib in _QUOTAS_MIB.items():
        await kube.post(paths.NAMESPACES, {"metadata": {"name": name}})
        body = {
            "metadata": {"name": "gpus"},
            "spec": {"hard": {"limits.vgpu.io/memory": f"{mib}Mi"}},
        }
        await kube.post(f"{paths.NAMESPACES}/{name}/resourcequotas", body)


class Workload:
    """Never ends the bound pods of a partial gang: that is for the operator to do."""

    def __init__(self, rig, seed):
        self.submitted = 0
        self._kube = rig.kube
        self._auditor = rig.auditor
        self._jobs = jobs.mix(seed, list(rig.auditor.rules.nodes))
        self._dice = random.Random(f"workload {seed}")
        self._is_churning = False
        self._most_alive = _PODS_PER_GPU * len(rig.auditor.rules.gpus)
        self._alive = 0
        self._news = {}
        self._ended = asyncio.Event()
        rig.on_pod = self._pod_changed

    async def churn(self):
        """Cancelling it leaves the pods as they are."""
        self._is_churning = True
        try:
            async with asyncio.TaskGroup() as group:
                for job in self._jobs:
                    while self._alive >= self._most_alive:
                        await tasks.wait_for(self._ended, None)
                    self._alive += len(job.pods)
                    group.create_task((self._live_as_job if job.manifest else self._live)(job))
        finally:
            self._is_churning = False

    async def remove_finalizers(self):
        """During the churn, it leaves their pods terminating for some seconds."""
        due = {}
        while True:
            await asyncio.sleep(0.2)
            now, pods = time.monotonic(), self._auditor.pods.values()
            lingering = [
                each for each in pods if each.terminating and jobs.FINALIZER in each.finalizers
            ]
            due = {
                p.uid: due.get(p.uid) or now + self._dice.uniform(*_LINGERS_S) for p in lingering
            }
            for each in lingering:
                if now > due[each.uid] or not (self._is_churning and each.holds):
                    own = {"$deleteFromPrimitiveList/finalizers": [jobs.FINALIZER]}
                    await self._patch(each, {"metadata": own})

    async def overfill(self):
        """So that some pods must wait, and the auditor has refusals to check."""
        for job in itertools.islice(self._jobs, int(self._most_alive / 3)):
            await self._submit(job)

    async def ask_for_resizes(self):
        """So that some growths must wait, and the auditor has answers to check."""
        for each in [each for each in self._auditor.pods.values() if each.phase == "Running"][::3]:
            if not (each.is_foreign or (each.claim and each.claim.shared)):
                await self._resize(each, self._dice.choice(jobs.RESIZES_MIB))

    async def thin_out(self):
        """Frees room at once, and nothing else happens that could wake the pods that wait."""
        alone = [each for each in self._auditor.pods.values() if each.holds and not each.gang]
        for each in alone[::2]:
            await self._delete(each, "force")

    async def starve(self):
        """Asks for more GPUs than there are, so that one of these pods must get a fence."""
        count = 2 * (len(self._auditor.rules.gpus) + 1)
        await self._submit(jobs.whole_gpus("starved", count, "spare"))

    @property
    def starved_fence(self):
        return next((each for each in self._auditor.fences if each.owner.queue == "spare"), None)

    async def ungate(self):
        """These pods are older than others of their kind, which may have fences by now."""
        for each in [each for each in self._auditor.pods.values() if each.gated]:
            await self._ungate(each)

    async def drain(self, fence):
        for each in list(self._auditor.pods.values()):
            if each.holds and each.load(each.slices) & fence.load:
                await self._delete(each, "force")

    async def clear(self):
        for namespace in "default", *_QUOTAS_MIB:
            await self._kube.request("DELETE", _jobs_in(namespace), _WITH_ITS_PODS, timeout_s=120)
            body = {"gracePeriodSeconds": 0}
            await self._kube.request("DELETE", paths.pods(namespace), body, timeout_s=120)

    def _pod_changed(self, name):
        if news := self._news.get(name.partition("-")[0]):
            news.set()

    async def _submit(self, job):
        uids = []
        if job.claim:
            await self._kube.post(_path_of(job.claim).rpartition("/")[0], job.claim)
        if job.manifest:
            await self._kube.post(_jobs_in(job.manifest["metadata"]["namespace"]), job.manifest)
            self.submitted += job.manifest["spec"]["parallelism"]
            return uids
        for body in job.pods:
            created = await self._kube.post(paths.pods(body["metadata"]["namespace"]), body)
            uids.append(json.loads(created)["metadata"]["uid"])
            self.submitted += 1
        return uids

    async def _live(self, job):
        self._news[job.name] = asyncio.Event()
        uids = await self._submit(job)

        def pods():
            return [self._auditor.pods[uid] for uid in uids if uid in self._auditor.pods]

        def is_partial():
            return self._is_partial(job)

        def is_replaced():
            return any(each.uid == uids[-1] and each.node for each in pods())

        if job.gated_s:
            await asyncio.sleep(job.gated_s)
            await self._until(job, lambda: uids[0] in self._auditor.pods, job.patience_s)
            for each in pods():
                if each.gated:
                    await self._ungate(each)
        if await self._run(job, pods) and job.replacement and pods() and not is_partial():
            await self._delete(pods()[0], "delete")
            await asyncio.sleep(job.runs_s)
            uids += await self._submit(job._replace(pods=[job.replacement], claim=None))
            await self._until(job, is_replaced, job.patience_s)
        await self._until(job, lambda: not is_partial(), job.patience_s)
        self._alive -= len(job.pods)
        self._ended.set()
        if is_partial():
            await self._end([each for each in pods() if each.waits], "force")
            await self._until(job, lambda: not is_partial(), math.inf)
        await self._end(pods(), job.ending)
        await self._forget(job)

    async def _live_as_job(self, job):
        """The Job controller replaces its pods, and the garbage collector deletes them."""
        self._news[job.name] = asyncio.Event()
        await self._submit(job)

        def pods():
            return [each for each in self._auditor.pods.values() if each.job == job.name]

        await self._run(job, pods)
        await self._until(job, lambda: not self._is_partial(job), job.patience_s)
        self._alive -= len(job.pods)
        self._ended.set()
        if job.ending == "succeed":
            for each in pods():
                if each.phase == "Running" and each.stays:
                    await self._patch(each, {"status": {"phase": "Succeeded"}}, "/status")
            await self._until(
                job, lambda: not any(p.finalizers for p in pods()), job.patience_s / 5
            )
        path = f"{_jobs_in(job.manifest['metadata']['namespace'])}/{job.name}"
        await self._kube.request("DELETE", path, _WITH_ITS_PODS)
        await self._forget(job)

    async def _run(self, job, pods):
        """Returns whether it started at all."""

        def has_started():
            return any(each.phase != "Pending" for each in pods()) and not self._is_partial(job)

        if not await self._until(job, has_started, job.patience_s):
            return False
        for mib, stands_s in job.resizes:
            for each in pods():
                if each.phase == "Running":
                    await self._resize(each, mib)
            await asyncio.sleep(stands_s)
        await asyncio.sleep(job.runs_s)
        return True

    def _is_partial(self, job):
        gang = self._auditor.gangs.get(job.name)
        return gang is not None and gang.is_partial

    async def _forget(self, job):
        if job.claim:
            await self._kube.request("DELETE", _path_of(job.claim))
        del self._news[job.name]

    async def _until(self, job, test, at_most_s):
        deadline = time.monotonic() + at_most_s
        while not test() and (left_s := deadline - time.monotonic()) > 0:
            await tasks.wait_for(self._news[job.name], min(left_s, 60))
        return test()

    async def _end(self, pods, ending):
        """Those that wait go first, so that none takes the place of one that ends."""
        for each in sorted(pods, key=lambda each: not each.waits):
            if ending == "succeed" and each.phase == "Running":
                await self._patch(each, {"status": {"phase": "Succeeded"}}, "/status")
            elif each.waits:
                await self._delete(each, "force")
        for each in pods:
            if not each.waits:
                await self._delete(each, ending)

    async def _resize(self, pod, mib):
        await self._patch(pod, {"metadata": {"annotations": {"vgpu.io/resize": f"main={mib}Mi"}}})

    async def _ungate(self, pod):
        await self._patch(pod, {"spec": {"schedulingGates": None}})

    async def _patch(self, pod, patch, subresource=""):
        with unless_gone():
            path = paths.pod(pod.namespace, pod.name) + subresource
            await self._kube.patch(path, patch, "strategic-merge")

    async def _delete(self, pod, ending):
        options = {"gracePeriodSeconds": 0} if ending == "force" else {}
        with unless_gone():
            await self._kube.request("DELETE", paths.pod(pod.namespace, pod.name), options)


def _jobs_in(namespace):
    return f"/apis/batch/v1/namespaces/{namespace}/jobs"


def _path_of(claim):
    return paths.resource_claim(claim["metadata"]["namespace"], claim["metadata"]["name"])


@contextlib.contextmanager
def unless_gone():
    try:
        yield
    except KubeError as error:
        if error.status != 404:
            raise
