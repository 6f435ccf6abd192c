"""A reservation keeps whole GPUs for one queue, for a time. Times are the API server's."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from vgpu_api.k8s.selectors import Requirements

SHARED_RESOURCES = ("cpu", "memory")
"""Each reserved GPU comes with its share of these."""

RESERVED = "reserved GPUs"
"""The resource by which a node's sums show that some are. No pod can ask for one of this name."""


class Place(NamedTuple):
    """One GPU of one node."""

    node: str
    uuid: str


class Reservation(msgspec.Struct, frozen=True, kw_only=True):
    """What a VGPUReservation says."""

    name: str
    uid: str = ""
    generation: int = 0
    created: str = ""
    queue: str = ""
    gpus: int = 0
    pool: str = ""
    node_selector: Requirements = ()
    start: float = 0
    end: float = 0
    problem: str = ""  # Why it could not be read.
    recorded: frozenset[Place] = frozenset()  # The GPUs that its status names.
    is_edited: bool = False  # Its spec has changed since its status was written.

    @property
    def version(self) -> str:
        return f"{self.uid}.{self.generation}"

    def is_active(self, now: float) -> bool:
        return self.start <= now < self.end

    def overlaps(self, other: "Reservation") -> bool:
        return self.start < other.end and other.start < self.end


class Phase(enum.StrEnum):
    """How a reservation stands."""

    SCHEDULED = "Scheduled"  # It has its GPUs, and has not started.
    CLEARING = "Clearing"  # It has started, and other queues' pods are still leaving.
    ACTIVE = "Active"
    SHORT = "Short"
    ENDED = "Ended"


class Lack(enum.StrEnum):
    """The public name of the reason why a reservation is short."""

    INVALID = "Invalid"
    QUEUE_MISSING = "QueueMissing"
    QUEUE_INVALID = "QueueInvalid"
    TOO_FEW_GPUS = "TooFewGPUs"
    OVERLAP = "Overlap"
    OVER_LIMIT = "OverLimit"
    PROTECTED_WORK = "ProtectedWork"


class Shortage(NamedTuple):
    """Why a reservation cannot be met, with the cure."""

    lack: Lack
    message: str


class Booking(NamedTuple):
    """The GPUs that one reservation has."""

    reservation: Reservation
    places: frozenset[Place] = frozenset()
    blocked: frozenset[Place] = frozenset()  # Those of them that it cannot have cleared.
    shortage: Shortage | None = None

    @property
    def secured(self) -> int:
        """The GPUs that it can count on."""
        return len(self.places) - len(self.blocked)

    @property
    def by_node(self) -> Mapping[str, list[str]]:
        nodes: dict[str, list[str]] = {}
        for node, uuid in sorted(self.places):
            nodes.setdefault(node, []).append(uuid)
        return nodes


class Occupancy(NamedTuple):
    """A booking with its phase and its use. The amounts are thousandths of a GPU."""

    booking: Booking
    phase: Phase
    used: int = 0  # By its own queue.
    lent: int = 0
