"""Joins what NVML, the API server and the kubelet say into one picture of the node."""

import asyncio
import collections
import logging
import time

from vgpu_agent import offer, rivals
from vgpu_agent.chargeback import Chargeback
from vgpu_agent.enforcement import attribution
from vgpu_agent.enforcement.attribution import Census
from vgpu_agent.enforcement.driver_limits import DriverLimits
from vgpu_agent.enforcement.foreign import ForeignMemory
from vgpu_agent.enforcement.levels import Levels
from vgpu_agent.enforcement.libraries import Libraries
from vgpu_agent.enforcement.preload import Preload
from vgpu_agent.enforcement.watchdog import Watchdog
from vgpu_agent.gpus.cards import Card
from vgpu_agent.gpus.faults import Fault, Faults
from vgpu_agent.gpus.load import LoadSampler
from vgpu_agent.gpus.monitor import Monitor
from vgpu_agent.gpus.sensor import Sensor, Survey
from vgpu_agent.kubelet.allocation import Allocator
from vgpu_agent.kubelet.grants import Grant, Grants
from vgpu_agent.kubelet.handover import RUNTIME_NOT_READY, Handover
from vgpu_agent.kubelet.plugin import DevicePlugin
from vgpu_agent.kubelet.pod_resources import PodResources
from vgpu_agent.kubelet.registration import Registration
from vgpu_agent.notices import Notices
from vgpu_agent.offer import Booked, Circumstances, Offer
from vgpu_agent.options import Options
from vgpu_agent.publisher import Publisher
from vgpu_agent.runtime import RuntimeSettings
from vgpu_agent.view import NodeView
from vgpu_api import requests, slices, tasks
from vgpu_api.events import Event, Subject
from vgpu_api.kube import Kube
from vgpu_api.objects import Condition
from vgpu_api.pods import Pod
from vgpu_api.tasks import Changes
from vgpu_api.vgpunodes import AgentStatus
from vgpu_protos import deviceplugin_pb2 as pb

log = logging.getLogger(__name__)

_BETWEEN_REVIEWS_S = 0.1


