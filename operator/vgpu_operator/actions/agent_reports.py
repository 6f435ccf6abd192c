"""Evicts the pods that an agent reports, which are outside their slices, or have lost a GPU."""

import asyncio
import functools
import logging

from vgpu_api.client.events import Event, Subject
from vgpu_api.client.failures import KubeError
from vgpu_api.process import tasks
from vgpu_api.vgpunodes import Report, StrandedPod, Violation
from vgpu_operator import metrics
from vgpu_operator.actions import evicting
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.reasons import Rule
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.writing.outbox import Lane, Outbox

log = logging.getLogger(__name__)

# For the whole cluster. A fault that many agents share then leaves time to step in.
_BETWEEN_STRANDED_PODS_S = 0.5


class ReportEvictor:
    """Tries one eviction for each report. The agent repeats its report while the cause lasts."""

    def __init__(self, handlers: EventHandlers, outbox: Outbox) -> None:
        self._handlers = handlers
        self._outbox = outbox
        self._blocked: set[str] = set()
        self._stranded: dict[str, tuple[str, StrandedPod]] = {}  # By pod UID, oldest first.
        self._has_stranded = asyncio.Event()

    def reported(self, node: str, report: Report) -> None:
        if isinstance(report, Violation):
            self._outbox.put(
                Lane.EVICTIONS, report.uid, functools.partial(self._evict, node, report)
            )
        else:
            self._stranded[report.uid] = node, report
            self._has_stranded.set()

    async def run(self) -> None:
        """Evicts stranded pods one at a time, while we lead."""
        while True:
            while self._stranded:
                node, report = self._stranded.pop(next(iter(self._stranded)))
                evicted = await self._evict(node, report)
                await asyncio.sleep(_BETWEEN_STRANDED_PODS_S if evicted else 0)
            await tasks.wait_for(self._has_stranded, None)

    async def _evict(self, node: str, report: Report) -> bool:
        await self._outbox.permit()
        if (allocation := self._reported_pod(node, report)) is None:
            return False
        subject = Subject("Pod", allocation.namespace, allocation.name, allocation.uid)
        why, to_blame = f"for {report.seconds} s, {report.message}", isinstance(report, Violation)
        try:
            kube, permit = self._outbox.kube, self._outbox.permit
            if not await evicting.evict(kube, subject, to_blame=to_blame, permit=permit):
                return False
        except KubeError as error:
            if allocation.uid not in self._blocked:
                self._blocked &= self._handlers.planner.view.allocations.keys()
                self._blocked.add(allocation.uid)
                log.warning("cannot evict %s: %s", allocation.key, error)
                self._outbox.post(Event(subject, "EvictionBlocked", f"{error} But {why}."))
            return False
        metrics.EVICTIONS.labels(Rule.WATCHDOG if to_blame else Rule.GPU_GONE).inc()
        fields = {"decision": "evicted", "pod": allocation.key, "node": node}
        log.warning("evicted %s from %s: %s", allocation.key, node, why, extra=fields)
        self._outbox.post(Event(subject, "Evicted", f"Evicted because, {why}."))
        return True

    def _reported_pod(self, node: str, report: Report) -> Allocation | None:
        """Returns the pod only if the report stands, and it is a slice pod of that agent's node."""
        vgpunode = self._handlers.vgpunodes.get(node)
        allocation = self._handlers.planner.view.allocations.get(report.uid)
        if vgpunode is None or report not in vgpunode.status.reports or allocation is None:
            return None
        is_running = allocation.state in (State.BOUND, State.EVICTING)
        return (
            allocation if is_running and allocation.node == node and allocation.uses_gpus else None
        )
