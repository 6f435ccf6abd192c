"""The VGPUReservation resource. crds/vgpureservations.yaml describes each field."""

import msgspec

from vgpu_api.k8s.objects import Metadata, Model, Object
from vgpu_api.k8s.selectors import LabelSelector


class ReservationMetadata(Metadata, frozen=True):
    """A VGPUReservation's `metadata`, with the number that each edit of its spec raises."""

    generation: int = 0


class ReservationSpec(Model, frozen=True):
    """A VGPUReservation's `spec`."""

    queue: str = ""
    gpus: int = 0
    start: str = ""
    end: str = ""
    pool: str = ""
    node_selector: LabelSelector = LabelSelector()


class ReservedGpus(Model, frozen=True):
    """The GPUs that a reservation has on one node."""

    name: str
    gpus: tuple[str, ...]


class ReservationStatus(Model, frozen=True, omit_defaults=False):
    """A VGPUReservation's `status`. It is written whole, so that a merge leaves nothing stale."""

    observed_generation: int = 0
    state: str = ""
    reason: str = ""
    message: str = ""
    gpus: str = ""
    used: str = ""
    lent: str = ""
    nodes: tuple[ReservedGpus, ...] = ()


class VGPUReservation(Object, frozen=True):
    """Whole GPUs that are kept for one queue for a time."""

    metadata: ReservationMetadata = msgspec.field(default_factory=ReservationMetadata)
    spec: ReservationSpec = ReservationSpec()
    status: ReservationStatus = ReservationStatus()