class Agent:
    def __init__(self, kube: Kube, options: Options, sensor: Sensor) -> None:
        self.offer = Offer()
        self.status = AgentStatus()
        self.census = Census()
        self.chargeback = Chargeback()
        self._options = options
        self._news, self._reviewed = Changes(), Changes()
        self._notices = Notices(kube)
        self._foreign = ForeignMemory()
        self._load = LoadSampler()
        self._leak: Condition | None = None
        self.node = NodeView(kube, options.node_name, self._news.notify)
        self.grants = Grants(options.state_dir / "grants.json")
        self.watchdog = Watchdog(self._notices.tell_rarely)
        self._faults = Faults(
            options.state_dir / "faults.json",
            boot_id=options.host.boot_id(),
            quiet_s=options.recovery_s,
            on_change=self._health_changed,
        )
        self.monitor = Monitor(
            sensor,
            self._faults,
            options.xids,
            poll_s=options.poll_s,
            on_survey=self._surveyed,
            notify=self._news.notify,
        )
        real = options.simulate is None
        self._handover = Handover(
            options.host if real else None, options.cdi, has_runtime_class=options.has_runtime_class
        )
        self._libraries = Libraries(options.state_dir)
        self._preload = Preload(options.state_dir, self._libraries)
        self._driver_limits = DriverLimits(sensor, options.host, self.node, self.grants)
        libraries = self._libraries if real and options.preload else None
        self._levels = Levels(self.node, self._driver_limits, libraries)
        self._allocator = Allocator(
            self.node,
            PodResources(options.kubelet_dir),
            self.grants,
            offer=lambda: self.offer,
            library_for=self._levels.library_for,
        )
        plugin = DevicePlugin(
            self._allocator,
            offer=lambda: self.offer,
            offer_changes=self._reviewed,
            hand_over=self._hand_over,
            before_start=self._before_start,
        )
        self._registration = Registration(options.kubelet_dir, plugin)
        self._publisher = Publisher(
            kube, self.node, status=lambda: self.status, totals=lambda: self.offer.totals
        )

    def unready(self) -> str | None:
        outage = self.monitor.outage
        return (outage and outage.message) or self._publisher.problem or self._registration.problem

    async def run(self) -> None:
        await tasks.race(self.node.run(), self._notices.run(), self._watch_gpus())

    async def _watch_gpus(self) -> None:
        await self.node.sync()
        await tasks.race(self.monitor.run(), self._serve())

    async def _serve(self) -> None:
        await self.monitor.started.wait()
        self._review()
        self._preload.prepare(*self.grants.all())
        await tasks.race(
            self._keep_reviewing(),
            self._publisher.run(self._reviewed),
            self._registration.run(),
            self._driver_limits.run(),
        )

    async def _keep_reviewing(self) -> None:
        async for _ in self._news.follow():
            self._review()
            await asyncio.sleep(_BETWEEN_REVIEWS_S)

    def _review(self) -> None:
        pods, survey, outage = self.node.live_pods, self.monitor.survey, self.monitor.outage
        self.grants.keep_only({pod.metadata.uid for pod in pods})
        self._libraries.refresh()
        self._preload.clean_up(self.grants.all())
        self._driver_limits.driver_is(survey.driver_version)
        self._driver_limits.wanted.set()
        if vgpunode := self.node.vgpunode:
            self._faults.clear(vgpunode.spec.cleared_faults, survey)
        if outage:  # What was last measured may no longer be true.
            self.census = Census()
            self.watchdog.review([], self.node.profile, time.monotonic())
        conflict = rivals.conflict(
            self.node.node,
            pods,
            rivals.RESOURCES + self._options.rivals,
            vgpunode.metadata.creation_timestamp if vgpunode else None,
            self.node.dra_drivers.names,
        )
        cdi_names = self._handover.cdi_names(survey.cards, self.node.runtime)
        obstacle = self._handover.obstacle(survey.cards, cdi_names)
        circumstances = Circumstances(
            survey=survey,
            faults=self._faults.by_gpu,
            outage=outage.message if outage else "",
            foreign_mib=self._foreign.mib,
            profile=self.node.profile,
            in_conflict=conflict is not None,
            awaits_runtime=obstacle is not None and obstacle.type == RUNTIME_NOT_READY,
            cdi=cdi_names,
            has_gpu_operator=self._options.host.has_gpu_operator(),
            booked=self._booked(pods),
        )
        self.offer = offer.make(circumstances, self.offer)
        self.chargeback.update(pods, self.grants, self.offer.gpus, time.monotonic())
        unavailable = outage and Condition("NVMLUnavailable", "True", outage.reason, outage.message)
        problems = (
            unavailable,
            conflict,
            obstacle,
            self.offer.skipped,
            self._levels.shortfall,
            self._leak,
        )
        self._set_status(tuple(filter(None, problems)))
        self._reviewed.notify()

    def _set_status(self, conditions: tuple[Condition, ...]) -> None:
        for condition in conditions:
            if condition not in self.status.conditions and condition.type != "NVMLUnavailable":
                log.warning("%s", condition.message)
        self.status = AgentStatus(
            enforcement=self._levels.best.value,
            simulated=self._options.simulate is not None,
            driver_version=self.monitor.survey.driver_version,
            gpus=tuple(gpu.status for gpu in self.offer.gpus.values()),
            conditions=conditions,
            violations=self.watchdog.violations,
            load=self._load.sample,
        )

    def _booked(self, pods: list[Pod]) -> Booked:
        wanted: collections.Counter[str] = collections.Counter()
        containers: collections.Counter[str] = collections.Counter()
        for pod in pods:
            wanted.update(requests.of_pod(pod))
            if held := self._allocator.slices_of(pod):
                for gpu, load in slices.peak_loads(held, pod.spec.phases(held)).items():
                    containers[gpu] += load.slots
        slots = {slot for grant in self.grants.all() for slot in grant.slots}
        return Booked(requests=wanted, containers=containers, slots=slots)

    def _surveyed(self, survey: Survey) -> None:
        now, profile = time.monotonic(), self.node.profile
        pods = self.node.live_pods
        self.census = attribution.take(
            survey.readings, pods, self._allocator.slices_of, self._options.host
        )
        self._foreign.observe(self.census.foreign_mib)
        self._load.observe(survey, now)
        self._leak = None if self._options.simulate else RuntimeSettings(self._options.host).leak
        grants = self.grants.all()
        whole = {(grant.uid, grant.container) for grant in grants if grant.whole}
        preloaded = {(grant.uid, grant.container) for grant in grants if grant.library}
        judged = (
            use
            for use in self.census.uses
            if (use.ours or use.gpu in self.offer.gpus)
            and not (use.slice and (use.pod.metadata.uid, use.container) in whole)
        )
        self.watchdog.review(judged, profile, now, preloaded)

    def _health_changed(self, card: Card, fault: Fault | None) -> None:
        gpu = f"GPU {card.index} ({card.uuid})"
        reason, message = "GPURecovered", f"{gpu} is back in service"
        if fault:
            reason, message = "GPUUnhealthy", f"{gpu} is out of service: {fault.reason}"
        vgpunode = self.node.vgpunode
        subjects = [
            Subject("VGPUNode", "", self.node.name, vgpunode.metadata.uid if vgpunode else "")
        ]
        for pod in self.node.live_pods:
            held = self._allocator.slices_of(pod).values()
            if any(each.gpu == card.uuid for of_container in held for each in of_container):
                subjects.append(Subject.of("Pod", pod))
        for subject in subjects:
            self._notices.tell(Event(subject, reason, message, warning=fault is not None))
        self._news.notify()

    def _hand_over(self, grant: Grant) -> pb.ContainerAllocateResponse:
        gpus, runtime = self.offer.gpus, self.node.runtime
        cards = [gpus[each.gpu].card for each in grant.slices if each.gpu in gpus]
        cdi_names = self._handover.awaited_cdi_names(cards, runtime)
        cdi_names |= self._handover.cdi_names(self.monitor.survey.cards, runtime)
        response = self._handover.response(grant, cards, cdi_names)
        if grant.library:
            self._preload.add_to(response, grant)
        self._news.notify()
        return response

    def _before_start(self, grants: list[Grant]) -> None:
        self._preload.prepare(*grants, starting=True)
        self._driver_limits.before_start(grants)
