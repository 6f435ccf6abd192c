"""What every filter is given, and what it may answer."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from vgpu_api.k8s.selectors import Requirements
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.allocations import VolumeChoice
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.model.reasons import Reason


class Query(NamedTuple):
    """One pod to find a node for, with the limits that its request puts on it."""

    shape: Shape
    headroom: Headroom | None = None  # The most that it may be charged.
    node_selector: Requirements = ()
    gang: str = ""
    domain_key: str = ""  # The node label whose value it must share with its gang.
    shuns_gang: bool = False  # Whether it prefers the GPUs that no other member has.
    queue: str = ""


class Verdict(NamedTuple):
    """The nodes that pass one test, and the reason why the others fail."""

    reason: Reason
    passing: Mask


NodeCheck = Callable[[int], Reason | tuple[VolumeChoice, ...]]
"""Judges one row that has passed every verdict. It returns why not, or what it reserves there."""

Filter = Callable[[Ledger, Query], Iterable[Verdict | NodeCheck]]
"""It yields nothing for a pod that it does not concern."""
