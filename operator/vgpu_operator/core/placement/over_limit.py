"""Puts into words the limit or the guarantee that holds a request back."""

from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model.headroom import Ceiling
from vgpu_operator.core.model.prospects import Prospects
from vgpu_operator.core.model.queue_tree import QueueTree, gpus
from vgpu_operator.core.model.reasons import ClusterEvent, Code, Diagnosis, Reason
from vgpu_operator.core.model.requests import Requester

_OVER_LIMIT = Reason("over the limit", ClusterEvent.QUOTA)
_WOULD_BORROW = Reason("would borrow", ClusterEvent.QUOTA)
_TOO_DEAR = Reason("too dear", ClusterEvent.ROOM)


def diagnose(usage: QueueUsage, requester: Requester, prospects: Prospects) -> Diagnosis:
    ceilings = _tightest(usage, requester, prospects)
    causes = {_WOULD_BORROW if each.is_for_protected else _OVER_LIMIT for each in ceilings}
    message = " ".join(_in_words(usage.tree, each, prospects) for each in ceilings)
    if _WOULD_BORROW in causes:
        message += " Raise the guarantee, or make it preemptible."
    if not prospects.exceed(usage.headroom(requester)):
        causes.add(_TOO_DEAR)  # Only the GPUs that have room would cost too much.
    return Diagnosis(Code.OVER_LIMIT, message, frozenset(causes))


def is_held_to_guarantee(usage: QueueUsage, requester: Requester, prospects: Prospects) -> bool:
    """Whether it never borrows, and that alone stops it."""
    ceilings = (each for each in usage.ceilings(requester) if each.is_for_protected)
    return prospects.exceed(usage.headroom_under(ceilings))


def _tightest(usage: QueueUsage, requester: Requester, prospects: Prospects) -> list[Ceiling]:
    """One for each pool that it could use. A guarantee comes first, as no preemption lifts it."""
    ceilings, found = usage.ceilings(requester), []
    for pool, least in prospects.least.items():
        if here := [each for each in ceilings if each.pool in (None, pool)]:
            stopping = [each for each in here if each.is_for_protected and each.left < least]
            found.append(
                min(stopping or here, key=lambda c: (c.left, not c.is_for_protected, c.most))
            )
    short = [each for each in found if each.left < _most_added(each, prospects)]
    return list(dict.fromkeys(short or found))


def _most_added(ceiling: Ceiling, prospects: Prospects) -> int:
    return prospects.total if ceiling.pool is None else prospects.charge_in(ceiling.pool)


def _in_words(tree: QueueTree, ceiling: Ceiling, prospects: Prospects) -> str:
    use, most, more = map(gpus, (ceiling.used, ceiling.most, _most_added(ceiling, prospects)))
    amount = f"GPUs{tree.where(ceiling.pool)}, and this would add {more} or more."
    if ceiling.is_for_protected:
        return (
            f"Non-preemptible pods cannot borrow: those of queue {ceiling.queue} use {use} of its "
            f"{most} guaranteed {amount}"
        )
    return f"Over the limit: queue {ceiling.queue} uses {use} of its {most} {amount}"
