"""Keeps a stream of small pods from starving a large one: behind its fence, the room drains."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from vgpu_api.fences import FenceRecord
from vgpu_operator.core.background import Background, Result, Task
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Owner
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.queue_tree import NO_POOL
from vgpu_operator.core.model.reasons import Diagnosis, Eviction
from vgpu_operator.core.model.requests import Placement, Plan, Request
from vgpu_operator.core.nominations.borrowers import would_be_covered
from vgpu_operator.core.nominations.fence import Fence, in_place_of
from vgpu_operator.core.nominations.reserved_room import ReservedRoom
from vgpu_operator.core.placement import pools
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.placement.placer import Placer
from vgpu_operator.core.placement.search import Fit
from vgpu_operator.core.preemption import domain_victims
from vgpu_operator.core.preemption.disruptions import Disruptions
from vgpu_operator.core.preemption.greedy import Greedy
from vgpu_operator.core.preemption.units import Bucket, Unit, UnitIndex, members_of
from vgpu_operator.core.queue.scheduling_queue import Entry, SchedulingQueue
from vgpu_operator.core.timers import Timers

STARVED_AFTER_S = 300
LIFETIME_S = 1800

_SEARCHES = 5000
_SEARCHES_PER_POD = 10


class Site(NamedTuple):
    """Where a fence would go, and the running pods that it would wait for."""

    placements: Sequence[Placement]
    awaited: frozenset[str] = frozenset()
    charge: int = 0  # That of the awaited pods.


class Starvation:
    """Notes how long each pod has lacked capacity, and builds and lifts fences for the starved."""

    def __init__(
        self,
        cache: Cache,
        queue: SchedulingQueue,
        policy: Policy,
        background: Background,
        timers: Timers,
        reserved: Callable[[], ReservedRoom | None],
    ) -> None:
        self.by_queue: dict[tuple[str, frozenset[str]], Fence] = {}
        """By top-level queue, and the pools that it lies in. A queue has one at most in each."""
        self.overtakers: set[str] = set()
        """Other schedulers' pods that took room for which ours waited. A fence may await them."""
        self._cache = cache
        self._queue = queue
        self._policy = policy
        self._background = background
        self._timers = timers
        self._reserved = reserved
        self._review_at: float | None = None
        self._is_surveying = False
        self._waiting_since: dict[str, float] = {}
        self._fenced_until: dict[str, float] = {}
        """By waiting pod. A fence that is built again after a change gets no new lifetime."""
        self._outlasted: dict[str, frozenset[str]] = {}
        """By waiting pod, the running ones for which its last fence waited in vain."""

    def fence_of(self, entry: Entry) -> Fence | None:
        """Returns the fence of any of the entry's pods, since all of them may use it."""
        fences, entry_of = self.by_queue.values(), self._queue.entry_of
        return next((f for f in fences if entry_of.get(next(iter(f.kept_for))) is entry), None)

    def diagnosed(self, pods: Iterable[PendingPod], diagnosis: Diagnosis) -> None:
        for pod in pods:
            if diagnosis.lacks_room and diagnosis.eviction is not Eviction.REPLACES_IDLE:
                since = self._waiting_since.setdefault(pod.uid, self._timers.now())
                self._review_by(since + STARVED_AFTER_S)
            else:
                self.forget(pod.uid)

    def overtaken_by(self, uid: str) -> None:
        """Says that a rival took room for which ours waited. A new fence may wait for that pod."""
        self.overtakers.add(uid)
        for entry in self._queue.refused():
            if entry.diagnosis and entry.diagnosis.lacks_room:
                self.diagnosed(entry.pods[:1], entry.diagnosis)

    def forget(self, uid: str) -> None:
        """Says that a pod no longer waits for capacity."""
        if self._waiting_since.pop(uid, None) is not None:
            self._outlasted.pop(uid, None)
            self._fenced_until.pop(uid, None)
            for fence in list(self.by_queue.values()):
                if uid in fence.kept_for:
                    self.lift(fence)

    def node_changed(self, name: str) -> None:
        """Lifts the fences there, whose room may no longer suit their requests."""
        for fence in list(self.by_queue.values()):
            if name in fence.nodes:
                self.lift(fence)

    def lift_all(self) -> None:
        for fence in list(self.by_queue.values()):
            self.lift(fence)

    def lift(self, fence: Fence) -> None:
        self.by_queue = {queue: each for queue, each in self.by_queue.items() if each is not fence}
        for uid in fence.uids:
            self._cache.remove(uid)
        self._timers.cancel(fence)
        self._review_by(self._timers.now())

    def resume(self, records: Mapping[str, Sequence[FenceRecord]]) -> None:
        """Builds again the fences that the last leader published. `records` is by node."""
        fits = {r.uid: Fit(node, r.containers) for node, each in records.items() for r in each}
        entries = {entry: None for uid in fits if (entry := self._queue.entry_of.get(uid))}
        for entry in entries:
            pods = [pod for pod in entry.pods if pod.uid in fits][: len(entry.request.pods)]
            placer = Placer(self._cache.ledger, Request(pods, entry.requester))
            if self._open_pools(entry):
                self._build(entry, Site([placer.placement(pod, fits[pod.uid]) for pod in pods]))

    def review(self) -> bool:
        """Tries to build one fence, for the longest wait. Returns False where none is due."""
        now = self._timers.now()
        if self._is_surveying or self._review_at is None or now < self._review_at:
            return False
        self._review_at = None
        since = {
            entry: self._waiting_since[entry.pods[0].uid]
            for entry in self._queue.refused()
            if entry.pods[0].uid in self._waiting_since and self._open_pools(entry)
        }
        if not since:
            return False
        entry = min(since, key=lambda each: (since[each], each.pods[0].order))
        self._review_by(since[entry] + STARVED_AFTER_S)
        if now < since[entry] + STARVED_AFTER_S:
            return False
        outlasted = self._outlasted.get(entry.pods[0].uid, frozenset())
        self._is_surveying = True
        survey = _Survey(
            self,
            entry,
            entry.request,
            self._policy,
            outlasted,
            self._headroom(entry),
            self._reserved(),
        )
        self._background.run(survey, pods=len(survey.request.pods))
        return True

    def _review_by(self, time: float) -> None:
        if self._review_at is None or time < self._review_at:
            self._review_at = time
            self._timers.at(time, self, lambda: None)  # The planner then takes a step.

    def _surveyed(self, survey: "_Survey", site: Site | None) -> None:
        self._is_surveying, first = False, survey.request.pods[0].uid
        if site:
            self._build(survey.entry, site)
            return
        # A later survey may succeed if this one skipped pods: those that had outlasted a fence, or
        # that were not bound yet. Otherwise the request waits for its next diagnosis.
        self._outlasted.pop(first, None)
        self._waiting_since[first] = self._timers.now()
        members = self._cache.queue_usage.members.values()
        if not survey.outlasted and all(member.is_bound for member in members):
            del self._waiting_since[first]

    def _build(self, entry: Entry, site: Site) -> None:
        kept = {pod.uid: in_place_of(each, Owner.STARVED_POD) for pod, each in site.placements}
        fenced = frozenset(self._cache.queue_usage.charges_of(kept.values()) or [NO_POOL])
        fence = self.by_queue[self._top_of(entry), fenced] = Fence(entry.requester, kept)
        for uid, allocation in kept.items():
            self._waiting_since.setdefault(uid, self._timers.now())
            self._cache.set(allocation)
        end = self._fenced_until.setdefault(next(iter(kept)), self._timers.now() + LIFETIME_S)
        self._timers.at(end, fence, functools.partial(self._expire, fence, site.awaited))

    def _expire(self, fence: Fence, awaited: frozenset[str]) -> None:
        self.lift(fence)
        for uid in fence.kept_for:
            self._waiting_since[uid] = self._timers.now()
            self._outlasted[uid] = awaited
            self._fenced_until.pop(uid, None)

    def _open_pools(self, entry: Entry) -> set[str]:
        """The pools that it could use, and in which its top-level queue has no fence yet."""
        top, usable = self._top_of(entry), {NO_POOL}
        if self._cache.queue_usage.tree.has_pools:
            if self.fence_of(entry):
                return set()
            usable = set(pools.prospects_of(self._cache, entry.request.pods).least) or usable
        return usable.difference(*(fenced for queue, fenced in self.by_queue if queue == top))

    def _headroom(self, entry: Entry) -> Headroom | None:
        """Keeps its fence out of the pools in which its queue has nothing left."""
        usage = self._cache.queue_usage
        if not usage.tree.has_pools:
            return None
        left = usage.headroom(entry.requester) or Headroom.unlimited(usage.tree.pools)
        return left.only(self._open_pools(entry))

    def _top_of(self, entry: Entry) -> str:
        return self._cache.queue_usage.tree.top_of(entry.requester.queue)


