"""Follows which pods are idle, has them warned, and spares those that work again."""

import dataclasses
import functools
from collections.abc import Mapping, Set
from typing import NamedTuple

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.decisions import Decisions, WarnIdle
from vgpu_operator.core.model.allocations import State
from vgpu_operator.core.model.idle import IdlePods
from vgpu_operator.core.model.reasons import Rule
from vgpu_operator.core.nominations.nominator import Nomination, Nominator
from vgpu_operator.core.queue.hints import QueueingHints
from vgpu_operator.core.queue.pre_enqueue import PreEnqueue
from vgpu_operator.core.timers import Timers


class _Idler(NamedTuple):
    """What is kept of an idle pod. A victim is in no queue's index, so its leaf is here."""

    leaf: str
    lineage: str


@dataclasses.dataclass(eq=False, kw_only=True)
class IdleWork:
    """Compares the agents' reports with the queues' `idleAfter`. Only agents count the time."""

    cache: Cache
    hints: QueueingHints
    pre_enqueue: PreEnqueue
    nominator: Nominator
    timers: Timers
    decisions: Decisions
    _reports: dict[str, Mapping[str, int]] = dataclasses.field(default_factory=dict)
    _by_node: dict[str, dict[str, _Idler]] = dataclasses.field(default_factory=dict)
    _unwarned: set[str] = dataclasses.field(default_factory=set)
    _has_changed: bool = False

    def reported(self, node: str, idle_s: Mapping[str, int], life_s: float) -> None:
        self._reports.pop(node, None)
        self.timers.cancel((self, node))
        if idle_s and life_s > 0:
            self._reports[node] = idle_s
            self.timers.after(life_s, (self, node), functools.partial(self.reported, node, {}, 0))
        self._review(node)

    def review_all(self) -> None:
        for node in self._reports:
            self._review(node)

    def catch_up(self) -> None:
        if not self._has_changed:
            return
        self._has_changed, before = False, self.cache.idle
        idlers = {uid: each for there in self._by_node.values() for uid, each in there.items()}
        by_leaf: dict[str, set[str]] = {}
        for uid, idler in idlers.items():
            by_leaf.setdefault(idler.leaf, set()).add(uid)
        self.cache.set_idle(
            IdlePods(
                {leaf: frozenset(uids) for leaf, uids in by_leaf.items()},
                frozenset(idler.lineage for idler in idlers.values() if idler.lineage),
            )
        )
        self.pre_enqueue.lineages_changed(before.lineages ^ self.cache.idle.lineages)
        self.hints.rules_changed()
        members, tree = self.cache.queue_usage.members, self.cache.queue_usage.tree
        for pod in filter(None, map(members.get, sorted(self._unwarned))):
            self.decisions.append(WarnIdle(pod, tree.idle_after_s(pod.queue)))
        self._unwarned.clear()

    def _review(self, node: str) -> None:
        before, idlers = self._by_node.pop(node, {}), {}
        for uid, seconds in self._reports.get(node, {}).items():
            idler = self._idler(node, uid, before.get(uid))
            if idler and 0 < self.cache.queue_usage.tree.idle_after_s(idler.leaf) <= seconds:
                idlers[uid] = idler
        if idlers:
            self._by_node[node] = idlers
        if idlers != before:
            self._has_changed = True
            self._unwarned |= idlers.keys() - before.keys()
            self._unwarned -= (woken := before.keys() - idlers.keys())
            if woken:
                self.nominator.drop_where(functools.partial(self._counts_on, woken))

    def _idler(self, node: str, uid: str, known: _Idler | None) -> _Idler | None:
        """Returns None for a pod that cannot be idle, such as one that is not on this node."""
        if uid in self.cache.evicting:
            return known
        pod = self.cache.queue_usage.members.get(uid)
        if pod and (pod.state, pod.node) == (State.BOUND, node) and pod.uses_gpus:
            return None if pod.membership.protected else _Idler(pod.queue, pod.lineage)
        return None

    def _counts_on(self, woken: Set[str], nomination: Nomination) -> bool:
        """Whether it is yet to evict one of these pods as idle, or a pod of the same gang."""
        pods = filter(None, map(self.cache.allocations.get, woken))
        staying = [pod for pod in pods if pod.state in (State.BOUND, State.EVICTING)]
        at_stake = {pod.membership.gang or pod.uid for pod in staying}
        counted, begun = set[str](), set[str]()
        for victim in nomination.decision.victims:
            pod = victim.allocation
            if victim.rule in (Rule.IDLE, Rule.RESUMPTION):
                is_there = pod.uid in self.cache.evicting
                (counted if is_there else begun).add(pod.membership.gang or pod.uid)
        return bool(at_stake & counted - begun)
