"""Decides on which nodes other schedulers may not bind for the moment.

A vacancy wakes kube-scheduler within milliseconds, so a node is barred ahead of it: from when pods
of both wait for its room. The bar is lifted whenever a rival fits beside all that we have planned.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Set

import numpy as np

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Owner
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.rivals import Bars
from vgpu_operator.core.moves.open_moves import OpenMoves
from vgpu_operator.core.nominations.fences import Fences
from vgpu_operator.core.nominations.nominator import Nominator
from vgpu_operator.core.queue.scheduling_queue import SchedulingQueue
from vgpu_operator.core.rivals import room
from vgpu_operator.core.rivals.rivals import PATIENCE_S, RivalClass, Rivals
from vgpu_operator.core.timers import Timers

SETTLE_S = 0.5  # For a Binding that was admitted just before the bar to reach our watch.
_FIRST_PICK_S = 0.2  # For our planner to take up a vacancy, before a rival is let in.
_MOST_SHAPES = 100
_MOST_CHARACTERS = 90_000  # The API server takes a CEL expression of 100,000.


class Recent:
    """A set of nodes that forgets each some time after it was last added."""

    def __init__(self, timers: Timers, seconds: float) -> None:
        self._now = timers.now
        self._seconds = seconds
        self._until: dict[str, float] = {}

    def add(self, nodes: Iterable[str]) -> None:
        self.current()  # Forgets the old ones.
        self._until |= dict.fromkeys(nodes, self._now() + self._seconds)

    def __contains__(self, node: str) -> bool:
        return node in self._until and self._now() < self._until[node]

    def current(self) -> Set[str]:
        now = self._now()
        self._until = {node: until for node, until in self._until.items() if now < until}
        return self._until.keys()


class Barring:
    """Works out the bars that should stand, and knows those that do."""

    def __init__(
        self,
        cache: Cache,
        *,
        rivals: Rivals,
        queue: SchedulingQueue,
        nominator: Nominator,
        fences: Fences,
        moves: OpenMoves,
        timers: Timers,
    ) -> None:
        self.is_possible = False
        """False where the webhook that refuses Bindings is missing, or is out of reach."""
        self.contested = Recent(timers, 5)
        self.kept = Recent(timers, 2)
        """The nodes on which we have evicted for a request, or have a fence."""
        self._cache = cache
        self._rivals = rivals
        self._queue = queue
        self._nominator = nominator
        self._fences = fences
        self._moves = moves
        self._now = timers.now
        self._barred_since: dict[str, float] = {}

    def written(self, bars: Bars | None) -> None:
        self.is_possible = bars is not None
        self._barred_since = {
            node: self._barred_since.get(node, self._now()) for node in bars or ()
        }

    def stands_on(self, node: str) -> bool:
        """Whether no other scheduler can bind there, and we know of all that it has bound."""
        return node in self._barred_since and self._now() >= self._barred_since[node] + SETTLE_S

    def is_exposed(self, nodes: Collection[str]) -> bool:
        """Whether a rival could take room that is freed on these nodes, for want of a bar."""
        unbarred = [node for node in nodes if node not in self._barred_since]
        if not (self.is_possible and self._rivals.classes and unbarred):
            return False
        return bool(self._rivals.suitable()[self._cache.ledger.nodes.only(unbarred)].any())

    def wanted(self, *, ours: Set[str], theirs: Set[str]) -> Bars:
        """`ours` and `theirs` have the nodes on which it is either's turn right now."""
        held = dict(self._held())
        kept = dict(self._fenced()) | held
        self.kept.add(kept)
        ledger = self._cache.ledger
        # A victim's replacement, which is no rival yet, may come just as the room is freed.
        self.contested.add(node for node in held if room.is_too_small(ledger.node_info(node)))
        if self._rivals.classes and (kept or self._queue.has_refused):
            waited_for = self._waited_for() | ledger.nodes.only(kept)
            self.contested.add(self._names(waited_for & self._rivals.suitable()))
        if standing := self.contested.current():
            standing = standing - theirs - self._invited(kept, held.keys())
        bars = _within_limit(ours, standing - ours)
        for node in self._barred_since.keys() - bars:
            del self._barred_since[node]
        return bars

    def _held(self) -> Iterator[tuple[str, int]]:
        """Yields the nodes on which we evict, each with the priority of our request."""
        for nomination in self._nominator.by_id.values():
            if nomination.decision.victims:
                priority = nomination.plan.request.requester.priority
                yield from ((node, priority) for node in nomination.nodes)
        yield from ((held.node, held.membership.priority) for held in self._moves.holds())

    def _fenced(self) -> Iterator[tuple[str, int]]:
        for fence in self._fences:
            if fence.first.owner is not Owner.GROWTH:  # No rival can take GPU memory.
                yield from ((node, fence.requester.priority) for node in fence.nodes)

    def _waited_for(self) -> Mask:
        """The nodes on which a pod of ours waits for something that a rival could take."""
        shapes = (
            shape
            for entry in self._queue.refused()
            if entry.diagnosis is None or entry.diagnosis.lacks_room
            for shape in entry.shapes
        )
        ledger, vacant = self._cache.ledger, self._cache.vacant
        mask = ~ledger.nodes.everywhere()
        for shape in set(itertools.islice(shapes, _MOST_SHAPES)):
            if (suitable := room.suitable(vacant, shape)).any():
                mask |= suitable & room.closed(ledger, shape)
        return mask

    def _invited(self, kept: dict[str, int], held: Set[str]) -> set[str]:
        """The nodes that have room for a rival. `kept` has the priority of our request on each."""
        ledger = self._cache.ledger
        mask, invited = ~ledger.nodes.everywhere(), set()
        for group in self._rivals.classes.values():
            fitting = room.fitting(ledger, group.shape)
            fits = bool(fitting.any())
            if self._is_due(group, fits=fits):
                mask |= fitting
            if group.nominated_node and group.nominated_node not in held:
                invited.add(group.nominated_node)
            if group.refused and self._now() > group.active_at + 2 * PATIENCE_S:
                mask |= ~ledger.nodes.only(kept)  # Its scheduler sees room by rules of its own.
            # A scheduler that insists on a fenced node, for all the room elsewhere, gets its way.
            insists = fits and group.refused
            passable = [
                node
                for node, priority in kept.items()
                if group.priority > priority or (insists and node not in held)
            ]
            if passable:
                there = (each for node in passable for each in ledger.node_info(node).allocations)
                with ledger.without([uid for uid in there if ledger.allocations[uid].is_tentative]):
                    mask |= room.fitting(ledger, group.shape) & ledger.nodes.only(passable)
        return invited.union(self._names(mask))

    def _is_due(self, group: RivalClass, *, fits: bool) -> bool:
        if not fits:
            group.fits_since = None
            return False
        if group.fits_since is None:
            group.fits_since = self._now()
        waited_s = self._now() - group.fits_since
        group.is_absent |= waited_s > PATIENCE_S
        return waited_s >= _FIRST_PICK_S and (bool(group.refused) or not group.is_absent)

    def _names(self, mask: Mask) -> Iterator[str]:
        return (self._cache.ledger.nodes.node_infos[row].name for row in np.flatnonzero(mask))


def _within_limit(*by_urgency: Set[str]) -> Bars:
    nodes = [node for each in by_urgency for node in sorted(each)]
    lengths = itertools.accumulate(len(node) + len('"",') for node in nodes)
    return frozenset(n for n, end in zip(nodes, lengths, strict=True) if end <= _MOST_CHARACTERS)
