"""What the planner asks of a packing policy."""

from typing import NamedTuple

import numpy as np

from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.columns import Floats, Mask, Numbers, Scores
from vgpu_operator.core.model.pods import Shape


class Rating(NamedTuple):
    """A policy's opinion of each row that it was asked about."""

    costs: Scores  # Lower is better, in any unit.
    gpus: Numbers | None = None  # The position of the GPU to take. None for the fullest that fits.


class Policy:
    """Rates the nodes that fit. This base is best fit: the GPU with the least left over."""

    most_nodes = 2**62
    """Where more different nodes than this fit, it rates a sample of them."""

    def sees_only_room(self, shape: Shape) -> bool:
        """Whether it rates nodes with the same room the same, so that one can stand for all."""
        return not shape.gpu_rules.names_gpus

    def rate(self, nodes: NodeTable, shape: Shape, rows: Numbers, usable: Mask) -> Rating:
        """`usable` has, for those rows, the GPUs that can take the pod's largest container."""
        if not shape.asks:
            return Rating(np.zeros(len(rows)))
        left = np.add(*shares_left(nodes, shape, rows))
        return Rating(np.where(usable, left, 2).min(axis=0).astype(np.float64))

    def saw(self, pod: Shape | Allocation) -> None:
        """A pod has arrived, or was found running."""

    def placed(self) -> None:
        """A pod has been given a node."""

    def left(self) -> None:
        """A pod with GPUs has ended."""

    def catch_up(self, nodes: NodeTable) -> None:
        """It is called between attempts, so that no trial is under way."""


BEST_FIT = Policy()


class SpreadPolicy(Policy):
    """The policy of pods that ask to spread: the emptiest GPU, on the idlest node."""

    def rate(self, nodes: NodeTable, shape: Shape, rows: Numbers, usable: Mask) -> Rating:
        left = np.where(usable, np.add(*shares_left(nodes, shape, rows)), -1)
        return Rating(-left.max(axis=0) - 1e-3 * nodes.idle_gpus[rows].astype(np.float64))


def shares_left(nodes: NodeTable, shape: Shape, rows: Numbers) -> tuple[Floats, Floats]:
    """The shares of each GPU's memory and compute that the pod's largest container would leave."""
    ask, (total, free_mib, free_cores) = shape.largest_ask, nodes.amounts_of(rows)
    wanted = ask.memory_mib or total * ask.memory_percent // 100
    memory: Floats = (free_mib - wanted) / total
    compute: Floats = (free_cores - ask.cores) / np.float32(100)
    return memory, compute
