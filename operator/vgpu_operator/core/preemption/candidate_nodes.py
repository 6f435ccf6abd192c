"""Where evicting the units admitted so far could make room, for all nodes at once."""

import collections
from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import NDArray

from vgpu_api import slices
from vgpu_operator.core import pacing
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.columns import Floats, Mask, Numbers, Scores
from vgpu_operator.core.model.gpu_fit import Room
from vgpu_operator.core.model.pods import ANY_GPU, Shape
from vgpu_operator.core.model.reasons import ClusterEvent
from vgpu_operator.core.placement.filters import gpus
from vgpu_operator.core.placement.search import Search
from vgpu_operator.core.preemption.units import Bucket, Unit


class Freeable:
    """What a bucket's units have on each GPU. It is kept with the bucket until the nodes change."""

    def __init__(self, nodes: NodeTable, bucket: Bucket) -> None:
        self.units = bucket.units
        self.places = places = nodes.places()
        self.by_node: dict[str, list[Unit]] = {}
        cells = []
        for number, unit in enumerate(pacing.paced(bucket.units)):
            for member in unit.members:
                here = self.by_node.setdefault(member.node, [])
                if not here or here[-1] is not unit:
                    here.append(unit)
                for uuid, load in member.loads.items():
                    if (place := places.get((member.node, uuid))) is not None:
                        cells.append((number, place, *load, unit.lost))
        self.rows = [nodes.row_of[name] for name in self.by_node if name in nodes.row_of]
        columns: Numbers = np.array(cells, np.int64).reshape(-1, 6).T
        self.owners, self.cells = columns[0], columns[1:]

    @staticmethod
    def of(nodes: NodeTable, bucket: Bucket) -> "Freeable":
        freeable: Freeable | None = bucket.notes.get(Freeable)
        if freeable is None or freeable.places is not nodes.places():
            freeable = bucket.notes[Freeable] = Freeable(nodes, bucket)
        return freeable

    def add_to(self, freed: Floats) -> None:
        """`freed` has three GPU arrays: memory, compute and slots."""
        places, *amounts, _ = self.cells
        for total, amount in zip(freed, amounts, strict=True):
            np.add.at(total.reshape(-1), places, amount.astype(np.float32))


