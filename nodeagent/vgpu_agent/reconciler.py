"""Works out what the node advertises, from what NVML and the API server say."""

import asyncio
import collections
import logging
import time
from collections.abc import Callable

from vgpu_agent.activity import samples
from vgpu_agent.activity.history import History
from vgpu_agent.enforcement.enforcer import Enforcer
from vgpu_agent.gpus.cards import Card
from vgpu_agent.gpus.faults import Fault, Faults
from vgpu_agent.gpus.load import LoadSampler
from vgpu_agent.gpus.monitor import Monitor
from vgpu_agent.gpus.sensor import Sensor, Survey
from vgpu_agent.node import capacity, plugin_conflicts
from vgpu_agent.node.allocatable import Allocatable, GracePeriod
from vgpu_agent.node.capacity import Allocated, Capacity, Inputs
from vgpu_agent.node.events import EventRecorder
from vgpu_agent.node.runtime import RuntimeSettings
from vgpu_agent.node.view import NodeView
from vgpu_agent.options import Options
from vgpu_agent.resizing import Resizer
from vgpu_agent.slices.chargeback import Chargeback
from vgpu_agent.slices.checkpoint import Checkpoint
from vgpu_agent.slices.injection import Injector
from vgpu_agent.slices.stranded import StrandedPods
from vgpu_api import slices
from vgpu_api.client.events import Event, Subject
from vgpu_api.k8s import requests
from vgpu_api.k8s.objects import Condition
from vgpu_api.k8s.pods import Pod
from vgpu_api.process.tasks import Changes
from vgpu_api.vgpunodes import AGENT_UNAVAILABLE, RUNTIME_NOT_READY, AgentStatus

log = logging.getLogger(__name__)

_BETWEEN_ROUNDS_S = 0.1
_GRACE_POLLS = 2
_LEAST_GRACE_S = 2
_LOGGED_ELSEWHERE = ("NVMLUnavailable", AGENT_UNAVAILABLE)


