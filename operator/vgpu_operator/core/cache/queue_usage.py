"""Which queue and gang each allocation belongs to, and what each queue uses."""

import collections
import copy
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from vgpu_api import names
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.gangs import Group, Member, Minimum, latest_wave
from vgpu_operator.core.model.headroom import Ceiling, Headroom
from vgpu_operator.core.model.pods import (
    PROTECTED_PRIORITY,
    GangTopology,
    Labels,
    Membership,
    MinResources,
)
from vgpu_operator.core.model.queue_tree import DEFAULT, NO_POOL, Queue, QueueTree
from vgpu_operator.core.model.requests import Requester, Seniority
from vgpu_operator.core.timers import Timers

T = TypeVar("T")

Account = tuple[str, str]
"""A queue and a pool."""

SHELTER_S = 300

_UNDECLARED = Queue(name=DEFAULT)
_SILENT = Group()


class QueueUsage:
    """An index of allocations by queue and by gang. Its records have their queue filled in."""

    def __init__(self, namespaces: Mapping[str, Labels], timers: Timers) -> None:
        self.tree = QueueTree()
        self.groups: Mapping[str, Group] = {}
        self.classes: Mapping[str, int] = {}
        """The value of each PriorityClass."""
        self.members: dict[str, Allocation] = {}
        self.by_leaf: dict[str, dict[str, Allocation]] = {}
        self.by_gang: dict[str, dict[str, Allocation]] = {}
        self.used: collections.Counter[str] = collections.Counter()
        """By queue, with everything beneath it."""
        self.protected: collections.Counter[Account] = collections.Counter()
        """What the non-preemptible pods of a leaf use."""
        self.layout = object()
        """It is replaced whenever the pools, or the nodes in one, change."""
        self.has_freed_guarantee = False
        """Whether a pod has lost that mark, or taken it to another queue. The hints reset this."""
        self.sheltered: set[str] = set()
        """The leaves that have only just gone missing or invalid. Nobody may reclaim from them."""
        self.unsettled: set[Account] = set()
        """The same for a leaf's work in a pool, where some has only just been moved there."""
        self.repair_victims: dict[str, Seniority] = {}
        """The gangs that may be evicted to repair one that goes before them."""
        self.reserved: Mapping[tuple[str, str], tuple[str, float]] = {}
        """By node and GPU, the queue and the end of the reservation that has it now."""
        self.followers: list[set[str]] = []
        """Each of these sets gets the names of the leaves that change."""
        self.changed_gangs: set[str] = set()
        self._namespaces = namespaces
        self._timers = timers
        self._lost: set[str] = set()
        """The leaves that are missing or invalid, whether or not they are still sheltered."""
        self._pools: dict[str, str] = {}
        """By node, whether or not a queue names it."""
        self._used_in: collections.Counter[Account] = collections.Counter()
        """It is kept only while some queue names a pool."""
        self._priorities: dict[str, collections.Counter[int]] = {}
        self._versions: collections.Counter[str] = collections.Counter()
        self._memos: dict[Hashable, tuple[object, Any]] = {}

    def copy(self) -> "QueueUsage":
        """The copy is only to be read. It shares the memos, so that its work is not lost."""
        twin = copy.copy(self)
        twin.members, twin.sheltered = dict(self.members), set(self.sheltered)
        twin.repair_victims = dict(self.repair_victims)
        twin.by_leaf = {leaf: dict(each) for leaf, each in self.by_leaf.items()}
        twin.by_gang = {gang: dict(each) for gang, each in self.by_gang.items()}
        twin._priorities = {leaf: each.copy() for leaf, each in self._priorities.items()}
        twin.used, twin._versions = self.used.copy(), self._versions.copy()
        twin.protected, twin._used_in = self.protected.copy(), self._used_in.copy()
        twin._pools, twin.unsettled = dict(self._pools), set(self.unsettled)
        return twin

    def scratch(self) -> "QueueUsage":
        """Returns a copy that nothing follows, on which `charge` can play out what may come."""
        twin = self.copy()
        twin.followers, twin._memos = [], {}
        return twin

    def set_queues(self, queues: Iterable[Queue]) -> bool:
        """Returns whether anything changed."""
        before = self.tree
        tree = QueueTree(queues, former_paths=map(before.path, self.by_leaf))
        if tree.declared == before.declared:
            return False
        self.tree = tree
        self._versions.update(tree.declared.keys() | self._versions.keys())
        self._recount()
        if tree.pools != before.pools:
            self.layout = object()
            for leaf, pool in {(m.queue, self._pools.get(m.node, "")) for m in self._charged()}:
                self._moved(before, leaf, before.pool_for(pool), tree.pool_for(pool))
        lost = {leaf for leaf in self.by_leaf if not tree.is_valid(leaf)}
        # The default queue outlives its object, but its guarantee does not.
        had_guarantee = before.declared[DEFAULT].guaranteed_in_all or DEFAULT in self._lost
        if had_guarantee and tree.declared[DEFAULT] == _UNDECLARED:
            lost.add(DEFAULT)
        self._lost &= lost
        self.sheltered &= lost
        for leaf in lost:
            self._shelter(leaf)
        return True

    def set_pool(self, node: str, pool: str | None, uids: Iterable[str]) -> None:
        """Moves the usage of the pods on the node. None is for a node that has gone."""
        if (before := self._pools.get(node)) == pool:
            return
        there = [each for each in map(self.members.get, uids) if each and each.is_charged]
        for member in there:
            self._changed(member, -1)
        if pool is None:
            del self._pools[node]
        else:
            self._pools[node] = pool
        for member in there:
            self._changed(member, 1)
            if before is not None:
                self._moved(
                    self.tree, member.queue, self.tree.pool_for(before), self.pool_of(member)
                )
        if self.tree.has_pools:
            self.layout = object()

    def pool_of(self, allocation: Allocation) -> str:
        """The pool that it is charged in."""
        return self.pool_at(allocation.node)

    def pool_at(self, node: str) -> str:
        return self.tree.pool_for(self._pools.get(node, NO_POOL))

    def charges_of(self, allocations: Iterable[Allocation]) -> collections.Counter[str]:
        """By pool. It has only the pools in which they are charged anything."""
        charges = collections.Counter[str]()
        for each in allocations:
            if each.charge:
                charges[self.pool_of(each)] += each.charge
        return charges

    def used_in(self, queue: str, pool: str | None) -> int:
        """None is for all GPUs."""
        is_all = pool is None or not self.tree.has_pools
        return self.used[queue] if is_all else self._used_in[queue, pool or NO_POOL]

    def owed(self, queue: Queue, pool: str) -> int:
        """What its guarantee still leaves. It is negative for a queue that borrows."""
        return queue.guaranteed_in(pool) - self.used_in(queue.name, pool)

    def set_repair_victim(self, gang: str, seniority: Seniority | None) -> None:
        if seniority is None:
            self.repair_victims.pop(gang, None)
        elif self.repair_victims.get(gang) != seniority:
            self.repair_victims[gang] = seniority
            self._touch(self.home_of(gang))

    def set_reserved(self, reserved: Mapping[tuple[str, str], tuple[str, float]]) -> None:
        if reserved != self.reserved:
            self.reserved = reserved
            for leaf in self.by_leaf:
                self._touch(leaf)  # Whom it leaves open to reclaim may have changed.

    def reserved_until(self, member: Allocation) -> float:
        """Until when the pod runs on GPUs that are reserved for its queue. Zero if it does not."""
        holders = filter(None, (self.reserved.get((member.node, uuid)) for uuid in member.loads))
        return max(
            (end for queue, end in holders if self.tree.is_under(member.queue, queue)), default=0
        )

    def is_reserved(self, members: Iterable[Allocation]) -> bool:
        return bool(self.reserved) and any(map(self.reserved_until, members))

    def queue_of(self, membership: Membership, namespace: str) -> str:
        group = self.groups.get(membership.group)
        if named := (group and group.queue) or membership.queue:
            return named
        if membership.optional_queue in self.tree.declared:
            return membership.optional_queue
        return self.queue_of_namespace(namespace) or DEFAULT

    def queue_of_namespace(self, namespace: str) -> str:
        return self._namespaces.get(namespace, {}).get(names.QUEUE, "")

    def effective(self, membership: Membership) -> Membership:
        """Returns it with the priority and the rights that its group and its classes give it."""
        if not (membership.group or membership.priority_classes):
            return membership
        group = self.groups.get(membership.group, _SILENT)
        classes = (
            self.classes[name] for name in membership.priority_classes if name in self.classes
        )
        priority = next(classes, membership.priority) if group.priority is None else group.priority
        by_priority = membership.protected_by_priority and priority >= PROTECTED_PRIORITY
        is_marked = by_priority if group.non_preemptible is None else group.non_preemptible
        return msgspec.structs.replace(
            membership,
            gang=membership.gang if self.is_in_gang(membership) else "",
            priority=priority,
            may_evict=membership.may_evict and group.may_evict,
            protected=membership.protected or is_marked,
            never_borrows=membership.never_borrows or is_marked,
        )

    def is_in_gang(self, membership: Membership) -> bool:
        """Kubernetes' own PodGroup can say that its pods are no gang."""
        group = self.groups.get(membership.group)
        return bool(membership.gang) and not (group and not group.size and not group.problem)

    def declared_by(self, memberships: Iterable[Membership]) -> Minimum:
        """How many of a gang must run together in the end. Its size is zero where nothing says."""
        return max(map(self._declared, set(memberships)), default=Minimum())

    def minimum_of(self, members: Collection[Member]) -> Minimum:
        """The same, as far as the latest wave among these pods."""
        return self.declared_by(each.membership for each in members).up_to(latest_wave(members))

    def min_resources_of(self, membership: Membership) -> MinResources | None:
        return self.groups.get(membership.group, _SILENT).min_resources or membership.min_resources

    def topologies_of(self, memberships: Iterable[Membership]) -> set[GangTopology]:
        """All that these pods and their groups say of their gang's topology."""
        pairs = ((m.topology, self.groups.get(m.group, _SILENT).topology) for m in memberships)
        return {topology for pair in pairs for topology in pair if topology}

    def gang(self, name: str) -> Collection[Allocation]:
        return self.by_gang.get(name, {}).values()

    def home_of(self, gang: str) -> str:
        """A gang stays in the queue in which its first pods were placed."""
        return next((each.queue for each in self.gang(gang) if each.is_charged), "")

    def headroom(
        self,
        requester: Requester,
        evicting: Collection[Allocation] = (),
        own: Collection[Allocation] = (),
    ) -> Headroom | None:
        """What a request can still be charged, in place of its `own`. None where nothing limits it.

        Victims may yet be spared, so whatever binds at once must count the `evicting` too.
        """
        if not (self.tree.has_limits or requester.never_borrows):
            return None
        return self.headroom_under(self.ceilings(requester, come=evicting, gone=own))

    def headroom_under(self, ceilings: Iterable[Ceiling]) -> Headroom | None:
        amounts = [(each.pool, each.left) for each in ceilings]
        return Headroom.unlimited(self.tree.pools).within(amounts) if amounts else None

    def ceilings(
        self,
        requester: Requester,
        *,
        come: Iterable[Allocation] = (),
        gone: Iterable[Allocation] = (),
        guarantees: Iterable[tuple[Queue, str]] = (),
    ) -> list[Ceiling]:
        """What a request must stay within, once some pods have come and others gone.

        Those are the limits above it, the given guarantees, and its leaf's if it never borrows.
        """
        path = self.tree.path(requester.queue)
        caps = [(queue.name, *limit, False) for queue in path for limit in queue.limits]
        caps += ((queue.name, pool, queue.guaranteed_in(pool), False) for queue, pool in guarantees)
        # Where nobody has declared the default queue, such a pod would wait for ever.
        if requester.never_borrows and (leaf := path[0]) != _UNDECLARED:
            caps += ((leaf.name, pool, leaf.guaranteed_in(pool), True) for pool in self.tree.pools)
        if not caps:
            return []
        changes = collections.Counter[tuple[str, str, bool]]()
        for member, charge in self._charges(come=come, gone=gone):
            changes[member.queue, self.pool_of(member), member.membership.protected] += charge

        def used(queue: str, pool: str | None, is_for_protected: bool) -> int:
            if is_for_protected and pool is not None:
                return self.protected[queue, pool] + changes[queue, pool, True]
            return self.used_in(queue, pool) + sum(
                charge
                for (leaf, where, _), charge in changes.items()
                if pool in (None, where) and self.tree.is_under(leaf, queue)
            )

        return [Ceiling(q, pool, most, used(q, pool, mark), mark) for q, pool, most, mark in caps]

    def has_lower_priority(self, leaf: str, priority: int) -> bool:
        return any(other < priority for other in self._priorities.get(leaf, ()))

    def memo(self, key: Hashable, queue: str, compute: Callable[[], T], also: object = None) -> T:
        """Keeps an answer until `also` changes, or anything in or beneath the queue."""
        version, kept = (self._versions[queue], also), self._memos.get(key)
        if kept is None or kept[0] != version:
            kept = self._memos[key] = version, compute()
        value: T = kept[1]
        return value

    def add(self, allocation: Allocation) -> None:
        """Replaces what was known of the same pod."""
        member = self._resolved(allocation) if allocation.is_charged else allocation
        if member == (before := self.members.get(member.uid)):
            return
        if before and before.membership.protected:
            is_kept = member.membership.protected and member.queue == before.queue
            self.has_freed_guarantee |= not is_kept
        self.remove(member.uid)
        self.members[member.uid] = member
        if gang := member.membership.gang:
            self.by_gang.setdefault(gang, {})[member.uid] = member
        if member.is_charged:
            if member.queue not in self.by_leaf and not self.tree.is_valid(member.queue):
                self._shelter(member.queue)
            self.by_leaf.setdefault(member.queue, {})[member.uid] = member
            priorities = self._priorities.setdefault(member.queue, collections.Counter())
            priorities[member.membership.priority] += 1
        self._changed(member, 1)

    def remove(self, uid: str) -> None:
        if (member := self.members.pop(uid, None)) is None:
            return
        if gang := member.membership.gang:
            _discard(self.by_gang, gang, uid)
        if member.is_charged:
            _discard(self.by_leaf, member.queue, uid)
            priorities = self._priorities[member.queue]
            priorities[member.membership.priority] -= 1
            if not priorities[member.membership.priority]:
                del priorities[member.membership.priority]
        self._changed(member, -1)

    def _declared(self, membership: Membership) -> Minimum:
        group = self.groups.get(membership.group, _SILENT)
        return Minimum(group.size or membership.gang_min, group.roles or membership.roles)

    def _resolved(self, allocation: Allocation) -> Allocation:
        membership = self.effective(allocation.membership)
        queue = self.home_of(membership.gang) or allocation.queue
        queue = queue or self.queue_of(membership, allocation.namespace)
        if queue == allocation.queue and membership is allocation.membership:
            return allocation
        return msgspec.structs.replace(allocation, queue=queue, membership=membership)

    def _charges(
        self, *, come: Iterable[Allocation], gone: Iterable[Allocation]
    ) -> Iterator[tuple[Allocation, int]]:
        for sign, allocations in (1, come), (-1, gone):
            yield from ((self._resolved(each), sign * each.charge) for each in allocations)

    def _shelter(self, leaf: str) -> None:
        """A slip in editing a queue must not cost its pods their guarantee at once."""
        if leaf not in self._lost:
            self._lost.add(leaf)
            self.sheltered.add(leaf)
            self._timers.after(SHELTER_S, (self, leaf), functools.partial(self._expose, leaf))

    def _expose(self, leaf: str) -> None:
        self.sheltered.discard(leaf)
        self._touch(leaf)

    def _moved(self, tree: QueueTree, leaf: str, source: str, target: str) -> None:
        """Nor must a slip in naming a pool. Work that no guarantee reached has nothing to lose."""
        top, account = tree.path(leaf)[-1], (leaf, target)
        if source != target and (top.guaranteed_in(source) or top.guaranteed_in(target)):
            self.unsettled.add(account)
            self._timers.after(SHELTER_S, (self, account), functools.partial(self._settle, account))

    def _settle(self, account: Account) -> None:
        self.unsettled.discard(account)
        self._touch(account[0])

    def _charged(self) -> Iterator[Allocation]:
        return (member for members in self.by_leaf.values() for member in members.values())

    def _recount(self) -> None:
        for counter in self.used, self._used_in, self.protected:
            counter.clear()
        for leaf, members in self.by_leaf.items():
            self._touch(leaf)
            for pool, charge in self.charges_of(members.values()).items():
                self.charge(leaf, pool, charge)
        for member in self._charged():
            if member.membership.protected:
                self.protected[member.queue, self.pool_of(member)] += member.charge

    def _changed(self, member: Allocation, sign: int) -> None:
        if member.membership.gang:
            self.changed_gangs.add(member.membership.gang)
        if member.is_charged:
            pool = self.pool_of(member) if self.tree.has_pools else NO_POOL
            self.charge(member.queue, pool, sign * member.charge)
            if member.membership.protected:
                self.protected[member.queue, pool] += sign * member.charge
        elif home := self.home_of(member.membership.gang):
            self._touch(home)  # Who is in the gang's core may have changed.

    def _touch(self, leaf: str) -> None:
        self.charge(leaf, NO_POOL, 0)

    def charge(self, leaf: str, pool: str, charge: int) -> None:
        for queue in self.tree.path_of_pods(leaf):
            self.used[queue.name] += charge
            self._versions[queue.name] += 1
            if self.tree.has_pools:
                self._used_in[queue.name, pool] += charge
        for follower in self.followers:
            follower.add(leaf)


def _discard(index: dict[str, dict[str, Allocation]], key: str, uid: str) -> None:
    del index[key][uid]
    if not index[key]:
        del index[key]
