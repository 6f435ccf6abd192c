"""The pods that wait for other schedulers, and what is decided about them."""

import enum
from typing import NamedTuple

from vgpu_operator.core.model.pods import Shape


class Rival(NamedTuple):
    """A pod that another scheduler has tried to place, and will try again once there is room."""

    uid: str
    name: str
    shape: Shape
    priority: int = 0
    nominated_node: str = ""
    was_barred: bool = False  # Its scheduler found it a node, and a bar refused the Binding.


Bars = frozenset[str]
"""The nodes on which the Bindings of other schedulers are refused for the moment."""


class Permit(enum.Enum):
    """Whether the Bindings of some assumed pods may be sent."""

    ALLOW = enum.auto()
    WAIT = enum.auto()
    REJECT = enum.auto()  # Their room is gone, so they must be placed anew.