class Reconciler:
    """Keeps `status` and `allocatable` up to date, and notifies `reconciled` after each round."""

    def __init__(
        self,
        options: Options,
        node: NodeView,
        sensor: Sensor,
        checkpoint: Checkpoint,
        injector: Injector,
        enforcer: Enforcer,
        resizer: Resizer,
        events: EventRecorder,
        unavailable: Callable[[], Condition | None],
        claims_reason: Callable[[], str],
    ) -> None:
        """`unavailable` says why the agent cannot serve pods, and `claims_reason` why no claims."""
        self.capacity = Capacity()
        self.status = AgentStatus()
        self.chargeback = Chargeback()
        self.history = History(options.state_dir / "activity.json", poll_s=options.poll_s)
        self.reconciled = Changes()
        self._options = options
        self._node = node
        self._checkpoint = checkpoint
        self._injector = injector
        self._enforcer = enforcer
        self._resizer = resizer
        self._events = events
        self._unavailable = unavailable
        self._claims_reason = claims_reason
        self._grace = GracePeriod(max(_LEAST_GRACE_S, _GRACE_POLLS * options.poll_s))
        self._stranded = StrandedPods(events.record_rarely)
        self._load = LoadSampler()
        self._leak: Condition | None = None
        self.faults = Faults(
            options.state_dir / "faults.json",
            boot_id=options.host.boot_id(),
            quiet_s=options.recovery_s,
            on_change=self._health_changed,
        )
        self.monitor = Monitor(
            sensor,
            self.faults,
            options.xids,
            poll_s=options.poll_s,
            on_survey=self._measure,
            notify=node.changes.notify,
            labels=lambda: node.node.metadata.labels if node.node else {},
        )

    @property
    def allocatable(self) -> Allocatable:
        return self._grace.allocatable

    @property
    def cards(self) -> list[Card]:
        """The GPUs that NVML lists, and those that have failed and left its list."""
        failed = {uuid: fault.card for uuid, fault in self.faults.by_gpu.items()}
        return list((failed | {card.uuid: card for card in self.monitor.survey.cards}).values())

    async def run(self) -> None:
        async for _ in self._node.changes.follow(at_least_every_s=self._options.poll_s):
            self.reconcile()
            await asyncio.sleep(_BETWEEN_ROUNDS_S)

    def reconcile(self) -> None:
        pods, survey, outage = self._node.live_pods, self.monitor.survey, self.monitor.outage
        self._checkpoint.keep_only({pod.metadata.uid for pod in pods})
        self._enforcer.reconcile(survey.driver_version)
        self._resizer.reconcile(pods, self.allocatable.ceiling_mib)
        if outage:
            self._enforcer.forget_measurements()
            self._stranded.interrupt()
            self.history.interrupt(time.monotonic())
        if vgpunode := self._node.vgpunode:
            self.faults.clear(vgpunode.spec.cleared_faults, survey)
        conflict = plugin_conflicts.find(
            self._node.node,
            pods,
            plugin_conflicts.RESOURCES + self._options.resource_aliases,
            vgpunode.metadata.creation_timestamp if vgpunode else None,
            self._node.dra_drivers.names,
        )
        cdi_names = self._injector.cdi_names(survey.cards, self._node.runtime)
        obstacle = self._injector.obstacle(survey.cards, cdi_names)
        awaits_runtime = obstacle is not None and obstacle.type == RUNTIME_NOT_READY
        unavailable = self._unavailable()
        inputs = Inputs(
            survey=survey,
            cards=self.cards,
            faults=self.faults.affecting(self.cards),
            outage=outage.message if outage else "",
            foreign_mib=self._enforcer.foreign.mib,
            profile=self._node.profile,
            in_conflict=conflict is not None,
            is_closed=awaits_runtime or unavailable is not None,
            cdi=cdi_names,
            has_gpu_operator=self._options.host.has_gpu_operator(),
            allocated=self._allocated(pods),
            spare=self._resizer.spare,
        )
        self.capacity = capacity.compute(inputs, self.allocatable)
        self._set_status(
            outage and Condition("NVMLUnavailable", "True", outage.reason, outage.message),
            conflict,
            obstacle,
            self.capacity.skipped,
            self._enforcer.levels.shortfall,
            self._leak,
            unavailable,
        )
        now = time.monotonic()
        is_published = vgpunode is not None and vgpunode.status.gpus == self.status.gpus
        self._grace.update(self.capacity.allocatable, now, is_published=is_published)
        self.chargeback.update(
            pods, self._checkpoint, self.allocatable.ceiling_mib, self.status.gpus, now
        )
        self.reconciled.notify()

    def _set_status(self, *problems: Condition | None) -> None:
        conditions = tuple(filter(None, problems))
        for condition in conditions:
            if condition not in self.status.conditions and condition.type not in _LOGGED_ELSEWHERE:
                log.warning("%s", condition.message)
        claims_reason = self._claims_reason()
        self.status = AgentStatus(
            enforcement=self._enforcer.levels.best.value,
            simulated=self._options.simulate is not None,
            driver_version=self.monitor.survey.driver_version,
            boot_id=self._node.boot_id,
            pool=self._node.profile.pool,
            claims=not claims_reason,
            claims_reason=claims_reason,
            gpus=tuple(gpu.status for gpu in self.capacity.gpus.values()),
            conditions=conditions,
            violations=self._enforcer.watchdog.violations,
            stranded_pods=self._stranded.reports,
            resizes=self._resizer.reports,
            load=self._load.sample,
        )

    def _allocated(self, pods: list[Pod]) -> Allocated:
        requested: collections.Counter[str] = collections.Counter()
        containers: collections.Counter[str] = collections.Counter()
        for pod in pods:
            requested.update(requests.of_pod(pod))
            if held := self._checkpoint.slices_of(pod):
                for gpu, load in slices.peak_loads(held, pod.spec.phases(held)).items():
                    containers[gpu] += load.slots
        slots = {slot for grant in self._checkpoint.all() for slot in grant.slots}
        arriving = filter(self._checkpoint.awaits_admission, pods)
        awaited = {gpu for pod in arriving for gpu in self._checkpoint.gpus_of(pod)}
        return Allocated(requests=requested, containers=containers, slots=slots, awaited=awaited)

    @property
    def _lists_totals(self) -> bool:
        totals, node = self.allocatable.totals, self._node.node
        listed = requests.amounts(node.status.allocatable) if node else {}
        return bool(totals) and all(listed.get(name, 0) >= totals[name] for name in totals)

    def _measure(self, survey: Survey) -> None:
        self._enforcer.measure(survey, self.capacity.gpus)
        self._resizer.observe(self._node.pods.items, survey.readings, has_spare=self._lists_totals)
        pods, now = self._node.live_pods, time.monotonic()
        with_gpus = ((pod, self._checkpoint.gpus_of(pod)) for pod in pods)
        self._stranded.observe(with_gpus, survey, self.faults.by_gpu, now)
        self._load.observe(survey, now)
        taken = samples.take(pods, self._checkpoint, survey.readings, self._enforcer.measured)
        self.history.observe(dict(taken), {pod.metadata.uid for pod in pods}, now)
        self._leak = None if self._options.simulate else RuntimeSettings(self._options.host).leak

    def _health_changed(self, card: Card, fault: Fault | None) -> None:
        gpu = f"{'An instance of ' if card.instance else ''}GPU {card.index} ({card.uuid})"
        affected = {each.uuid for each in self.cards if each.parent == card.uuid} | {card.uuid}
        reason, message = "GPURecovered", f"{gpu} is back in service"
        if fault:
            reason, message = "GPUUnhealthy", f"{gpu} is out of service: {fault.reason}"
        vgpunode = self._node.vgpunode
        uid = vgpunode.metadata.uid if vgpunode else ""
        subjects = [Subject("VGPUNode", "", self._node.name, uid)]
        for pod in self._node.live_pods:
            if affected & self._checkpoint.gpus_of(pod):
                subjects.append(Subject.of("Pod", pod))
        for subject in subjects:
            self._events.record(Event(subject, reason, message, warning=fault is not None))
        self._node.changes.notify()
