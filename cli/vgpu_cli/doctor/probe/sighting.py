"""What the probe's pod reports, as its termination message."""

import msgspec

OUT_OF_MEMORY = 2


class Failure(msgspec.Struct):
    """The CUDA call that failed in the pod, and its error."""

    call: str
    message: str
    code: int | None = None
    """CUDA's error code, or None if the library did not load."""


class Sighting(msgspec.Struct):
    """What the probe's pod saw. A field keeps its default if the pod did not get that far."""

    told: list[str]
    gpus: list[str] | None = None
    allocated_below: bool = False
    allocated_above: bool | None = None
    failure: Failure | None = None
    attributed_mib: int | None = None
    free_mib: int | None = None
    """The free memory of the whole GPU, by the agent's figures."""
    agent_error: str = ""
