"""What the projects' conversions share: the queue in the making, and its amounts of GPUs."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from vgpu_api.errors import InvalidError
from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Quantities
from vgpu_operator.core.model.queue_tree import gpus
from vgpu_operator.parsing.dialects import hami, koordinator, volcano
from vgpu_operator.parsing.dialects.options import DialectOptions

# How much of each resource makes one GPU.
_PER_GPU = {
    hami.COUNT: 1,
    hami.CORES: 100,
    hami.PERCENT: 100,
    volcano.CORES: 100,
    volcano.PERCENT: 100,
    koordinator.BOTH: 100,
    koordinator.CORES: 100,
    koordinator.PERCENT: 100,
}
_SLICE_COUNTS = (volcano.COUNT, koordinator.COUNT)
_MEMORY = (hami.MEMORY, volcano.MEMORY, koordinator.MEMORY)


@dataclasses.dataclass
class Conversion:
    """A queue on its way to being a VGPUQueue. Amounts are thousandths of a GPU."""

    name: str  # Empty where there is to be no VGPUQueue.
    parent: str = ""
    guaranteed: int = 0
    pool: str = ""  # The one that the guarantee is in.
    limit: int | None = None
    weight: float = 1
    min_runtime_s: int | None = None
    namespaces: tuple[str, ...] = ()
    notes: list[str] = dataclasses.field(default_factory=list)

    def skip(self, field: str, why: str = "a VGPUQueue has nothing like it") -> None:
        self.notes.append(f"{field} is not converted: {why}")

    def skip_others(self, path: str, given: Mapping[str, object], read: Collection[str]) -> None:
        for key in given:
            if key not in read and given[key] not in ("", [], {}):
                self.skip(f"{path}.{key}")

    def skip_keys(self, keys: Iterable[str], *prefixes: str) -> None:
        """Names the labels and annotations that mean something to the old project."""
        for key in keys:
            if key.startswith(prefixes):
                self.skip(key)

    def gpus_in(
        self, field: str, amounts: Quantities, options: DialectOptions, *, is_limit: bool = False
    ) -> int | None:
        """Returns the GPUs in a list of resources, or None where it does not say.

        A slice is charged the larger of its shares, so the largest amount counts. A number of
        slices says only how many GPUs they take at most, which serves as a limit.
        """
        shares, slices = {}, {}
        for key, amount in amounts.items():
            if (thousandths := quantity.parse(amount, scale=1000)) < 0:
                raise InvalidError(f"{field}.{key} is negative; write 0 or more")
            if (name := options.usual_name(key)) in _PER_GPU:
                shares[key] = thousandths // _PER_GPU[name]
            elif name in _SLICE_COUNTS and is_limit:
                slices[key] = thousandths
        usable = shares or slices
        chosen = max(usable, key=usable.__getitem__, default="")
        for key in amounts:
            if key not in usable:
                self.skip(f"{field}.{key}", _why_not(options.usual_name(key)))
            elif usable[key] != usable[chosen]:
                self.skip(f"{field}.{key}", f"a queue has one amount, and {chosen} is larger")
        if chosen in slices:
            self.notes.append(
                f"{field}.{chosen} counts slices, and became the {gpus(slices[chosen])} GPUs that "
                "they can take at most; lower the limit if they are small"
            )
        return usable.get(chosen)


def _why_not(resource: str) -> str:
    if resource in _MEMORY:
        return "a queue counts GPUs; divide it by the memory of one of yours"
    if resource in _SLICE_COUNTS:
        return "it counts slices of any size, and a queue counts GPUs"
    return "a queue counts only NVIDIA's GPUs; use a ResourceQuota"
