"""A VGPUNode's `status.usage.fences`: the room that is kept there, and for whom."""

import msgspec

from vgpu_api.slices import Slices
from vgpu_api.vgpunodes import VGPUNode


class FenceRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The slices that are kept on one node for one pod."""

    pod: str  # Its namespace and name.
    uid: str
    containers: Slices
    gang: str = ""  # It is set where the pod has gone, and the room is for its replacement.


def on_node(source: VGPUNode) -> list[FenceRecord]:
    """Records that cannot be read are left out: the leader builds its fences again in time."""
    try:
        return msgspec.convert(source.status.usage.get("fences", []), list[FenceRecord])
    except msgspec.ValidationError:
        return []
