"""Keeps each VGPUReservation's status: what kubectl prints, and the record of its GPUs."""

from collections.abc import Mapping

import msgspec

from vgpu_api import text
from vgpu_api.client import paths
from vgpu_api.client.events import Event, Subject
from vgpu_api.vgpureservations import ReservationStatus, ReservedGpus, VGPUReservation
from vgpu_operator.core.model import queue_tree
from vgpu_operator.core.model.reservations import Occupancy, Phase
from vgpu_operator.core.view import View
from vgpu_operator.writing.outbox import Outbox

_IN_WORDS = {
    Phase.SCHEDULED: "It has {}. They are lent until its start.",
    Phase.CLEARING: "It has {}. Other queues' pods are still leaving them.",
    Phase.ACTIVE: "It has {}, which only its queue may use.",
    Phase.ENDED: "It has ended, and keeps nothing.",
}


def report(view: View, sources: Mapping[str, VGPUReservation], outbox: Outbox) -> None:
    for occupancy in view.reservations():
        reservation, status = occupancy.booking.reservation, summary(occupancy)
        source = sources.get(reservation.name)
        if source and source.metadata.uid == reservation.uid and source.status != status:
            path = f"{paths.VGPURESERVATIONS}/{reservation.name}/status"
            outbox.patch_status(path, msgspec.to_builtins(status))
            _announce(occupancy.phase, source, status, outbox)


def summary(occupancy: Occupancy) -> ReservationStatus:
    booking, phase, used, lent = occupancy
    shortage = booking.shortage
    return ReservationStatus(
        observed_generation=booking.reservation.generation,
        state=phase,
        reason=shortage.lack if shortage else "",
        message=shortage.message if shortage else "",
        gpus=f"{booking.secured}/{booking.reservation.gpus}",
        used=queue_tree.gpus(used),
        lent=queue_tree.gpus(lent),
        nodes=tuple(ReservedGpus(node, tuple(gpus)) for node, gpus in booking.by_node.items()),
    )


def _announce(
    phase: Phase, source: VGPUReservation, status: ReservationStatus, outbox: Outbox
) -> None:
    before, subject = source.status, Subject.of("VGPUReservation", source)
    is_news = (status.state, status.reason) != (before.state, before.reason)
    if phase is Phase.SHORT:
        if is_news:
            outbox.warn(Event(subject, phase, f"{status.message} [{status.reason}]"))
    elif is_news or status.nodes != before.nodes:
        count = text.count(sum(len(node.gpus) for node in status.nodes), "GPU")
        nodes = text.some([node.name for node in status.nodes])
        message = _IN_WORDS[phase].format(f"{count} on {nodes}")
        outbox.post(Event(subject, phase if is_news else "GPUsChanged", message, warning=False))
