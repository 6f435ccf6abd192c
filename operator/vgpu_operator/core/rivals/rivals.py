"""Knows the rivals, and keeps our pods off the room for which their scheduler has preempted."""

import dataclasses
import functools
from collections.abc import Collection

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.pods import Membership, Shape
from vgpu_operator.core.model.rivals import Rival
from vgpu_operator.core.rivals import room
from vgpu_operator.core.timers import Timers

PATIENCE_S = 15  # kube-scheduler's longest backoff is 10 s, and it checks that once a second.
_BETWEEN_WATCHES_S = 2


@dataclasses.dataclass(eq=False)
class RivalClass:
    """Rivals that fit in the same places, and have the same rights."""

    shape: Shape
    priority: int
    nominated_node: str
    uids: set[str] = dataclasses.field(default_factory=set)
    refused: set[str] = dataclasses.field(default_factory=set)  # Their last Binding met a bar.
    active_at: float = 0  # When its scheduler last sent a Binding.
    fits_since: float | None = None
    is_absent: bool = False
    """Its scheduler ignored room that we left for it, so we no longer wait for this class."""

    def sent_binding(self, now: float) -> None:
        self.active_at, self.fits_since, self.is_absent = now, None, False


class Rivals:
    """The rivals by UID, and in classes."""

    def __init__(self, cache: Cache, timers: Timers) -> None:
        self.by_uid: dict[str, Rival] = {}
        self.classes: dict[tuple[Shape, int, str], RivalClass] = {}
        self._cache = cache
        self._timers = timers
        self._generation = 0  # Of the set of classes.

    def add(self, rival: Rival) -> None:
        self._timers.cancel((self.leave, rival.uid))
        known, allocation = self.by_uid.get(rival.uid), self._cache.allocations.get(rival.uid)
        if known == rival or (allocation and allocation.is_bound):
            return
        self.remove(rival.uid)
        self.by_uid[rival.uid] = rival
        if (key := _key_of(rival)) not in self.classes:
            self.classes[key] = RivalClass(*key)
            self._generation += 1
        self.classes[key].uids.add(rival.uid)
        if rival.was_barred:
            self.classes[key].refused.add(rival.uid)
            self.classes[key].sent_binding(self._timers.now())
        if rival.nominated_node:
            self._nominate(rival)

    def leave(self, uid: str) -> None:
        """Forgets it a little later. If it was bound, the watch of bound pods says so meanwhile."""
        remove = functools.partial(self.remove, uid)
        self._timers.after(_BETWEEN_WATCHES_S, (self.leave, uid), remove)

    def bound(self, uid: str) -> None:
        self.classes[_key_of(self.by_uid[uid])].sent_binding(self._timers.now())
        self.remove(uid)

    def remove(self, uid: str) -> None:
        if rival := self.by_uid.pop(uid, None):
            group = self.classes[key := _key_of(rival)]
            group.uids.remove(uid)
            group.refused.discard(uid)
            if not group.uids:
                del self.classes[key]
                self._generation += 1
            self._timers.cancel((self._nominate, uid))
            self._cache.transition(uid, State.PLANNED, None)

    def suitable(self) -> Mask:
        """The nodes that would take some rival if they were empty."""
        vacant = self._cache.vacant

        def compute() -> Mask:
            mask = ~vacant.nodes.everywhere()
            for group in self.classes.values():
                mask |= room.suitable(vacant, group.shape)
            return mask

        return vacant.nodes.memo((self, self._generation), compute)

    def contenders(
        self, nodes: Collection[str], unsent: Collection[str]
    ) -> dict[str, list[RivalClass]]:
        """By node, the rivals that may be on their way there, unless it has room for us all.

        `unsent` has our assumed pods whose Binding waits, of which no other scheduler knows.
        """
        ledger, vacant = self._cache.ledger, self._cache.vacant

        def is_unseen(allocation: Allocation) -> bool:
            return allocation.is_tentative or allocation.uid in unsent

        def are_too_many(name: str, groups: list[RivalClass]) -> bool:
            demand = [(group.shape.footprint, len(group.uids)) for group in groups]
            return bool(groups) and room.is_too_small(ledger.node_info(name).settled, demand)

        def may_fit(name: str, row: int) -> list[RivalClass]:
            seen = ledger.node_info(name).without(is_unseen)
            return [
                group
                for group in self.classes.values()
                if all(seen.free(kind) >= size for kind, size in group.shape.footprint.resources)
                and room.suitable(vacant, group.shape)[row]
            ]

        # A quick look at each node spares most Bindings the filters.
        known, suitable = vacant.nodes.row_of, self.suitable()
        rows = {name: known[name] for name in nodes if name in known and suitable[known[name]]}
        found = {name: may_fit(name, row) for name, row in rows.items()}
        if not (found := {name: each for name, each in found.items() if are_too_many(name, each)}):
            return {}
        there = (each for name in found for each in ledger.node_info(name).allocations.values())
        with ledger.without([each.uid for each in there if is_unseen(each)]):
            fitting = functools.cache(lambda group: room.fitting(ledger, group.shape))
            found = {n: [g for g in each if fitting(g)[rows[n]]] for n, each in found.items()}
        return {name: groups for name, groups in found.items() if are_too_many(name, groups)}

    def _nominate(self, rival: Rival) -> None:
        """The room is kept while pods are leaving the node, and for a while after."""

        def lapse() -> None:
            there = self._cache.ledger.node_info(rival.nominated_node).allocations
            if self._cache.leaving.isdisjoint(there):
                self._cache.transition(rival.uid, State.PLANNED, None)
            else:
                self._timers.after(PATIENCE_S, (self._nominate, rival.uid), lapse)

        self._cache.set(
            Allocation(
                uid=rival.uid,
                name=rival.name,
                owner=Owner.FOREIGN_POD,
                state=State.PLANNED,
                node=rival.nominated_node,
                footprint=rival.shape.footprint,
                membership=Membership(priority=rival.priority),
            )
        )
        self._timers.after(PATIENCE_S, (self._nominate, rival.uid), lapse)


def _key_of(rival: Rival) -> tuple[Shape, int, str]:
    shape = rival.shape if rival.shape.required_terms else rival.shape.unlabelled
    return shape, rival.priority, rival.nominated_node
