"""Chooses the rack or the zone for a gang. Counts rank the domains, and a placement decides."""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from vgpu_api.k8s.selectors import Requirement, Requirements
from vgpu_operator.core import pacing
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.columns import Mask, Numbers, Scores
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.pods import GpuRules, PendingPod
from vgpu_operator.core.model.requests import Placement, Request
from vgpu_operator.core.placement.demand import Demand, by_domain
from vgpu_operator.core.placement.filters import gang_domain
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.placement.placer import Placer, in_order

_MOST_WISHES_OF_A_SIZE = 16


class _Option(NamedTuple):
    """Nodes to try for a request. The best sorts first."""

    strands: bool  # Whether the rest of the gang could not follow into the required domain.
    added: int  # The number of preferred domains that are new to the gang.
    rank: tuple[object, ...]
    selector: Requirements


def place(
    cache: Cache, ledger: Ledger, request: Request, policy: Policy, headroom: Headroom | None
) -> list[Placement] | None:
    """Does what `Placer.place` does, and for a gang with a topology, in the best domain."""
    if request.requester.topology is None:
        return Placer(ledger, request, policy).place(headroom)
    return Domains(cache, ledger, request, headroom).place(policy)


class Domains:
    """The domains of one ledger, as they are now, for one request of a gang with a topology."""

    def __init__(
        self, cache: Cache, ledger: Ledger, request: Request, headroom: Headroom | None
    ) -> None:
        assert request.requester.topology
        self.ledger = ledger
        self.request = request
        self.topology = request.requester.topology
        self.demand = Demand(Placer(ledger, request), request.pods, headroom)
        self._cache = cache
        self._headroom = headroom

    def place(self, policy: Policy) -> list[Placement] | None:
        for option in self._options():
            selector = self.request.node_selector + option.selector
            request = self.request._replace(node_selector=selector)
            if placements := Placer(self.ledger, request, policy).place(self._headroom):
                return placements
        return None

    def values(self, key: str) -> list[str | None]:
        """In the order of the arrays. None stands for the nodes without the label."""
        return list(self.ledger.nodes.label(key).code_of)

    def taken(self, key: str) -> Collection[str | None]:
        return gang_domain.domains_of(self.ledger, self.request.requester.gang, key).keys()

    def eligible(self, key: str) -> Mask:
        """A gang that cannot start without its later waves shuns what is too small for them."""
        labelled = np.array([value is not None for value in self.values(key)], np.bool_)
        large = labelled & self._large_enough if key == self.topology.required else labelled
        return large if large.any() else labelled

    def closest(self) -> str | None:
        """The required domain that lacks the least. None where none has a node for the pods."""
        key, demand = self.topology.required, self.demand
        column, values = self.ledger.nodes.label(key), self.values(key)
        room = demand.room(column)
        usable = by_domain(column, np.array([batch.allowed for batch in demand.batches])).astype(
            np.bool_
        )
        lacking = (demand.needed - room).clip(0).sum(axis=0)
        codes = np.flatnonzero(self.eligible(key) & usable.any(axis=0)).tolist()
        ranked = ((not usable[:, at].all(), lacking[at], values[at]) for at in codes)
        return min(ranked)[-1] if codes else None

    def _options(self) -> Iterator[_Option]:
        required, preferred = self.topology.required, self.topology.preferred
        zones = [_Option(False, 0, (), ())]
        if required:
            zones = sorted(self._single(required, self.ledger.nodes.everywhere(), ()))
        if preferred:
            wishes = sorted(wish for zone in zones for wish in self._wishes(preferred, zone))
            for _, alike in itertools.groupby(wishes, key=lambda wish: (wish.strands, wish.added)):
                yield from itertools.islice(alike, _MOST_WISHES_OF_A_SIZE)
        yield from zones

    def _single(self, key: str, within: Mask, taken: Collection[int]) -> Iterator[_Option]:
        """Each domain that may hold the request, together with those that are `taken`.

        The tightest that holds the whole gang is best, and where none does, the roomiest. But GPUs
        that are reserved for its queue come before either.
        """
        nodes, values = self.ledger.nodes, self.values(key)
        column = nodes.label(key)

        def room_for(demand: Demand) -> Scores:
            room = demand.room(column, within)
            room += room[:, list(taken)].sum(axis=1, keepdims=True)
            return room

        fitting = self.demand.fits(room_for(self.demand)) & self.eligible(key)
        fitting[list(taken)] = False
        room = room_for(self._whole)
        fullness, follows = self._whole.fullness(room), self._whole.fits(room)
        idle = np.bincount(column.codes, nodes.idle_gpus * within, len(values)).round(3)
        reserved = np.bincount(column.codes, self._reserved * within, len(values))
        if self._whole is not self.demand:
            follows &= fullness <= 1
        for at in np.flatnonzero(fitting).tolist():
            rank = (-fullness[at], idle[at]) if follows[at] else (fullness[at], -idle[at])
            if self._has_unknown_followers:
                rank = (-idle[at], fullness[at])
            selector = self._among(key, [*taken, at])
            yield _Option(not follows[at], 1, (-reserved[at], *rank, values[at]), selector)

    def _wishes(self, key: str, zone: _Option) -> Iterator[_Option]:
        """The sets of preferred domains that may hold the request, inside one required domain."""
        pacing.checkpoint()
        nodes, demand = self.ledger.nodes, self.demand
        column, within = nodes.label(key), nodes.matching(zone.selector)
        taken = [column.code_of[value] for value in self.taken(key) if value in column.code_of]
        room = demand.room(column, within)

        def wish(added: int, rank: tuple[object, ...], selector: Requirements) -> _Option:
            return _Option(zone.strands, added, (*rank, *zone.rank), zone.selector + selector)

        if taken and demand.fits(room[:, taken].sum(axis=1, keepdims=True)):
            yield wish(0, (), self._among(key, taken))
        for each in self._single(key, within, taken):
            yield wish(1, (each.strands, *each.rank), each.selector)
        for codes in self._covers(key, room, taken):
            if len(codes) > len(taken) + 1:
                yield wish(len(codes) - len(taken), (), self._among(key, codes))

    def _covers(self, key: str, room: Scores, taken: list[int]) -> Iterator[list[int]]:
        """Yields the fewest domains that hold the request by count, and then ever more of them.

        It takes the roomiest first, and last the tightest that holds the rest.
        """
        demand, chosen = self.demand, list(taken)
        size = (room / demand.needed).sum(axis=0)
        labelled, left = self.eligible(key), size > 0
        left[chosen] = False
        while (lacking := (demand.needed - room[:, chosen].sum(axis=1)[:, None]).clip(0)).any():
            gain = (np.minimum(room, lacking) / demand.needed).sum(axis=0) * left
            if not gain.any():
                return
            gain *= labelled if gain[labelled].any() else 1
            chosen.append(int(np.where(gain == gain.max(), size, np.inf).argmin()))
            left[chosen[-1]] = False
        spare = [at for at in np.argsort(-size, kind="stable").tolist() if left[at]]
        yield chosen
        for power in range(len(spare).bit_length()):
            yield chosen + spare[: 2**power]

    def _among(self, key: str, codes: list[int]) -> Requirements:
        values = self.values(key)
        if all(values[at] is not None for at in codes):
            return (Requirement(key, "In", tuple(str(values[at]) for at in codes)),)
        others = (value for at, value in enumerate(values) if at not in codes)
        return (Requirement(key, "NotIn", tuple(map(str, others))),)

    @functools.cached_property
    def _reserved(self) -> Numbers:
        """By node, how many of the GPUs that it prefers are there."""
        nodes, uuids = self.ledger.nodes, self.request.preferred_gpus
        rules = GpuRules(uuids=frozenset(uuid.casefold() for uuid in uuids))
        return nodes.allowed_by(rules).sum(axis=0) if uuids else np.zeros(nodes.size, np.int64)

    @functools.cached_property
    def _whole(self) -> Demand:
        """The request with all that is known to follow it."""
        if not (followers := self._followers):
            return self.demand
        placer = Placer(self.ledger, self.request)
        return Demand(placer, [*self.request.pods, *followers], self._headroom)

    @functools.cached_property
    def _followers(self) -> list[PendingPod]:
        """Pods that do not exist yet are taken to be like the largest that does."""
        rest = self.request.followers
        unmade = in_order([*self.request.pods, *rest.waiting])[:1] * rest.unmade
        return [*rest.waiting, *unmade]

    @functools.cached_property
    def _has_unknown_followers(self) -> bool:
        """Whether it is a leader without GPUs, which says nothing of what its workers will ask."""
        pods = itertools.chain(self.request.pods, self._followers)
        return bool(self.request.followers.unmade) and not any(pod.shape.asks for pod in pods)

    @functools.cached_property
    def _large_enough(self) -> Mask | bool:
        key, request = self.topology.required, self.request
        if not request.followers.needed or self.taken(key):
            return True
        vacant, needed = self._cache.vacant, self._followers[: request.followers.needed]
        demand, column = (
            Demand(Placer(vacant, request), [*request.pods, *needed], None),
            vacant.nodes.label(key),
        )
        large = set(itertools.compress(column.code_of, demand.fits(demand.room(column))))
        return np.array([value in large for value in self.values(key)], np.bool_)
