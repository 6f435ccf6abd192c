"""Gives each contested vacancy to one scheduler, and to either in turn.

On our turn a Binding is sent once the node is barred. On theirs it waits until a rival has taken
the room, or has had its chance.
"""

import dataclasses

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.decisions import Bind
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.requests import Plan, Request
from vgpu_operator.core.model.rivals import Bars, Permit
from vgpu_operator.core.nominations import rechecking
from vgpu_operator.core.nominations.starvation import Starvation
from vgpu_operator.core.queue.assumed_pods import AssumedPods
from vgpu_operator.core.rivals.barring import Barring, Recent
from vgpu_operator.core.rivals.rivals import PATIENCE_S, RivalClass, Rivals
from vgpu_operator.core.timers import Timers

_MOST_OWED = 4
_AFTER_BINDING_S = 1  # For the other scheduler to see our pod, and to give up what it had assumed.


@dataclasses.dataclass(eq=False)
class _Contest:
    """Assumed pods of one request whose room a rival could take too."""

    since: float
    is_ours: bool
    nodes: frozenset[str] = frozenset()


class Turns:
    """Permits Bindings, and keeps count of whose turn it is."""

    def __init__(
        self,
        cache: Cache,
        *,
        assumed: AssumedPods,
        rivals: Rivals,
        barring: Barring,
        starvation: Starvation,
        timers: Timers,
    ) -> None:
        self._cache = cache
        self._assumed = assumed
        self._rivals = rivals
        self._barring = barring
        self._starvation = starvation
        self._now = timers.now
        self._owed = 0
        """By how many vacancies the rivals are ahead of us."""
        self._contests: dict[str, _Contest] = {}
        """By the UID of each of its pods."""
        self._sent: dict[str, str] = {}
        """By UID, the contested node to which a pod's Binding is on its way."""
        self._just_taken = Recent(timers, _AFTER_BINDING_S)
        self._doubted: set[str] = set()
        """The assumed pods beside which another scheduler has since bound one."""
        cache.listeners.append(self._allocation_changed)

    def permit(self, decision: Bind) -> Permit:
        """Ask again for as long as the answer is to wait."""
        if not (self._rivals.classes or self._contests or self._doubted):
            return Permit.ALLOW
        uids = {pod.uid for pod, _ in decision.placements}
        contest = self._contests.get(decision.placements[0].pod.uid)
        has_waited = contest is not None
        if has_waited and not uids <= self._assumed.pods.keys():
            return Permit.REJECT
        if not (self._doubted.isdisjoint(uids) or self._fits(decision)):
            return Permit.REJECT
        self._doubted -= uids
        unsent = uids | self._contests.keys()
        nodes = {allocation.node for _, allocation in decision.placements}
        if by_node := self._rivals.contenders(nodes, unsent):
            contest = contest or self._open(decision, by_node)
            contest.nodes = frozenset(by_node)
            if not self._is_won(contest, [group for each in by_node.values() for group in each]):
                self._contests |= dict.fromkeys(uids, contest)
                return Permit.WAIT
        if has_waited and not self._fits(decision):
            return Permit.REJECT  # A node may have changed in any way meanwhile.
        for pod, allocation in decision.placements:
            self._contests.pop(pod.uid, None)
            if allocation.node in by_node:
                self._sent[pod.uid] = allocation.node
        return Permit.ALLOW

    def bars(self) -> Bars:
        contests = set(self._contests.values())
        self._just_taken.add(self._sent.values())
        ours = {node for each in contests if each.is_ours for node in each.nodes}
        theirs = {node for each in contests if not each.is_ours for node in each.nodes}
        return self._barring.wanted(ours=ours | self._just_taken.current(), theirs=theirs)

    def _open(self, decision: Bind, by_node: dict[str, list[RivalClass]]) -> _Contest:
        """Decides whose turn it is: by priority, then by who made the room, and else in turn."""
        present = [
            (n, group) for n, each in by_node.items() for group in each if not group.is_absent
        ]
        highest = max((group.priority for _, group in present), default=None)
        if highest is None:
            is_ours = True
        elif highest > decision.requester.priority:
            is_ours = False
        elif highest < decision.requester.priority or any(n in self._barring.kept for n in by_node):
            is_ours = True
        elif any(group.nominated_node == node for node, group in present):
            is_ours = False
        else:
            is_ours = self._owed >= 0
            self._owed += -1 if is_ours else 1
        return _Contest(self._now(), is_ours)

    def _is_won(self, contest: _Contest, groups: list[RivalClass]) -> bool:
        """Whether we may bind: the nodes are barred, or the rivals have missed their chance."""
        waited_s = self._now() - contest.since
        # A bar may never come, since only so many nodes can have one.
        can_bar = self._barring.is_possible and waited_s <= 2 * PATIENCE_S
        if not (contest.is_ours and can_bar):
            if waited_s > PATIENCE_S:
                for group in groups:
                    group.is_absent = True
            if not all(group.is_absent for group in groups):
                return False
            contest.is_ours = True
        return not can_bar or all(map(self._barring.stands_on, contest.nodes))

    def _fits(self, decision: Bind) -> bool:
        pods = [pod for pod, _ in decision.placements]
        plan = Plan(Request(pods, decision.requester), decision.placements)
        with self._cache.ledger.without([pod.uid for pod in pods]):
            return rechecking.fits_now(self._cache, plan) is not None

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        if before and before.state is State.ASSUMED:
            self._doubted.discard(before.uid)
            self._contests.pop(before.uid, None)
            if node := self._sent.pop(before.uid, None):
                self._just_taken.add([node])
        elif after and after.owner is Owner.FOREIGN_POD and after.is_bound:
            is_known = before and before.is_bound and before.takes_same_room(after)
            if not is_known:
                self._foreign_pod_came(after)
        elif before and not after:
            self._starvation.overtakers.discard(before.uid)

    def _foreign_pod_came(self, pod: Allocation) -> None:
        there = self._cache.ledger.node_info(pod.node).allocations
        beside = there.keys() & self._assumed.pods.keys()
        self._doubted.update(uid for uid in beside if there[uid].state is State.ASSUMED)
        if pod.uid not in self._rivals.by_uid:
            return
        self._rivals.bound(pod.uid)
        if pod.node in self._barring.contested:
            self._starvation.overtaken_by(pod.uid)
            # A turn that we gave away has been counted already.
            if all(self._contests[uid].is_ours for uid in beside & self._contests.keys()):
                self._owed = min(self._owed + 1, _MOST_OWED)
