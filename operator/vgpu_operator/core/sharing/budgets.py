"""PodDisruptionBudgets, which a plan's victims must fit together."""

import collections
from collections.abc import Collection, Iterable
from typing import NamedTuple

from vgpu_api import selectors
from vgpu_api.selectors import Requirements
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.sharing.members import Member, State


class Budget(NamedTuple):
    key: str
    namespace: str
    selector: Requirements
    allowed: int


class Disruptions:
    """What the budgets still allow, for one attempt."""

    def __init__(
        self,
        budgets: Iterable[Budget],
        ledger: Ledger,
        doomed: Iterable[str] = (),
        shielded: Collection[str] = (),
    ) -> None:
        self.blocking: set[str] = set()
        """What has stood in the way so far."""
        self._by_namespace: dict[str, list[Budget]] = {}
        for budget in budgets:
            self._by_namespace.setdefault(budget.namespace, []).append(budget)
        self._ledger = ledger
        self._shielded = shielded
        self._known: dict[str, list[Budget]] = {}
        # A victim that is not yet terminating is in no budget's count.
        self._spent = self._count(doomed)

    def allow(self, members: Iterable[Member]) -> bool:
        if not self._by_namespace and not self._shielded:
            return True
        pods = {member.uid: member for member in members if member.state is not State.HELD}
        wanted = self._count(pods)
        over = {
            f"disruption budget {b.key}"
            for b, n in wanted.items()
            if n + self._spent[b] > b.allowed
        }
        over |= {
            f"the API server, for pod {pods[uid].key}," for uid in self._shielded if uid in pods
        }
        self.blocking |= over
        return not over

    def _count(self, uids: Iterable[str]) -> collections.Counter[Budget]:
        return collections.Counter(budget for uid in uids for budget in self._budgets_of(uid))

    def _budgets_of(self, uid: str) -> list[Budget]:
        if uid not in self._known and (booking := self._ledger.bookings.get(uid)):
            labels = dict(booking.footprint.labels)
            nearby = self._by_namespace.get(booking.footprint.namespace, ())
            self._known[uid] = [b for b in nearby if selectors.matches(b.selector, labels)]
        return self._known.get(uid, [])
