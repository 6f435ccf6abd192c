"""What the probe's pod reports, as its termination message."""

import msgspec

OUT_OF_MEMORY = 2


class Failure(msgspec.Struct):
    call: str
    message: str
    code: int | None = None
    """CUDA's. None where the library did not load."""


class Sighting(msgspec.Struct):
    """A field keeps its default where the pod did not get that far."""

    told: list[str]
    gpus: list[str] | None = None
    allocated_below: bool = False
    allocated_above: bool | None = None
    failure: Failure | None = None
    attributed_mib: int | None = None
    free_mib: int | None = None
    """On the whole GPU, by the agent's figures."""
    agent_error: str = ""
