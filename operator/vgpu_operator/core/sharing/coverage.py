"""The work that guarantees protect.

Comparing what a queue uses with its guarantee would be simpler, but two elastic gangs can then
evict each other for ever.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from vgpu_operator.core.sharing.members import NOT_YET, Member, State
from vgpu_operator.core.sharing.queues import QueueTree
from vgpu_operator.core.sharing.tenancy import Tenancy


class Work(NamedTuple):
    """A gang's core, a surplus pod or a lone pod. Sorting puts the most protected first."""

    rank: tuple[int, bool, int, int, str]
    members: tuple[Member, ...]
    charge: int
    core: str  # For a surplus pod, the UID of a pod of its core.

    @property
    def priority(self) -> int:
        return -self.rank[0]


class Cover(NamedTuple):
    uids: frozenset[str] = frozenset()
    charge: int = 0


def works_of(tenancy: Tenancy, members: Collection[Member]) -> list[Work]:
    """`members` are those of one leaf."""
    gangs: dict[str, list[Member]] = {}
    works = []
    for member in members:
        if member.tenure.gang:
            gangs.setdefault(member.tenure.gang, []).append(member)
        else:
            works.append(_work((member,), member.tenure.priority))
    for gang, placed in gangs.items():
        works += _works_of_gang(tenancy, gang, placed)
    return sorted(works, key=lambda work: work.rank)


def _works_of_gang(tenancy: Tenancy, gang: str, placed: list[Member]) -> Iterator[Work]:
    size = tenancy.size_of(member.tenure for member in placed)
    if not size:  # Its group is gone.
        yield from (_work((member,), member.tenure.priority) for member in placed)
        return
    size -= sum(each.state is State.ELSEWHERE for each in tenancy.by_gang.get(gang, {}).values())
    placed.sort(
        key=lambda each: (each.started == NOT_YET, each.charge > 0, each.created, each.name)
    )
    priority = max(member.tenure.priority for member in placed)
    core = tuple(placed[: max(1, size)])
    yield _work(core, priority)
    yield from (_work((member,), priority, core[0].uid) for member in placed[len(core) :])


def _work(members: tuple[Member, ...], priority: int, core: str = "") -> Work:
    first = members[0]
    started = max(member.started for member in members)
    rank = (-priority, bool(core), started, first.created, first.uid)
    return Work(rank, members, sum(member.charge for member in members), core)


def cover_of(
    tree: QueueTree,
    name: str,
    works: Callable[[str], list[Work]],
    covers: Callable[[str], Cover],
) -> Cover:
    """What its children cover, and then whatever else beneath it still fits its guarantee."""
    guaranteed = tree.path(name)[0].guaranteed
    if not guaranteed:
        return Cover()
    below = [covers(child) for child in tree.children.get(name, ())]
    uids = {uid for cover in below for uid in cover.uids}
    charge = sum(cover.charge for cover in below)
    if charge < guaranteed:
        beneath = (work for queue in _subtree(tree, name) for work in works(queue))
        for work in sorted(beneath, key=lambda work: work.rank):
            if (
                charge + work.charge <= guaranteed
                and work.members[0].uid not in uids
                and (not work.core or work.core in uids)
            ):
                uids.update(member.uid for member in work.members)
                charge += work.charge
    return Cover(frozenset(uids), charge)


def _subtree(tree: QueueTree, name: str) -> Iterator[str]:
    yield name
    for child in tree.children.get(name, ()):
        yield from _subtree(tree, child)
