"""Everything that the planner knows of the cluster, apart from the pods that wait."""

import collections
import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import msgspec

from vgpu_api.k8s.objects import Object
from vgpu_operator.core.cache import charges, empty_nodes
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.devices import Offers
from vgpu_operator.core.model.idle import IdlePods
from vgpu_operator.core.model.moves import RecentMoves
from vgpu_operator.core.model.nodes import Inventory, Node
from vgpu_operator.core.model.pods import Labels
from vgpu_operator.core.model.policies import Cap, Pdb
from vgpu_operator.core.timers import Timers

Listener = Callable[[Allocation | None, Allocation | None], None]
"""Hears of each change to an allocation, with the record before it and the one after it."""

_MOST_BEHIND = 1000  # With more changes than this to catch up on, a new copy is quicker.

# What we have decided about a pod outlasts what its watch reports.
_KEPT_STATES = {
    (State.EVICTING, State.BOUND),
    (State.STUCK, State.TERMINATING),
    (State.CLAIMED, State.RELEASING),
}


class Cache:
    """Holds every allocation. The ledgers and the queues' usage are indexes that follow `set`."""

    def __init__(self, timers: Timers) -> None:
        self.allocations: dict[str, Allocation] = {}
        self.server_time = timers.server_time
        self.ledger = Ledger()
        """All that takes room now. What fits here can be bound at once."""
        self.vacant = Ledger()
        """The same nodes, empty and in good order."""
        self.vacant.offers = self.ledger.offers
        self.queue_usage = QueueUsage(self.ledger.namespaces, timers)
        self.leaving: set[str] = set()
        """The pods that take room now, and none in the future."""
        self.evicting: dict[str, Allocation] = {}
        self.yielding: dict[str, Allocation] = {}
        """Room that is only wished for: by an unfinished attempt, or by another scheduler."""
        self.pdbs: Mapping[str, Pdb] = {}
        self.unevictable: frozenset[str] = frozenset()
        """The pods that the API server has lately refused to evict."""
        self.idle = IdlePods()
        self.movable: dict[str, Allocation] = {}
        """The pods that are bound, and say that they may be moved."""
        self.moves = RecentMoves()
        self.listeners: list[Listener] = []
        self.version = 0
        """It grows with every change that could spoil a plan."""
        self._foreign_priorities = collections.Counter[int]()
        self._future: Ledger | None = None
        self._behind: set[str] = set()
        self._derived: set[str] = set()
        """The pods whose queue, priority or charge comes from a group, a namespace or a GPU."""
        self._must_derive = False
        self._arrivals: dict[Cache, list[str]] = {}
        """By snapshot, the allocations that it has not yet learnt of."""

    @property
    def future(self) -> Ledger:
        """The ledger without the pods that are leaving. It is updated only when it is read."""
        if self._future is None:
            self._future, self._behind = self.ledger.copy(), set(self.leaving)
        while self._behind:
            allocation = self.allocations.get(uid := self._behind.pop())
            if allocation and allocation.counts.future:
                self._future.book(allocation)
            else:
                self._future.release(uid)
        return self._future

    def set_node(self, name: str, node: Node | None) -> bool:
        """Returns whether anything changed."""
        if changed := node != self.ledger.node_info(name).node:
            for ledger in self._ledgers():
                ledger.set_node(name, node)
            self.version += 1
            self.vacant.set_node(name, node and empty_nodes.of_node(node))
            self._follow_pool(name)
        return changed

    def set_inventory(self, name: str, inventory: Inventory | None) -> bool:
        """Returns whether anything changed."""
        before = self.ledger.node_info(name)
        if changed := inventory != before.inventory:
            for ledger in self._ledgers():
                ledger.set_inventory(name, inventory)
            self.version += 1
            self.vacant.set_inventory(name, inventory and empty_nodes.of_inventory(inventory))
            self._must_derive |= not self._derived.isdisjoint(before.allocations)
            self._follow_pool(name)
        return changed

    def set_caps(self, caps: Mapping[str, Sequence[Cap]]) -> None:
        for ledger in self._ledgers():
            ledger.set_caps(caps)
        self.version += 1

    def set_idle(self, idle: IdlePods) -> None:
        self.idle = idle
        self.version += 1

    def set_namespace(self, name: str, labels: Labels) -> None:
        if labels:
            self.ledger.namespaces[name] = labels
        else:
            self.ledger.namespaces.pop(name, None)
        self.version += 1

    def set_storage(self, kind: type[Object], key: str, item: Object | None) -> None:
        self.ledger.storage.set(kind, key, item)
        self.version += 1

    def set_offers(self, node: str, offers: Offers | None) -> None:
        if offers is None:
            self.ledger.offers.pop(node, None)
        else:
            self.ledger.offers[node] = offers
        self.version += 1

    def set_measured(self, name: str, percent: Mapping[str, float]) -> None:
        for ledger in self._ledgers():
            ledger.set_measured(name, percent)

    def observe(self, allocation: Allocation) -> None:
        """Takes in a pod as a watch reports it."""
        known = self.allocations.get(allocation.uid)
        if known and known.state is State.SUCCEEDED and allocation.state is not known.state:
            return  # Nothing follows that, and the watch of bound pods may be behind.
        if known and (known.state, allocation.state) in _KEPT_STATES:
            allocation = allocation.in_state(known.state)
        self.set(allocation)

    def set(self, allocation: Allocation) -> None:
        """Replaces what was known under the same UID."""
        if allocation != self.allocations.get(allocation.uid):
            self._change(allocation.uid, allocation)

    def transition(self, uid: str, source: State, target: State | None) -> bool:
        """Returns False, and does nothing, unless it is in `source`. No `target` removes it."""
        if (known := self.allocations.get(uid)) is None or known.state is not source:
            return False
        self._change(uid, None if target is None else known.in_state(target))
        return True

    def remove(self, uid: str) -> None:
        if uid in self.allocations:
            self._change(uid, None)

    def has_foreign_pods_below(self, priority: int) -> bool:
        return any(other < priority for other in +self._foreign_priorities)

    def context_changed(self) -> None:
        """Says that a group, a class or a namespace may give pods another queue or priority."""
        self._must_derive = True

    def catch_up(self) -> None:
        if self._must_derive:
            self._must_derive = False
            derived = [self.allocations[uid] for uid in self._derived]
            for allocation in derived:
                self.queue_usage.remove(allocation.uid)
            for allocation in sorted(derived, key=lambda each: (not each.queue, each.uid)):
                self.queue_usage.add(self._with_charge(allocation))

    @contextlib.contextmanager
    def without(self, uids: Collection[str]) -> Iterator[None]:
        """Sets these allocations aside for the moment, in both ledgers."""
        if not uids:
            yield
            return
        with self.future.without(uids), self.ledger.without(uids):
            yield

    def snapshot(self) -> "Cache":
        """Returns a copy to run trials on. Give it back with `drop_snapshot`."""
        future, snapshot = self.future, copy.copy(self)
        snapshot.ledger, snapshot._future = self.ledger.copy(), future.copy()
        snapshot.vacant, snapshot.queue_usage = self.vacant.copy(), self.queue_usage.copy()
        snapshot.allocations, snapshot.evicting = dict(self.allocations), dict(self.evicting)
        snapshot.leaving, snapshot._behind = set(self.leaving), set()
        snapshot.yielding, snapshot.movable = dict(self.yielding), dict(self.movable)
        self._arrivals[snapshot] = []
        return snapshot

    def catch_up_with(self, live: "Cache") -> None:
        """Books in this snapshot what has come to the live cache since, outside any trial."""
        arrivals = live._arrivals[self]
        while arrivals:
            allocation = live.ledger.allocations.get(uid := arrivals.pop())
            if allocation and uid not in self.allocations and not self.on_trial(uid):
                self.allocations[uid] = allocation
                for ledger in self._ledgers():
                    ledger.book_for_good(allocation)

    def drop_snapshot(self, snapshot: "Cache") -> None:
        del self._arrivals[snapshot]

    def on_trial(self, uid: str) -> Allocation | None:
        """What a trial in either ledger has booked for a pending pod."""
        return self.ledger.allocations.get(uid) or self.future.allocations.get(uid)

    def _follow_pool(self, name: str) -> None:
        """While its VGPUNode is missing, broken or still blank, a node stays in its pool."""
        info = self.ledger.node_info(name)
        if info.gpus or not (info.node or info.inventory):
            self.queue_usage.set_pool(name, info.pool if info.gpus else None, info.allocations)

    def _ledgers(self) -> list[Ledger]:
        return [self.ledger, self._future] if self._future else [self.ledger]

    def _change(self, uid: str, after: Allocation | None) -> None:
        before = self.allocations.pop(uid, None)
        if after:
            self.allocations[uid] = after
        if (latest := after or before) and latest.state is not State.TRYING:
            self.version += 1
        self._index_room(uid, after)
        self._index_membership(uid, after)
        for pod, sign in (before, -1), (after, 1):
            if pod and pod.owner is Owner.FOREIGN_POD:
                self._foreign_priorities[pod.membership.priority] += sign
        if before is None:
            for arrivals in self._arrivals.values():
                arrivals.append(uid)
        for listener in self.listeners:
            listener(before, after)

    def _index_room(self, uid: str, allocation: Allocation | None) -> None:
        self.leaving.discard(uid)
        self.yielding.pop(uid, None)
        if allocation and allocation.yields:
            self.yielding[uid] = allocation
        if allocation and allocation.counts.room:
            self.ledger.book(allocation)
            if not allocation.counts.future:
                self.leaving.add(uid)
        else:
            self.ledger.release(uid)
        if self._future:
            self._behind.add(uid)
            if len(self._behind) > _MOST_BEHIND + len(self.leaving):
                self._future, self._behind = None, set()

    def _index_membership(self, uid: str, allocation: Allocation | None) -> None:
        self._derived.discard(uid)
        self.evicting.pop(uid, None)
        self.movable.pop(uid, None)
        if allocation and allocation.successor and allocation.state is State.BOUND:
            self.movable[uid] = allocation
        if allocation and allocation.state is State.EVICTING:
            self.evicting[uid] = self._with_charge(allocation)
        in_gang = allocation and allocation.membership.gang and allocation.counts.gang
        if not (allocation and (in_gang or allocation.is_charged)):
            self.queue_usage.remove(uid)
            return
        if allocation.is_charged and (
            in_gang
            or allocation.membership.priority_classes
            or not (allocation.queue and allocation.charge_recorded)
        ):
            self._derived.add(uid)
        self.queue_usage.add(self._with_charge(allocation))

    def _with_charge(self, allocation: Allocation) -> Allocation:
        if allocation.charge_recorded:
            return allocation
        charge = charges.of_loads(allocation.loads, self.ledger.node_info(allocation.node).gpus)
        return msgspec.structs.replace(allocation, charge=charge)