class CandidateNodes:
    """Suggests the nodes on which to look for victims. It may suggest too many, never too few."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._admitted: list[Freeable] = []
        self._by_node: dict[str, list[Unit]] = collections.defaultdict(list)
        nodes = ledger.nodes
        self._freed = np.zeros((3, nodes.width, nodes.size), np.float32)
        self._cheapest = np.full((nodes.width, nodes.size), np.inf, np.float32)
        self._with_units = ~nodes.everywhere()
        self._failed: dict[Hashable, Mask] = collections.defaultdict(lambda: ~nodes.everywhere())
        self._concerned: dict[Hashable, tuple[int, Mask]] = {}

    def admit(self, bucket: Bucket) -> list[int]:
        """Counts the bucket's units as possible victims from now on. Returns their rows."""
        freeable = Freeable.of(self._ledger.nodes, bucket)
        self._admitted.append(freeable)
        for node, units in freeable.by_node.items():
            self._by_node[node] += units
        freeable.add_to(self._freed)
        places, *_, lost = freeable.cells
        np.minimum.at(self._cheapest.reshape(-1), places, lost.astype(np.float32))
        self._with_units[freeable.rows] = True
        for failed in self._failed.values():
            failed[freeable.rows] = False
        return freeable.rows

    def discount(self, evicted: Iterable[Unit]) -> None:
        """Stops counting these units as victims to come, since the ledger has freed their room."""
        places, freed = self._ledger.nodes.places(), self._freed.reshape(3, -1)
        for member in (member for unit in evicted for member in unit.members):
            for uuid, load in member.loads.items():
                if (place := places.get((member.node, uuid))) is not None:
                    freed[:, place] -= load

    def units_on(self, node: str) -> list[Unit]:
        return self._by_node[node]

    def give_up(self, search: Search, rows: list[int]) -> None:
        """It will not suggest these rows for such a pod, until more units are admitted there."""
        only_room = search.passing(apart_from=ClusterEvent.ROOM)[rows]
        self._failed[_room_key(search.shape)][rows] |= only_room
        self._failed[_room_key(search.shape), self._rules_key(search.shape)][rows] |= ~only_room

    def promising(self, search: Search, most: int) -> list[int]:
        """Returns the rows where the least work would seem to be lost."""
        nodes, shape = self._ledger.nodes, search.shape
        open_rows = self._with_units & ~self._failed[_room_key(shape)]
        open_rows &= within_reach(search)
        if (by_rules := open_rows & ~search.passing(apart_from=ClusterEvent.ROOM)).any():
            # Where other pods are in the way, only a victim that the rules are about can help.
            key = self._rules_key(shape)
            hopeless = ~self._with_concerned_units(shape, key) | self._failed[_room_key(shape), key]
            open_rows &= ~(by_rules & hopeless)
        if not shape.asks:
            return [int(row) for row in np.flatnonzero(open_rows)[:most]]
        possible, count = self._could_admit(nodes, shape), shape.largest_ask.gpus
        rows = np.flatnonzero(open_rows & gpus.enough(possible, count))
        if len(rows) > most:
            loss = np.where(possible, lacking_on_gpus(nodes, shape, self._cheapest), np.inf)
            on_node = loss.min(axis=0) if count == 1 else np.sort(loss, axis=0)[:count].sum(axis=0)
            order = [on_node[rows].argmin()] if most == 1 else on_node[rows].argsort(kind="stable")
            rows = rows[order]
        return [int(row) for row in rows[:most]]

    def _could_admit(self, nodes: NodeTable, shape: Shape) -> Mask:
        memory, cores, slots = self._freed
        largest = np.minimum(nodes.unbooked_mib + memory, nodes.total_mib)
        room, ask = (
            Room(largest, nodes.free_cores + cores, nodes.tenants - slots),
            shape.largest_ask,
        )
        possible: Mask = room.admits(ask, gpus.memory_of(nodes, ask))
        if shape.gpu_rules != ANY_GPU:
            possible &= nodes.allowed_by(shape.gpu_rules)
        return possible

    def _rules_key(self, shape: Shape) -> Hashable:
        return shape.required_terms, self._ledger.required_terms_selecting(shape)

    def _with_concerned_units(self, shape: Shape, key: Hashable) -> Mask:
        ledger = self._ledger
        seen, mask = self._concerned.get(key) or (0, ~ledger.nodes.everywhere())
        for freeable in self._admitted[seen:]:
            for unit in pacing.paced(freeable.units):
                if any(ledger.concerns(shape, member.footprint) for member in unit.members):
                    mask |= ledger.nodes.only(member.node for member in unit.members)
        self._concerned[key] = len(self._admitted), mask
        return mask


def within_reach(search: Search) -> Mask:
    """The nodes from which only other pods keep it."""
    return search.passing(apart_from=ClusterEvent.ROOM | ClusterEvent.PODS)


def lacking_on_gpus(nodes: NodeTable, shape: Shape, at_least: Floats | int = 1) -> Scores:
    """The thousandths of each GPU that must be freed for the pod's largest container."""
    ask = shape.largest_ask
    memory, cores = gpus.memory_of(nodes, ask) - nodes.unbooked_mib, ask.cores - nodes.free_cores
    lacking: NDArray[np.floating] = slices.dominant_share(
        memory, nodes.total_mib, cores, 1000, np.maximum
    )
    return np.where(gpus.admitting(nodes, shape, ask), 0, np.maximum(lacking, at_least))


def _room_key(shape: Shape) -> Hashable:
    """Is equal for pods that need the same room, whatever their labels and their volumes."""
    own = shape.footprint
    return shape.asks, shape.gpu_rules, shape.resource_claims, own.resources, own.ports
