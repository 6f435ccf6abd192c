"""The reservations, by their start."""

from collections.abc import Iterable, Iterator

from vgpu_api import text
from vgpu_api.k8s import timestamp
from vgpu_api.vgpureservations import ReservationStatus
from vgpu_cli.views import printing
from vgpu_cli.views.printing import Report
from vgpu_operator.core.model.reservations import Phase, Reservation
from vgpu_operator.core.view import View
from vgpu_operator.status import reservation_status


class ReservationReport(Report, kw_only=True):
    """One reservation that has not ended, with its use."""

    name: str
    queue: str
    state: str
    gpus: str
    used: str
    lent: str
    start: str
    end: str
    nodes: list[str]
    reason: str
    message: str


def report(view: View) -> list[ReservationReport]:
    return of_statuses(
        (each.booking.reservation, reservation_status.summary(each)) for each in view.reservations()
    )


def of_statuses(pairs: Iterable[tuple[Reservation, ReservationStatus]]) -> list[ReservationReport]:
    return [
        ReservationReport(
            name=reservation.name,
            queue=reservation.queue,
            state=str(status.state),
            gpus=status.gpus,
            used=status.used,
            lent=status.lent,
            start=timestamp.text(reservation.start) if reservation.start else "",
            end=timestamp.text(reservation.end) if reservation.end else "",
            nodes=[node.name for node in status.nodes],
            reason=str(status.reason),
            message=status.message,
        )
        for reservation, status in sorted(pairs, key=lambda pair: pair[0].start)
        if status.state != Phase.ENDED
    ]


def draw(reservations: list[ReservationReport]) -> Iterator[str]:
    header = ("RESERVATION", "QUEUE", "STATE", "GPUS", "USED", "LENT", "START", "END")
    rows = (
        (r.name, r.queue, r.state, r.gpus, r.used, r.lent, r.start or "-", r.end or "-")
        for r in reservations
    )
    yield from printing.table([header, *rows])
    yield from (text.printable(f"{r.name}: {r.message}") for r in reservations if r.message)
