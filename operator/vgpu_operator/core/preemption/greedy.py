"""Places a request pod by pod, evicting from the earliest tiers that help."""

from collections.abc import Callable, Iterator

from vgpu_operator.core import pacing
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.requests import Placement
from vgpu_operator.core.placement.placer import Placer, in_order
from vgpu_operator.core.placement.search import Search
from vgpu_operator.core.preemption import node_victims
from vgpu_operator.core.preemption.candidate_nodes import CandidateNodes, within_reach
from vgpu_operator.core.preemption.disruptions import Disruptions
from vgpu_operator.core.preemption.units import Bucket, Unit, members_of

_NODES_COMPARED = 16


class Greedy:
    """One greedy pass over a request's pods. It changes the ledger, so it belongs in a trial."""

    def __init__(
        self,
        placer: Placer,
        tiers: Iterator[list[Bucket]],
        disruptions: Disruptions,
        may_take: Callable[[Unit], bool],
    ) -> None:
        """It spends `disruptions` on its victims. `may_take` judges a unit by itself."""
        self.victims: list[Unit] = []
        self._placer = placer
        self._ledger = placer.ledger
        self._tiers = tiers
        self._disruptions = disruptions
        self._may_take = may_take
        self._candidates = CandidateNodes(placer.ledger)
        self._headroom: Headroom | None = None

    def place(self, headroom: Headroom | None) -> list[Placement] | None:
        self._headroom, placements = headroom, []
        for pod in in_order(self._placer.request.pods):
            search = self._placer.search(pod, self._headroom)
            fit = search.best()
            placement = self._placer.placement(pod, fit) if fit else self._make_room(pod, search)
            if placement is None:
                return None
            self._ledger.book(placement.allocation)
            placements.append(placement)
            self._headroom = self._placer.left_after(placement.allocation, self._headroom)
        return placements

    def _make_room(self, pod: PendingPod, search: Search) -> Placement | None:
        compared = max(1, _NODES_COMPARED // len(self._placer.request.pods))
        while self._placer.searches_left > 0:
            pacing.checkpoint()
            if rows := self._candidates.promising(search, compared):
                if placement := self._try_nodes(pod, rows):
                    return placement
                self._candidates.give_up(search, rows)
            elif not self._admit_more(within_reach(search)):
                break
        return None

    def _admit_more(self, nodes: Mask) -> bool:
        """Admits tiers until one has a unit on these nodes. Returns False where none is left."""
        for tier in self._tiers:
            pacing.checkpoint()
            if nodes[[row for bucket in tier for row in self._candidates.admit(bucket)]].any():
                return True
        return False

    def _try_nodes(self, pod: PendingPod, rows: list[int]) -> Placement | None:
        options = []
        for node in [self._ledger.nodes.node_infos[row] for row in rows]:
            self._placer.searches_left -= 1
            allowed = filter(self._may_take, self._candidates.units_on(node.name))
            stakes = node_victims.stakes_on(node, allowed)
            if stakes and (chosen := node_victims.choose(node, pod.shape, stakes)) is not None:
                options.append((node_victims.price_of(chosen), node.name, chosen, list(stakes)))
        for _, name, chosen, everyone in sorted(options, key=lambda option: option[:2]):
            if placement := self._evict_for(pod, name, chosen):
                return placement
            # Something besides room is in the way, such as a port or an anti-affinity.
            fewest = self._fewest(pod, name, everyone) if everyone != chosen else []
            if fewest and (placement := self._evict_for(pod, name, fewest)):
                return placement
        return None

    def _evict_for(self, pod: PendingPod, node: str, chosen: list[Unit]) -> Placement | None:
        savepoint, members = self._ledger.savepoint(), members_of(chosen)
        if self._disruptions.allow(members) and (placed := self._place_without(pod, node, chosen)):
            self._disruptions.spend(members)
            self._candidates.discount(chosen)
            self.victims += chosen
            return placed
        self._ledger.restore(savepoint)
        return None

    def _fewest(self, pod: PendingPod, node: str, everyone: list[Unit]) -> list[Unit]:
        def is_enough(evicted: list[Unit]) -> bool:
            with self._ledger.trial():
                return self._place_without(pod, node, evicted) is not None

        return node_victims.spare(everyone, is_enough) if is_enough(everyone) else []

    def _place_without(self, pod: PendingPod, node: str, evicted: list[Unit]) -> Placement | None:
        for member in members_of(evicted):
            self._ledger.release(member.uid)
        fit = self._placer.search(pod, self._headroom).fit_on(node)
        return self._placer.placement(pod, fit) if fit else None
