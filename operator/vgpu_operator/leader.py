"""What the replica that holds the Lease does."""

import asyncio
import functools
import logging

from vgpu_api import text
from vgpu_api.client.kube import Kube
from vgpu_api.process import tasks
from vgpu_operator import metrics
from vgpu_operator.actions import forgotten_claims
from vgpu_operator.actions.agent_reports import ReportEvictor
from vgpu_operator.actions.barring import Barrier
from vgpu_operator.actions.binding import Binder
from vgpu_operator.actions.catching_up import catch_up, list_waiting
from vgpu_operator.actions.claim_release import ClaimReleaser
from vgpu_operator.actions.dispatcher import Dispatcher
from vgpu_operator.actions.job_tracking import FinalizerRepair
from vgpu_operator.actions.preempting import Preemptor
from vgpu_operator.actions.quota_ordering import QuotaOrdering
from vgpu_operator.actions.resizing import Resizer
from vgpu_operator.actions.scaling import Scaling
from vgpu_operator.status import gang_progress, queue_status, reservation_status
from vgpu_operator.status.pod_group_status import PodGroupStatus
from vgpu_operator.status.pod_status import PodStatus
from vgpu_operator.status.reminders import Reminders
from vgpu_operator.status.state_metrics import StateMetrics
from vgpu_operator.status.vgpunode_status import VGPUNodeUsage
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.informers import Informers
from vgpu_operator.writing import takeover
from vgpu_operator.writing.election import Election
from vgpu_operator.writing.intents import Intents, record_in
from vgpu_operator.writing.outbox import Outbox
from vgpu_operator.writing.throttle import Throttle
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

_TIDY_EVERY_S = 10
_REPORT_EVERY_S = 1
_URGENT_WORKERS = 16


class Leader:
    """Bids for the Lease, and makes all of the operator's writes while it has it."""

    def __init__(
        self,
        kube: Kube,
        handlers: EventHandlers,
        informers: Informers,
        throttle: Throttle,
        election: Election,
    ) -> None:
        self._kube = kube
        self._handlers = handlers
        self._informers = informers
        self._throttle = throttle
        self._election = election
        self._outbox = Outbox(kube, self._permit_report)
        self._pod_status = PodStatus(handlers, self._outbox)
        handlers.listener = self._pod_status
        self._report_evictor = ReportEvictor(handlers, self._outbox)
        handlers.on_report = self._report_evictor.reported
        self._exported: StateMetrics | None = None

    async def state_metrics(self) -> list[bytes]:
        """Only the leader has any, so that sums count nothing twice."""
        return await self._exported.text() if self._exported else []

    async def run(self) -> None:
        try:
            while True:
                await tasks.race(self._election.acquire(), self._stand_by())
                await self._serve_term()
                log.warning("another replica took the Lease")
        finally:
            await self._election.release()

    async def _stand_by(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_EVERY_S)
            self._handlers.planner.stand_by()

    async def _serve_term(self) -> None:
        handlers, status = self._handlers, self._pod_status
        writer = Writer(self._kube, self._permit)
        intents = Intents(self._publish, handlers.pending, self._kube.clock.now)
        binder = Binder(writer, intents, self._throttle, handlers, self._informers, status)
        preemptor = Preemptor(writer, self._election.permit, handlers, status)
        resizer = Resizer(writer, intents, self._outbox, handlers.resized)
        dispatcher = Dispatcher(handlers.planner, binder, preemptor, resizer, status)
        metrics.LEADER.set(1)
        recording = asyncio.create_task(intents.run())  # The last binds need it after the rest.
        try:
            await tasks.race(
                self._election.hold(),
                self._lead(writer, intents, dispatcher),
                asyncio.wait_for(asyncio.shield(recording), None),
            )
        finally:
            self._exported = None
            await dispatcher.stop()
            self._election.loose_ends |= binder.left_loose_ends or resizer.left_loose_ends
            recording.cancel()
            await asyncio.wait([recording])
            metrics.LEADER.set(0)

    async def _permit(self) -> None:
        await self._throttle.admit_bind()
        await self._election.permit()

    async def _permit_report(self) -> None:
        await self._throttle.admit_report()
        await self._election.permit()

    async def _publish(self, note: str) -> None:
        with self._throttle.binding():  # Binds wait for it, so this is no lull.
            await self._election.publish(note)

    async def _take_over(self, writer: Writer) -> None:
        """Returns once all that earlier terms wrote has either been seen, or can no longer land."""
        handlers, informers, election = self._handlers, self._informers, self._election
        await informers.synced()
        record = record_in(election.note)
        if election.loose_ends:
            waiting = functools.partial(list_waiting, writer, handlers, informers.pending_pods)
            await takeover.void(writer, record, waiting)
        await catch_up(writer, handlers, informers.bound_pods)
        await informers.dra.claims.relist().wait()
        if election.loose_ends and not record and (growing := handlers.resized.growing()):
            await takeover.void_pods(writer, (pod.key for pod in growing))
            await catch_up(writer, handlers, informers.bound_pods)
        election.loose_ends = False

    async def _lead(self, writer: Writer, intents: Intents, dispatcher: Dispatcher) -> None:
        handlers = self._handlers
        if not self._election.loose_ends:
            await intents.record()  # Or a crash during the start would leave no record.
        await self._take_over(writer)
        await intents.record()
        await self._informers.synced()
        handlers.begin_term(wake=dispatcher.woken.set)
        handlers.planner.warm_up()
        ready = sum(not node.unready for node in handlers.planner.view.nodes.values())
        log.info(
            "leading as %s: %s ready for slices, %s waiting",
            self._election.identity,
            text.count(ready, "node"),
            text.count(len(handlers.pending), "pod"),
        )
        self._exported = StateMetrics(handlers, self._pod_status.diagnoses)
        urgent = Outbox(self._kube, self._permit, _URGENT_WORKERS)
        is_scaling = bool(handlers.planner.autoscaling)
        await tasks.race(
            dispatcher.run(),
            Barrier(writer, handlers.planner).run(),
            ClaimReleaser(writer, handlers).run(),
            forgotten_claims.point_out(writer, handlers.claims),
            VGPUNodeUsage(handlers, self._outbox, urgent).run(),
            urgent.run(),
            self._report_queues_and_groups(dispatcher.stepped),
            self._report_evictor.run(),
            self._outbox.run(),
            Reminders(handlers.pending, self._pod_status.diagnoses, self._outbox).run(),
            QuotaOrdering(writer, handlers, self._outbox.post).run(),
            FinalizerRepair(writer, handlers.planner.view.is_victim).run(),
            *([Scaling(writer, handlers, self._outbox.post).run()] if is_scaling else []),
        )

    async def _report_queues_and_groups(self, stepped: asyncio.Event) -> None:
        view, policies = self._handlers.planner.view, self._informers.policies
        groups = PodGroupStatus(view, policies.groups, self._handlers.schedulers, self._outbox)
        while True:
            stepped.clear()
            queue_status.report(view, policies.queues.items, self._outbox)
            reservation_status.report(view, policies.reservations.items, self._outbox)
            groups.report()
            gang_progress.report(view, self._outbox)
            await asyncio.sleep(_REPORT_EVERY_S)
            await stepped.wait()