@dataclasses.dataclass
class _Survey(Task[Site | None]):
    """Finds the GPUs with the least work to drain, as if that work were to be evicted."""

    starvation: Starvation
    entry: Entry
    request: Request
    policy: Policy
    outlasted: frozenset[str]
    headroom: Headroom | None
    reserved: ReservedRoom | None

    def work(self, cache: Cache) -> Site | None:
        if self.reserved is None:
            return self._site(cache)
        access = self.reserved.access_for(cache, self.request)
        with cache.without(access.usable):
            site = self._site(cache)
        if site and access.lent and would_be_covered(cache, Plan(self.request, site.placements)):
            with cache.without(access.own):
                return self._site(cache)
        return site

    def _site(self, cache: Cache) -> Site | None:
        everyone = list(map(UnitIndex(cache.queue_usage).all_of, cache.queue_usage.by_leaf))
        foreign = (cache.future.allocations.get(uid) for uid in sorted(self.starvation.overtakers))
        overtakers = Bucket(0, [Unit((each,), 0) for each in foreign if each])
        tiers = list(filter(None, [everyone, [overtakers]]))
        requests = domain_victims.in_likely_domains(cache, self.request, self.headroom, tiers)
        sites = filter(None, (self._site_for(cache, request, tiers) for request in requests))
        compared = itertools.islice(sites, domain_victims.to_compare(self.request))
        return min(compared, key=lambda site: site.charge, default=None)

    def _site_for(self, cache: Cache, request: Request, tiers: list[list[Bucket]]) -> Site | None:
        searches = _SEARCHES + _SEARCHES_PER_POD * len(request.pods)
        placer = Placer(cache.future, request, self.policy, searches=searches)
        with cache.future.trial():
            greedy = Greedy(placer, iter(tiers), Disruptions(), self._will_drain)
            placements = greedy.place(self.headroom)
        members = members_of(greedy.victims)
        awaited, charge = frozenset(m.uid for m in members), sum(m.charge for m in members)
        return Site(placements, awaited, charge) if placements else None

    def is_wanted(self) -> bool:
        return self.entry.pods[:1] == self.request.pods[:1]

    def finish(self, result: Result[Site | None]) -> None:
        self.starvation._surveyed(self, result.value)

    def abandon(self) -> None:
        self.starvation._is_surveying = False

    def _will_drain(self, unit: Unit) -> bool:
        if unit.gang and unit.gang == self.request.requester.gang:
            return False
        return not any(each.is_tentative or each.uid in self.outlasted for each in unit.members)
