"""Evicts the slice pods that an agent's watchdog reports."""

import functools
import logging

from vgpu_api import paths
from vgpu_api.events import Event, Subject
from vgpu_api.kube import KubeError
from vgpu_api.vgpunodes import Violation
from vgpu_operator.cluster import metrics
from vgpu_operator.cluster.intake import Intake
from vgpu_operator.cluster.outbox import Lane, Outbox
from vgpu_operator.core.pods import Booking

log = logging.getLogger(__name__)


class Evictor:
    """Tries once for each report. The agent repeats its report for as long as the breach lasts."""

    def __init__(self, intake: Intake, outbox: Outbox) -> None:
        self._intake = intake
        self._outbox = outbox
        self._blocked: set[str] = set()

    def reported(self, node: str, violation: Violation) -> None:
        self._outbox.put(
            Lane.EVICTIONS, violation.uid, functools.partial(self._evict, node, violation)
        )

    async def _evict(self, node: str, violation: Violation) -> None:
        await self._outbox.turn()
        if (booking := self._culprit(node, violation)) is None:
            return
        namespace = booking.footprint.namespace
        subject = Subject("Pod", namespace, booking.name, booking.uid)
        why = f"for {violation.seconds} s, {violation.message}"
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": booking.name, "namespace": namespace},
            "deleteOptions": {"preconditions": {"uid": booking.uid}},
        }
        try:
            await self._outbox.kube.post(f"{paths.pod(namespace, booking.name)}/eviction", eviction)
        except KubeError as error:
            if error.status not in (404, 409) and booking.uid not in self._blocked:
                self._blocked &= self._intake.planner.ledger.bookings.keys()
                self._blocked.add(booking.uid)
                log.warning("cannot evict %s: %s", booking.key, error)
                self._outbox.post(Event(subject, "EvictionBlocked", f"{error} But {why}."))
            return
        metrics.EVICTIONS.inc()
        fields = {"decision": "evicted", "pod": booking.key, "node": node}
        log.warning("evicted %s from %s: %s", booking.key, node, why, extra=fields)
        self._outbox.post(Event(subject, "Evicted", f"Evicted because, {why}."))

    def _culprit(self, node: str, violation: Violation) -> Booking | None:
        """An agent can have only its own node's slice pods evicted."""
        vgpunode = self._intake.vgpunodes.get(node)
        booking = self._intake.planner.ledger.bookings.get(violation.uid)
        if vgpunode is None or violation not in vgpunode.status.violations or booking is None:
            return None
        return (
            booking if booking.node == node and booking.slices and not booking.terminating else None
        )
