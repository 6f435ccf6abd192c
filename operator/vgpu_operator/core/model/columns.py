"""Arrays that answer one question about every row at once."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from vgpu_api.k8s.selectors import Requirement

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]
Floats = NDArray[np.float32]
Scores = NDArray[np.float64]

V = TypeVar("V", bound=Hashable)


class Column(Generic[V]):
    """A value for each row, stored as a small number, so that a test runs once per value."""

    def __init__(self, values: Iterable[V]) -> None:
        code_of: dict[V, int] = {}
        codes = [code_of.setdefault(value, len(code_of)) for value in values]
        self.code_of, self.codes = code_of, np.array(codes, np.int64)

    def copy(self) -> "Column[V]":
        twin = self.part(slice(None))
        twin.code_of, twin.codes = dict(self.code_of), self.codes.copy()
        return twin

    def part(self, rows: slice) -> "Column[V]":
        """Returns a view of some rows, which is only to be read."""
        view: Column[V] = Column(())
        view.code_of, view.codes = self.code_of, self.codes[rows]
        return view

    def set(self, row: int, value: V) -> None:
        self.codes[row] = self.code_of.setdefault(value, len(self.code_of))

    def map(self, function: Callable[[V], float]) -> Scores:
        return np.fromiter(map(function, self.code_of), np.float64)[self.codes]

    def where(self, test: Callable[[V], bool]) -> Mask:
        return np.fromiter(map(test, self.code_of), np.bool_)[self.codes]

    def among(self, values: Iterable[V]) -> Mask:
        wanted = np.zeros(len(self.code_of), np.bool_)
        wanted[[self.code_of[value] for value in values if value in self.code_of]] = True
        return wanted[self.codes]

    def values_at(self, rows: Mask) -> list[V]:
        """Returns the different values in these rows."""
        counts = np.bincount(self.codes[rows], minlength=len(self.code_of))
        return list(itertools.compress(self.code_of, counts.tolist()))

    def sum_by_value(self, numbers: Numbers | Scores) -> Scores:
        """For each row, the sum over all the rows that share its value."""
        return np.bincount(self.codes, weights=numbers).astype(np.float64)[self.codes]


LabelColumn = Column[str | None]


def meeting(column: LabelColumn, requirement: Requirement) -> Mask:
    # These two need no look at each value, which counts where each row has its own.
    if requirement.operator == "In":
        return column.among(requirement.values)
    if requirement.operator == "NotIn":
        return ~column.among(requirement.values)
    return column.where(requirement.accepts)
