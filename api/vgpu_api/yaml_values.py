"""Settings that are written in YAML."""

from typing import TypeVar

import msgspec
import yaml

from vgpu_api.errors import InvalidError

T = TypeVar("T")

_LONGEST_PROBLEM = 300


def read(text: str | bytes, kind: type[T], *, strict: bool = True) -> T:
    """Raises InvalidError, to which the caller adds the cure."""
    try:
        return msgspec.convert(yaml.safe_load(text) or {}, kind, strict=strict)
    except (LookupError, AttributeError):  # What the library raises for `!!bool x` and the like.
        raise InvalidError("a value does not suit its tag") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InvalidError(" ".join(str(error).split())[:_LONGEST_PROBLEM]) from None
