"""The requests that can be tried, and which of them is next."""

import bisect
import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.pods import PendingPod, PodTerm, Shape
from vgpu_operator.core.model.prospects import Prospects
from vgpu_operator.core.model.reasons import ClusterEvent, Diagnosis
from vgpu_operator.core.model.requests import Followers, Request, Requester
from vgpu_operator.core.placement import pools
from vgpu_operator.core.queue.fair_order import FairOrder

_ORDER = operator.attrgetter("order")


class EquivalenceClass(NamedTuple):
    """Lone pods that are alike in all that decides their fit, so that one can be tried for all."""

    shape: Shape  # Without its labels.
    requester: Requester
    terms: frozenset[PodTerm]  # The required terms that select all of its pods.


@dataclasses.dataclass(eq=False)
class Entry:
    """One place in the queue: pods that go together, or those of an equivalence class in order."""

    key: Hashable
    requester: Requester
    pods: list[PendingPod]
    together: bool = False
    nominated: bool = False  # It has room held, and waits only in case it can be bound sooner.
    followers: Followers = dataclasses.field(default_factory=Followers)  # Only for a core.
    diagnosis: Diagnosis | None = None
    told: Diagnosis | None = None  # The last diagnosis, which is kept when a pod is placed.
    untold: dict[str, PendingPod] = dataclasses.field(default_factory=dict)
    """The pods that have come since then, while it had no diagnosis to give them."""
    retry_on: ClusterEvent = ClusterEvent.NONE
    headroom: Headroom | None = None
    """What its queue had left when it last lacked room in some pools, and quota in others."""
    hopeful_nodes: frozenset[str] | None = None
    """The only nodes that may have gained room since it was refused. None for any node."""

    @property
    def request(self) -> Request:
        if self.together:
            return Request(self.pods, self.requester, followers=self.followers)
        if self.requester.topology:
            return Request(self.pods[:1], self.requester, followers=Followers(self.pods[1:]))
        return Request(self.pods[:1], self.requester)

    @property
    def order(self) -> tuple[int, int, str, str]:
        return self.order_of(self.pods[0])

    def order_of(self, pod: PendingPod) -> tuple[int, int, str, str]:
        return -self.requester.priority, *pod.order

    @functools.cached_property
    def shapes(self) -> frozenset[Shape]:
        """Each different shape among its pods, without labels."""
        return frozenset(pod.shape.unlabelled for pod in self.request.pods)


class SchedulingQueue:
    """An entry is active until it is refused, and then unschedulable until a hint activates it."""

    def __init__(self, cache: Cache) -> None:
        self.entry_of: dict[str, Entry] = {}
        """By UID, for every pod that is not nominated."""
        self.active = FairOrder(cache.queue_usage, self.prospects)
        self.deferred = FairOrder(cache.queue_usage, self.prospects)
        """Entries to try when none is active: for their diagnosis, or for new victims."""
        self._cache = cache
        self._pods: dict[str, PendingPod] = {}
        self._entries: dict[Hashable, Entry] = {}
        self._refused: dict[Entry, None] = {}

    def prospects(self, entry: Entry) -> Prospects:
        """What its request would add to its queue. A nominated one is charged already."""
        return pools.prospects_of(self._cache, () if entry.nominated else entry.request.pods)

    def add(self, pod: PendingPod, requester: Requester) -> Diagnosis | None:
        """Adds a lone or surplus pod. Returns the diagnosis of its class, if that has one."""
        key = self._class_of(pod, requester)
        if self._pods.get(pod.uid) == pod and self.entry_of[pod.uid].key == key:
            return None
        self.remove(pod.uid)
        entry = self._entries.get(key) or self._entries.setdefault(key, Entry(key, requester, []))
        self._pods[pod.uid], self.entry_of[pod.uid] = pod, entry
        bisect.insort(entry.pods, pod, key=_ORDER)
        if entry.pods[0] is pod:
            self._reorder(entry)
        if entry.told and not entry.diagnosis:
            entry.untold[pod.uid] = pod
        return entry.diagnosis

    def add_core(
        self, pods: Sequence[PendingPod], requester: Requester, followers: Followers
    ) -> None:
        pods = sorted(pods, key=_ORDER)
        known = self._entries.get(requester.gang)
        if known and (known.pods, known.requester) == (pods, requester):
            known.followers = followers
            return
        for pod in [*(known.pods if known else ()), *pods]:
            self.remove(pod.uid)
        entry = Entry(requester.gang, requester, pods, together=True, followers=followers)
        self._entries[entry.key] = entry
        for pod in pods:
            self._pods[pod.uid], self.entry_of[pod.uid] = pod, entry
        self._reorder(entry)

    def add_nominated(self, request: Request) -> Entry:
        """The caller removes it again, with `discard`."""
        pods = list(request.pods)
        entry = Entry(object(), request.requester, pods, together=True, nominated=True)
        entry.followers = request.followers
        self._entries[entry.key] = entry
        self.park(entry)
        return entry

    def remove(self, uid: str) -> None:
        """Removing one pod of a gang's core removes them all."""
        if (entry := self.entry_of.get(uid)) is None:
            return
        if entry.together or len(entry.pods) == 1:
            for pod in entry.pods:
                del self._pods[pod.uid], self.entry_of[pod.uid]
            self.discard(entry)
            return
        at = bisect.bisect_left(entry.pods, self._pods.pop(uid).order, key=_ORDER)
        del entry.pods[at], self.entry_of[uid]
        entry.untold.pop(uid, None)
        if at == 0:
            self._reorder(entry)

    def discard(self, entry: Entry) -> None:
        entry.pods = []
        del self._entries[entry.key]
        self._refused.pop(entry, None)
        self.active.discard(entry)
        self.deferred.discard(entry)

    def split(self, entry: Entry) -> bool:
        """Sorts a class anew if a rule now singles out its first pod. Returns whether it did."""
        if not isinstance(entry.key, EquivalenceClass):
            return False
        if self._cache.ledger.required_terms_selecting(entry.pods[0].shape) <= entry.key.terms:
            return False
        for pod in list(entry.pods):
            self.add(pod, entry.requester)
        return True

    def park(self, entry: Entry) -> None:
        """Makes it unschedulable."""
        entry.hopeful_nodes = frozenset()
        self.active.discard(entry)
        self._refused[entry] = None

    def activate(self, entry: Entry, nodes: frozenset[str] | None = None) -> None:
        known = entry.hopeful_nodes
        entry.hopeful_nodes = None if nodes is None or known is None else known | nodes
        if entry.pods and entry not in self.active:
            self.active.put(entry)

    def defer(self, entry: Entry) -> None:
        if entry.pods and not entry.nominated and entry not in self.deferred:
            self.deferred.put(entry)

    def refused(self) -> Iterator[Entry]:
        """Yields the entries that have ever been refused, whether or not they are active again."""
        return iter(self._refused)

    def was_refused(self, entry: Entry) -> bool:
        return entry in self._refused

    @property
    def has_refused(self) -> bool:
        return bool(self._refused)

    def _class_of(self, pod: PendingPod, requester: Requester) -> EquivalenceClass:
        terms = self._cache.ledger.required_terms_selecting(pod.shape)
        return EquivalenceClass(pod.shape.unlabelled, requester, terms)

    def _reorder(self, entry: Entry) -> None:
        if entry not in self._refused or entry in self.active:
            self.active.put(entry)
        if entry in self.deferred:
            self.deferred.put(entry)
