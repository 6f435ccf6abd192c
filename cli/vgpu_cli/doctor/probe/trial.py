"""What the probe's pod tries."""

import enum

# A CUDA context takes over 500 MiB of the slice.
SLICE_MIB = 1536
BELOW_MIB = 256
ATTRIBUTION_WAIT_S = 30


class Reach(enum.StrEnum):
    """How far the pod goes: it reads its variables, or allocates below or above its slice."""

    VARIABLES = "variables"  # Simulated GPUs have no driver.
    BELOW = "below"  # Without a cap, an allocation past the slice would take a neighbour's memory.
    ABOVE = "above"
