"""A real API server, and short ways to fill it, run our programs on it and look at it."""

import asyncio
import contextlib
import json
import time

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from tests.support import builders
from vgpu_api import names, resizes
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s import timestamp
from vgpu_api.k8s.objects import Object
from vgpu_api.k8s.pods import Pod
from vgpu_cli.local.processes import VGPU, Processes, free_port
from vgpu_operator.writing import claim_patches

LEASE = "/apis/coordination.k8s.io/v1/namespaces/default/leases/vgpu-operator"
_NOT_REFUSED = (None, "SchedulingGated", "Provisioning")
_EMPTIED = [
    paths.NODES,
    paths.VGPUNODES,
    paths.VGPUACTIVITIES,
    paths.VGPUPROFILES,
    paths.VGPUQUEUES,
    paths.VGPURESERVATIONS,
    paths.VOLUMES,
    paths.events("default"),
    "/api/v1/namespaces/default/resourcequotas",
    "/api/v1/namespaces/default/limitranges",
    "/api/v1/namespaces/default/persistentvolumeclaims",
    "/apis/policy/v1/namespaces/default/poddisruptionbudgets",
    "/apis/coordination.k8s.io/v1/namespaces/default/leases",
    f"{paths.STORAGE}/storageclasses",
    f"{paths.DRA}/namespaces/default/resourceclaims",
    f"{paths.DRA}/namespaces/default/resourceclaimtemplates",
    paths.RESOURCE_SLICES,
    paths.DEVICE_CLASSES,
]


async def eventually(check, *, within=45, every_s=0.05):
    """Returns the first true result. The limit is generous: no test measures speed."""
    deadline = time.monotonic() + within
    while True:
        result = check()
        if result := await result if asyncio.iscoroutine(result) else result:
            return result
        assert time.monotonic() < deadline, f"still false after {within} s: {check}"
        await asyncio.sleep(every_s)


async def in_parallel(calls, at_once=32):
    limit = asyncio.Semaphore(at_once)

    async def limited(call):
        async with limit:
            return await call

    return await asyncio.gather(*map(limited, calls))


def slices_of(pod):
    return json.loads(pod["metadata"]["annotations"][names.SLICES])["containers"]


