"""The names of MIG instances and of their profiles."""

import re

ANY = "any"
NONE = "none"
"""What the annotation `vgpu.io/mig` takes besides a profile."""

NVIDIA_RESOURCE = "nvidia.com/mig-"
"""A profile follows it, with dots for its plus signs."""

_PROFILE = re.compile(r"([0-9]c\.)?[0-9]g\.[0-9]{1,4}gb([-+][a-z.+]{1,16})?")


def is_instance(uuid: str) -> bool:
    return uuid.startswith("MIG-")


def profile_in(text: str) -> str:
    """Spells a profile as nvidia-smi does, as in 1g.10gb+me. Empty if the text is none."""
    profile = text.strip().casefold().replace("gb.", "gb+")
    return profile if _PROFILE.fullmatch(profile) else ""
