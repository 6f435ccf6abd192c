"""What a running pod wishes its slices to be, and the LimitRanges that bound that."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from vgpu_api import resizes
from vgpu_api.resizes import Record, Sizes
from vgpu_api.slices import Phases, Slices
from vgpu_operator.core.model.nodes import Gpu
from vgpu_operator.core.model.policies import Measure


class Wish(msgspec.Struct, frozen=True, kw_only=True):
    """What one version of a pod asks in `vgpu.io/resize`, and how far that has come."""

    version: str
    sizes: Sizes = {}
    problem: str = ""  # Why it cannot be read.
    record: Record = Record()
    phases: Phases = ()
    by_percent: frozenset[str] = frozenset()  # The containers that asked for a percentage.

    def shrinking(self, held: Slices) -> Sizes:
        sizes = self.sizes.items()
        return {name: mib for name, mib in sizes if any(s.memory_mib > mib for s in held[name])}

    def grown(self, held: Slices) -> Slices:
        return {name: resizes.at_least(held[name], self.sizes.get(name, 0)) for name in held}


class Limit(NamedTuple):
    """One key of GPU memory in a LimitRange."""

    limit_range: str
    key: str
    measure: Measure
    amount: int
    is_max: bool
    is_for_pod: bool


def breach_of(limits: Iterable[Limit], wish: Wish, held: Slices, gpus: Iterable[Gpu]) -> str:
    """Why a LimitRange forbids the wish. A change towards its range is never forbidden."""
    sizes = {gpu.uuid: gpu.size_mib for gpu in gpus}
    for limit in limits:
        before = _amounts(limit, wish, held, {}, sizes)
        for name, amount in _amounts(limit, wish, held, wish.sizes, sizes).items():
            if limit.is_max and amount > max(limit.amount, before[name]):
                side = "at most"
            elif not limit.is_max and amount < min(limit.amount, before[name]):
                side = "at least"
            else:
                continue
            return (
                f"{limit.key} of LimitRange {limit.limit_range} allows {name} {side} "
                f"{limit.amount}{limit.measure.unit}; ask for a size within that"
            )
    return ""


def _amounts(
    limit: Limit, wish: Wish, held: Slices, wanted: Sizes, sizes: Mapping[str, int]
) -> dict[str, float]:
    """As Kubernetes does, it counts one GPU of each container, and a percentage only if asked."""
    amounts: dict[str, float] = {}
    for name in wish.phases[0]:
        mib = {each.gpu: wanted.get(name, each.memory_mib) for each in held[name]}
        if limit.measure is Measure.MEMORY:
            amounts[f"container {name}"] = max(mib.values(), default=0)
        elif name in wish.by_percent:
            shares = (100 * mib[gpu] / sizes[gpu] for gpu in mib if sizes.get(gpu))
            amounts[f"container {name}"] = max(shares, default=0)
    return {"the pod": sum(amounts.values())} if limit.is_for_pod else amounts