class Program:
    """A running `vgpu operator` or `vgpu agent`."""

    def __init__(self, processes, name, arguments, kubeconfig):
        self.name = name
        self.launcher = VGPU
        self.port = free_port()
        self._processes = processes
        self._arguments = [*arguments, "--host=127.0.0.1", f"--http-port={self.port}"]
        self._env = {"KUBECONFIG": str(kubeconfig)}

    @property
    def log(self):
        return self._processes.log_of(self.name).read_text()

    @property
    def process(self):
        return self._processes.running[self.name]

    async def start(self, *, ready=True):
        self._processes.start(self.name, [*self.launcher, *self._arguments], self._env)
        await self._processes.until(lambda: self.probe("readyz" if ready else "healthz"), self.name)
        return self

    async def stop(self, *, kill=False):
        return await self._processes.stop(self.name, kill=kill)

    async def logs(self, words):
        await eventually(lambda: words in self.log)

    async def probe(self, name):
        with contextlib.suppress(aiohttp.ClientError):
            return (await self._get(name))[0] == 200

    async def samples(self):
        families = text_string_to_metric_families((await self._get("metrics"))[1])
        return [sample for family in families for sample in family.samples]

    async def metric(self, name, **labels):
        """The sum of the samples that have these labels, or None where there are none."""
        samples = await self.samples()
        found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(found) if found else None

    async def reports(self, name, value, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await eventually(reached)

    async def _get(self, path):
        async with aiohttp.request("GET", f"http://127.0.0.1:{self.port}/{path}") as response:
            return response.status, await response.text()


class Cluster:
    """One test's use of the API server, with the programs that it has started."""

    def __init__(self, plane, kube, folder):
        self.plane = plane
        self.kube = kube
        self.folder = folder
        self.processes = Processes(folder)
        self._programs = 0

    def program(self, *arguments, kubeconfig=None):
        self._programs += 1
        name = f"{arguments[0]}-{self._programs}"
        return Program(self.processes, name, arguments, kubeconfig or self.plane.kubeconfig)

    async def start_operator(self, *flags, kubeconfig=None):
        return await self.program("operator", *flags, kubeconfig=kubeconfig).start()

    async def vgpu(self, *arguments, stdin=b"", kubeconfig=None):
        """Returns the exit code, and all that the command printed."""
        child = await asyncio.create_subprocess_exec(
            *("env", f"KUBECONFIG={kubeconfig or self.plane.kubeconfig}", *VGPU, *arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output, _ = await child.communicate(stdin)
        return child.returncode, output.decode()

    async def create(self, path, body):
        return json.loads(await self.kube.post(path, body))

    async def get(self, path):
        return await self.kube.find(path, dict)

    async def delete(self, path):
        await self.kube.request("DELETE", path, {"gracePeriodSeconds": 0})

    async def add_node(self, name, *sizes_mib, cards=None, status=None, **node):
        """A Node and its VGPUNode, as if an agent had reported them. Returns the GPUs' UUIDs."""
        cards = cards or builders.gpus(name, *sizes_mib)
        await self.kube.post(paths.NODES, builders.node(name, cards, **node))
        if cards:
            vgpunode = builders.vgpunode(name, cards, **(status or {}))
            await self.kube.post(paths.VGPUNODES, vgpunode)
            await self.set_status(name, **vgpunode["status"])
        return [card["uuid"] for card in cards]

    async def set_status(self, vgpunode, **status):
        await self.kube.patch(f"{paths.VGPUNODES}/{vgpunode}/status", {"status": status})

    async def report_activity(self, node, *pods, age_s=0, gpus=None):
        """As the node's agent would."""
        status = {"measuredAt": timestamp.text(self.kube.clock.now() - age_s), "pods": pods}
        status["gpuMemoryMiB"] = gpus or {}
        body = {"apiVersion": names.API_VERSION, "kind": "VGPUActivity", "metadata": {"name": node}}
        await self.kube.apply(f"{paths.VGPUACTIVITIES}/{node}", body | {"status": status}, "test")

    async def submit(self, *pods):
        calls = (self.create(paths.pods(pod["metadata"]["namespace"]), pod) for pod in pods)
        return await in_parallel(calls)

    async def bind(self, name, node, containers):
        """As the operator would."""
        uid = (await self.pod(name))["metadata"]["uid"]
        annotation = json.dumps({"v": 1, "uid": uid, "containers": containers})
        metadata = {"name": name, "annotations": {names.SLICES: annotation}}
        binding = {"metadata": metadata, "target": {"name": node}}
        await self.kube.post(f"{paths.pod('default', name)}/binding", binding)

    async def pod(self, name):
        return await self.get(paths.pod("default", name))

    async def pods(self):
        return await self.kube.list(paths.PODS, dict)

    async def delete_pod(self, name):
        await self.delete(paths.pod("default", name))

    async def set_phase(self, name, phase):
        await self.kube.patch(f"{paths.pod('default', name)}/status", {"status": {"phase": phase}})

    async def resize(self, name, sizes):
        annotations = {names.RESIZE: sizes}
        await self.kube.patch(
            paths.pod("default", name), {"metadata": {"annotations": annotations}}
        )

    async def resize_answer(self, name, reason, words=""):
        """Waits for the pod's resize to have this reason and these words, and returns the pod."""

        def is_answered(pod):
            answer = resizes.answer_of(msgspec.convert(pod, Pod))
            return answer and answer.reason == reason and words in answer.message

        return await self.pod_when(name, is_answered)

    async def pod_when(self, name, test):
        async def check():
            pod = await self.pod(name)
            return pod if pod and test(pod) else None

        return await eventually(check)

    async def bound(self, name):
        return await self.pod_when(name, lambda pod: pod["spec"].get("nodeName"))

    async def waiting(self, name, words=""):
        """Waits for the pod's reason to hold these words, and returns it."""
        pod = await self.pod_when(name, lambda pod: (why := reason_of(pod)) and words in why)
        assert "nodeName" not in pod["spec"]
        return reason_of(pod)

    async def settled(self):
        """Waits until each pod is bound or has a reason, and returns them all."""

        async def check():
            pods = await self.pods()
            return all(pod["spec"].get("nodeName") or reason_of(pod) for pod in pods) and pods

        return await eventually(check)

    async def vgpunode_when(self, name, test):
        async def check():
            status = (await self.get(f"{paths.VGPUNODES}/{name}") or {}).get("status")
            return status if status and test(status) else None

        return await eventually(check)

    async def events(self, name, reason):
        fields = f"involvedObject.name={name},reason={reason}"
        events = await self.kube.list("/api/v1/events", dict, {"fieldSelector": fields})
        return [event["message"] for event in events]

    async def event(self, name, reason):
        return (await eventually(lambda: self.events(name, reason)))[0]

    async def empty(self):
        self.processes.kill_all()
        for namespace in {pod["metadata"]["namespace"] for pod in await self.pods()}:
            body = {"gracePeriodSeconds": 0}
            await self.kube.request("DELETE", paths.pods(namespace), body, timeout_s=120)
        with contextlib.suppress(KubeError):
            for claim in await self.kube.list(paths.RESOURCE_CLAIMS, Object):
                path = paths.resource_claim(claim.metadata.namespace, claim.metadata.name)
                await claim_patches.send(self.kube, path, {"metadata": {"finalizers": []}})
        for path in _EMPTIED:
            with contextlib.suppress(KubeError):
                await self.kube.request("DELETE", path, timeout_s=120)


def reason_of(pod):
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition.get("reason") not in _NOT_REFUSED:
            return condition["message"]
    return None
