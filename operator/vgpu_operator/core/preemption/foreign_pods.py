"""Other schedulers' pods that a request may preempt, as kube-scheduler would."""

import collections
from collections.abc import Iterator

import numpy as np

from vgpu_api import names
from vgpu_api.k8s import quantity
from vgpu_operator.core import pacing
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, Owner
from vgpu_operator.core.model.reasons import ClusterEvent
from vgpu_operator.core.model.requests import Request
from vgpu_operator.core.placement.filters import gpus
from vgpu_operator.core.placement.placer import Placer
from vgpu_operator.core.preemption.candidate_nodes import within_reach


def in_the_way(cache: Cache, request: Request, *, can_free_gpus: bool) -> Iterator[Allocation]:
    """Yields those of a lower priority that have what the request lacks on their node."""
    priority, ledger = request.requester.priority, cache.future
    if request.pods[0].membership.priority_classes:  # KAI's classes rank only its own work.
        priority = min(priority, *(pod.membership.priority for pod in request.pods))
    if not cache.has_foreign_pods_below(priority):
        return
    nodes, placer = ledger.nodes, Placer(ledger, request)
    kinds = {pod.shape.unlabelled: pod for pod in request.pods}.values()
    usable, by_rules = ~nodes.everywhere(), ~nodes.everywhere()
    for pod in kinds:
        search = placer.search(pod)
        possible = within_reach(search)
        if pod.shape.asks and not can_free_gpus:
            ask = pod.shape.largest_ask
            possible &= gpus.enough(gpus.admitting(nodes, pod.shape, ask), ask.gpus)
        usable |= possible
        by_rules |= ~search.passing(apart_from=ClusterEvent.ROOM)
    wanted = collections.Counter[str]()
    for pod in request.pods:
        wanted.update(dict(pod.shape.footprint.resources))
    short = {
        resource: nodes.free(resource) < min(amount, quantity.LARGEST + 1)
        for resource, amount in wanted.items()
        if resource not in names.RESOURCES
    }
    ports = {(port.protocol, port.port) for pod in kinds for port in pod.shape.footprint.ports}
    has_claims = any(pod.shape.footprint.claims for pod in kinds)
    wants_devices = any(need.requests for pod in kinds for need in pod.shape.resource_claims)
    if not (ports or has_claims or wants_devices):
        usable &= np.logical_or.reduce([by_rules, *short.values()])

    for row in pacing.paced(np.flatnonzero(usable).tolist()):
        node, lacking = nodes.node_infos[row], {name for name, mask in short.items() if mask[row]}
        for other in node.allocations.values():
            has = other.footprint
            if _is_preemptible(cache, other, priority) and (
                any(resource in lacking for resource, _ in has.resources)
                or any((port.protocol, port.port) in ports for port in has.ports)
                or (has_claims and has.claims)
                or (wants_devices and other.resource_claims)
                or (by_rules[row] and any(ledger.concerns(pod.shape, has) for pod in kinds))
            ):
                yield other


def _is_preemptible(cache: Cache, pod: Allocation, priority: int) -> bool:
    """A pod that makes up the number of a gang of ours is not, as that would break the gang."""
    return (
        pod.owner is Owner.FOREIGN_POD
        and pod.counts.victim
        and pod.membership.priority < priority
        and not cache.queue_usage.home_of(pod.membership.gang)
    )
