"""Why a node will not do, and what could change that."""

import enum
import functools
import operator
from typing import NamedTuple

from vgpu_operator.core.columns import Mask


class Change(enum.Flag):
    """Besides these, a change to a Node or its GPUs can lift any refusal."""

    NONE = 0
    ROOM = enum.auto()  # A pod left the node.
    PODS = enum.auto()  # A pod that a rule is about came, left or changed, on any node.
    STORAGE = enum.auto()  # A storage object changed, or a pod gave up a claim.


class Refusal(NamedTuple):
    text: str  # Completes "3 nodes …".
    retry_on: Change = Change.NONE


class Verdict(NamedTuple):
    refusal: Refusal
    passing: Mask


class Code(enum.StrEnum):
    INVALID = "Invalid"
    NEVER_FITS = "NeverFits"
    NO_CAPACITY = "NoCapacity"
    VOLUME_NOT_READY = "VolumeNotReady"
    PROVISIONING = "Provisioning"
    BIND_FAILED = "BindFailed"


class Wait(NamedTuple):
    """Why a pod has no node."""

    code: Code
    message: str
    causes: frozenset[Refusal] = frozenset()

    @property
    def retry_on(self) -> Change:
        causes = () if self.code is Code.NEVER_FITS else self.causes
        return functools.reduce(operator.or_, (cause.retry_on for cause in causes), Change.NONE)

    def is_like(self, other: "Wait | None") -> bool:
        """Whether the two differ in their numbers at most."""
        return (
            other is not None
            and (self.code, self.causes) == (other.code, other.causes)
            and (bool(self.causes) or self.message == other.message)
        )
