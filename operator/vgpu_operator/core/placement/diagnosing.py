"""Puts a failed search into words."""

import msgspec
import numpy as np

from vgpu_api import text
from vgpu_api.asks import Ask
from vgpu_api.k8s import quantity
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.columns import Mask
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.model.reasons import ClusterEvent, Code, Diagnosis, Reason
from vgpu_operator.core.model.requests import Request
from vgpu_operator.core.placement import domains, instances
from vgpu_operator.core.placement.domains import Domains
from vgpu_operator.core.placement.filters import (
    enforcement,
    gang_domain,
    gpus,
    node_rules,
    queue_limit,
    resource_claims,
    resource_quota,
    resources,
    volumes,
)
from vgpu_operator.core.placement.packing.policy import BEST_FIT, Policy
from vgpu_operator.core.placement.placer import Placer, in_order
from vgpu_operator.core.placement.search import Search

_MOST_TAINTS = 3
_TAKEN_BY_GANG = Reason("taken by its own gang", ~ClusterEvent.QUOTA)
_IN_OTHER_DOMAINS = Reason("in other domains", ~(ClusterEvent.QUOTA | ClusterEvent.TOTALS))


def lasting_obstacle(cache: Cache, request: Request) -> Diagnosis | None:
    """Finds a reason that no pod's leaving would cure."""
    for pod in request.pods:
        if problem := volumes.problem(cache.ledger, pod.shape):
            causes = frozenset([Reason(problem, ClusterEvent.STORAGE)])
            return Diagnosis(Code.VOLUME_NOT_READY, f"Waiting for a volume: {problem}.", causes)
        for need in pod.shape.resource_claims:
            queue = request.requester.queue
            if problem := resource_claims.problem(cache.ledger, pod.shape, need, queue):
                causes = frozenset([Reason(problem, need.retry_on)])
                return Diagnosis(Code.CLAIM_NOT_READY, f"Waiting for a claim: {problem}.", causes)
    nodes, needs_gpus = cache.vacant.nodes, any(pod.shape.asks for pod in request.pods)
    if not nodes.size or (needs_gpus and not nodes.ready.any()):
        message = "Waiting for a node: none has reported its GPUs. See kubectl get vgpunodes."
        return Diagnosis(Code.NO_CAPACITY, message)
    if fits_empty_nodes(cache, request, None):
        return None
    headline = "Can never fit on these nodes, even when empty"
    return _misfit(cache, Placer(cache.vacant, _alone(request)), Code.NEVER_FITS, headline)


def fits_empty_nodes(cache: Cache, request: Request, headroom: Headroom | None) -> bool:
    return bool(domains.place(cache, cache.vacant, _alone(request), BEST_FIT, headroom))


def _alone(request: Request) -> Request:
    alone = [msgspec.structs.replace(pod, shape=pod.shape.alone) for pod in request.pods]
    return request._replace(pods=alone)


def lack_of_room(
    cache: Cache, request: Request, policy: Policy, headroom: Headroom | None
) -> Diagnosis:
    placer = Placer(cache.future, request, policy)
    diagnosis = _misfit(cache, placer, Code.NO_CAPACITY, "Does not fit now", headroom)
    if resource_quota.OVER_QUOTA in diagnosis.causes:  # Some node has room, so none need be added.
        return diagnosis._replace(code=Code.OVER_QUOTA)
    if gpus.NO_ROOM in diagnosis.causes and (
        _fits_in_total(placer.ledger, request, headroom)
        or instances.could_be_vacated(cache, request.pods[0].shape)
    ):
        return diagnosis._replace(code=Code.FRAGMENTED)
    return diagnosis


