"""Where evicting the units admitted so far could make room, for all nodes at once."""

import numpy as np
from numpy.typing import NDArray

from vgpu_operator.core.columns import Mask, Numbers, Scores
from vgpu_operator.core.filters import enforcement, gpus, node_rules
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.node_table import NodeTable
from vgpu_operator.core.pods import ANY_GPU, Shape
from vgpu_operator.core.sharing.units import Bucket, Unit


class Holdings:
    """What a bucket's units hold. Kept with the bucket until the nodes change."""

    def __init__(self, ledger: Ledger, bucket: Bucket) -> None:
        nodes = ledger.nodes
        self.places = places = _places_of(nodes)
        self.by_node: dict[str, list[Unit]] = {}
        cells = []
        for unit in bucket.units:
            for member in unit.members:
                booking = ledger.before_trials(member.uid)
                here = self.by_node.setdefault(booking.node, [])
                if not here or here[-1] is not unit:
                    here.append(unit)
                for uuid, load in booking.loads.items():
                    if (place := places.get((booking.node, uuid))) is not None:
                        cells.append((place, *load, unit.lost))
        self.rows = [nodes.row_of[name] for name in self.by_node if name in nodes.row_of]
        self.cells: Numbers = np.array(cells, np.int64).reshape(-1, 5).T


class Relief:
    """It may promise too much, but never too little. The node's own bookings then decide."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._admitted: list[Holdings] = []
        nodes = ledger.nodes
        self._freed = np.zeros((3, nodes.width, nodes.size))
        self._cheapest = np.full((nodes.width, nodes.size), np.inf)
        self._touched = ~nodes.everywhere()
        self._tried: dict[object, Mask] = {}

    def admit(self, bucket: Bucket) -> None:
        nodes = self._ledger.nodes
        holdings = bucket.notes.get(Holdings)
        if holdings is None or holdings.places is not _places_of(nodes):
            holdings = bucket.notes[Holdings] = Holdings(self._ledger, bucket)
        self._admitted.append(holdings)
        places, *amounts, lost = holdings.cells
        for freed, amount in zip(self._freed, amounts, strict=True):
            np.add.at(freed.reshape(-1), places, amount.astype(np.float64))
        np.minimum.at(self._cheapest.reshape(-1), places, lost.astype(np.float64))
        self._touched[holdings.rows] = True
        for tried in self._tried.values():
            tried[holdings.rows] = False

    def units_on(self, node: str) -> list[Unit]:
        return [unit for holdings in self._admitted for unit in holdings.by_node.get(node, ())]

    def give_up(self, shape: Shape, rows: list[int]) -> None:
        """Until more units are admitted there."""
        self._tried_for(shape)[rows] = True

    def promising(self, shape: Shape, most: int) -> list[int]:
        """The rows where the least work would seem to be lost."""
        nodes = self._ledger.nodes
        open_rows = self._touched & ~self._tried_for(shape) & enforcement.passing(nodes, shape)
        for verdict in node_rules.check(self._ledger, shape):
            open_rows &= verdict.passing
        if not shape.asks:
            return [int(row) for row in np.flatnonzero(open_rows)[:most]]
        possible = self._could_admit(nodes, shape)
        rows = np.flatnonzero(open_rows & gpus.enough(possible, shape.largest_ask.gpus))
        if len(rows) > most:
            loss = np.where(possible, self._least_loss(nodes, shape), np.inf)[:, rows]
            rows = rows[
                np.sort(loss, axis=0)[: shape.largest_ask.gpus].sum(axis=0).argsort(kind="stable")
            ]
        return [int(row) for row in rows[:most]]

    def _could_admit(self, nodes: NodeTable, shape: Shape) -> Mask:
        ask = shape.largest_ask
        memory, cores, slots = self._freed
        wanted = gpus.memory_of(nodes, ask)
        possible: Mask = (nodes.unbooked_mib + memory >= wanted) & (nodes.total_mib >= wanted)
        possible &= (
            nodes.tenants <= slots
            if ask.cores == 100
            else nodes.free_cores + cores >= max(1, ask.cores)
        )
        return (
            possible if shape.gpu_rules == ANY_GPU else possible & nodes.allowed_by(shape.gpu_rules)
        )

    def _least_loss(self, nodes: NodeTable, shape: Shape) -> Scores:
        ask = shape.largest_ask
        memory = (gpus.memory_of(nodes, ask) - nodes.unbooked_mib) / nodes.total_mib
        lacking: NDArray[np.floating] = np.maximum(memory, (ask.cores - nodes.free_cores) / 100)
        loss = np.maximum(1000 * lacking, self._cheapest)
        return np.where(gpus.admitting(nodes, shape, ask), 0, loss)

    def _tried_for(self, shape: Shape) -> Mask:
        """The pods of a gang differ in their labels, which seldom matter to room."""
        key = (
            shape
            if shape.has_company_rules
            else (shape.asks, shape.footprint.resources, shape.node_rules, shape.gpu_rules)
        )
        return self._tried.setdefault(key, ~self._ledger.nodes.everywhere())


def _places_of(nodes: NodeTable) -> dict[tuple[str, str], int]:
    """Each GPU's index in a flattened GPU array."""
    places = (
        ((host.name, gpu.uuid), position * nodes.size + row)
        for row, host in enumerate(nodes.hosts)
        for position, gpu in enumerate(host.gpus)
    )
    return nodes.memo("places", lambda: dict(places))
