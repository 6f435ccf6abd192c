"""Which XIDs take a GPU out of service. The groups follow NVIDIA's XID catalog."""

import dataclasses

FALLEN_OFF_THE_BUS = 79

_RESTART_THE_APPLICATION = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 80, 88, 89, 94, 139),
    *range(68, 73),
    *range(75, 78),
    *range(82, 87),
    *range(96, 106),
    *range(126, 136),
}
_NO_ACTION = {
    *(14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157),
    *range(160, 166),
}
# A tenant can cause 45 and 109 at will, and 154 only says that the recovery action changed.
# Where the GPU does need a reset, polling finds that.
_LEFT_TO_POLLING = {45, 109, 154}
_HARMLESS = frozenset(_RESTART_THE_APPLICATION | _NO_ACTION | _LEFT_TO_POLLING)

_MEANINGS = {
    48: "double-bit ECC error",
    64: "row remapping failed",
    74: "NVLink error",
    FALLEN_OFF_THE_BUS: "fallen off the bus",
    95: "uncontained ECC error",
    119: "GSP timeout",
    120: "GSP error",
}


@dataclasses.dataclass(frozen=True)
class XidTable:
    """Says which XIDs are fatal: all that are not known to be harmless."""

    also_harmless: frozenset[int] = frozenset()
    also_fatal: frozenset[int] = frozenset()

    def is_fatal(self, xid: int) -> bool:
        return xid in self.also_fatal or not (xid in _HARMLESS or xid in self.also_harmless)


def describe(xid: int) -> str:
    return f"XID {xid} ({_MEANINGS[xid]})" if xid in _MEANINGS else f"XID {xid}"
