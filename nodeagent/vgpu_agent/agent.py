"""Builds the agent's parts, and runs them in order."""

import logging

from vgpu_agent import draining
from vgpu_agent.activity.reporter import Reporter
from vgpu_agent.deviceplugin.allocation import Allocator
from vgpu_agent.deviceplugin.plugin import DevicePlugin
from vgpu_agent.deviceplugin.pod_resources import PodResources
from vgpu_agent.deviceplugin.registration import Registration
from vgpu_agent.dra.claims import Claims
from vgpu_agent.dra.plugin import DraPlugin
from vgpu_agent.dra.registration import DraRegistration
from vgpu_agent.enforcement.enforcer import Enforcer
from vgpu_agent.gpus.sensor import Sensor
from vgpu_agent.node import leftovers
from vgpu_agent.node.events import EventRecorder
from vgpu_agent.node.publisher import Publisher
from vgpu_agent.node.view import NodeView
from vgpu_agent.options import Options
from vgpu_agent.preparation import Preparer
from vgpu_agent.reconciler import Reconciler
from vgpu_agent.resizing import Resizer
from vgpu_agent.slices.checkpoint import Checkpoint
from vgpu_agent.slices.injection import Injector
from vgpu_agent.slices.size_files import SizeFiles
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.objects import Condition
from vgpu_api.process import tasks
from vgpu_api.vgpunodes import AGENT_UNAVAILABLE

log = logging.getLogger(__name__)


class Agent:
    """Everything that runs on one node."""

    def __init__(self, kube: Kube, options: Options, sensor: Sensor) -> None:
        real = options.simulate is None
        self._is_stopping = False
        self._events = events = EventRecorder(kube)
        self.node = node = NodeView(kube, options.node_name)
        self.checkpoint = checkpoint = Checkpoint(options.state_dir / "grants.json")
        injector = Injector(
            options.host if real else None, options.cdi, has_runtime_class=options.has_runtime_class
        )
        self.enforcer = enforcer = Enforcer(
            node,
            checkpoint,
            sensor,
            events,
            host=options.host,
            state_dir=options.state_dir,
            preloads=real and options.preload,
        )
        size_files = SizeFiles(options.state_dir, are_mounted=real)
        resizer = Resizer(checkpoint, enforcer, size_files)
        self.reconciler = reconciler = Reconciler(
            options,
            node,
            sensor,
            checkpoint,
            injector,
            enforcer,
            resizer,
            events,
            self._unavailable,
            self._claims_reason,
        )
        preparer = Preparer(node, checkpoint, injector, size_files, enforcer, reconciler)
        allocator = Allocator(node, PodResources(options.kubelet_dir), checkpoint, preparer)
        plugin = DevicePlugin(allocator, reconciler)
        self._registration = Registration(options.kubelet_dir, plugin, node.changes.notify)
        self._claims = Claims(kube, node, checkpoint, preparer, events, options)
        self._dra = DraRegistration(options.kubelet_dir, DraPlugin(self._claims), node)
        self._reporter = Reporter(
            kube,
            node,
            reconciler.history,
            sizes_mib=lambda: reconciler.allocatable.ceiling_mib,
            poll_s=options.poll_s,
        )
        self._publisher = Publisher(
            kube,
            node,
            status=lambda: reconciler.status,
            totals=lambda: reconciler.allocatable.totals,
            leftovers=lambda seen: leftovers.find(
                seen, options.resource_aliases, options.kubelet_dir
            ),
        )

    def unready(self) -> str | None:
        if outage := self.reconciler.monitor.outage:
            return outage.message
        vgpunode = self.node.vgpunode
        closure = self._unavailable() or (vgpunode.status.agent_unavailable if vgpunode else None)
        return self._publisher.problem or (closure.message if closure else None)

    async def run(self) -> None:
        await tasks.race(self.node.run(), self._events.run(), self._watch_gpus())

    async def drain(self) -> None:
        """Closes the node, and returns when the agent can exit. `run` must go on meanwhile."""
        self._is_stopping = True
        self.node.changes.notify()
        if self._registration.problem is None:
            log.info("closing the node, and serving the pods that are bound to it")
            await draining.wait(self.node, self.checkpoint)

    def _unavailable(self) -> Condition | None:
        if self._is_stopping:
            reason, why = "Stopped", "the agent was stopped; check its pod if this lasts"
        elif problem := self._registration.problem:
            reason, why = "NotRegistered", problem
        else:
            return None
        return Condition(AGENT_UNAVAILABLE, "True", reason, f"no new slices: {why}")

    def _claims_reason(self) -> str:
        if not self.node.dra_drivers.has_v1:
            return "this cluster lacks resource.k8s.io/v1; upgrade to Kubernetes 1.34 or later"
        return self._claims.obstacle or self._dra.problem

    async def _watch_gpus(self) -> None:
        await self.node.sync()
        await tasks.race(self.reconciler.monitor.run(), self._serve())

    async def _serve(self) -> None:
        await self.reconciler.monitor.started.wait()
        self.reconciler.reconcile()
        await tasks.race(
            self.enforcer.run(),
            self.reconciler.run(),
            self._publisher.run(self.reconciler.reconciled),
            self._registration.run(),
            self._claims.run(),
            self._dra.run(),
            self._reporter.run(),
        )
