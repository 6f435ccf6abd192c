"""Which of the places that fit is best. Lower costs are better.

`pack` is best fit: the GPU with the least left over, and among equals the node with the least
idle GPU, so that empty GPUs and empty nodes stay free for large pods. `spread` is the reverse.
"""

import numpy as np

from vgpu_api.asks import Ask
from vgpu_api.slices import Load
from vgpu_operator.core.columns import Scores
from vgpu_operator.core.filters import gpus
from vgpu_operator.core.node_table import NodeTable
from vgpu_operator.core.nodes import Gpu
from vgpu_operator.core.pods import Shape

_TIE_BREAK = 1e-4
_WORST = 4  # More than can be left of any GPU.


def cost_of_gpu(gpu: Gpu, load: Load, ask: Ask, *, spread: bool) -> float:
    left = (gpu.free_mib(load) - ask.memory_on(gpu.size_mib)) / gpu.size_mib
    left += (100 - load.cores - ask.cores) / 100
    return -left if spread else left


def cost_of_nodes(nodes: NodeTable, shape: Shape) -> Scores:
    """A node is as good as its best GPU for the pod's largest container."""
    idle = nodes.idle_gpus.astype(np.float64) * _TIE_BREAK
    if not shape.asks:
        return idle  # Away from idle GPUs, whose pods will need the CPU.
    ask = shape.largest_ask
    left = (nodes.free_mib - gpus.memory_of(nodes, ask)) / nodes.total_mib
    left += (nodes.free_cores - ask.cores) / 100
    sign = -1 if shape.spreads_gpus else 1
    usable = gpus.admitting(nodes, shape, ask)
    best = np.where(usable & ~nodes.hot if nodes.any_hot else usable, sign * left, _WORST).min(
        axis=0
    )
    costs: Scores = best + sign * idle
    return costs
