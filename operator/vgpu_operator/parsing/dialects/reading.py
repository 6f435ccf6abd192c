"""What the dialects share: a container's foreign limits, a pod's annotations, and the result."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from vgpu_api import names
from vgpu_api.asks import MAX_GPUS
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Quantities, Quantity
from vgpu_operator.parsing.dialects.options import DialectOptions

Limits = dict[str, str]
_LONGEST_NUMBER = 64
_SURELY_BYTES = 10**6  # As MiB, this would be a GPU of nearly a terabyte.


class Given:
    """One container's resources of one dialect, looked up by their usual names."""

    def __init__(self, written: Quantities, options: DialectOptions, warnings: list[str]) -> None:
        self.options = options
        self.warn = warnings.append
        self._written = {options.usual_name(key): (key, text) for key, text in written.items()}
        if len(self._written) < len(written):
            raise InvalidError(f"two of {', '.join(written)} mean the same; keep one")

    def __contains__(self, name: str) -> bool:
        return name in self._written

    def __iter__(self) -> Iterator[str]:
        return iter(self._written)

    def text(self, name: str) -> Quantity:
        if len(str(text := self._written[name][1])) > _LONGEST_NUMBER:
            raise self.error(name, "is too long; write a plain number")
        try:
            quantity.parse(text)
        except InvalidError:
            raise self.error(name, "is not a number; write one") from None
        return text

    def number(self, name: str, default: int = 0) -> int:
        if name not in self:
            return default
        text = self.text(name)
        if not quantity.is_whole(text) or quantity.parse(text) < 0:
            raise self.error(name, "is not a whole number from 0 up; write one")
        return quantity.parse(text)

    def count(self, name: str) -> int:
        if (gpus := self.number(name, 1)) > MAX_GPUS:
            raise self.error(name, f"is not a number of GPUs; write 1 to {MAX_GPUS}")
        return gpus

    def percent(self, name: str) -> int:
        if (percent := self.number(name)) > 100:
            raise self.error(name, "is more than one GPU; write 100 or less, for each GPU")
        return percent

    def mib(self, name: str, factor: int) -> int:
        """Returns the MiB of a resource that is written as a plain number of `factor` MiB each."""
        if (amount := self.number(name)) >= _SURELY_BYTES:
            unit = "MiB" if factor == 1 else f"units of {factor} MiB"
            meant = -(-amount // (quantity.MIB * factor))
            raise self.error(name, f"is counted in {unit}, as a plain number; write {meant}")
        return amount * factor

    def error(self, name: str, problem: str) -> InvalidError:
        key, text = self._written[name]
        return InvalidError(f"{key}: {str(text)[:40]} {problem}")


class Annotations:
    """A pod's annotations during translation. Those that are taken go into its record too."""

    def __init__(self, kept: dict[str, str], warnings: list[str]) -> None:
        self.kept = kept
        self.taken: dict[str, str] = {}
        self.warn = warnings.append

    def take(self, key: str) -> str:
        """Returns an annotation's value once, so only one dialect reads it. The pod keeps it."""
        if key in self.kept:
            self.taken[key] = self.kept[key]
        return self.kept.pop(key, "")

    def entries(self, key: str) -> list[str]:
        """Takes a comma list, and returns its entries untrimmed, without the blank ones."""
        if re.search(r"[;|*]", value := self.take(key)):
            raise InvalidError(f"annotation {key} is {value[:40]!r}; write a plain comma list")
        return [entry for entry in value.replace("\n", "").split(",") if entry.strip()]

    def put(self, ours: str, *values: str) -> None:
        """Sets one of our annotations, or refuses a pod that already has another value for it."""
        value = ",".join(values)
        if value and self.kept.setdefault(ours, value) != value:
            raise InvalidError(
                f"annotation {ours} disagrees with another project's, which means {value[:80]!r}; "
                "keep one"
            )


class Dialect(NamedTuple):
    """One project's way to ask for GPUs: its resources, and the functions that translate them."""

    name: str
    resources: Collection[str]
    limits_of: Callable[[Given], Limits]
    translate_placement: Callable[[Annotations], None]
    prefix: str = ""  # That of its resources, where they cannot be listed.

    def has(self, resource: str) -> bool:
        return resource.startswith(self.prefix) if self.prefix else resource in self.resources


NO_GPUS = {names.GPU: "0"}


def limits(gpus: int, *, mib: int = 0, percent: int = 0, cores: int = 0) -> Limits:
    """Returns our limits for these amounts on each GPU. No amount of memory means all of it."""
    if not gpus:
        return NO_GPUS
    memory = {names.MEMORY: f"{mib}Mi"} if mib else {names.MEMORY_PERCENT: str(percent or 100)}
    return {names.GPU: str(gpus)} | memory | ({names.CORES: str(cores)} if cores else {})


def unsupported(what: str, feature: str, cure: str = "remove it") -> InvalidError:
    return InvalidError(
        f"{what} asks for {feature}, which vgpu does not support; {cure}, or label the pod "
        f"{names.ADOPT}=false to leave it to its old stack"
    )
