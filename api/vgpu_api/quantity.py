"""Kubernetes quantities, such as 500m, 8Gi and 1e3."""

import functools
import math
import re
from fractions import Fraction

from vgpu_api.errors import InvalidError

MIB = 2**20
# Larger amounts are cut to this, so that they fit 64-bit arrays. No machine comes close.
LARGEST = 2**60

_FORMAT = re.compile(r"([+-]?(?:\d{1,64}\.?\d{0,64}|\.\d{1,64}))(?:[eE]([+-]?\d{1,20})|(\w*))")
_SUFFIXES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate("num kMGTPE", -3)},
    **{f"{suffix}i": Fraction(1024) ** power for power, suffix in enumerate("KMGTPE", 1)},
}


@functools.lru_cache(maxsize=4096)
def parse(text: str | float, *, scale: int = 1) -> int:
    """The amount times `scale`, rounded up as Kubernetes does."""
    match = _FORMAT.fullmatch(str(text).strip())
    if match and match[2]:
        factor = Fraction(10) ** max(-99, min(99, int(match[2])))
    elif match and (match[3] or " ") in _SUFFIXES:
        factor = _SUFFIXES[match[3] or " "]
    else:
        raise InvalidError(f"{str(text)[:40]!r} is not a quantity; write it like 2, 500m or 8Gi")
    return max(-LARGEST, min(LARGEST, math.ceil(Fraction(match[1]) * factor * scale)))


def of_resource(name: str, text: str | float) -> int:
    """CPU in thousandths, everything else in whole units."""
    return parse(text, scale=1000) if name == "cpu" else parse(text)


def format_mib(mib: int) -> str:
    return f"{mib}Mi" if mib < 1024 else f"{round(mib / 1024, 1):g}Gi"


def format_exact(amount: int) -> str:
    return f"{amount // MIB}Mi" if amount and amount % MIB == 0 else str(amount)
