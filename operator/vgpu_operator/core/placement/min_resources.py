"""Holds back a gang while there is no room for the pods that it will make later.

A Spark driver is one pod, and its `minResources` include the executors. Two drivers that both
started could leave no room for either's executors.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from vgpu_operator.core.cache import charges
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model import queue_tree
from vgpu_operator.core.model.pods import Footprint, MinResources
from vgpu_operator.core.model.reasons import ClusterEvent, Code, Diagnosis, Reason
from vgpu_operator.core.model.requests import Request

Amounts = npt.NDArray[np.float64]
"""A charge, thousandths of a CPU, and bytes of RAM."""

_NAMES = ("GPUs", "CPUs", "GiB of RAM")
_UNITS = (1000, 1000, 2**30)
_CAUSES = frozenset([Reason("short of minResources", ClusterEvent.TOTALS)])


class _Promise(NamedTuple):
    """What a started gang needs in all, and how much of that it has not taken yet."""

    queue: str
    priority: int
    whole: Amounts
    rest: Amounts


def shortage(cache: Cache, request: Request, *, may_have_victims: bool) -> Diagnosis | None:
    """What the request's own pods ask for is left to the search for their places."""
    requester, nodes = request.requester, cache.ledger.nodes
    assert requester.min_resources
    own = _amounts(charges.least_of(nodes, request.pods), (p.shape.footprint for p in request.pods))
    gpus = sum(ask.gpus for pod in request.pods for ask in pod.shape.asks)
    whole = _whole(nodes, requester.min_resources, own[0], gpus)
    if not (needed := np.where(whole > own, whole, 0)).any():
        return None
    promises = list(_promises(cache))
    if needed[0] and (diagnosis := _over_limit(cache, request, needed[0], promises)):
        return diagnosis
    if may_have_victims:  # What is in use says little then, apart from its own queue's gangs.
        firm = (p for p in promises if p.queue == requester.queue and not _yields(p, request))
        room = _free(cache.vacant.nodes) - sum(promise.whole for promise in firm)
    else:
        room = _free(cache.future.nodes) - sum(promise.rest for promise in promises)
    for at in np.flatnonzero(needed > np.maximum(room, 0))[:1]:
        want, left = (f"{max(0, each[at]) / _UNITS[at]:.4g}" for each in (needed, room))
        message = (
            f"Its gang's minResources need {want} {_NAMES[at]}, and the cluster has {left} left."
        )
        return Diagnosis(Code.MIN_RESOURCES, message, _CAUSES)
    return None


def _over_limit(
    cache: Cache, request: Request, charge: float, promises: list[_Promise]
) -> Diagnosis | None:
    usage, requester = cache.queue_usage, request.requester
    limits = [(q.name, q.limit) for q in usage.tree.path(requester.queue) if q.limit is not None]
    members = usage.by_leaf.get(requester.queue, {}).values() if requester.may_evict else ()
    lower = (m for m in members if m.membership.priority < requester.priority)
    preemptible = sum(m.charge for m in lower if not m.membership.protected) if limits else 0
    for name, limit in limits:
        beneath = (p for p in promises if any(q.name == name for q in usage.tree.path(p.queue)))
        promised = sum(p.rest[0] for p in beneath if not _yields(p, request))
        if (left := limit - usage.used[name] + preemptible - promised) < charge:
            want, free, most = (queue_tree.gpus(round(max(0, n))) for n in (charge, left, limit))
            message = (
                f"Over the limit: its gang's minResources need {want} GPUs, and queue {name} has "
                f"{free} of its {most} left."
            )
            return Diagnosis(Code.OVER_LIMIT, message, _CAUSES)
    return None


def _yields(promise: _Promise, request: Request) -> bool:
    asker = request.requester
    return asker.may_evict and promise.queue == asker.queue and promise.priority < asker.priority


def _promises(cache: Cache) -> Iterator[_Promise]:
    usage = cache.queue_usage
    for members in usage.by_gang.values():
        first = next((member for member in members.values() if member.is_charged), None)
        if first and (declared := usage.min_resources_of(first.membership)):
            taken = [member for member in members.values() if member.is_charged]
            has = _amounts(sum(m.charge for m in taken), (m.footprint for m in taken))
            gpus = sum(load.slots for member in taken for load in member.loads.values())
            whole = _whole(cache.ledger.nodes, declared, has[0], gpus)
            if (rest := np.maximum(whole - has, 0)).any():
                yield _Promise(first.queue, first.membership.priority, whole, rest)


def _whole(nodes: NodeTable, declared: MinResources, charge: float, gpus: int) -> Amounts:
    """A bare count means GPUs like those that the gang's pods have so far, or else whole ones."""
    if declared.gpu_mib or declared.gpu_percent:
        total = charges.least_of_total(nodes, declared.gpu_mib, declared.gpu_percent)
    elif gpus:
        total = int(declared.gpus * charge // gpus)
    else:
        total = charges.least_of_total(nodes, 0, 100 * declared.gpus)
    return np.array([total, declared.cpu, declared.memory], np.float64)


def _amounts(charge: int, pods: Iterable[Footprint]) -> Amounts:
    resources = [dict(pod.resources) for pod in pods]
    totals = (sum(each.get(name, 0) for each in resources) for name in ("cpu", "memory"))
    return np.array([charge, *totals], np.float64)


def _free(nodes: NodeTable) -> Amounts:
    charge = np.rint(nodes.free_mib / nodes.total_mib * charges.costs(nodes)).sum()
    others = (np.maximum(nodes.free(name), 0).sum(dtype=np.float64) for name in ("cpu", "memory"))
    return np.array([charge, *others], np.float64)
