"""One machine: the real agent, simulated GPUs, and a stand-in kubelet that keeps records."""

import asyncio
import collections
import contextlib
import datetime
import itertools
import json
import re
import shutil
import subprocess
import sys
import time

from tests.soak.kubelet import ReportingKubelet
from tests.soak.records import INSTANCES, POOL, WITH_MIG, WORKING_MIB, WORKS, Admission
from tests.support.cluster import Program
from vgpu_agent.state import write_atomically
from vgpu_cli.demo.kubelet import proc_root
from vgpu_cli.local.kubelet import container_id, node_manifest
from vgpu_cli.local.processes import VGPU

_GRACE_S = 30


class Node:
    """One machine, which the faults stop and start in parts."""

    def __init__(self, name, labels, models, *, kube, processes, link, on_admission, slowness):
        """`slowness` prolongs the waits of an agent that is stopped, for a loaded machine."""
        self.name = name
        self.models = models
        self.offered = sum(len(INSTANCES) if each == WITH_MIG else 1 for each in models)
        self.manifest = node_manifest(name)
        self.pool = POOL if "A100-80GB" in models else ""
        self.manifest["metadata"]["labels"] |= labels | {POOL: "true" if self.pool else "false"}
        self.gpus = []
        """As its VGPUNode lists them, once the agent has started."""
        self.lock = asyncio.Lock()
        self.folder = processes.folder / name
        self.host_root = self.folder / "host"
        self.host_root.mkdir(parents=True)
        self._proc = proc_root(self.folder)
        self._pids, self._processes_of = itertools.count(1000), {}
        self.simulate()
        flags = [
            "agent",
            f"--node-name={name}",
            f"--kubelet-dir={self.folder}",
            f"--state-dir={self.folder / 'state'}",
            f"--simulate={self.folder / 'gpus.yaml'}",
            f"--host-root={self.host_root}",
            f"--proc-root={self._proc}",
            "--poll-seconds=2",
            "--recovery-seconds=0",
        ]
        self.agent = Program(processes, f"agent-{name}", flags, link.kubeconfig)
        self._on_admission, self._slowness = on_admission, slowness
        self.skew_clock(0)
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
                await asyncio.to_thread(process.wait, _GRACE_S * self._slowness)
        finally:
            process.kill()

    def simulate(self, index=None, **state):
        self._states = {index: state}
        self._write_gpus()

    def end_processes(self):
        """Those of the pods that the kubelet no longer runs."""
        if ended := self._processes_of.keys() - self.kubelet.devices.pods.keys():
            pids = [self._processes_of.pop(uid)[0] for uid in ended]
            self._write_gpus()
            for pid in pids:
                shutil.rmtree(self._proc / str(pid))

    def skew_clock(self, seconds):
        """From the agent's next start."""
        odd = sys.executable, "-m", "tests.soak.odd_agent", seconds, self._slowness
        self.agent.launcher = odd if seconds or self._slowness > 1 else VGPU

    @property
    def skew_s(self):
        """How far the last line of the agent's log is from now."""
        stamp = re.findall(r"^\d{4}-\S+", self.agent.log, re.MULTILINE)[-1]
        return datetime.datetime.fromisoformat(stamp).timestamp() - time.time()

    @property
    def grants(self):
        path = self.folder / "state/grants.json"
        return json.loads(path.read_text())["items"] if path.exists() else ()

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
            if WORKS in admitted.pod.metadata.labels:
                self._start_process(admitted.pod.metadata.uid, environments["main"]["VGPU_GPUS"])

    def _start_process(self, uid, gpus):
        if uid not in self._processes_of:
            (folder := self._proc / str(pid := next(self._pids))).mkdir()
            (folder / "cgroup").write_text(f"0::/kubepods/{container_id(uid, 'main')}\n")
            self._processes_of[uid] = pid, gpus.split(",")
            self._write_gpus()

    def _write_gpus(self):
        places = {g["uuid"]: (g["index"], g.get("mig", {}).get("profile")) for g in self.gpus}
        found = collections.defaultdict(list)
        for pid, uuids in self._processes_of.values():
            for uuid in uuids:
                found[places[uuid]].append({"pid": pid, "memoryMiB": WORKING_MIB, "compute": 3})
        gpus = []
        for at, model in enumerate(self.models):
            gpu = {"model": model, "processes": found[at, None]}
            if model == WITH_MIG:
                instances = [{"profile": each, "processes": found[at, each]} for each in INSTANCES]
                gpu = {"model": "A100-40GB", "mig": instances}
            gpus.append(gpu | self._states.get(at, {}))
        write_atomically(self.folder / "gpus.yaml", json.dumps({"gpus": gpus}).encode())


def _slices_of(admitted):
    return {name: env for name, env in admitted.environments.items() if env}
