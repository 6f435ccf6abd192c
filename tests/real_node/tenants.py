"""Processes in slice pods, which allocate through the stub driver when they are told to."""

import asyncio
import inspect

from tests.gpu import workload
from tests.gpu.machine import Process
from tests.real_node import workloads
from tests.support.builders import MIB

CONTEXT_MIB = 518
"""What the stub driver charges each process before it allocates."""


class Tenants:
    def __init__(self, rig):
        self._rig = rig
        self._clients = []

    async def spawn(self, name, *wrapper):
        """Starts a process in a pod, through a command such as `env` if one is given."""
        python = "/usr/local/bin/python3", "-c", inspect.getsource(workload), "driver"
        plane = self._rig.plane
        own = f"--kubeconfig={plane.kubeconfig}", f"--cache-dir={plane.folder / 'cache'}"
        client = await asyncio.create_subprocess_exec(
            *(plane.programs / "kubectl", *own, "exec", "--stdin", name, "--", *wrapper, *python),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        self._clients.append(client)
        process = Process(client)
        assert await process.answer() == "ready"
        return process

    def has_library(self, name):
        """Whether the loader preloads it into a new process of the pod."""
        maps = "print(open('/proc/self/maps').read())"
        return "/libvgpu.so" in self._rig.plane.kubectl("exec", name, "--", "python3", "-c", maps)

    async def measured(self, wanted_mib):
        """Waits until the agent attributes exactly this much to each pod."""

        async def check():
            samples = await self._rig.agent_samples("vgpu_container_memory_used_bytes")
            return {s.labels["pod"]: s.value / MIB for s in samples} == wanted_mib

        await self._rig.until(check, f"the agent to measure {wanted_mib}")

    async def restart(self, name):
        """Kills a pod's container, and returns the pod once the kubelet has started another."""
        old = workloads.container_id(await self._rig.pod(name))
        self._rig.kubernetes.kill_container(old)

        async def replaced():
            pod = await self._rig.running(name)
            return workloads.container_id(pod) != old and pod

        return await self._rig.until(replaced, f"pod {name} to restart")

    async def end(self):
        for client in self._clients:
            await client.communicate(b"")
