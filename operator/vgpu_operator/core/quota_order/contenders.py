"""What gangs have of their namespace's ResourceQuotas, and what they still need."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Owner

_WITH_ONE_TEMPLATE = frozenset(["Job", "ReplicaSet", "StatefulSet"])


class QuotaKey(NamedTuple):
    """One key of one ResourceQuota."""

    quota: str
    key: str

    def __str__(self) -> str:
        return f"{self.key} of ResourceQuota {self.quota}"

    def amount(self, amount: int) -> str:
        is_cpu = self.key.rpartition(".")[2] == "cpu"
        return f"{amount / 1000:.10g}" if is_cpu else quantity.format_exact(amount)


class Allowance(NamedTuple):
    """What one key allows, and what the API server says is left of that."""

    hard: int
    free: int


Amounts = Mapping[QuotaKey, int]
Allowances = Mapping[QuotaKey, Allowance]


class Consumer(NamedTuple):
    """A pod of a gang, with what it uses of the quotas."""

    uid: str
    gang: str
    usage: Amounts
    controller: Owner | None
    is_waiting: bool

    @property
    def is_evictable(self) -> bool:
        """Whether no work is lost with it, and somebody will make it again."""
        return self.is_waiting and self.controller is not None


class Contender(NamedTuple):
    """A gang that lacks pods, or whose pods all wait."""

    gang: str
    declared_as: str
    declared_size: int
    priority: int
    created: str  # The timestamp of its oldest pod.
    missing: int  # The pods that have yet to be created.
    pods: Sequence[Consumer]  # The oldest is first.
    typical: Amounts  # What each missing pod is taken to use.
    was_tried: bool = False  # Whether it has gone first although it seemed not to fit.

    @property
    def is_started(self) -> bool:
        return not all(pod.is_waiting for pod in self.pods)

    @property
    def controllers(self) -> set[Owner]:
        return {pod.controller for pod in self.pods if pod.controller}

    @property
    def may_be_mixed(self) -> bool:
        """Whether its missing pods may well differ from the others, as a launcher does."""
        kinds = [each.kind for each in self.controllers]
        return len(kinds) > 1 or not _WITH_ONE_TEMPLATE.issuperset(kinds)

    @property
    def but_one(self) -> "Contender":
        return self._replace(missing=self.missing - 1)

    @property
    def seniority(self) -> tuple[bool, int, bool, str, str]:
        """The lowest goes first. Bare pods come late, since no controller will add to them."""
        return not self.is_started, -self.priority, not self.controllers, self.created, self.gang

    def shortfall(self, allowances: Allowances) -> dict[QuotaKey, int]:
        """What would have to be freed for its missing pods."""
        lacking = (
            (key, amount * self.missing - allowances[key].free)
            for key, amount in self.typical.items()
            if key in allowances
        )
        return {key: amount for key, amount in lacking if amount > 0}

    def total(self, key: QuotaKey) -> int:
        return sum(pod.usage.get(key, 0) for pod in self.pods) + self.missing * self.typical[key]

    def beyond(self, allowances: Allowances) -> QuotaKey | None:
        """A key of which the gang needs more than the whole quota allows, if there is one."""
        keys = sorted(self.typical.keys() & allowances.keys())
        # A launcher often comes last and needs no GPU, so until a first try, one pod is left out.
        gang = self.but_one if self.may_be_mixed and not self.was_tried else self
        return next((key for key in keys if gang.total(key) > allowances[key].hard), None)

    def hopeless(self, allowances: Allowances) -> str:
        """Says why the gang can never be whole. Empty where it can."""
        if not (key := self.beyond(allowances)):
            return ""
        needed, hard = key.amount(self.total(key)), key.amount(allowances[key].hard)
        return (
            f"If its pods are alike, they can never all be created: {key} allows {hard}, "
            f"and the gang needs {needed}. Raise the quota, or make the gang smaller."
        )

    def note(self, allowances: Allowances) -> str:
        """Tells its waiting pods what a quota has to do with it."""
        return self.hopeless(allowances) or too_little(self.shortfall(allowances))

    def spare_pods(self) -> list[Consumer]:
        """All that may go but one, the youngest first.

        That one keeps the gang's age, shows its size and its reason, and can wake its controller.
        """
        kept = max(self.pods, key=lambda pod: len(pod.usage.items() & self.typical.items()))
        return [pod for pod in reversed(self.pods) if pod.is_evictable and pod is not kept]


def too_little(keys: Amounts) -> str:
    return f"Too little is left of {min(keys)} to create them all." if keys else ""


def typical_of(pods: Iterable[Consumer]) -> Amounts:
    """The commonest amount of each key. Of two, it takes the smaller, which evicts less."""
    counts = collections.Counter(each for pod in pods for each in pod.usage.items())
    return dict(sorted(counts, key=lambda each: (counts[each], -each[1])))


def usage_of(gangs: Iterable[Contender]) -> collections.Counter[QuotaKey]:
    """What evicting their pods could free."""
    total = collections.Counter[QuotaKey]()
    for pod in (pod for gang in gangs for pod in gang.pods if pod.is_evictable):
        total.update(pod.usage)
    return total


def victims_for(shortfall: Amounts, donors: Sequence[Contender]) -> list[Consumer] | None:
    """Returns pods that free this much, or None. `donors` has the first to give first."""
    if not shortfall:
        return []
    spare = [pod for donor in donors for pod in donor.spare_pods()]
    others = (pod for donor in donors for pod in donor.pods if pod.is_evictable)
    lacking, victims = collections.Counter(shortfall), []
    for pod in {pod.uid: pod for pod in (*spare, *others)}.values():
        if not lacking.keys().isdisjoint(pod.usage):
            victims.append(pod)
            if not (lacking := lacking - collections.Counter(pod.usage)):
                return victims
    return None
