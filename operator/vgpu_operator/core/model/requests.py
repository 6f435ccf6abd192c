"""A request is what the planner tries as one: a lone pod, a surplus pod, or a gang's core."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from vgpu_api.k8s.selectors import Requirement, Requirements
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.pods import GangTopology, MinResources, PendingPod
from vgpu_operator.core.model.reasons import Eviction, Rule


class Seniority(NamedTuple):
    """The order in which short gangs are repaired. The lowest goes first."""

    minus_priority: int
    created: int
    gang: str


class Requester(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    """The queue and the gang for which a request is made, and the rights that it has."""

    queue: str
    priority: int = 0
    gang: str = ""
    may_evict: bool = True
    replaces_idle: bool = False  # It then may not evict.
    lineage: str = ""  # Only while that has idle pods, which others may evict and it may not.
    never_borrows: bool = False
    partly_bound: bool = False
    min_resources: MinResources | None = None  # Only for the request that starts a gang.
    repair: Seniority | None = None  # It is set where the request makes a short gang whole again.
    topology: GangTopology | None = None

    @property
    def domain_key(self) -> str:
        """The node label whose value its whole gang must share, if there is one."""
        return self.topology.required if self.topology else ""


class Followers(NamedTuple):
    """The pods that will have to join a request in its domain."""

    waiting: Sequence[PendingPod] = ()
    unmade: int = 0  # Those that its controller is yet to make.
    needed: int = 0  # How many of them all belong to the gang's minimum.


class Request(NamedTuple):
    """Pods that are placed together or not at all."""

    pods: Sequence[PendingPod]
    requester: Requester
    node_selector: Requirements = ()
    """A constraint of the whole request, such as one rack, besides those of each pod."""
    preferred_gpus: frozenset[str] = frozenset()  # Those that are reserved for its queue.
    followers: Followers = Followers()

    @property
    def namespace(self) -> str:
        return self.pods[0].namespace

    def confined(self, key: str, value: str) -> "Request":
        return self._replace(node_selector=(*self.node_selector, Requirement(key, "In", (value,))))


class Placement(NamedTuple):
    """A pending pod, with what it would get."""

    pod: PendingPod
    allocation: Allocation


class Victim(NamedTuple):
    """A pod that is to be evicted, with the rule that allows it."""

    allocation: Allocation
    rule: Rule
    why: str
    held: Allocation | None = None  # For a move, the room that its successor gets.


def eviction_of(victims: Sequence[Victim]) -> Eviction:
    """A plan never both moves pods and preempts others."""
    if not victims:
        return Eviction.NOT_NEEDED
    return Eviction.MOVES if all(each.rule is Rule.MOVE for each in victims) else Eviction.PLANNED


class Plan(NamedTuple):
    """A way to run a request."""

    request: Request
    placements: Sequence[Placement]
    ready: bool = False  # Whether it can be bound at once.
    victims: Sequence[Victim] = ()

    @property
    def allocations(self) -> list[Allocation]:
        return [placement.allocation for placement in self.placements]
