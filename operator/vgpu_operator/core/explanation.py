"""Puts a failed search into words."""

from collections.abc import Sequence

import msgspec
import numpy as np

from vgpu_api import quantity, text
from vgpu_api.asks import Ask
from vgpu_operator.core import placing
from vgpu_operator.core.columns import Mask
from vgpu_operator.core.filters import enforcement, gpus, node_rules, resource_quota, resources
from vgpu_operator.core.filters.volumes import Volumes
from vgpu_operator.core.hosts import Host
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.node_table import NodeTable
from vgpu_operator.core.placing import Effort
from vgpu_operator.core.pods import Footprint, Pod, Shape
from vgpu_operator.core.refusals import Change, Code, Refusal, Wait
from vgpu_operator.core.search import Search

_MOST_TAINTS = 3
_TAKEN_BY_GANG = Refusal("taken by its own gang", ~Change.QUOTA)


def lasting_wait(ledger: Ledger, vacant: Ledger, pods: Sequence[Pod]) -> Wait | None:
    """A reason that no pod's leaving would cure. `vacant` holds the same nodes, empty and well."""
    for pod in pods:
        if problem := pod.shape.footprint.claims and Volumes(ledger, pod.shape).problem:
            causes = frozenset([Refusal(problem, Change.STORAGE)])
            return Wait(Code.VOLUME_NOT_READY, f"Waiting for a volume: {problem}.", causes)
    if not vacant.nodes.size or (
        any(pod.shape.asks for pod in pods) and not vacant.nodes.ready.any()
    ):
        return Wait(
            Code.NO_CAPACITY,
            "Waiting for a node: none has reported its GPUs. See kubectl get vgpunodes.",
        )
    alone = [msgspec.structs.replace(pod, shape=_alone(pod.shape)) for pod in pods]
    if placing.place(vacant, alone, None, Effort()):
        return None
    return _first_misfit(
        vacant, alone, Code.NEVER_FITS, "Can never fit on these nodes, even when empty"
    )


def lack_of_room(ledger: Ledger, pods: Sequence[Pod]) -> Wait:
    wait = _first_misfit(ledger, pods, Code.NO_CAPACITY, "Does not fit now")
    if resource_quota.OVER_QUOTA in wait.causes:  # Some node has room, so none need be added.
        return wait._replace(code=Code.OVER_QUOTA)
    return (
        wait._replace(code=Code.FRAGMENTED)
        if gpus.NO_ROOM in wait.causes and _fits_in_total(ledger.nodes, pods)
        else wait
    )


def _first_misfit(ledger: Ledger, pods: Sequence[Pod], code: Code, headline: str) -> Wait:
    """A gang is placed pod by pod, and the first that fails speaks for it."""
    causes: frozenset[Refusal] = frozenset()
    with ledger.trial():
        for count, pod in enumerate(placing.in_order(pods)):
            search = Search(ledger, pod.shape)
            if fit := search.best():
                ledger.book(placing.seat_of(ledger, pod, *fit[:3]).booking)
                # More room for an earlier pod can help a later one.
                causes = frozenset([_TAKEN_BY_GANG])
                continue
            if len(pods) > 1:
                headline += (
                    f": {count} of the {len(pods)} pods that its gang needs fit, and for {pod.name}"
                )
            wait = _wait(search, code, headline)
            return wait._replace(causes=wait.causes | causes)
    return Wait(code, f"{headline}: its gang's pods do not fit together.", causes)


def _fits_in_total(nodes: NodeTable, pods: Sequence[Pod]) -> bool:
    """Whether the room would be enough if it were all in one piece."""
    shape = pods[0].shape
    usable = (
        (nodes.free_mib > 0)
        & nodes.allowed_by(shape.gpu_rules)
        & enforcement.passing(nodes, shape)
        & node_rules.selected(nodes, shape.node_rules)
        & node_rules.tolerated(nodes, shape.node_rules)
    )
    smallest = int(nodes.total_mib[usable].min(initial=2**24))
    asks = [ask for pod in pods for ask in pod.shape.asks if ask.container in pod.shape.phases[0]]
    memory, cores = (
        sum(ask.gpus * ask.memory_on(smallest) for ask in asks),
        sum(ask.gpus * ask.cores for ask in asks),
    )
    return bool(nodes.free_mib[usable].sum() >= memory and nodes.free_cores[usable].sum() >= cores)


def _alone(shape: Shape) -> Shape:
    """Without the rules that depend on other pods or on storage."""
    footprint = Footprint(resources=shape.footprint.resources)
    return msgspec.structs.replace(shape, footprint=footprint, attracts=(), spreads=())


def _wait(search: Search, code: Code, headline: str) -> Wait:
    refusals, nodes, shape = search.refusals(), search.ledger.nodes, search.shape
    state = "in all" if code is Code.NEVER_FITS else "free"
    # The refusals that came last are about the nodes that came closest.
    parts = [
        f"{text.count(int(rows.sum()), 'node')} {_describe(nodes, shape, refusal, rows, state)}"
        for refusal, rows in reversed(refusals.items())
    ]
    return Wait(code, f"{headline}: {'; '.join(parts)}.", frozenset(refusals))


def describe_node(search: Search, refusal: Refusal, host: Host) -> str:
    if refusal == gpus.NOT_READY:
        return f"{refusal.text}: {host.unready}"
    alone = NodeTable([host])  # So that the cost for each node does not grow with the cluster.
    return _describe(alone, search.shape, refusal, alone.everywhere(), "free")


def _describe(nodes: NodeTable, shape: Shape, refusal: Refusal, rows: Mask, state: str) -> str:
    """The refusal, with the numbers for the best of these nodes."""
    detail = ""
    if refusal == gpus.NO_ROOM:
        detail = _gpu_shortage(nodes, shape, rows, state)
    elif refusal == node_rules.TAINTED:
        detail = _taints(nodes, shape, rows)
    elif refusal == enforcement.NO_CAP_YET:
        first = nodes.hosts[int(rows.argmax())]
        detail = f"{first.name}: {first.inventory and first.inventory.awaits_cap}"
    for resource, amount in shape.footprint.resources:
        if refusal == resources.short_of(resource) and resource != "pods":
            most = int(nodes.free(resource)[rows].max())
            wanted, had = _amount(resource, amount), _amount(resource, most)
            detail = f"wants {wanted}; the best node has {had} {state}"
    return f"{refusal.text} ({detail})" if detail else refusal.text


def _gpu_shortage(nodes: NodeTable, shape: Shape, rows: Mask, state: str) -> str:
    fitting = {ask: gpus.admitting(nodes, shape, ask).sum(axis=0)[rows] for ask in shape.asks}
    ask = max(shape.asks, key=lambda ask: np.count_nonzero(fitting[ask] < ask.gpus))
    wants = f"wants {ask}" if len(shape.asks) == 1 else f"container {ask.container} wants {ask}"
    if most := int(fitting[ask].max()):
        return f"{wants}; the best node has {text.count(most, 'such GPU')} {state}"
    return f"{wants}; {_best_gpu(nodes, ask, nodes.allowed_by(shape.gpu_rules) & rows, state)}"


def _best_gpu(nodes: NodeTable, ask: Ask, among: Mask, state: str) -> str:
    nearness = nodes.free_mib / gpus.memory_of(nodes, ask)
    if ask.cores:
        nearness = np.minimum(nearness, nodes.free_cores / ask.cores)
    position, row = divmod(int(np.where(among, nearness, -np.inf).argmax()), nodes.size)
    host = nodes.hosts[row]
    gpu = host.gpus[position]
    load = host.load(gpu)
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
