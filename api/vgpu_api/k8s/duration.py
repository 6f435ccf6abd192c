"""Durations as Kubernetes writes them, such as 90s or 1h30m."""

import math
import re
from fractions import Fraction

from vgpu_api.errors import InvalidError

_LONGEST_S = 8760 * 3600
_MOST_PARTS = 8
_UNITS_S = {
    "h": Fraction(3600),
    "m": Fraction(60),
    "s": Fraction(1),
    "ms": Fraction(1, 10**3),
    "us": Fraction(1, 10**6),
    "µs": Fraction(1, 10**6),
    "ns": Fraction(1, 10**9),
}
_PART = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(h|ms|m|s|us|µs|ns)"


def seconds(value: str | int, field: str) -> int:
    """Rounds up to a whole second, which is as exact as Kubernetes' timestamps are."""
    if value in (0, "0"):
        return 0
    if isinstance(value, str) and re.fullmatch(f"(?:{_PART}){{1,{_MOST_PARTS}}}", value):
        total = sum(Fraction(number) * _UNITS_S[unit] for number, unit in re.findall(_PART, value))
        if total <= _LONGEST_S:
            return math.ceil(total)
    raise InvalidError(
        f"{field} is {str(value)[:40]!r}; write a duration such as 90s, 10m or 1h30m, up to 8760h"
    )


def text(total_s: int) -> str:
    hours, rest = divmod(total_s, 3600)
    parts = zip((hours, *divmod(rest, 60)), "hms", strict=True)
    return "".join(f"{amount}{unit}" for amount, unit in parts if amount) or "0s"
