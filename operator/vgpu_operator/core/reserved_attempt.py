"""An attempt in a cluster that has reserved GPUs: it sets aside those that the request may use."""

import functools
from collections.abc import Callable, Sequence

from vgpu_api.k8s import timestamp
from vgpu_operator.core.attempt import Attempt
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.reasons import Code, Diagnosis
from vgpu_operator.core.model.requests import Plan, Request
from vgpu_operator.core.nominations.borrowers import would_be_covered
from vgpu_operator.core.nominations.fence import Fencing
from vgpu_operator.core.nominations.reserved_room import Access, Refusal
from vgpu_operator.core.placement.packing.policy import Policy


def attempt_of(
    cache: Cache, policy: Policy, request: Request, fencing: Fencing
) -> "Attempt | ReservedAttempt":
    if fencing.reserved is None:
        return Attempt(cache, policy, request, fencing)
    access = fencing.reserved.access_for(cache, request)
    request = request._replace(preferred_gpus=access.preferred_gpus)
    return ReservedAttempt(cache, access, lambda: Attempt(cache, policy, request, fencing))


class ReservedAttempt:
    """Tries a request without borrowing reserved GPUs, and then with those that it may be lent."""

    def __init__(self, cache: Cache, access: Access, attempt: Callable[[], Attempt]) -> None:
        self._cache = cache
        self._access = access
        self._new_attempt = attempt
        self._plain, self._borrowing = attempt(), attempt()

    @functools.cached_property
    def plan(self) -> Plan | None:
        return self._best(lambda attempt: attempt.plan)

    def shortcut(self) -> Plan | None:
        return self._best(lambda attempt: attempt.shortcut())

    def reconsider(self, draft: Plan) -> Plan | None:
        """Checks the draft again. It must not borrow if a guarantee would now cover it."""
        with self._cache.without(self._access.usable):
            plan = self._borrowing.reconsider(draft)
        lots = [each.lot for each in self._access.lent]
        if plan and any(lot.allocation.node == a.node for lot in lots for a in plan.allocations):
            if not would_be_covered(self._cache, plan):
                return plan
            with self._cache.without(self._access.own):
                plan = self._plain.reconsider(draft)
            if plan and any(lot.is_used_by(a) for lot in lots for a in plan.allocations):
                return None
        return plan

    @property
    def is_over_limit(self) -> bool:
        return self._plain.is_over_limit

    def diagnose(self) -> Diagnosis:
        """Says why there is no plan. Read `plan` first."""
        access = self._access
        with self._cache.without(access.usable):
            covered = self._borrowing.plan if access.lent else None
            if not covered:
                diagnosis = (self._borrowing if access.lent else self._plain).diagnose()
        if covered:
            with self._cache.without(access.own):
                return _reserved(self._plain.diagnose(), covered, access.lent)
        if not (access.closed and diagnosis.lacks_room):
            return diagnosis
        with self._cache.without([*access.usable, *(r.lot.allocation.uid for r in access.closed)]):
            plan = self._new_attempt().plan
        return _reserved(diagnosis, plan, access.closed) if plan else diagnosis

    def _best(self, plan_of: Callable[[Attempt], Plan | None]) -> Plan | None:
        with self._cache.without(self._access.own):
            plan = plan_of(self._plain)
        if (plan and plan.ready) or not self._access.lent:
            return plan
        with self._cache.without(self._access.usable):
            borrowing = plan_of(self._borrowing)
        return borrowing if borrowing and not would_be_covered(self._cache, borrowing) else plan


def _reserved(diagnosis: Diagnosis, plan: Plan, refusals: Sequence[Refusal]) -> Diagnosis:
    """Names the reservation that has the GPUs of the plan, or else the CPU or RAM beside them."""
    nodes = {each.node for each in plan.allocations}
    on_gpus = (r for r in refusals if any(map(r.lot.is_used_by, plan.allocations)))
    on_nodes = (r for r in refusals if r.lot.allocation.node in nodes)
    if not diagnosis.lacks_room or not (refusal := next(on_gpus, None) or next(on_nodes, None)):
        return diagnosis
    _, reservation, why = refusal
    kept = f"Reservation {reservation.name} keeps the room that it would take for queue "
    if why:
        when = f"from {timestamp.text(reservation.start)}, and does not lend it to a pod that {why}"
    else:
        when = f"until {timestamp.text(reservation.end)}"
    return diagnosis._replace(code=Code.RESERVED, message=f"{kept}{reservation.queue} {when}.")
