"""Reservations."""

import datetime

import msgspec

from vgpu_api.errors import InvalidError
from vgpu_api.vgpureservations import VGPUReservation
from vgpu_operator.core.model.reservations import Place, Reservation

# A fraction after it could be rounded up, to a year that cannot be written.
_LAST_SECOND = datetime.datetime.fromisoformat("9999-12-31T23:59:59Z").timestamp()


def reservation(source: VGPUReservation) -> Reservation:
    metadata, spec, status = source.metadata, source.spec, source.status
    known = Reservation(
        name=source.key,
        uid=metadata.uid,
        generation=metadata.generation,
        created=metadata.creation_timestamp or "",
        queue=spec.queue,
        gpus=spec.gpus,
        pool=spec.pool.strip().casefold(),  # As in a pod, since pools are named in lower case.
        node_selector=spec.node_selector.requirements,
        recorded=frozenset(Place(node.name, uuid) for node in status.nodes for uuid in node.gpus),
        is_edited=status.observed_generation != metadata.generation,
    )
    try:
        start, end = _seconds(spec.start, "start") if spec.start else 0, _seconds(spec.end, "end")
        if spec.gpus < 1 or (spec.start and end <= start):
            raise InvalidError("It needs at least one GPU, and an end after its start.")
    except InvalidError as error:
        return msgspec.structs.replace(known, problem=str(error))
    return msgspec.structs.replace(known, start=start, end=end)


def _seconds(value: str, field: str) -> float:
    try:
        moment = datetime.datetime.fromisoformat(value.upper())
        if moment.tzinfo:
            return min(moment.astimezone(datetime.UTC).timestamp(), _LAST_SECOND)
    except (ValueError, OverflowError):
        pass
    raise InvalidError(f"spec.{field} is {value!r}. Write a time such as 2027-03-05T09:00:00Z.")
