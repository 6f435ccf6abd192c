"""A VGPUNode's `status.usage.moves`: the room that is held there for moved pods' successors."""

from typing import Annotated

import msgspec

from vgpu_api.slices import Load, Slices
from vgpu_api.vgpunodes import VGPUNode

_Amount = Annotated[int, msgspec.Meta(ge=0, le=2**60)]


class MoveRecord(msgspec.Struct, frozen=True, kw_only=True):
    """What is held on one node for the pod that will replace a moved one."""

    pod: str  # The namespace and name of the moved pod.
    lineage: str
    queue: str
    priority: int
    containers: Slices
    loads: dict[str, Load]  # By GPU, the most that those take at one time.
    resources: dict[str, _Amount]


def on_node(source: VGPUNode) -> dict[str, MoveRecord]:
    """By the moved pod's UID. Records that cannot be read are left out."""
    try:
        return msgspec.convert(source.status.usage.get("moves", {}), dict[str, MoveRecord])
    except msgspec.ValidationError:
        return {}