def _misfit(
    cache: Cache, placer: Placer, code: Code, headline: str, headroom: Headroom | None = None
) -> Diagnosis:
    """For a gang that needs one domain, the one that comes closest speaks for them all."""
    ledger, request, topology = placer.ledger, placer.request, placer.request.requester.topology
    if not (topology and (key := topology.required)):
        return _first_misfit(placer, code, headline, headroom)
    if taken := gang_domain.domains_of(ledger, request.requester.gang, key):
        home = gang_domain.home_among(taken)
        where = f"nodes that have lost the label {key}" if home is None else f"{key}={home}"
        headline += f" beside its gang, which is in {where}"
        placer.request = request if home is None else request.confined(key, home)
        return _first_misfit(placer, code, headline, headroom)
    here = Domains(cache, ledger, request, headroom)
    if (closest := here.closest()) is None:
        diagnosis = _first_misfit(placer, code, headline, headroom)
        diagnosis = diagnosis._replace(message=f"{diagnosis.message} {topology.caveat}".rstrip())
    else:
        free = request._replace(requester=msgspec.structs.replace(request.requester, topology=None))
        headline += f". Its gang needs one domain of {key}"
        if request.followers.needed:
            headline += f", large enough for {request.followers.needed} more pods"
        if Placer(ledger, free).place(headroom):
            headline += ", and fits only across several"
        placer.request = request.confined(key, closest)
        headline += f". The closest is {key}={closest}"
        diagnosis = _first_misfit(placer, code, headline, headroom)
    return diagnosis._replace(causes=diagnosis.causes | {_IN_OTHER_DOMAINS})


def _first_misfit(
    placer: Placer, code: Code, headline: str, headroom: Headroom | None
) -> Diagnosis:
    """A gang is placed pod by pod, and the first that fails speaks for it."""
    causes: frozenset[Reason] = frozenset()
    pods = placer.request.pods
    with placer.ledger.trial():
        for count, pod in enumerate(in_order(pods)):
            search = placer.search(pod, headroom)
            if fit := search.best():
                placer.ledger.book(placed := placer.placement(pod, fit).allocation)
                headroom = placer.left_after(placed, headroom)
                # More room for an earlier pod can help a later one.
                causes = frozenset([_TAKEN_BY_GANG])
                continue
            if len(pods) > 1:
                headline += (
                    f": {count} of the {len(pods)} pods that its gang needs fit, and for {pod.name}"
                )
            diagnosis = _in_words(search, code, headline)
            message = diagnosis.message + pod.membership.misfit_note
            return diagnosis._replace(message=message, causes=diagnosis.causes | causes)
    return Diagnosis(code, f"{headline}: its gang's pods do not fit together.", causes)


def _fits_in_total(ledger: Ledger, request: Request, headroom: Headroom | None) -> bool:
    """Whether the room would be enough if it were all in one piece."""
    nodes, pods, shape = ledger.nodes, request.pods, request.pods[0].shape
    usable = (
        (nodes.free_mib > 0)
        & nodes.allowed_by(shape.gpu_rules)
        & queue_limit.open_nodes(nodes, headroom)
        & enforcement.usable(nodes, shape)
        & node_rules.selected(nodes, shape.node_rules)
        & node_rules.tolerated(nodes, shape.node_rules)
    )
    if nodes.any_instances and shape.asks:
        usable &= gpus.suiting(nodes, shape, shape.largest_ask)
        # Instances are never one piece, so those that are free serve one container each.
        free = np.count_nonzero(usable & nodes.instances())
        if free < sum(ask.gpus for pod in pods for ask in pod.shape.asks):
            usable &= ~nodes.instances()
    for verdict in gang_domain.check(ledger, Placer(ledger, request).query(pods[0])):
        usable &= verdict.passing
    smallest = int(nodes.total_mib[usable].min(initial=2**24))
    asks = [ask for pod in pods for ask in pod.shape.asks if ask.container in pod.shape.phases[0]]
    memory, cores = (
        sum(ask.gpus * ask.memory_on(smallest) for ask in asks),
        sum(ask.gpus * ask.cores for ask in asks),
    )
    return bool(nodes.free_mib[usable].sum() >= memory and nodes.free_cores[usable].sum() >= cores)


def _in_words(search: Search, code: Code, headline: str) -> Diagnosis:
    reasons, nodes, shape = search.reasons(), search.ledger.nodes, search.shape
    state = "in all" if code is Code.NEVER_FITS else "free"
    # The reasons that came last are about the nodes that came closest.
    parts = [
        f"{text.count(int(rows.sum()), 'node')} {_describe(nodes, shape, reason, rows, state)}"
        for reason, rows in reversed(reasons.items())
    ]
    return Diagnosis(code, f"{headline}: {'; '.join(parts)}.", frozenset(reasons))


