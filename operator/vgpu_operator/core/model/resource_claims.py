"""ResourceClaims, as the planner sees them.

A request for our GPUs is one of its pod's asks, with a name in the place of a container's. All the
pods that share a claim hold its devices, but only one of them, its bearer, has its slices.
"""

from typing import NamedTuple

from vgpu_api.asks import Ask
from vgpu_api.k8s.resource_claims import Result
from vgpu_api.k8s.selectors import NodeSelector
from vgpu_api.slices import Slices
from vgpu_operator.core.model.reasons import ClusterEvent

EVERY_DEVICE = 0  # The count of a request for all the devices of a node that match.


class DeviceRequest(NamedTuple):
    """A request for another driver's devices."""

    name: str
    selectors: tuple[str, ...]  # Its class's, and then its own.
    number: int


class GpuRequest(NamedTuple):
    """A request for our GPUs, with the name under which one pod has its ask and its slices."""

    name: str
    ask: str


class Match(NamedTuple):
    """An attribute whose value all the devices of some requests must share."""

    attribute: str
    requests: frozenset[str]


class ClaimNeed(NamedTuple):
    """What one of its claims means for where a pod fits."""

    name: str  # The pod's own name for it.
    key: str = ""  # Empty for one that is this pod's alone, so that replicas have one shape.
    problem: str = ""  # Why no node will do for now.
    requests: tuple[DeviceRequest, ...] = ()
    gpus: tuple[GpuRequest, ...] = ()
    joins: tuple[Ask, ...] = ()  # What it would ask, where another pod has chosen the GPUs.
    matches: tuple[Match, ...] = ()
    follows: bool = False  # Whether another pod of its gang asks for the claim's GPUs.
    allocated: tuple[Result, ...] | None = None  # The other drivers' devices that it has already.
    node_selector: NodeSelector | None = None  # That of its allocation.

    @property
    def asks_for_gpus(self) -> bool:
        return bool(self.gpus) and self.allocated is None and not self.follows

    @property
    def retry_on(self) -> ClusterEvent:
        """No other pod can cure a `problem`. Its pod is parsed again when the claim changes."""
        return ClusterEvent.NONE if self.problem else ClusterEvent.CLAIMS


class ClaimRef(NamedTuple):
    """The ResourceClaim that a waiting pod means by one of its names."""

    name: str
    key: str
    uid: str


class ClaimHold(NamedTuple):
    """What an allocation has of one claim."""

    name: str
    key: str
    devices: tuple[Result, ...] = ()  # Only those of other drivers.
    gpus: tuple[GpuRequest, ...] = ()
    is_resized: bool = False  # Whether its pod has another size than the claim records, or asks so.


class AllocatedClaim(NamedTuple):
    """A claim that is allocated on one node, whether or not a pod is there."""

    node: str
    devices: tuple[Result, ...] = ()
    slices: Slices = {}  # By request.
    queue: str = ""
    is_only_for_pods: bool = True
