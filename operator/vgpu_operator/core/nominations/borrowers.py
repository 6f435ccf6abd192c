"""Whether a reservation may evict a pod, and when. It lends its GPUs by the same rules."""

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.requests import Plan, Request
from vgpu_operator.core.model.reservations import Reservation
from vgpu_operator.core.preemption import coverage, min_runtime, units
from vgpu_operator.core.preemption.disruptions import Disruptions
from vgpu_operator.core.preemption.units import Unit, UnitIndex

MARGIN_S = 5  # For the eviction itself, and for the kubelet to report the pod gone.


class Protection(enum.StrEnum):
    """Why a reservation could not count on evicting a pod. It completes "A pod that …"."""

    NON_PREEMPTIBLE = "is non-preemptible"
    COVERED = "is covered by its queue's guarantee"
    YOUNG = "would still be within its queue's minRuntime"
    SLOW = "could not be gone by the start"  # This only keeps it from being lent the GPUs.
    RESERVED = "runs in another reservation"
    REFUSED = "may not be evicted for now"
    BUDGET = "has a disruption budget"  # The last, since a budget may still allow the eviction.


class Loan(NamedTuple):
    """Pods of another queue that go together, and when they must be evicted to be gone in time."""

    unit: Unit
    due: float
    protection: Protection | None


class Borrowers:
    """Judges pods for reservations, as the cache is at one moment."""

    def __init__(self, cache: Cache, now: float) -> None:
        self.now = now
        self._cache = cache
        self._usage = cache.queue_usage
        self._index = UnitIndex(self._usage)
        self._units: dict[str, Unit] = {}

    def owns(self, queue: str, reservation: Reservation) -> bool:
        return self._usage.tree.is_under(queue, reservation.queue)

    def loan_of(self, member: Allocation, reservation: Reservation) -> Loan:
        """`member` is a pod as the queues' usage has it."""
        if member.uid not in self._units:
            self._units |= _units_with(self._usage, [member])
        unit = self._units[member.uid]
        if member.resource_claims:  # Its slices may be freed only with all the claim's pods.
            unit = self._index.unit_of(member) or unit
        top = self._usage.tree.top_of(unit.queue)
        return self._loan(unit, reservation, covered=self._index.cover(top).uids)

    def protection_of(self, request: Request, reservation: Reservation) -> Protection | None:
        """What keeps a waiting request from being lent those GPUs, apart from its guarantee."""
        pods = [
            Allocation(
                uid=pod.uid,
                name=pod.name,
                state=State.PLANNED,
                node="",
                footprint=pod.shape.footprint,
                membership=self._usage.effective(pod.membership),
                queue=request.requester.queue,
            )
            for pod in request.pods
        ]
        unit_of = _units_with(self._usage, pods)
        for unit in dict.fromkeys(unit_of[pod.uid] for pod in pods):
            if self._deadline(unit, reservation) <= self.now:
                return Protection.SLOW
            if protection := self._loan(unit, reservation, covered=frozenset()).protection:
                return protection
        return None

    def _loan(self, unit: Unit, reservation: Reservation, *, covered: frozenset[str]) -> Loan:
        kept_until = max(map(self._usage.reserved_until, unit.members))
        due = max(self._deadline(unit, reservation), kept_until)
        applies = {
            Protection.NON_PREEMPTIBLE: unit.protected,
            Protection.COVERED: unit.is_among(covered),
            Protection.YOUNG: self._young_until(unit) > max(due, self.now),
            Protection.RESERVED: kept_until > reservation.start,
            Protection.REFUSED: any(map(self._is_spared, unit.members)),
            Protection.BUDGET: any(map(self._budgets.covers, unit.members)),
        }
        return Loan(unit, due, next(filter(applies.get, applies), None))

    def _is_spared(self, pod: Allocation) -> bool:
        """Whether it cannot be evicted for now.

        It may be no pod at all, its eviction may have been refused, or its queue may be sheltered.
        """
        if pod.owner in (Owner.SUCCESSOR, Owner.GPU_CLAIM):
            return True
        usage = self._usage
        is_unsettled = (pod.queue, usage.pool_of(pod)) in usage.unsettled
        return is_unsettled or pod.queue in usage.sheltered or pod.uid in self._cache.unevictable

    def _deadline(self, unit: Unit, reservation: Reservation) -> float:
        return reservation.start - max(each.footprint.grace_s for each in unit.members) - MARGIN_S

    def _young_until(self, unit: Unit) -> float:
        """When its minRuntime ends. For a pod that still waits, that includes the time to bind."""
        tree = self._usage.tree
        if (period := tree.min_runtime_s(unit.queue)) and not all(m.is_bound for m in unit.core):
            return self.now + period + MARGIN_S * any(each.is_tentative for each in unit.core)
        return min_runtime.protected_until(tree, unit, asked=self.now)

    @functools.cached_property
    def _budgets(self) -> Disruptions:
        return Disruptions(self._cache.pdbs.values())


def would_be_covered(cache: Cache, plan: Plan) -> bool:
    """Whether a guarantee would cover any of the plan's pods, once it was carried out."""
    usage = cache.queue_usage
    come = [
        msgspec.structs.replace(a, state=State.PLANNED, membership=usage.effective(a.membership))
        for a in plan.allocations
    ]
    leaving = [*come, *(victim.allocation for victim in plan.victims)]
    gone = [usage.members[each.uid] for each in leaving if each.uid in usage.members]
    top = usage.tree.top_of(plan.request.requester.queue)
    covered, unit_of = UnitIndex(usage).cover_after(top, gone, come).uids, _units_with(usage, come)
    return any(unit.is_among(covered) for unit in {unit_of[each.uid] for each in come})


def _units_with(usage: QueueUsage, pods: Sequence[Allocation]) -> Mapping[str, Unit]:
    """By UID, the smallest unit of each of these pods, and of the others of their gang."""
    placed = (each for each in usage.gang(pods[0].membership.gang) if each.is_charged)
    members = {each.uid: each for each in (*placed, *pods)}.values()
    return units.smallest_by_pod(units.of_works(coverage.works_of(usage, members)))
