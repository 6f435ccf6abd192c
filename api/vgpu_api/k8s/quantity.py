"""Kubernetes quantities, such as 500m, 8Gi and 1e3."""

import decimal
import functools
import re
from fractions import Fraction

from vgpu_api.errors import InvalidError

MIB = 2**20
# Larger amounts are cut to this, so that they fit 64-bit arrays. No machine comes close.
LARGEST = 2**60

_FORMAT = re.compile(r"([+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)([a-zA-Z]*)")
# The API server takes numbers of any length. Past this range they become zero or infinite.
_ROUNDING = decimal.Context(prec=40, rounding=decimal.ROUND_UP, Emin=-40, Emax=40, traps=[])
_SUFFIXES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate("num kMGTPE", -3)},
    **{f"{suffix}i": Fraction(1024) ** power for power, suffix in enumerate("KMGTPE", 1)},
}


@functools.lru_cache(maxsize=4096)
def parse(text: str | float, *, scale: int = 1) -> int:
    """The amount times `scale`, rounded up as Kubernetes does."""
    match = _FORMAT.fullmatch(str(text).strip())
    if match is None or (factor := _SUFFIXES.get(match[2] or " ")) is None:
        raise InvalidError(f"{str(text)[:40]!r} is not a quantity; write it like 2, 500m or 8Gi")
    number = _ROUNDING.create_decimal(match[1])
    if number.is_infinite():
        return LARGEST if number > 0 else -LARGEST
    numerator, denominator = number.as_integer_ratio()
    amount = -(-numerator * factor.numerator * scale // (denominator * factor.denominator))
    return max(-LARGEST, min(LARGEST, amount))


def is_whole(text: str | float) -> bool:
    return parse(text, scale=1000) in (1000 * parse(text), LARGEST)


def of_resource(name: str, text: str | float) -> int:
    """Returns CPU in thousandths, and any other resource in whole units."""
    return parse(text, scale=1000) if name == "cpu" else parse(text)


def format_mib(mib: int) -> str:
    return f"{mib}Mi" if mib < 1024 else f"{round(mib / 1024, 1):g}Gi"


def format_exact(amount: int) -> str:
    return f"{amount // MIB}Mi" if amount and amount % MIB == 0 else str(amount)
