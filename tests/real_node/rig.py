"""The product, installed from its manifests on the real node."""

import asyncio
import contextlib
import json
import os
import re
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.real_node import workloads
from tests.real_node.kubernetes import NODE
from tests.support import chart
from tests.support.chart import NAMESPACE, REPO
from tests.support.cluster import Cluster
from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError

GPUS = 8
CHART = REPO / "manifests/chart"

STATE = "/var/lib/vgpu"
SIMULATOR_FILE = f"{STATE}/gpus.yaml"
# Not through agent.simulate, so that the agent runs with its usual privileges.
SIMULATED = f"--set=agent.extraArgs={{--simulate={SIMULATOR_FILE},--poll-seconds=1}}"
ON_THE_DRIVER = "--set=agent.extraArgs={--poll-seconds=1}"

_REPLICAS = {"operator": 2, "agent": 1, "preload": 1}
_PATIENCE_S = 180
_REGISTERED = "registered vgpu.io/gpu with the kubelet"
_TROUBLE = re.compile(r"forbidden|traceback|is invalid", re.IGNORECASE)


class Rig(Cluster):
    def __init__(self, kubernetes, kube):
        super().__init__(kubernetes.plane, kube, kubernetes.plane.folder)
        self.kubernetes = kubernetes
        self.sandbox = kubernetes.sandbox
        self.wanted_before_label = {}
        """How many pods each DaemonSet wanted while the node was ready but had no label."""

    async def install(self, flags=(SIMULATED,), source=REPO):
        kubectl = self.plane.kubectl
        self.simulate()
        kubectl("apply", "-f", source / "crds")
        await self.helm("install", "vgpu", source / "manifests/chart", "--create-namespace", *flags)
        await self.ready("operator")
        for each in await self.kube.list("/apis/apps/v1/daemonsets", dict):
            name = each["metadata"]["name"]
            self.wanted_before_label[name] = each["status"]["desiredNumberScheduled"]
        kubectl("label", "node", NODE, "vgpu.io/enabled=true")
        await self.ready("agent")
        await self.ready("preload")
        await self.submit_patiently(workloads.pod("trial", memory=1000), dryRun="All")

    async def upgrade(self, *flags):
        """For a change that replaces the agent. Returns when the new one is registered."""
        async with self._new_registration():
            await self.helm("upgrade", "vgpu", CHART, *flags, "--wait")
        await self.submit_patiently(workloads.pod("trial", memory=1000), dryRun="All")

    async def uninstall(self):
        """Leaves the state folder."""

        async def gone():
            return not await self.kube.list(paths.pods(NAMESPACE), dict)

        await self.helm("uninstall", "vgpu", "--wait")
        await self.until(gone, "our pods to go")

    async def offers(self, count):
        """Returns the VGPUNode's status, once it and the Node both show this many GPUs."""

        async def check():
            status = (await self.get(f"{paths.VGPUNODES}/{NODE}") or {}).get("status", {})
            slots = (await self.get(f"{paths.NODES}/{NODE}"))["status"]["allocatable"][names.GPU]
            gpus = status.get("gpus", ())
            return len(gpus) == count and int(slots) == sum(g["slots"] for g in gpus) and status

        return await self.until(check, f"the node to offer {count} GPUs")

    async def helm(self, *arguments):
        own = [f"--kubeconfig={self.plane.kubeconfig}", f"--namespace={NAMESPACE}"]
        env = os.environ | {"HOME": str(self.folder), "KUBECACHEDIR": str(self.folder / "cache")}
        helm = await asyncio.create_subprocess_exec(await chart.helm(), *arguments, *own, env=env)
        if code := await helm.wait():
            raise subprocess.CalledProcessError(code, ["helm", *arguments])

    def simulate(self, processes=None, **state):
        """`processes` maps a GPU's index to the MiB that each process ID holds there.

        Other keywords go into every GPU's entry.
        """
        gpus = [{"model": "A100-80GB", "processes": [], **state} for _ in range(GPUS)]
        for index, held in (processes or {}).items():
            gpus[index]["processes"] = [{"pid": pid, "memoryMiB": mib} for pid, mib in held.items()]
        file = self.sandbox.path(SIMULATOR_FILE)
        file.parent.mkdir(exist_ok=True)
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps({"gpus": gpus}))
        draft.replace(file)

    async def until(self, check, what):
        async def gently():
            return await check() or await asyncio.sleep(0.3)

        return await self.kubernetes.processes.until(gently, what, _PATIENCE_S)

    async def ready(self, component):
        """Waits until all of a component's pods are ready and none is leaving, and returns them."""

        async def check():
            pods = await self.kube.list(paths.pods(NAMESPACE), dict, _selecting(component))
            return len(pods) == _REPLICAS[component] and all(map(_is_ready, pods)) and pods

        return await self.until(check, f"the {component} to be ready")

    async def restart(self, program, **settings):
        """Returns when it is back, and the agent is registered with the kubelet."""
        async with contextlib.nullcontext() if program == "operator" else self._new_registration():
            if program == "kubelet":
                self.kubernetes.restart_kubelet(**settings)
            else:
                await self.kube.request("DELETE", paths.pods(NAMESPACE), params=_selecting(program))
                await self.ready(program)

    async def reboot(self):
        """Returns when the product is back."""
        async with self._new_registration():
            await self.kubernetes.reboot()
        await self.submit_patiently(workloads.pod("trial", memory=1000), dryRun="All")

    def log_of(self, component):
        """Of all its containers, also those that are gone."""
        files = sorted(self._keep_logs().glob(f"{NAMESPACE}_vgpu-{component}-*"))
        return "".join(file.read_text() for file in files)

    def troubles(self):
        """Log lines that show a crash, or a refusal by RBAC or by an admission policy."""
        lines = (self.log_of("operator") + self.log_of("agent")).splitlines()
        return list(filter(_TROUBLE.search, lines))

    async def agent_samples(self, name):
        (agent,) = await self.ready("agent")
        path = paths.pod(NAMESPACE, f"{agent['metadata']['name']}:8080")
        text = (await self.kube.request("GET", f"{path}/proxy/metrics")).decode()
        families = text_string_to_metric_families(text)
        return [s for family in families for s in family.samples if s.name == name]

    async def gpus(self):
        """Their UUIDs, by index."""
        status = await self.vgpunode_when(NODE, lambda status: status.get("gpus"))
        return [gpu["uuid"] for gpu in sorted(status["gpus"], key=lambda gpu: gpu["index"])]

    async def run(self, *pods):
        """Submits them all at once, and returns them when all their containers run."""
        await self.submit(*pods)
        return [await self.running(pod["metadata"]["name"]) for pod in pods]

    async def submit_patiently(self, pod, **params):
        """The webhook's Service lags behind its pods, which a new kubelet also marks unready."""

        async def admitted():
            try:
                return await self.kube.request("POST", paths.pods("default"), pod, params=params)
            except KubeError as error:
                if "failed calling webhook" not in str(error):
                    raise

        await self.until(admitted, "the webhook")

    async def running(self, name):
        async def check():
            pod = await self.pod(name)
            assert pod["status"]["phase"] != "Failed", pod["status"]
            return _is_ready(pod) and pod

        return await self.until(check, f"pod {name} to run")

    async def environment(self, pod, container="main"):
        async def check():
            path = f"{paths.pod('default', pod['metadata']['name'])}/log"
            log = await self.kube.request("GET", path, params={"container": container})
            lines = log.decode().splitlines()
            return workloads.LAST_LINE in lines and dict(line.split("=", 1) for line in lines)

        return await self.until(check, f"container {container} to print")

    async def clear(self):
        async def gone():
            return not await self.kube.list(paths.pods("default"), dict)

        self.simulate()
        await self.kube.request("DELETE", paths.VGPUPROFILES)
        await self.kube.request("DELETE", paths.pods("default"), timeout_s=_PATIENCE_S)
        await self.until(gone, "the pods to go")
        await self.kube.request("DELETE", paths.events("default"), timeout_s=_PATIENCE_S)

    @contextlib.asynccontextmanager
    async def _new_registration(self):
        registrations = self.log_of("agent").count(_REGISTERED)

        async def registered():
            return self.log_of("agent").count(_REGISTERED) > registrations

        yield
        await self.until(registered, "the agent to register again")

    def _keep_logs(self):
        """The kubelet deletes a pod's logs with it. A second link keeps even the last words."""
        kept = self.sandbox.path("/var/log/kept")
        kept.mkdir(exist_ok=True)
        for file in self.sandbox.path("/var/log/pods").glob(f"{NAMESPACE}_*/*/*.log"):
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                (kept / "-".join(file.parts[-3:])).hardlink_to(file)
        return kept


def _selecting(component):
    return {"labelSelector": f"app.kubernetes.io/component={component}"}


def _is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
