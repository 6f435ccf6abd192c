"""What the replica that holds the Lease does."""

import asyncio
import logging
import time

from vgpu_api import tasks, text
from vgpu_api.kube import Kube
from vgpu_operator.cluster import metrics
from vgpu_operator.cluster.binding import Binder
from vgpu_operator.cluster.election import Election
from vgpu_operator.cluster.evicting import Evictor
from vgpu_operator.cluster.intake import Intake
from vgpu_operator.cluster.outbox import Outbox
from vgpu_operator.cluster.pod_reports import PodReports
from vgpu_operator.cluster.sources import Sources
from vgpu_operator.cluster.throttle import Throttle
from vgpu_operator.cluster.usage import UsageReports
from vgpu_operator.core.planner import Refused
from vgpu_operator.core.pods import Booking

log = logging.getLogger(__name__)

# Planning gives the event loop a turn this often, for the Lease, the probes and the webhook.
_SLICE_S = 0.002


class Candidate:
    def __init__(self, kube: Kube, intake: Intake, sources: Sources, throttle: Throttle) -> None:
        self._kube = kube
        self._intake = intake
        self._sources = sources
        self._throttle = throttle
        self._election = Election(kube)
        self._outbox = Outbox(kube, throttle, self._election)
        self._reports = PodReports(intake, self._outbox)
        intake.listener = self._reports
        intake.on_violation = Evictor(intake, self._outbox).reported

    async def run(self) -> None:
        try:
            while True:
                await self._election.acquire()
                await self._serve_term()
                log.warning("another replica took the Lease")
        finally:
            await self._election.release()

    async def _serve_term(self) -> None:
        waits = self._reports.waits.values()
        state = metrics.ClusterState(self._intake.planner.ledger, lambda: (w.code for w in waits))
        binder = Binder(
            self._kube,
            intake=self._intake,
            sources=self._sources,
            reports=self._reports,
            throttle=self._throttle,
            election=self._election,
        )
        metrics.REGISTRY.register(state)
        metrics.LEADER.set(1)
        try:
            await tasks.race(self._election.hold(), self._lead(binder))
        finally:
            await binder.stop()
            metrics.LEADER.set(0)
            metrics.REGISTRY.unregister(state)

    async def _lead(self, binder: Binder) -> None:
        # Our watch may lag behind the last leader's binds.
        await self._sources.bound_pods.refresh()
        planner = self._intake.planner
        log.info(
            "leading as %s: %s ready for slices, %s waiting",
            self._election.identity,
            text.count(sum(not host.unready for host in planner.ledger.hosts.values()), "node"),
            text.count(len(self._intake.pending), "pod"),
        )
        usage = UsageReports(self._intake, self._outbox)
        await tasks.race(self._plan(binder), usage.run(), self._outbox.run())

    async def _plan(self, binder: Binder) -> None:
        changed, idle = self._intake.changed, self._outbox.planner_idle
        yield_at = 0.0
        while True:
            if binder.room.locked():
                idle.clear()
            await binder.room.acquire()
            changed.clear()
            decision = self._intake.planner.step()
            if isinstance(decision, Booking):
                self._reports.placed(decision.uid)
                binder.start(decision)
            else:
                binder.room.release()
            if isinstance(decision, Refused):
                self._report(decision)
            if decision is None:
                idle.set()
                await changed.wait()
            elif time.monotonic() > yield_at:
                await asyncio.sleep(0)
                yield_at = time.monotonic() + _SLICE_S

    def _report(self, refused: Refused) -> None:
        if refused.error:
            log.error("the planner failed on %s", refused.pods[0].name, exc_info=refused.error)
        metrics.UNSCHEDULABLE.inc(len(refused.pods))
        for pod in refused.pods:
            self._reports.waiting(pod.uid, refused.wait)
