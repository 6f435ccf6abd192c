"""The work that guarantees protect.

Comparing what a queue uses with its guarantee would be simpler, but two elastic gangs can then
evict each other for ever.
"""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from vgpu_operator.core import pacing
from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.queue_tree import QueueTree


class Work(NamedTuple):
    """A gang's core, a surplus pod or a lone pod. Sorting puts the most protected first."""

    rank: tuple[int, bool, tuple[bool, bool, int], int, str]
    members: tuple[Allocation, ...]
    charge: int
    core: str  # For a surplus pod, the UID of a pod of its core.

    @property
    def priority(self) -> int:
        return -self.rank[0]


class Cover(NamedTuple):
    """The pods that one queue's guarantees protect, and their charge in each pool."""

    uids: frozenset[str] = frozenset()
    charges: Mapping[str, int] = {}


def works_of(queue_usage: QueueUsage, members: Collection[Allocation]) -> list[Work]:
    """Sorts the pods of one leaf into works, the most protected first."""
    gangs: dict[str, list[Allocation]] = {}
    works = []
    for member in pacing.paced(members):
        if member.membership.gang:
            gangs.setdefault(member.membership.gang, []).append(member)
        else:
            works.append(_work((member,), member.membership.priority))
    for gang, placed in gangs.items():
        works += _works_of_gang(queue_usage, gang, placed)
    return sorted(works, key=lambda work: work.rank)


def _works_of_gang(queue_usage: QueueUsage, gang: str, placed: list[Allocation]) -> Iterator[Work]:
    if not (minimum := queue_usage.minimum_of(placed)).size:  # Its group is gone.
        yield from (_work((member,), member.membership.priority) for member in placed)
        return
    placed.sort(key=lambda each: (each.is_tentative, each.charge > 0, each.created, each.name))
    priority = max(member.membership.priority for member in placed)
    core, surplus = minimum.split(placed, [m for m in queue_usage.gang(gang) if not m.is_charged])
    if (group := queue_usage.groups.get(placed[0].membership.group)) and group.has_no_surplus:
        core, surplus = placed, []
    elif not core:
        core, surplus = placed[:1], placed[1:]
    yield _work(tuple(core), priority)
    yield from (_work((member,), priority, core[0].uid) for member in surplus)


def _work(members: tuple[Allocation, ...], priority: int, core: str = "") -> Work:
    first = members[0]
    started, charge = first.recency, first.charge
    for member in members[1:]:
        started, charge = max(started, member.recency), charge + member.charge
    return Work((-priority, bool(core), started, first.created, first.uid), members, charge, core)


def cover_of(
    usage: QueueUsage,
    name: str,
    works: Callable[[str], list[Work]],
    covers: Callable[[str], Cover],
) -> Cover:
    """In each pool, a queue covers what its children cover, and what else fits its guarantee."""
    tree, queue = usage.tree, usage.tree.path(name)[0]
    if not queue.guaranteed_in_all:
        return Cover()
    uids, charges = set[str](), collections.Counter[str]()
    for cover in map(covers, tree.children.get(name, ())):
        uids |= cover.uids
        charges.update(cover.charges)
    if pools := [pool for pool in tree.pools if charges[pool] < queue.guaranteed_in(pool)]:
        beneath = (work for each in _subtree(tree, name) for work in works(each))
        ranked = sorted(beneath, key=lambda work: work.rank)
        for pool in pools:
            parts = _parts_in(usage, pool, ranked) if tree.has_pools else ranked
            guaranteed = queue.guaranteed_in(pool)
            for work in pacing.paced(parts):
                if (
                    charges[pool] + work.charge <= guaranteed
                    and work.members[0].uid not in uids
                    and (not work.core or work.core in uids)
                ):
                    uids.update(member.uid for member in work.members)
                    charges[pool] += work.charge
                    if tree.has_pools and charges[pool] == guaranteed:
                        break  # Every part that is left has a charge.
    return Cover(frozenset(uids), charges)


def _parts_in(usage: QueueUsage, pool: str, ranked: Iterable[Work]) -> Iterator[Work]:
    """The same works with only the pods that this pool is charged for."""
    cores: dict[str, str] = {}
    for work in pacing.paced(ranked):
        if members := tuple(m for m in work.members if m.charge and usage.pool_of(m) == pool):
            cores[work.members[0].uid] = members[0].uid
            charge = sum(member.charge for member in members)
            yield Work(work.rank, members, charge, cores.get(work.core, ""))


def _subtree(tree: QueueTree, name: str) -> Iterator[str]:
    yield name
    for child in tree.children.get(name, ()):
        yield from _subtree(tree, child)
