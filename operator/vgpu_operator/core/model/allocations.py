"""The one record of who has what on a node, and the table of what each state counts for."""

import enum
import operator
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from vgpu_api import names
from vgpu_api.slices import Load, Slices
from vgpu_operator.core.model.pods import ANY_GPU, Footprint, GpuRules, Membership, Roles, Shape
from vgpu_operator.core.model.resource_claims import ClaimHold


class Counts(NamedTuple):
    """What an allocation counts for while it is in some state."""

    room: bool  # It takes room now.
    future: bool  # It still takes room once the pods that are leaving have gone.
    repels: bool  # Anti-affinity keeps other pods away from it.
    attracts: bool  # It satisfies other pods' affinity, and fills a domain for their spread.
    spread: bool  # It adds to the skew of its own domain.
    quota: bool  # Its namespace's ResourceQuotas count it.
    queue: bool  # Its queue is charged for it.
    gang: bool  # It makes up its gang's number.
    victim: bool  # A request may evict it.

    def exceeds(self, other: "Counts") -> bool:
        """Whether it counts for anything that the other does not."""
        return any(map(operator.gt, self, other))


class State(enum.IntEnum):
    """How far an allocation has come. The states are in the order of a pod's life."""

    FENCED = enum.auto()  # Kept for a request, on top of the pods that are there.
    TRYING = enum.auto()  # Chosen by an attempt that has not finished.
    PLANNED = enum.auto()  # Nominated but not yet recorded, by another scheduler, or for a move.
    NOMINATED = enum.auto()  # Held until other pods have left.
    ASSUMED = enum.auto()  # Its Binding is on its way.
    BOUND = enum.auto()
    EVICTING = enum.auto()  # Chosen as a victim, and not yet terminating.
    TERMINATING = enum.auto()
    STUCK = enum.auto()  # Terminating for so long that no plan counts on its room.
    SUCCEEDED = enum.auto()
    CLAIMED = enum.auto()  # Only for a ResourceClaim that no pod stands for.
    RELEASING = enum.auto()  # The same, once its pods have gone.


_Y, _N = True, False
# fmt: off
COUNTS = {
    #                         room future repels attracts spread quota queue gang victim
    State.FENCED:      Counts(_Y,  _Y,    _N,    _N,      _N,    _N,   _N,   _N,  _N),
    State.TRYING:      Counts(_Y,  _Y,    _Y,    _N,      _Y,    _Y,   _N,   _N,  _N),
    State.PLANNED:     Counts(_Y,  _Y,    _Y,    _N,      _Y,    _Y,   _Y,   _Y,  _N),
    State.NOMINATED:   Counts(_Y,  _Y,    _Y,    _N,      _Y,    _Y,   _Y,   _Y,  _Y),
    State.ASSUMED:     Counts(_Y,  _Y,    _Y,    _Y,      _Y,    _Y,   _Y,   _Y,  _N),
    State.BOUND:       Counts(_Y,  _Y,    _Y,    _Y,      _Y,    _Y,   _Y,   _Y,  _Y),
    State.EVICTING:    Counts(_Y,  _N,    _Y,    _Y,      _Y,    _Y,   _N,   _N,  _N),
    State.TERMINATING: Counts(_Y,  _N,    _Y,    _Y,      _N,    _Y,   _N,   _N,  _N),
    State.STUCK:       Counts(_Y,  _Y,    _Y,    _Y,      _N,    _Y,   _N,   _N,  _N),
    State.SUCCEEDED:   Counts(_N,  _N,    _N,    _N,      _N,    _N,   _N,   _Y,  _N),
    State.CLAIMED:     Counts(_Y,  _Y,    _N,    _N,      _N,    _Y,   _Y,   _N,  _N),
    State.RELEASING:   Counts(_Y,  _N,    _N,    _N,      _N,    _Y,   _N,   _N,  _N),
}
# fmt: on


class Owner(enum.Enum):
    """The kind of thing that an allocation is for."""

    POD = enum.auto()
    FOREIGN_POD = enum.auto()  # Another scheduler's, which is in no queue.
    STATIC_POD = enum.auto()  # The kubelet's own, which no eviction removes.
    COLLECTED_POD = enum.auto()  # One that succeeded, and that Kubernetes has deleted.
    STARVED_POD = enum.auto()  # A pod that has waited long, and that has a fence.
    REPLACEMENT = enum.auto()  # The pod that is yet to replace a gang's lost member.
    GROWTH = enum.auto()  # The memory that a running pod has long waited to add.
    SUCCESSOR = enum.auto()  # The pod that is yet to replace a moved one.
    RESERVATION = enum.auto()
    GPU_CLAIM = enum.auto()  # A ResourceClaim whose slices no pod bears.
    DEVICE_CLAIM = enum.auto()  # One that keeps other drivers' devices without a pod.


