"""Puts a failed search into words."""

import msgspec
import numpy as np

from vgpu_api import quantity, text
from vgpu_api.asks import Ask
from vgpu_operator.core.columns import Mask
from vgpu_operator.core.filters import gpus, node_rules, resources
from vgpu_operator.core.hosts import Host
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.node_table import NodeTable
from vgpu_operator.core.pods import Footprint, Shape
from vgpu_operator.core.refusals import Change, Code, Refusal, Wait
from vgpu_operator.core.search import Search

_MOST_TAINTS = 3


def explain(search: Search, vacant: Ledger) -> Wait:
    """`vacant` holds the same nodes, empty and in good order."""
    if problem := search.volume_problem:
        causes = frozenset([Refusal(problem, Change.STORAGE)])
        return Wait(Code.VOLUME_NOT_READY, f"Waiting for a volume: {problem}.", causes)
    if not vacant.nodes.size or (search.shape.asks and not vacant.nodes.ready.any()):
        message = "Waiting for a GPU node: none has reported its GPUs. See kubectl get vgpunodes."
        return Wait(Code.NO_CAPACITY, message if search.shape.asks else "Waiting for a node.")
    ideal = Search(vacant, _alone(search.shape))
    if next(ideal.fits(), None) is None:
        return _wait(ideal, Code.NEVER_FITS, "Can never fit on these nodes, even when empty")
    return _wait(search, Code.NO_CAPACITY, "Does not fit now")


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
    return f"{wants}; {_best_gpu(nodes, ask, gpus.allowed(nodes, shape) & rows, state)}"


def _best_gpu(nodes: NodeTable, ask: Ask, among: Mask, state: str) -> str:
    nearness = nodes.free_mib / gpus.memory_of(nodes, ask)
    if ask.cores:
        nearness = np.minimum(nearness, nodes.free_cores / ask.cores)
    position, row = divmod(int(np.where(among, nearness, -1).argmax()), nodes.size)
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
    column = nodes.taints()
    present = set(column.codes[rows].tolist())
    taints = {
        f"{taint.key}={taint.value}".removesuffix("=") + f":{taint.effect}"
        for taints, code in column.code_of.items()
        if code in present
        for taint in node_rules.blocking(shape.node_rules, taints)
    }
    return ", ".join(sorted(taints)[:_MOST_TAINTS])


def _amount(resource: str, amount: int) -> str:
    if resource == "cpu":
        return f"{amount / 1000:g}"
    in_bytes = resource.endswith(("memory", "storage")) or resource.startswith("hugepages-")
    return f"{amount // quantity.MIB} MiB" if in_bytes else str(amount)
