"""The booked pods as arrays, for rules about other pods: an index over the ledger."""

import array
import copy
from collections.abc import Mapping, Sequence

import numpy as np

from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model import columns
from vgpu_operator.core.model.allocations import COUNTS, Allocation, State
from vgpu_operator.core.model.columns import Column, LabelColumn, Mask, Numbers
from vgpu_operator.core.model.pods import Labels, PodTerm

_NAMESPACE = ""  # A column like a label's. No label has an empty key.
_MOST_COLUMNS = 64
_MOST_SELECTIONS = 16
_GONE = 0  # In place of a state.


def _states_that(*columns: str) -> Mask:
    rows = (all(getattr(COUNTS[state], column) for column in columns) for state in State)
    return np.array([False, *rows])


REPELLING = _states_that("repels")
ATTRACTING = _states_that("attracts")
SKEWING = _states_that("spread")
FILLING = _states_that("spread", "attracts")


class PodTable:
    """One slot for each pod, and some to spare. When it is full, the ledger makes a new one."""

    def __init__(self, nodes: NodeTable, namespaces: Mapping[str, Labels]) -> None:
        allocations = [each for node in nodes.node_infos for each in node.allocations.values()]
        size = len(allocations) * 3 // 2 + 4 * nodes.size + 64
        self._row_of = nodes.row_of
        self._namespaces = namespaces
        self._used = 0
        self._slot_of: dict[str, int] = {}
        self._labels: list[Labels] = [{}] * size
        self._node_row = np.zeros(size, np.int64)
        self._state = np.full(size, _GONE, np.int8)
        self._columns: dict[str, LabelColumn] = {}
        self._keys: set[str] = set()
        self._having: dict[PodTerm, array.array[int]] = {}
        self._selections: dict[Sequence[PodTerm], tuple[int, Numbers]] = {}
        """By terms, how many slots have been matched against them, and those that matched."""
        for allocation in allocations:
            self.set(allocation)

    def copy(self) -> "PodTable":
        twin = copy.copy(self)
        twin._slot_of, twin._labels = dict(self._slot_of), list(self._labels)
        twin._node_row, twin._state = self._node_row.copy(), self._state.copy()
        twin._columns = {key: column.copy() for key, column in self._columns.items()}
        twin._having = {term: slots[:] for term, slots in self._having.items()}
        twin._keys, twin._selections = set(self._keys), dict(self._selections)
        return twin

    @property
    def full(self) -> bool:
        return self._used == len(self._labels)

    def set(self, allocation: Allocation) -> None:
        """Adds a pod, or changes the state of one that is there."""
        if allocation.node in self._row_of:
            if allocation.uid not in self._slot_of:
                self._add(allocation)
            self._state[self._slot_of[allocation.uid]] = allocation.state

    def remove(self, uid: str) -> None:
        if (slot := self._slot_of.pop(uid, None)) is not None:
            self._state[slot] = _GONE

    def count(self, terms: tuple[PodTerm, ...], states: Mask) -> Numbers:
        """For each node, the pods on it in these states that all of the terms select."""
        return self._by_node(self._selected_by(terms), states)

    def count_having(self, term: PodTerm, states: Mask) -> Numbers:
        """For each node, the pods on it in these states that have this term."""
        return self._by_node(np.array(self._having.get(term, ()), np.int64), states)

    def _add(self, allocation: Allocation) -> None:
        # Slots are not reused, which also bounds the values that the columns remember.
        slot = self._slot_of[allocation.uid] = self._used
        self._used += 1
        labels = dict(allocation.footprint.labels) | {_NAMESPACE: allocation.namespace}
        self._labels[slot] = labels
        self._keys.update(labels)
        self._node_row[slot] = self._row_of[allocation.node]
        for key, column in self._columns.items():
            column.set(slot, labels.get(key))
        for term in {*allocation.footprint.anti_affinity, *allocation.footprint.preferred_terms}:
            self._having.setdefault(term, array.array("q")).append(slot)

    def _by_node(self, slots: Numbers, states: Mask) -> Numbers:
        counted = slots[states[self._state[slots]]]
        return np.bincount(self._node_row[counted], minlength=len(self._row_of))

    def _selected_by(self, terms: tuple[PodTerm, ...]) -> Numbers:
        """The pods of a gang ask the same again and again, so only new slots are matched."""
        start, slots = self._selections.get(terms) or (0, np.zeros(0, np.int64))
        if start < self._used:
            new = np.flatnonzero(self._match(terms, slice(start, self._used)))
            slots = np.concatenate([slots, start + new])
            if len(self._selections) >= _MOST_SELECTIONS:
                self._selections.clear()
            # The labels of a namespace can change, unlike those in a slot.
            if all(term.namespace_selector is None for term in terms):
                self._selections[terms] = self._used, slots
        return slots

    def _match(self, terms: tuple[PodTerm, ...], slots: slice) -> Mask:
        chosen = np.ones(slots.stop - slots.start, np.bool_)
        for term in terms:
            chosen &= self._column(_NAMESPACE).part(slots).among(self._covered_by(term))
            for requirement in term.selector:
                if requirement.key in self._keys:
                    chosen &= columns.meeting(
                        self._column(requirement.key).part(slots), requirement
                    )
                else:
                    chosen &= requirement.accepts(None)
        return chosen

    def _covered_by(self, term: PodTerm) -> list[str]:
        if term.namespace_selector is None:
            return list(term.namespaces)
        seen = filter(None, self._column(_NAMESPACE).code_of)
        return [name for name in seen if term.covers(name, self._namespaces.get(name, {}))]

    def _column(self, key: str) -> LabelColumn:
        if key not in self._columns:
            if len(self._columns) >= _MOST_COLUMNS:
                self._columns.clear()
            self._columns[key] = Column(labels.get(key) for labels in self._labels)
        return self._columns[key]
