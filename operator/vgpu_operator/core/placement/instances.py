"""Which of MIG instances and ordinary GPUs a container gets first, and what it is told of them."""

import numpy as np

from vgpu_api import mig, names
from vgpu_api.asks import MAX_MEMORY_MIB, Ask
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model import gpu_fit
from vgpu_operator.core.model.columns import Floats, Mask
from vgpu_operator.core.model.nodes import Gpu
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.placement.filters import enforcement, gpus

ORDINARY = 0
"""The rank of a GPU that is no instance."""

_MOST_NAMED = 5
_MIB_PER_CORE = 10  # Compute decides only between instances of about the same memory.


def rank(gpu: Gpu, ask: Ask) -> float:
    """The lowest goes first, and the smaller of two instances.

    One that the ask fills by half comes before an ordinary GPU, and any other after, as the
    queue pays for all of it.
    """
    if (instance := gpu.mig) is None:
        return ORDINARY
    is_snug = not ask.whole and (
        2 * ask.memory_mib >= gpu.size_mib
        or 2 * ask.memory_percent >= instance.memory_percent
        or 2 * ask.cores >= instance.cores
    )
    size = gpu.size_mib + instance.cores * _MIB_PER_CORE
    return size - MAX_MEMORY_MIB if is_snug else size


def ranks(nodes: NodeTable, shape: Shape) -> Floats:
    """A GPU array of the ranks for the pod's largest container. Without room, that is infinite."""
    ask = shape.largest_ask
    has_room = gpus.admitting(nodes, shape, ask) & enforcement.usable(nodes, shape)
    return np.where(has_room, nodes.by_kind(rank, ask), np.float32(np.inf))


def could_be_vacated(cache: Cache, shape: Shape) -> bool:
    """Whether a movable pod has an instance that suits this one, and has room elsewhere."""
    nodes = cache.future.nodes
    if not (nodes.any_instances and shape.asks):
        return False
    in_the_way = {
        pod.successor
        for pod in cache.movable.values()
        if any(map(mig.is_instance, pod.loads))
        for gpu in cache.future.node_info(pod.node).gpus
        if gpu.uuid in pod.loads and gpu_fit.memory_on(gpu, shape.largest_ask) <= gpu.size_mib
    }
    return any(each and each.asks and np.isfinite(ranks(nodes, each)).any() for each in in_the_way)


def describe(nodes: NodeTable, shape: Shape, rows: Mask) -> str:
    """Says what these nodes have, where none of it suits the pod."""
    ask = min(shape.asks, key=lambda ask: np.count_nonzero(gpus.suiting(nodes, shape, ask) & rows))
    there = np.broadcast_to(rows, (nodes.width, nodes.size)).ravel()
    kinds = nodes.kinds().values_at(there)
    sizes = {gpu.mig.profile: gpu.size_mib for gpu in kinds if gpu and gpu.mig}
    named = [f"{p} of {sizes[p]} MiB".lstrip() for p in sorted(sizes, key=lambda p: -sizes[p])]
    found = f"wants {ask}; found {', '.join(named[:_MOST_NAMED]) or 'no instance'}"
    if ask.mig:
        return f"{found}; its annotation says {ask.mig}"
    if ask.gpus > 1:
        return f"{found}; several instances need the annotation {names.MIG}"
    return (
        f"{found}; a whole GPU is an instance only with migStrategy: single" if ask.whole else found
    )
