"""A real agent on a real API server, with a stand-in kubelet and simulated NVML."""

import asyncio
import contextlib

import yaml

from tests.support import gpu_claims
from tests.support.cluster import eventually
from tests.support.planning import as_pod
from vgpu_agent import state
from vgpu_agent.agent import Agent
from vgpu_agent.gpus.sensor import Sensor
from vgpu_agent.host import Host
from vgpu_agent.options import Options
from vgpu_agent.simulator.library import SimulatedNvml
from vgpu_agent.simulator.machine import Machine
from vgpu_api.client import paths
from vgpu_api.k8s import requests
from vgpu_cli.local import kubelet

FAST_POLL_S = 0.2


class GpuNode:
    """The node `n`. Its host's files are a folder, and so is its /proc where the test says so."""

    def __init__(self, cluster, *, claims=False):
        self.cluster = cluster
        self.folder = cluster.folder
        self.state_dir = self.folder / "state"
        self.host = Host(self.folder / "host", proc=self.folder / "host/proc")
        self.write_on_host("/proc/sys/kernel/random/boot_id", "first boot")
        self._host_root = self.host.root if claims else None
        self.kubelet = kubelet.Kubelet(cluster.kube, "n", self.folder, host_root=self._host_root)
        self.devices = self.kubelet.devices
        self.uuids = []
        self._tasks = {}

    def write_on_host(self, path, content=""):
        self.host.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.host.path(path).write_text(content)

    def simulate(self, *gpus, **machine):
        gpus = [{"model": gpu} if isinstance(gpu, str) else gpu for gpu in gpus]
        state.write_atomically(
            self.folder / "gpus.yaml", yaml.dump({"gpus": gpus, **machine}).encode()
        )

    async def start(self, *gpus, flags=(), admit_pods=True, ready=True, **machine):
        """Runs `vgpu agent --simulate`."""
        self.simulate(*gpus, **machine)
        await self.start_kubelet(admit_pods=admit_pods)
        simulated = [f"--simulate={self.folder / 'gpus.yaml'}", f"--poll-seconds={FAST_POLL_S * 2}"]
        return await self.start_agent(*simulated, *flags, ready=ready)

    async def start_kubelet(self, *, admit_pods=True):
        if "kubelet" not in self._tasks:
            await self.cluster.kube.post(paths.NODES, kubelet.node_manifest("n"))
            self._tasks["kubelet"] = asyncio.create_task(self.kubelet.run(admit_pods=admit_pods))

    async def start_agent(self, *flags, ready=True):
        self.agent = self.cluster.program(
            "agent",
            "--node-name=n",
            f"--kubelet-dir={self.folder}",
            f"--state-dir={self.state_dir}",
            *([f"--host-root={self._host_root}"] if self._host_root else []),
            *flags,
        )
        await self.agent.start(ready=ready)
        return await self._published() if ready else None

    async def start_as_if_real(self, *gpus, **machine):
        self.simulate(*gpus, **machine)
        await self.start_kubelet()
        await self._cancel("agent")
        self.launch_as_if_real()
        await eventually(lambda: self._tasks["agent"].done() or not self.inside.unready())
        return await self._published()

    def launch_as_if_real(self):
        """Runs the agent in this process, which takes the simulated NVML for the real one."""
        self.state_dir.mkdir(exist_ok=True)
        source, history = str(self.folder / "gpus.yaml"), self.folder / "machine.json"
        self.nvml = SimulatedNvml(Machine(source, node="n", state_file=history), self.host)
        options = Options(
            node_name="n",
            kubelet_dir=self.folder,
            state_dir=self.state_dir,
            host=self.host,
            poll_s=FAST_POLL_S * 2,
        )
        self.inside = Agent(self.cluster.kube, options, Sensor(lambda: self.nvml, self.host))
        self._tasks["agent"] = asyncio.create_task(self.inside.run())

    async def restart_kubelet(self):
        await self.devices.stop()
        await self.devices.start()
        await self.until_slots(lambda slots: all(slots.values()))

    async def until_slots(self, test):
        await eventually(lambda: self.devices.devices and test(self.devices.devices))

    async def status_when(self, test):
        return await self.cluster.vgpunode_when(
            "n", lambda status: "gpus" in status and test(status)
        )

    async def until_health(self, *expected):
        return await self.status_when(
            lambda s: tuple(gpu["healthy"] for gpu in s["gpus"]) == expected
        )

    async def problem(self, kind):
        status = await self.status_when(
            lambda s: any(c["type"] == kind for c in s.get("conditions", ()))
        )
        return next(
            each["message"] for each in status.get("conditions", ()) if each["type"] == kind
        )

    async def allocatable_when(self, test):
        async def check():
            status = (await self.cluster.get(f"{paths.NODES}/n"))["status"]
            allocatable = requests.amounts(status["allocatable"])
            return allocatable if test(allocatable) else None

        return await eventually(check)

    async def set_profile(self, name="test", **spec):
        body = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUProfile", "metadata": {"name": name}}
        await self.cluster.kube.apply(f"{paths.VGPUPROFILES}/{name}", body | {"spec": spec}, "test")

    async def place(self, manifest, **containers):
        """Binds as the operator would. A slice is (GPU index, MiB) or (index, MiB, cores)."""
        name = manifest["metadata"]["name"]
        (made,) = await self.cluster.submit(manifest)
        keys = ("gpu", "memoryMiB", "cores")
        slices = {
            container: [
                dict(zip(keys, (self.uuids[at], *rest), strict=False)) for at, *rest in held
            ]
            for container, held in containers.items()
        }
        for each in made["spec"].get("resourceClaims", ()):
            await gpu_claims.reserve(self.cluster, each["resourceClaimName"], made)
        await self.cluster.bind(name, "n", slices)
        return as_pod(await self.cluster.pod(name))

    async def run(self, manifest, **containers):
        """Returns what the stand-in kubelet holds of the running pod."""
        pod = await self.place(manifest, **containers)
        status = (await self.outcome(pod.metadata.name))["status"]
        assert status["phase"] == "Running", status
        return self.devices.pods[pod.metadata.uid]

    async def outcome(self, name):
        return await self.cluster.pod_when(name, lambda pod: pod["status"]["phase"] != "Pending")

    def add_process(self, pid, admitted, container="main"):
        container_id = kubelet.container_id(admitted.pod.metadata.uid, container)
        self.write_on_host(f"/proc/{pid}/cgroup", f"0::/kubepods/podx/{container_id}\n")

    async def stop(self):
        for name in list(self._tasks):
            await self._cancel(name)

    async def _published(self):
        status = await self.status_when(lambda status: "AgentUnavailable" not in str(status))
        self.uuids = [gpu["uuid"] for gpu in status["gpus"]]
        await self.until_slots(lambda slots: any(slots.values()))
        return status

    async def _cancel(self, name):
        if task := self._tasks.pop(name, None):
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
