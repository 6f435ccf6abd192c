"""Reads a CSV file as people really save it."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from vgpu_api.errors import InvalidError

_SEPARATORS = ",;\t"
_ROWS_BEFORE_HEADER = 20
_LARGEST_FILE = 256 * 2**20
_GROUPED = re.compile(r"\d{1,3}([ '_\u00a0\u202f]\d{3})+")
_NUMBER = re.compile(r"\+?\d{1,15}([.,]\d{1,15})?([eE]\+?\d{1,2})?")
_AMBIGUOUS = re.compile(r"[.,]\d{3}$")  # 1.000 could be one or a thousand.
_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)


class Row:
    """One row of a table. Its errors name the file, the row and the column."""

    def __init__(self, place: str, cells: dict[str, str]) -> None:
        self._place = place
        self._cells = cells

    def text(self, column: str) -> str:
        return self._cells.get(column, "").strip()

    def number(self, column: str, most: int = 10**12) -> int:
        given = self.text(column)
        digits = re.sub(r"\D", "", given) if _GROUPED.fullmatch(given) else given
        if _NUMBER.fullmatch(digits) and not _AMBIGUOUS.search(digits):
            amount = float(digits.replace(",", "."))
            if amount.is_integer() and amount <= most:
                return int(amount)
        raise self.error(column, f"write a whole number from 0 to {most}, without separators")

    def error(self, column: str, cure: str) -> InvalidError:
        return InvalidError(
            f"{self._place}, column {column}: found {self.text(column)[:40]!r}; {cure}"
        )


def rows_of(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    """Yields the rows below the first line that names all the columns, in any case and order."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InvalidError(f"{path} is over 256 MiB; replay a part of it")
        with path.open(encoding="utf-8-sig") as file:
            lines = file.readlines()
        start, separator, header = _header_of(path, lines, columns)
        reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
        for cells in reader:
            place = f"{path}, row {start + 1 + reader.line_num}"
            if any(map(str.strip, cells[len(header) :])):
                raise InvalidError(
                    f"{place} has more cells than the header; quote a cell that holds {separator!r}"
                )
            if cells and _TOTAL.fullmatch(cells[0]):
                raise InvalidError(f"{place} looks like a row of totals; remove it")
            if any(map(str.strip, cells)) and list(map(_name_of, cells)) != header:
                yield Row(place, dict(zip(header, cells, strict=False)))
    except UnicodeDecodeError:
        raise InvalidError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except (OSError, csv.Error) as error:
        raise InvalidError(f"cannot read {path}: {error}") from None


def _header_of(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    missing = list(columns)
    for number, line in enumerate(lines[:_ROWS_BEFORE_HEADER]):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            header = [_name_of(cell) for cell in cells]
            missing = min(missing, [column for column in columns if column not in header], key=len)
            if repeated := [column for column in columns if header.count(column) > 1]:
                raise InvalidError(f"{path} has two columns named {repeated[0]}; keep one")
            if not missing:
                return number, separator, header
    raise InvalidError(
        f"{path} has no column {', '.join(missing)}; its header needs {', '.join(columns)}"
    )


def _name_of(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().casefold())
