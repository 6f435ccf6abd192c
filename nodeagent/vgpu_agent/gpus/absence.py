"""Tells a GPU that is gone from one that has merely failed. Only the first strands its pods."""

import enum

from vgpu_agent.gpus import xids
from vgpu_agent.gpus.faults import Fault
from vgpu_agent.gpus.sensor import Survey

_LOST = "NVML_ERROR_GPU_IS_LOST"


class Absence(enum.Enum):
    """How a GPU is gone, in the words of the pod's event."""

    MISSING = "is no longer on this node"
    PARTITIONED = "is now in MIG mode"
    LOST = "is lost"


def of(uuid: str, survey: Survey, fault: Fault | None) -> Absence | None:
    """`survey` must be from a poll that has just succeeded."""
    if any(card.uuid == uuid and card.mig for card in survey.cards):
        return Absence.PARTITIONED
    if reading := survey.readings.get(uuid):
        return Absence.LOST if _LOST in reading.trouble else None
    if not survey.unreadable:
        return Absence.MISSING
    # A GPU that does not answer has no UUID, so only an earlier fault can say which one it is.
    if fault and fault.reason == xids.describe(xids.FALLEN_OFF_THE_BUS):
        return Absence.LOST
    own = survey.unreadable.get(fault.card.index) if fault else None
    answers = {own} if own else set(survey.unreadable.values())
    return Absence.LOST if answers == {_LOST} else None
