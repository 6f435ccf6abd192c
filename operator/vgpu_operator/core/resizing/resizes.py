"""Takes each pod that wishes for another size through its resize, one write at a time.

A growth is booked before it is written. A shrink is first only ordered, and its room is freed once
the agent has reached that order, and the watch shows the smaller slices. Each write names the
pod's version, so its fate is known as soon as the watch shows any other.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from vgpu_api import resizes, slices
from vgpu_api.resizes import Answer, Record, Sizes, Stage
from vgpu_api.slices import Slices
from vgpu_api.vgpunodes import ResizeReport
from vgpu_operator.core.cache import charges
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.decisions import Decisions, Resize, ResizeAnswered
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.reasons import Code, Diagnosis
from vgpu_operator.core.model.requests import Requester
from vgpu_operator.core.model.resizes import Limit, Wish, breach_of
from vgpu_operator.core.nominations.growth_fences import GrowthFences
from vgpu_operator.core.nominations.reserved_room import ReservedRoom
from vgpu_operator.core.placement.filters import gpus
from vgpu_operator.core.resizing.growth import Growth
from vgpu_operator.core.timers import Timers

RETRY_S = 30  # Time alone can starve a growth, or have a reservation lend its GPUs.
_ANYWHERE = ""


@dataclasses.dataclass
class _Pod:
    """A pod as its watch last reported it, and what has been decided about that version."""

    seen: Allocation
    wish: Wish
    sent: Resize | None = None
    told: Diagnosis | None = None


class Resizes:
    """Has the running pods that ask for a resize, or have had one."""

    def __init__(
        self,
        cache: Cache,
        fences: GrowthFences,
        reserved: Callable[[], ReservedRoom | None],
        timers: Timers,
        decisions: Decisions,
    ) -> None:
        self._cache = cache
        self._fences = fences
        self._reserved = reserved
        self._timers = timers
        self._decisions = decisions
        self._pods: dict[str, _Pod] = {}
        self._limits: Mapping[str, Sequence[Limit]] = {}
        self._reports: dict[str, Mapping[str, ResizeReport]] = {}
        """By node and pod. It lacks the nodes whose agent cannot resize."""
        self._due: dict[str, None] = {}
        self._growths: list[tuple[int, int, str]] = []
        """The growths to try: a heap by priority, and then by when each was asked for."""
        self._in_growths: set[str] = set()
        self._asked: dict[str, int] = {}
        self._serials = itertools.count()
        self._refused: dict[str, set[str]] = {}
        """By the node where a pod must leave for them, or under `_ANYWHERE`."""
        cache.listeners.append(self._allocation_changed)

    @property
    def has_work(self) -> bool:
        return bool(self._due or self._growths)

    def seen(self, allocation: Allocation, wish: Wish) -> Allocation:
        """Returns what to book for the pod, which includes a growth that may yet be written."""
        known, uid = self._pods.get(allocation.uid), allocation.uid
        pod = self._pods[uid] = _Pod(allocation, wish)
        if known and known.wish.version == wish.version:
            pod.sent = known.sent
        if known and (known.wish.sizes, known.seen.slices) == (wish.sizes, allocation.slices):
            pod.told = known.told
        else:
            self._fences.forget(uid)
            self._asked[uid] = next(self._serials)
        self._due[uid] = None
        if pod.sent and pod.sent.grows:
            return _with_room_of(allocation, pod.sent.after)
        return allocation

    def is_sent(self, decision: Resize) -> bool:
        """Whether the decision still stands, and its room is still booked."""
        pod = self._pods.get(decision.after.uid)
        return pod is not None and pod.sent is decision

    def set_reports(self, node: str, reports: Iterable[ResizeReport] | None) -> None:
        if reports is None:
            self._reports.pop(node, None)
        else:
            self._reports[node] = {each.uid: each for each in reports}
        self.doubt(node)

    def set_limits(self, limits: Mapping[str, Sequence[Limit]]) -> None:
        if limits != self._limits:
            self._limits = limits
            self._due |= dict.fromkeys(self._pods)

    def doubt(self, node: str) -> None:
        if self._pods:
            there = self._cache.ledger.node_info(node).allocations
            self._due |= dict.fromkeys(uid for uid in there if uid in self._pods)

    def retry_all(self) -> None:
        for key in list(self._refused):
            self._retry(key)

    def forget_writes(self) -> None:
        """Takes back the growths that are on their way. The next leader voids those writes."""
        for uid, pod in self._pods.items():
            self._fences.forget(uid)
            self._cache.set(_with_room_of(self._cache.allocations[uid], pod.seen))
            pod.sent = pod.told = None
            self._due[uid] = None

    def work(self, ahead: Requester | None) -> bool:
        """Looks at one pod, or returns False to let `ahead`, the next pending request, go first.

        A growth goes before that only in the same queue, and with a higher priority.
        """
        if self._due:
            del self._due[uid := next(iter(self._due))]
            self._review(uid, may_grow=False)
            return True
        minus_priority, _, uid = self._growths[0]
        member = self._cache.queue_usage.members.get(uid)
        if ahead and member and (member.queue != ahead.queue or -minus_priority <= ahead.priority):
            return False
        heapq.heappop(self._growths)
        self._in_growths.remove(uid)
        self._review(uid, may_grow=True)
        return True

    def _review(self, uid: str, *, may_grow: bool) -> None:
        pod = self._pods.get(uid)
        if pod is None or pod.sent or self._cache.allocations[uid].state is not State.BOUND:
            return
        wish, held, record = self._within_limits(pod), pod.seen.slices, pod.wish.record
        shrinking, grown = wish.shrinking(held), wish.grown(held)
        report = self._reports.get(pod.seen.node, {}).get(uid)
        report = report if report and report.revision == record.revision else None
        if shrinking != record.shrinking:
            self._send(pod, pod.seen, shrinking)
        elif shrinking and report and report.done:
            shrunk = {name: resizes.at_most(held[name], shrinking.get(name)) for name in held}
            self._send(pod, self._resized(pod, shrunk), {})
        elif grown == held:
            self._fences.forget(uid)
            self._answer(pod, self._progress(pod, wish, report))
        elif may_grow:
            self._try(pod, Growth(self._cache, self._resized(pod, grown)))
        elif uid not in self._in_growths:
            priority = self._cache.queue_usage.members[uid].membership.priority
            heapq.heappush(self._growths, (-priority, self._asked[uid], uid))
            self._in_growths.add(uid)

    def _within_limits(self, pod: _Pod) -> Wish:
        """A wish that a LimitRange forbids is invalid, and asks for nothing."""
        seen, node = pod.seen, self._cache.ledger.node_info(pod.seen.node)
        breach = breach_of(self._limits.get(seen.namespace, ()), pod.wish, seen.slices, node.gpus)
        return msgspec.structs.replace(pod.wish, sizes={}, problem=breach) if breach else pod.wish

    def _try(self, pod: _Pod, growth: Growth) -> None:
        uid, diagnosis = pod.seen.uid, growth.diagnose(self._reserved())
        if diagnosis is None:
            self._cache.set(growth.grown)
            self._fences.forget(uid)
            self._send(pod, growth.grown, pod.wish.record.shrinking, grows=True)
            return
        if gpus.NO_ROOM in diagnosis.causes:
            self._fences.lacks_room(uid, growth.requester, growth.fence)
        elif diagnosis.code is not Code.FENCED:
            self._fences.forget(uid)
        if not self._refused:
            self._timers.after(RETRY_S, self, self.retry_all)
        is_local = diagnosis.lacks_room or diagnosis.code is Code.NEVER_FITS
        self._refused.setdefault(pod.seen.node if is_local else _ANYWHERE, set()).add(uid)
        # New numbers alone are no news, or each bind would rewrite the pod.
        told = pod.told if pod.told and diagnosis.is_like(pod.told) else diagnosis
        self._answer(pod, Answer.to(pod.wish.sizes, told.code, told.text), told)

    def _progress(self, pod: _Pod, wish: Wish, report: ResizeReport | None) -> Answer | None:
        """The answer to a wish that needs nothing more of the planner for now."""
        node = pod.seen.node
        if wish.problem:
            reason, words = str(Code.INVALID), f"Cannot be resized as written: {wish.problem}."
        elif not wish.sizes:
            return None
        elif not wish.record.revision or (report and report.done):
            reason, words = Stage.RESIZED, "The size is in force."
        elif node not in self._reports:
            reason = Stage.OLD_AGENT
            words = (
                f"The agent on {node} cannot resize, so the old size holds until it is upgraded."
            )
        elif report and report.obstacle:
            reason, words = Stage.BLOCKED, f"Waiting: {report.obstacle}."
        else:
            reason, words = Stage.IN_PROGRESS, f"The agent on {node} is applying it."
        return Answer.to(pod.wish.sizes, reason, words)

    def _answer(self, pod: _Pod, answer: Answer | None, told: Diagnosis | None = None) -> None:
        pod.told = told
        self._decisions.append(ResizeAnswered(pod.seen.uid, answer))

    def _send(self, pod: _Pod, after: Allocation, shrinking: Sizes, *, grows: bool = False) -> None:
        record = Record(uid=after.uid, revision=pod.wish.record.revision + 1, shrinking=shrinking)
        pod.sent = Resize(after, record, pod.wish.version, grows)
        self._decisions.append(pod.sent)

    def _resized(self, pod: _Pod, held: Slices) -> Allocation:
        loads = slices.peak_loads(held, pod.wish.phases)
        charge = charges.of_loads(loads, self._cache.ledger.node_info(pod.seen.node).gpus)
        return msgspec.structs.replace(
            pod.seen, slices=held, loads=loads, charge=charge, charge_recorded=True
        )

    def _retry(self, key: str) -> None:
        self._due |= dict.fromkeys(sorted(self._refused.pop(key, ())))

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        if not (before and self._pods):
            return
        if before.uid in self._pods and not (after and after.state is before.state):
            self._fences.forget(before.uid)
            self._due[before.uid] = None
            if not (after and after.counts.room):
                del self._pods[before.uid], self._asked[before.uid], self._due[before.uid]
        if not (after and before.takes_same_room(after)) or before.counts.exceeds(after.counts):
            self._retry(before.node)
            self._retry(_ANYWHERE)


def _with_room_of(allocation: Allocation, other: Allocation) -> Allocation:
    return msgspec.structs.replace(
        allocation,
        slices=other.slices,
        loads=other.loads,
        charge=other.charge,
        charge_recorded=other.charge_recorded,
    )
