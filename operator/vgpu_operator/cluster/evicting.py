"""The Eviction API, and the slice pods that an agent's watchdog reports."""

import functools
import logging

from vgpu_api import paths
from vgpu_api.events import Event, Subject
from vgpu_api.kube import Kube, KubeError
from vgpu_api.vgpunodes import Violation
from vgpu_operator.cluster import metrics
from vgpu_operator.cluster.intake import Intake
from vgpu_operator.cluster.outbox import Lane, Outbox
from vgpu_operator.core.pods import Booking
from vgpu_operator.core.refusals import Rule

log = logging.getLogger(__name__)


async def evict(kube: Kube, pod: Subject, *, dry_run: bool = False) -> bool:
    """False where the pod has gone already. A disruption budget refuses with status 429."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}, "dryRun": ["All"] if dry_run else []},
    }
    try:
        await kube.post(f"{paths.pod(pod.namespace, pod.name)}/eviction", eviction)
    except KubeError as error:
        # A conflict is either another pod of the same name, or a budget that changed meanwhile.
        if error.status == 404 or (error.status == 409 and "UID" in str(error)):
            return False
        raise
    return True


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
        try:
            if not await evict(self._outbox.kube, subject):
                return
        except KubeError as error:
            if booking.uid not in self._blocked:
                self._blocked &= self._intake.planner.ledger.bookings.keys()
                self._blocked.add(booking.uid)
                log.warning("cannot evict %s: %s", booking.key, error)
                self._outbox.post(Event(subject, "EvictionBlocked", f"{error} But {why}."))
            return
        metrics.EVICTIONS.labels(Rule.WATCHDOG).inc()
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
            booking
            if booking.node == node
            and booking.slices
            and not (booking.terminating or booking.tentative)
            else None
        )
