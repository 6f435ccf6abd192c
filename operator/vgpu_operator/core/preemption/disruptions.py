"""PodDisruptionBudgets, which a plan's victims must fit together."""

import collections
import copy
from collections.abc import Collection, Iterable
from typing import NamedTuple

from vgpu_api.k8s import selectors
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.policies import Pdb


class Blocker(NamedTuple):
    """A disruption budget that forbids an eviction, or a pod whose dry run was refused."""

    namespace: str
    kind: str
    key: str

    def told_to(self, namespace: str) -> tuple[str, str]:
        """Returns the words for a pod of that namespace, and the name that they withhold."""
        named, withheld = f"{self.kind} {self.key}", ""
        if namespace != self.namespace:
            named, withheld = f"a {self.kind} of another namespace", named
        return f"the API server, for {named}," if self.kind == "pod" else named, withheld


class Disruptions:
    """The evictions that the disruption budgets still allow. Without any, it allows all."""

    def __init__(
        self,
        pdbs: Iterable[Pdb] = (),
        evicting: Iterable[Allocation] = (),
        unevictable: Collection[str] = (),
    ) -> None:
        self.blocking: set[Blocker] = set()
        """What has stood in the way so far."""
        self._by_namespace: dict[str, list[Pdb]] = {}
        for pdb in pdbs:
            self._by_namespace.setdefault(pdb.namespace, []).append(pdb)
        self._unevictable = unevictable
        self._known: dict[str, list[Pdb]] = {}
        self._spent_on: set[str] = set()
        self._spent: collections.Counter[Pdb] = collections.Counter()
        self.spend(evicting)  # A victim that is not yet terminating is in no budget's own count.

    @classmethod
    def left_in(cls, cache: Cache) -> "Disruptions":
        return cls(cache.pdbs.values(), cache.evicting.values(), cache.unevictable)

    def copy(self) -> "Disruptions":
        """What is spent from the copy is not spent from this one."""
        twin = copy.copy(self)
        twin._spent_on, twin._spent = set(self._spent_on), self._spent.copy()
        return twin

    def allow(self, victims: Iterable[Allocation]) -> bool:
        if not self._by_namespace and not self._unevictable:
            return True
        pods = self._new_among(victims)
        over = {
            Blocker(pdb.namespace, "disruption budget", pdb.key)
            for pdb, count in self._count(pods).items()
            if count + self._spent[pdb] > pdb.allowed
        }
        over |= {Blocker(p.namespace, "pod", p.key) for p in pods if p.uid in self._unevictable}
        self.blocking |= over
        return not over

    def covers(self, pod: Allocation) -> bool:
        return bool(self._covering(pod))

    def spend(self, victims: Iterable[Allocation]) -> None:
        if self._by_namespace:
            pods = self._new_among(victims)
            self._spent += self._count(pods)
            self._spent_on.update(pod.uid for pod in pods)

    def _new_among(self, victims: Iterable[Allocation]) -> Collection[Allocation]:
        """The victims that no budget has paid for yet. A nomination disrupts nothing."""
        new = (each for each in victims if not each.is_tentative and each.uid not in self._spent_on)
        return {each.uid: each for each in new}.values()

    def _count(self, pods: Iterable[Allocation]) -> collections.Counter[Pdb]:
        return collections.Counter(pdb for pod in pods for pdb in self._covering(pod))

    def _covering(self, pod: Allocation) -> list[Pdb]:
        if pod.uid not in self._known:
            labels, nearby = dict(pod.footprint.labels), self._by_namespace.get(pod.namespace, ())
            self._known[pod.uid] = [p for p in nearby if selectors.matches(p.selector, labels)]
        return self._known[pod.uid]
