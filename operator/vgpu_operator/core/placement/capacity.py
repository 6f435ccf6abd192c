"""A quick count of the room for a gang, so that a large one is not placed pod by pod in vain.

Every count here can be wrong only by being too high.
"""

import collections
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from vgpu_api.k8s import quantity
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.columns import Floats, Numbers
from vgpu_operator.core.model.gpu_fit import Room
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.pods import PendingPod, Shape
from vgpu_operator.core.placement.filters import gpus, queue_limit

ANY_NUMBER = 2**20


def may_fit(nodes: NodeTable, pods: Sequence[PendingPod], headroom: Headroom | None = None) -> bool:
    rows = queue_limit.open_nodes(nodes, headroom)
    batches = alike(pod.shape for pod in pods if pod.shape.asks)
    return all(on_nodes(nodes, shapes)[rows].sum() >= len(shapes) for shapes in batches)


def alike(shapes: Iterable[Shape]) -> list[list[Shape]]:
    """Groups them by their largest container, and those without GPUs by their resources."""
    batches: dict[object, list[Shape]] = collections.defaultdict(list)
    for shape in shapes:
        size = shape.largest_ask if shape.asks else shape.footprint.resources
        batches[size, shape.gpu_rules].append(shape)
    return list(batches.values())


def on_nodes(nodes: NodeTable, shapes: list[Shape]) -> Numbers:
    """How many of these pods each node could take. They must be alike."""
    most = by_resources(nodes, least_requests(shapes), nodes.free)
    if not shapes[0].asks:
        return most
    return np.minimum(most, by_gpus(shapes[0], on_gpus(nodes, shapes[0])))


def on_gpus(nodes: NodeTable, shape: Shape, freed: Floats | None = None) -> Floats:
    """How many slices of the largest container each GPU could take.

    `freed` has the memory, the compute and the slots that victims would give back on each.
    """
    ask, memory, cores = shape.largest_ask, nodes.unbooked_mib, nodes.free_cores
    wanted = gpus.memory_of(nodes, ask)
    if freed is None:
        admitting = gpus.admitting(nodes, shape, ask)
    else:
        whole = nodes.memo("memory", lambda: nodes.of_gpus(lambda gpu: gpu.memory_mib))
        memory = np.minimum(memory + freed[0], whole, dtype=np.float32)
        cores = np.minimum(cores + freed[1], 100)
        room = Room(np.minimum(memory, nodes.total_mib), cores, nodes.tenants - freed[2])
        admitting = room.admits(ask, wanted) & nodes.allowed_by(shape.gpu_rules)
    most = np.floor(memory.clip(0) / wanted)
    if ask.cores:
        most = np.minimum(most, np.floor(cores / ask.cores))
    slices: Floats = most * admitting
    return slices


def by_gpus(shape: Shape, slices: Floats) -> Numbers:
    """How many such pods each node has GPUs for, given what `on_gpus` found."""
    count = shape.largest_ask.gpus
    pods: Numbers = slices.sum(axis=0).astype(np.int64) // count * gpus.enough(slices > 0, count)
    return pods


def by_resources(
    nodes: NodeTable, requests: dict[str, int], free: Callable[[str], Numbers]
) -> Numbers:
    most = np.full(nodes.size, ANY_NUMBER)
    for resource, amount in requests.items():
        most = np.minimum(most, free(resource) // min(amount, quantity.LARGEST + 1))
    return most


def least_requests(shapes: list[Shape]) -> dict[str, int]:
    """What each of these pods asks of its node at least."""
    requests = [dict(each) for each in {shape.footprint.resources for shape in shapes}]
    least = {name: min(each.get(name, 0) for each in requests) for name in requests[0]}
    return {name: amount for name, amount in least.items() if amount}