def describe_node(shape: Shape, reason: Reason, node_info: NodeInfo) -> str:
    if reason == gpus.NOT_READY:
        return f"{reason.text}: {node_info.unready}"
    alone = NodeTable([node_info])  # So that the cost for each node does not grow with the cluster.
    return _describe(alone, shape, reason, alone.everywhere(), "free")


def _describe(nodes: NodeTable, shape: Shape, reason: Reason, rows: Mask, state: str) -> str:
    """Puts the reason into words, with the numbers for the best of these nodes."""
    detail = ""
    if reason == gpus.NO_ROOM:
        detail = _gpu_shortage(nodes, shape, rows, state)
    elif reason in (gpus.NO_INSTANCE, gpus.ONLY_INSTANCES):
        detail = instances.describe(nodes, shape, rows)
    elif reason == node_rules.TAINTED:
        detail = _taints(nodes, shape, rows)
    elif reason == enforcement.NO_CAP_YET:
        first = nodes.node_infos[int(rows.argmax())]
        detail = f"{first.name}: {first.inventory and first.inventory.awaits_cap}"
    elif reason == resource_claims.TAKES_NO_CLAIMS:
        first = nodes.node_infos[int(rows.argmax())]
        why = first.inventory and first.inventory.claims_reason
        detail = f"{first.name}: {why}" if why else ""
    for resource, amount in shape.footprint.resources:
        if reason == resources.short_of(resource) and resource != "pods":
            most = int(nodes.free(resource)[rows].max())
            wanted, had = _amount(resource, amount), _amount(resource, most)
            detail = f"wants {wanted}; the best node has {had} {state}"
    return f"{reason.text} ({detail})" if detail else reason.text


def _gpu_shortage(nodes: NodeTable, shape: Shape, rows: Mask, state: str) -> str:
    usable = enforcement.usable(nodes, shape) & rows
    fitting = {a: (gpus.admitting(nodes, shape, a) & usable).sum(axis=0)[rows] for a in shape.asks}
    ask = max(shape.asks, key=lambda ask: np.count_nonzero(fitting[ask] < ask.gpus))
    wants = f"wants {ask}" if len(shape.asks) == 1 else f"{ask.asker} wants {ask}"
    if most := int(fitting[ask].max()):
        return f"{wants}; the best node has {text.count(most, 'such GPU')} {state}"
    among = gpus.suiting(nodes, shape, ask) & usable
    if nodes.any_instances and not (among := among & ~nodes.instances()).any():
        return f"{wants}; every MIG instance that suits it is taken, unhealthy or cordoned"
    return f"{wants}; {_best_gpu(nodes, ask, among, state)}"


def _best_gpu(nodes: NodeTable, ask: Ask, among: Mask, state: str) -> str:
    nearness = nodes.free_mib / gpus.memory_of(nodes, ask)
    if ask.cores:
        nearness = np.minimum(nearness, nodes.free_cores / ask.cores)
    position, row = divmod(int(np.where(among, nearness, -np.inf).argmax()), nodes.size)
    node_info = nodes.node_infos[row]
    gpu = node_info.gpus[position]
    load = node_info.load(gpu)
    found = f"the best GPU has {gpu.free_mib(load)} MiB"
    found += f" and {100 - load.cores}% of compute {state}" if ask.cores else f" {state}"
    if not gpu.free_mib(load):
        found = "every GPU is fully booked, out of slots, unhealthy or cordoned"
    elif ask.cores == 100 and (load.slots or gpu.has_squatter):
        found += ", and is shared"
    if gpu.foreign_mib:
        found += f", with {gpu.foreign_mib} MiB held outside any slice"
    return found


def _taints(nodes: NodeTable, shape: Shape, rows: Mask) -> str:
    taints = {
        f"{taint.key}={taint.value}".removesuffix("=") + f":{taint.effect}"
        for taints in nodes.taints().values_at(rows)
        for taint in node_rules.blocking(shape.node_rules, taints)
    }
    return ", ".join(sorted(taints)[:_MOST_TAINTS])


def _amount(resource: str, amount: int) -> str:
    if resource == "cpu":
        return f"{amount / 1000:g}"
    in_bytes = resource.endswith(("memory", "storage")) or resource.startswith("hugepages-")
    return f"{amount // quantity.MIB} MiB" if in_bytes else str(amount)
