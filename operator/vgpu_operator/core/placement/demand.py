"""How many of a gang's pods each domain has room for, counted for all domains at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.columns import LabelColumn, Mask, Numbers, Scores
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.pods import PendingPod, Shape
from vgpu_operator.core.model.reasons import ClusterEvent
from vgpu_operator.core.placement import capacity
from vgpu_operator.core.placement.filters import queue_limit
from vgpu_operator.core.placement.placer import Placer

HOSTNAME = "kubernetes.io/hostname"


class Batch(NamedTuple):
    """Pods that are alike, with the most of them that each node's rules would let it take."""

    shapes: list[Shape]
    allowed: Numbers


class Demand:
    """Some pods of one gang, in batches. Its arrays are indexed by batch, then node or domain."""

    def __init__(
        self, placer: Placer, pods: Sequence[PendingPod], headroom: Headroom | None
    ) -> None:
        ledger, pod_of = placer.ledger, {pod.shape.unlabelled: pod for pod in pods}
        self.batches = []
        for shapes in capacity.alike(pod.shape for pod in pods):
            usable = ~ledger.nodes.everywhere()
            for shape in {shape.unlabelled for shape in shapes}:
                usable |= placer.search(pod_of[shape]).passing(apart_from=~ClusterEvent.NONE)
            if shapes[0].asks:
                usable &= queue_limit.open_nodes(ledger.nodes, headroom)
            self.batches.append(Batch(shapes, usable * _most_together(ledger, shapes)))
        self.needed = np.array([[len(batch.shapes)] for batch in self.batches], np.float64)
        self.on_nodes: Numbers = np.array(
            [
                np.minimum(capacity.on_nodes(ledger.nodes, batch.shapes), batch.allowed)
                for batch in self.batches
            ]
        )
        has_gpus = np.array([bool(batch.shapes[0].asks) for batch in self.batches])
        self._scarce = has_gpus if has_gpus.any() else ~has_gpus

    def room(self, column: LabelColumn, within: Mask | bool = True) -> Scores:
        return by_domain(column, self.on_nodes * within)

    def fits(self, room: Scores) -> Mask:
        fitting: Mask = np.asarray((room >= self.needed).all(axis=0))
        return fitting

    def fullness(self, room: Scores) -> Scores:
        """The share of each domain's room that these pods would take. It can be over 1."""
        shares: Scores = (self.needed / np.maximum(room, 0.5))[self._scarce].sum(axis=0)
        return shares


def by_domain(column: LabelColumn, on_nodes: Numbers) -> Scores:
    sums = [np.bincount(column.codes, each, len(column.code_of)) for each in on_nodes]
    return np.array(sums, np.float64)


def _most_together(ledger: Ledger, shapes: list[Shape]) -> Numbers:
    """Pods that need one host port, or that shun each other by host, go one to a node."""
    first, pods = shapes[0].footprint, [shape.footprint for shape in shapes]
    if any(all(port in pod.ports for pod in pods) for port in first.ports):
        return np.ones(ledger.nodes.size, np.int64)
    shun = any(
        all(term in pod.anti_affinity and ledger.selects(term, pod) for pod in pods)
        for term in first.anti_affinity
        if term.topology_key == HOSTNAME
    )
    return np.where(ledger.nodes.has_label(HOSTNAME) & shun, 1, capacity.ANY_NUMBER)
