"""The cluster under test, with the auditor looking on."""

import asyncio
import collections
import contextlib
import json
import signal
import sys
import time

from tests.soak import claims, workload
from tests.soak.auditor import Auditor
from tests.soak.kubelet import agent_pod
from tests.soak.link import Link
from tests.soak.node import Node
from tests.soak.records import AGENTS, HOSTNAME, RACK, WITH_MIG, ZONE, Gpu
from tests.support import builders, chart, dra
from tests.support.cluster import Program, eventually
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.process import tasks
from vgpu_cli.local import webhooks
from vgpu_cli.local.control_plane import ControlPlane
from vgpu_cli.local.processes import Processes, free_port

PATIENCE_S = 180
LAG_S = 2  # On a machine that keeps up.

_HISTORY = 10_000  # Watch events.
_MACHINES = (["T4"] * 3, ["A100-80GB"] * 2, ["A100-40GB", "L40S", WITH_MIG])


class Rig:
    """The first operator and the first two agents are never restarted, so that leaks add up."""

    def __init__(self, folder, seed, nodes, lag_s):
        (folder / "plane").mkdir()
        self.plane = ControlPlane(folder / "plane")
        self.processes = Processes(folder)
        self.queues = workload.queues(nodes)
        self.auditor = Auditor(workload.rules(self.queues), lag_s)
        self.on_pod = lambda name: None
        self._seed = seed
        self._count = nodes
        self._history = collections.deque(maxlen=_HISTORY)

    @contextlib.asynccontextmanager
    async def running(self):
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.plane.processes.kill_all)
            await self.plane.start()
            await self.plane.apply_crds(chart.REPO / "crds")
            # A restart of an API server loses its history. This one stays up and reads etcd's.
            witness = await self.plane.add_api_server("witness", "--watch-cache=false")
            self.kube = await stack.enter_async_context(Kube.connect(witness))
            self.links = [
                Link(self.plane, self.processes.folder, self._seed, self.auditor) for _ in range(3)
            ]
            for link in self.links:
                await stack.enter_async_context(link.running())
            stack.callback(self.processes.kill_all)
            await workload.prepare(self.kube, self.queues)
            await self._start_nodes(stack)
            self._start_controllers()
            async with self._with_claims() if dra.IS_SERVED else contextlib.nullcontext():
                await self._start_operators()
            yield self

    @property
    def veterans(self):
        return [self.operators[0], *(node.agent for node in self.nodes[:2])]

    async def leader(self):
        async def check():
            leading = [each for each in self.operators if await self.leads(each)]
            return leading[0] if len(leading) == 1 else None

        return await eventually(check, within=PATIENCE_S)

    async def leads(self, operator):
        """Only a leader that has caught up reports its holds."""
        return await operator.probe("healthz") and await operator.metric("vgpu_holds") is not None

    async def gpus_of(self, node):
        vgpunode = await self.kube.find(f"{paths.VGPUNODES}/{node.name}", dict)
        return (vgpunode or {}).get("status", {}).get("gpus", [])

    async def out_of_service(self):
        """Once the faults have stopped, every GPU must be on offer again."""
        found = []
        for node in self.nodes:
            offered = (await self.kube.get(f"{paths.NODES}/{node.name}", dict))["status"]
            healthy = sum(gpu["healthy"] for gpu in await self.gpus_of(node))
            ready = all(
                offered["allocatable"].get(f"vgpu.io/{name}", "0") != "0"
                for name in ("gpu", "memory", "cores")
            )
            ready &= not self.auditor.nodes[node.name].looks_closed
            if healthy != node.offered or not ready or not await node.agent.probe("readyz"):
                found.append(f"out of service: {node.name}, with {healthy} healthy GPUs")
        return found

    def begin_churn(self):
        for node in self.nodes:
            node.is_prompt = False

    def end_churn(self):
        for node in self.nodes:
            node.is_prompt = True
        for operator in self.operators:
            operator.process.send_signal(signal.SIGUSR1)

    async def audit(self):
        auditor = self.auditor

        def see_pod(kind, body):
            auditor.see_pod(kind, body)
            self.on_pod(body["metadata"]["name"])

        await tasks.race(
            self._follow(paths.PODS, see_pod),
            self._follow(paths.NODES, auditor.see_node),
            self._follow(paths.VGPUNODES, auditor.see_vgpunode),
            *([self._follow(paths.RESOURCE_CLAIMS, auditor.claims.see)] if dra.IS_SERVED else []),
            self._follow(paths.VGPURESERVATIONS, auditor.reservations.see),
            self._follow("/apis/batch/v1/jobs", auditor.evictions.see_job),
            *(
                self._follow("/api/v1/events", auditor.evictions.see_event, fieldSelector=chosen)
                for chosen in ("reason=Preempted", "reason=Moved", "reason=Idle")
            ),
        )

    def save_history(self, number):
        """Leaves the last watch events beside the logs, each after the time when it came."""
        lines = (b"%.3f %s\n" % (at, line.strip()) for at, line in self._history)
        (path := self.processes.folder / f"history-{number}").write_bytes(b"".join(lines))
        return path

    async def _follow(self, path, see, **params):
        """Never lists again: a gap in the history ends the run."""
        listed = await self.kube.get(path, dict, params)
        for body in listed["items"]:
            see("ADDED", body)
        params |= {"watch": "true", "resourceVersion": listed["metadata"]["resourceVersion"]}
        while True:
            async for line in self.kube.lines(path, params, silence_s=3600):
                self._history.append((time.time(), line))
                event = json.loads(line)
                assert event["type"] != "ERROR", event
                params["resourceVersion"] = event["object"]["metadata"]["resourceVersion"]
                see(event["type"], event["object"])

    async def _start_nodes(self, stack):
        kube = await stack.enter_async_context(Kube.connect(self.plane.target))
        labels = self.auditor.rules.nodes
        for at in range(self._count):
            labels[f"n{at}"] = {HOSTNAME: f"n{at}", RACK: f"r{at // 2}", ZONE: f"z{at // 2 % 3}"}
        self.nodes = [
            Node(
                f"n{at}",
                labels[f"n{at}"],
                _MACHINES[at % len(_MACHINES)],
                kube=kube,
                processes=self.processes,
                link=self.links[-1],
                on_admission=self.auditor.admitted,
                slowness=max(1, self.auditor.lag_s / LAG_S),
            )
            for at in range(self._count)
        ]
        await self.kube.post(paths.NAMESPACES, {"metadata": {"name": AGENTS}})
        for node in self.nodes:
            await self.kube.post(paths.NODES, node.manifest)
            await self.kube.post(paths.pods(AGENTS), agent_pod(node.name))
            node.start_kubelet()
            stack.push_async_callback(node.stop_kubelet)
        await asyncio.gather(*(node.agent.start() for node in self.nodes))
        for node in self.nodes:
            node.gpus = await self.gpus_of(node)
            for gpu in node.gpus:
                profile = gpu.get("mig", {}).get("profile", "")
                self.auditor.rules.gpus[gpu["uuid"]] = Gpu(
                    node.name, gpu["memoryMiB"], gpu["slots"], node.pool, profile
                )

    def _start_controllers(self):
        controllers = "job,garbagecollector" + ",resourceclaim-controller" * dra.IS_SERVED
        manager = f"--controllers={controllers}", "--kube-api-qps=200"
        for name, flags in ("kube-controller-manager", manager), ("kube-scheduler", ()):
            self.plane.processes.start(name, self.plane.command(name, *flags))

    @contextlib.asynccontextmanager
    async def _with_claims(self):
        """The first pod with a claim starts more watches, which must not look like a leak."""
        rules = self.auditor.rules
        await claims.prepare(self.kube, ["default", *rules.quotas_mib], rules.nodes)
        first = builders.pod("first", spec={"schedulingGates": [{"name": "soak.test/never"}]})
        await self.kube.post(paths.pods("default"), dra.naming(first, "none"))
        yield
        await self.kube.request("DELETE", paths.pod("default", "first"))

    async def _start_operators(self):
        """Of the webhooks there is only the one for bars, which the first operator serves."""
        ports = free_port(), free_port()
        [configuration] = chart.plain_objects("MutatingWebhookConfiguration")
        bars = [each for each in configuration["webhooks"] if each["name"] == "bar.vgpu.io"]
        await self.kube.post(
            paths.WEBHOOKS, webhooks.at_port(configuration | {"webhooks": bars}, ports[0])
        )
        self.operators = [
            Program(
                self.processes,
                f"operator-{at}",
                ["operator", f"--webhook-port={port}"],
                self.links[at].kubeconfig,
            )
            for at, port in enumerate(ports)
        ]
        self.auditor.neighbours.logs = lambda: (each.log for each in self.operators)
        for operator in self.operators:
            operator.launcher = sys.executable, "-m", "tests.soak.hurried"
            await operator.start()
