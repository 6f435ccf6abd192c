"""All the fences that stand, whatever they were built for."""

from collections.abc import Iterator, Mapping, Sequence

from vgpu_api.fences import FenceRecord
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Owner, State
from vgpu_operator.core.nominations.fence import Fence, Fencing
from vgpu_operator.core.nominations.growth_fences import GrowthFences
from vgpu_operator.core.nominations.replacements import Replacements
from vgpu_operator.core.nominations.reservations import Reservations
from vgpu_operator.core.nominations.starvation import Starvation
from vgpu_operator.core.queue.scheduling_queue import Entry


class Fences:
    """The room kept for starved requests and growths, lost members and reservations."""

    def __init__(
        self,
        cache: Cache,
        starvation: Starvation,
        replacements: Replacements,
        reservations: Reservations,
        growths: GrowthFences,
    ) -> None:
        self.starvation = starvation
        self.replacements = replacements
        self.reservations = reservations
        self._growths = growths
        self._cache = cache

    def __iter__(self) -> Iterator[Fence]:
        yield from self.starvation.by_queue.values()
        yield from self.replacements.by_gang.values()
        yield from self._growths.by_pod.values()

    def as_seen_by(self, entry: Entry) -> Fencing:
        reserved = self.reservations.room()
        if not (standing := list(self)):
            return Fencing(reserved=reserved)
        candidates = (
            self.starvation.fence_of(entry),
            self.replacements.by_gang.get(entry.requester.gang),
        )
        own = [fence for fence in candidates if fence]
        return Fencing(own, [fence for fence in standing if fence not in own], reserved)

    def records_on(self, node: str) -> list[FenceRecord]:
        there = self._cache.ledger.node_info(node).allocations.values()
        if not any(allocation.state is State.FENCED for allocation in there):
            return []
        return [
            FenceRecord(
                pod=kept.key,
                uid=uid,
                containers=kept.slices,
                gang=fence.requester.gang if kept.owner is Owner.REPLACEMENT else "",
            )
            for fence in self
            for uid, kept in fence.kept_for.items()
            if kept.node == node
        ]

    def resume(self, records: Mapping[str, Sequence[FenceRecord]]) -> None:
        self.starvation.resume(records)
        self.replacements.resume(records)

    def lift_all(self) -> None:
        self.starvation.lift_all()
        self.replacements.lift_all()
        self.reservations.forget()