_IN_QUEUES = (Owner.POD, Owner.SUCCESSOR, Owner.GPU_CLAIM)


class VolumeChoice(NamedTuple):
    """The volume that an unbound claim is to get."""

    claim: str
    volume: str  # Empty where one is to be provisioned.


class Allocation(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What one owner has on one node, from the moment that it is chosen until it ends."""

    uid: str
    name: str
    owner: Owner = Owner.POD
    state: State

    node: str
    footprint: Footprint
    slices: Slices = {}
    loads: Mapping[str, Load] = {}
    volume_choices: tuple[VolumeChoice, ...] = ()
    resource_claims: tuple[ClaimHold, ...] = ()
    gpu_rules: GpuRules = ANY_GPU  # Only for learning the mix after a restart.

    membership: Membership = Membership()
    queue: str = ""  # Empty where the pod does not record it.
    charge: int = 0
    charge_recorded: bool = True
    lineage: str = ""  # Only for a bound pod. See `lineage_of`.
    is_daemon: bool = False  # Whether it is a DaemonSet's, which needs no successor elsewhere.
    created: int = 0
    started: int = 0
    is_admitted: bool = False  # Whether its kubelet has taken it.
    gang_size: int = 0  # The size that its gang had when it was bound.
    gang_started: int = 0  # When its gang first started. Only where a minRuntime needs that.
    gang_succeeded: Roles = ()  # What is recorded on it of its gang's succeeded pods.
    successor: Shape | None = None  # That of the pod that would replace it, if it is movable.
    shape: Shape | None = None  # The same for any pod, but only beside an autoscaler.
    replaces: str = ""  # The UID of the moved pod whose successor it is.
    mark: str = ""  # What has made it provisional: its Binding, or a plan to evict its gang.

    @property
    def counts(self) -> Counts:
        return COUNTS[self.state]

    @property
    def namespace(self) -> str:
        return self.footprint.namespace

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @property
    def is_tentative(self) -> bool:
        """Whether the room is only kept, with no pod there or on its way."""
        return self.state < State.ASSUMED

    @property
    def yields(self) -> bool:
        """Whether a request of a higher priority may simply take its room."""
        is_nominated_elsewhere = self.owner is Owner.FOREIGN_POD and self.is_tentative
        return self.state is State.TRYING or is_nominated_elsewhere

    @property
    def is_passable(self) -> bool:
        """Whether some request may take its room without evicting anybody."""
        return self.state is State.FENCED or self.yields

    @property
    def is_bound(self) -> bool:
        return self.state >= State.BOUND

    @property
    def is_charged(self) -> bool:
        """Whether it is part of what a queue uses."""
        return self.owner in _IN_QUEUES and COUNTS[self.state].queue

    @property
    def recency(self) -> tuple[bool, bool, int]:
        """Sorts by time of start. Assumed pods follow those that run, and nominated ones those."""
        return self.is_tentative, not self.is_bound, self.started

    @property
    def first_started(self) -> int:
        """When it started, or the gang that it joined."""
        return self.gang_started or self.started

    @property
    def uses_gpus(self) -> bool:
        """Whether it has slices, or shares those of a claim that another pod bears."""
        return bool(self.slices) or any(hold.gpus for hold in self.resource_claims)

    def hold_of(self, claim: str) -> ClaimHold:
        return next(hold for hold in self.resource_claims if hold.key == claim)

    def in_state(self, state: State) -> "Allocation":
        return msgspec.structs.replace(self, state=state)

    def tentative(self, state: State) -> "Allocation":
        """Returns the record that keeps this room for later.

        It may lie on top of other pods, so it leaves out the Node's GPU totals. Counting those
        twice would close the node's other GPUs too.
        """
        resources = tuple(
            each for each in self.footprint.resources if each[0] not in names.RESOURCES
        )
        footprint = msgspec.structs.replace(self.footprint, resources=resources)
        return msgspec.structs.replace(self, state=state, footprint=footprint)

    def takes_same_room(self, other: "Allocation") -> bool:
        return (
            self.node == other.node
            and self.footprint == other.footprint
            and self.loads == other.loads
            and self.volume_choices == other.volume_choices
            and self.resource_claims == other.resource_claims
        )
