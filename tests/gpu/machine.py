"""The real agent on this machine's driver, with a stand-in kubelet and real containers."""

import asyncio
import json
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.builders import MIB, pod
from tests.support.gpu_node import GpuNode
from tests.support.runc import Container
from vgpu_cli.local.kubelet import container_id
from vgpu_protos import deviceplugin_pb2 as pb

LIBVGPU = os.environ.get("VGPU_TEST_LIBVGPU")
"""The path of HAMi-core's library."""
PYTORCH = os.environ.get("VGPU_TEST_PYTORCH")
"""The path of a Python that has PyTorch."""

POLL_S = 0.5


class Driver(NamedTuple):
    folder: Path
    agent_flags: tuple[str, ...] = ()

    @classmethod
    def loaded(cls):
        """The one whose NVML this process has loaded."""
        mapped = (
            Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()
        )
        return cls(next(path.parent for path in mapped if path.name.startswith("libnvidia-ml")))


class Machine(GpuNode):
    def __init__(self, cluster, driver):
        super().__init__(cluster)
        self.driver = driver
        self.new_container = Container
        self._tenants = []

    async def start(self, *flags):
        if LIBVGPU:
            (self.state_dir / "delivered").mkdir(parents=True, exist_ok=True)
            shutil.copy(LIBVGPU, self.state_dir / "delivered/libvgpu.so")
        await self.start_kubelet()
        usual = ["--cdi=never", f"--poll-seconds={POLL_S}", *self.driver.agent_flags]
        return await self.start_agent(*usual, *flags)

    async def launch(self, name, memory, cores=None, *, library=True):
        """Starts a pod on the first GPU. Without `library`, it has escaped the preload."""
        admitted = await self.run(
            pod(name, memory=memory, cores=cores), main=[(0, memory, cores or 0)]
        )
        mounts = admitted.responses["main"].mounts
        if not library:
            mounts.remove(next(m for m in mounts if m.container_path == "/etc/ld.so.preload"))
        self._tenants.append(tenant := Tenant(self, admitted))
        return tenant

    async def polls(self, count):
        """Returns once the agent has had time for this many."""
        await asyncio.sleep((count + 1) * POLL_S)

    async def stop(self):
        for tenant in self._tenants:
            await tenant.container.kill()
        await super().stop()


class Tenant:
    """A pod of one container."""

    def __init__(self, machine, admitted):
        self.name = admitted.pod.metadata.name
        self._machine = machine
        self._admitted = admitted
        self.container = self._start()

    async def spawn(self, api="driver", *, cleared=False, **env):
        """`cleared` takes away the agent's variables, as sshd does."""
        python = PYTORCH if api == "pytorch" else sys.executable
        env = ({} if cleared else self.container.env) | env
        process = Process(
            await self.container.exec(python, "-m", "tests.gpu.workload", api, env=env)
        )
        assert await process.answer() == "ready"
        return process

    async def restart(self):
        """As the kubelet does: it calls the agent, and uses the answer that it has."""
        await self.container.kill()
        request = pb.PreStartContainerRequest(devices_ids=self._admitted.slots["main"])
        await self._machine.devices.plugin.PreStartContainer(request)
        self.container = self._start()

    async def measured(self, what="memory_used_bytes"):
        """What the agent attributes to it."""
        return await self._machine.agent.metric(f"vgpu_container_{what}", pod=self.name)

    async def measured_mib(self):
        await self._machine.polls(1)
        return int(await self.measured()) // MIB

    @property
    def shared_region(self):
        """The host's path to it."""
        response = self._admitted.responses["main"]
        inside = response.envs["CUDA_DEVICE_MEMORY_SHARED_CACHE"]
        return next(Path(m.host_path) for m in response.mounts if m.container_path == inside)

    def _start(self):
        machine, response = self._machine, self._admitted.responses["main"]
        name = container_id(self._admitted.pod.metadata.uid, "main")
        container = machine.new_container(
            machine.folder, name, response, driver=machine.driver.folder
        )
        return container.start()


class Process:
    """Has the methods of its class in workload.py."""

    def __init__(self, child):
        self._child = child

    def __getattr__(self, method):
        async def call(*arguments):
            self._child.stdin.write(json.dumps([method, *arguments]).encode() + b"\n")
            return await self.answer()

        return call

    async def answer(self):
        if not (line := await self._child.stdout.readline()):
            raise ChildProcessError(f"the workload ended with status {await self._child.wait()}")
        return json.loads(line)

    async def end(self):
        await self._child.communicate(b"")
