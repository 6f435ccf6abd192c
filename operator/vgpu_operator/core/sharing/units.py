"""What can be evicted as one: a lone pod, a surplus pod, or a whole gang."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Set
from typing import Any, TypeVar

from vgpu_operator.core.sharing import coverage
from vgpu_operator.core.sharing.coverage import Cover, Work
from vgpu_operator.core.sharing.members import Member, State
from vgpu_operator.core.sharing.tenancy import Tenancy

T = TypeVar("T")


class Unit:
    __slots__ = ("_charged", "charge", "lost", "members", "order", "priority")

    def __init__(self, members: tuple[Member, ...], priority: int) -> None:
        self.members = members
        self.priority = priority
        self._charged = [member.uid for member in members if member.charge]
        self.charge = sum(member.charge for member in members)
        self.lost = sum(member.charge for member in members if member.state is not State.HELD)
        """The charge of the work that evicting it ends. Dropping a hold ends none."""
        latest, first = max(m.started for m in members), min(m.uid for m in members)
        self.order = (-latest, first, len(members))

    @property
    def queue(self) -> str:
        return self.members[0].queue

    @property
    def protected(self) -> bool:
        return any(member.tenure.protected for member in self.members)

    def is_among(self, covered: Set[str]) -> bool:
        return not covered.isdisjoint(self._charged)


@dataclasses.dataclass(eq=False)
class Bucket:
    """Units of one leaf and one priority. Searches keep what they derive from it in `notes`."""

    priority: int
    units: list[Unit]
    notes: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


class Units:
    """Derived from the tenancy, and kept for each queue until something beneath it changes."""

    def __init__(self, tenancy: Tenancy) -> None:
        self._tenancy = tenancy
        self._kept: dict[Hashable, tuple[object, Any]] = {}

    def cover(self, name: str) -> Cover:
        compute = functools.partial(
            coverage.cover_of, self._tenancy.tree, name, self._works, self.cover
        )
        return self._keep(("cover", name), name, compute)

    def cover_after(self, name: str, gone: Collection[Member], come: Collection[Member]) -> Cover:
        """What the queue would cover once a plan was carried out."""
        tenancy, uids = self._tenancy, {member.uid for member in gone}
        changed = {member.queue for member in (*gone, *come)}

        @functools.cache
        def works(leaf: str) -> list[Work]:
            if leaf not in changed:
                return self._works(leaf)
            members = [m for m in tenancy.by_leaf.get(leaf, {}).values() if m.uid not in uids]
            return coverage.works_of(tenancy, members + [m for m in come if m.queue == leaf])

        def cover(queue: str) -> Cover:
            return coverage.cover_of(tenancy.tree, queue, works, cover)

        return cover(name)

    def preemptible(self, leaf: str) -> list[Bucket]:
        """Lowest priority first."""

        def compute() -> list[Bucket]:
            return _buckets(unit for unit in self.of_leaf(leaf) if not unit.protected)

        return self._keep(("own", leaf), leaf, compute)

    def reclaimable(self, leaf: str, branch: str) -> list[Bucket]:
        """What the guarantee of `branch`, the leaf or an ancestor, leaves open to outsiders."""

        members = self._tenancy.by_leaf[leaf]
        covered = self._keep(
            ("covered", leaf, branch), branch, lambda: self.cover(branch).uids & members.keys()
        )

        def compute() -> list[Bucket]:
            marked = sum(member.charge for member in members.values() if member.tenure.protected)
            marks_hold = 0 < marked <= self._tenancy.tree.path(leaf)[0].guaranteed
            return _buckets(
                unit
                for unit in self.of_leaf(leaf)
                if unit.charge
                and not unit.is_among(covered)
                and not (marks_hold and unit.protected)
            )

        # A change in a sibling seldom moves what the branch covers of this leaf.
        return self._keep(("open", leaf, branch), leaf, compute, also=covered)

    def of_leaf(self, leaf: str) -> list[Unit]:
        return self._keep(("units", leaf), leaf, lambda: _units_of(self._works(leaf)))

    def _works(self, leaf: str) -> list[Work]:
        members = self._tenancy.by_leaf.get(leaf, {}).values()
        return self._keep(("works", leaf), leaf, lambda: coverage.works_of(self._tenancy, members))

    def _keep(self, key: Hashable, queue: str, compute: Callable[[], T], also: object = None) -> T:
        version = self._tenancy.versions[queue], also
        if key not in self._kept or self._kept[key][0] != version:
            self._kept[key] = version, compute()
        value: T = self._kept[key][1]
        return value


def _units_of(works: list[Work]) -> list[Unit]:
    """A pod whose Binding is on its way cannot be evicted yet."""
    surplus: dict[str, list[Member]] = {}
    for work in works:
        if work.core:
            surplus.setdefault(work.core, []).extend(work.members)
    units = (Unit((*w.members, *surplus.get(w.members[0].uid, ())), w.priority) for w in works)
    return [unit for unit in units if all(m.state is not State.BINDING for m in unit.members)]


def _buckets(units: Iterable[Unit]) -> list[Bucket]:
    by_priority: dict[int, list[Unit]] = {}
    for unit in units:
        by_priority.setdefault(unit.priority, []).append(unit)
    return [Bucket(*each) for each in sorted(by_priority.items())]


def members_of(units: Iterable[Unit]) -> list[Member]:
    """Each once, though a surplus pod is both a unit and a part of its gang's."""
    return list({member.uid: member for unit in units for member in unit.members}.values())
