"""One machine: the real agent, simulated GPUs, and a stand-in kubelet that keeps records."""

import asyncio
import contextlib
import datetime
import json
import re
import shutil
import subprocess
import sys
import time

import yaml

from tests.soak.kubelet import ReportingKubelet
from tests.soak.records import INSTANCES, POOL, WITH_MIG, ZONE, Admission
from tests.support.cluster import Program
from vgpu_agent.state import write_atomically
from vgpu_cli.local.kubelet import node_manifest

_GRACE_S = 30
_IN_MIG_MODE = {"model": "A100-40GB", "mig": list(INSTANCES)}


class Node:
    """One machine, which the faults stop and start in parts."""

    def __init__(self, name, zone, models, *, kube, processes, link, on_admission):
        self.name = name
        self.models = models
        self.offered = sum(len(INSTANCES) if each == WITH_MIG else 1 for each in models)
        self.manifest = node_manifest(name)
        self.manifest["metadata"]["labels"][ZONE] = zone
        self.pool = POOL if "A100-80GB" in models else ""
        self.manifest["metadata"]["labels"][POOL] = "true" if self.pool else "false"
        self.lock = asyncio.Lock()
        self.folder = processes.folder / name
        self.host_root = self.folder / "host"
        self.host_root.mkdir(parents=True)
        self.simulate()
        flags = [
            "agent",
            f"--node-name={name}",
            f"--kubelet-dir={self.folder}",
            f"--state-dir={self.folder / 'state'}",
            f"--simulate={self.folder / 'gpus.yaml'}",
            f"--host-root={self.host_root}",
            "--poll-seconds=2",
            "--recovery-seconds=0",
        ]
        self.agent = Program(processes, f"agent-{name}", flags, link.kubeconfig)
        self._on_admission = on_admission
        self.is_prompt = True
        """Whether its kubelet reports the Node at once, which saves time outside the churn."""
        self._kube, self._processes = kube, processes
        self._running = self._ready_agent = self._stopping_agent = None
        self.boot()

    def boot(self):
        shutil.rmtree(self.host_root / "run", ignore_errors=True)
        self.kubelet = ReportingKubelet(self._kube, self, self._record)

    @property
    def agent_process(self):
        """It is None while no agent runs."""
        process = self._processes.running.get(self.agent.name, self._stopping_agent)
        return process if process and process.poll() is None else None

    async def agent_is_ready(self):
        """A container stays ready until it exits, since no fault outlasts the probe's patience."""
        process = self.agent_process
        if process is not self._ready_agent and await self.agent.probe("readyz"):
            self._ready_agent = process
        return process is not None and process is self._ready_agent

    async def stop_agent(self):
        """As a kubelet does, it kills an agent that outlasts its grace period."""
        self._stopping_agent = process = self._processes.running.pop(self.agent.name)
        process.terminate()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(process.wait, _GRACE_S)
        finally:
            process.kill()

    def simulate(self, index=None, **state):
        gpus = [_IN_MIG_MODE if each == WITH_MIG else {"model": each} for each in self.models]
        gpus = [gpu | (state if at == index else {}) for at, gpu in enumerate(gpus)]
        write_atomically(self.folder / "gpus.yaml", yaml.dump({"gpus": gpus}).encode())

    async def start_skewed_agent(self, seconds):
        self.agent.launcher = (sys.executable, "-m", "tests.soak.skewed", seconds)
        await self.agent.start()

    @property
    def skew_s(self):
        """How far the last line of the agent's log is from now."""
        stamp = re.findall(r"^\d{4}-\S+", self.agent.log, re.MULTILINE)[-1]
        return datetime.datetime.fromisoformat(stamp).timestamp() - time.time()

    @property
    def granted_uids(self):
        path = self.folder / "state/grants.json"
        return (
            {each["uid"] for each in json.loads(path.read_text())["items"]} if path.exists() else ()
        )

    def start_kubelet(self):
        self._running = asyncio.create_task(self.kubelet.run())

    async def stop_kubelet(self):
        """Raises what it died of, if it did."""
        if self._running:
            self._running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._running

    def _record(self, admitted):
        beside = tuple(uid for uid, each in self.kubelet.devices.pods.items() if _slices_of(each))
        if environments := _slices_of(admitted):
            self._on_admission(
                Admission(self.name, admitted.pod.metadata.uid, environments, beside)
            )


def _slices_of(admitted):
    return {name: env for name, env in admitted.environments.items() if env}
