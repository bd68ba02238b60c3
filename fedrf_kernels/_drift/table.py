"""Reads a DataFrame into a matrix of floats, with one column for each of its own. It imports no pandas.

A gap becomes NaN. A category becomes a hash of its name, so the reference and the window agree on it without a
shared list, and a new category needs no special care.
"""

import datetime
import hashlib
import math
import re
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._statistics.inputs import column_labels, match_columns, quoted, read_numbers

# Dates as CSV files have them, with or without a time: 2013-01-31, 2013/1/31, 31.01.2013, 1/31/13 and 31-Jan-2013.
_DATE_TEXT = re.compile(
    r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d?[- ][A-Za-z]{3}[- ]\d\d(\d\d)?)"
    r"([T ]\d\d?:\d\d.*)?"
)


class ReferenceTable(NamedTuple):
    rows: Tensor
    """``(n, columns)``."""
    columns: list[str]
    categorical: list[int]
    """The positions of the columns that hold categories."""
    dates: list[str]
    """The columns that are left out. A window may have them or not."""
    notes: list[str]
    """What the user should be told about the reading."""


def read_reference(frame: Any, period_column: str | None) -> ReferenceTable:
    """Decide for each column whether it holds numbers, categories or dates, and read all but the dates."""
    values: dict[str, np.ndarray] = {}
    categorical: list[int] = []
    dates: list[str] = []
    notes: list[str] = []
    for name, label in column_labels("reference", frame).items():
        if name == period_column:
            continue
        column = FrameColumn(f"reference's column {name!r}", frame[label])
        if column.holds_dates():
            dates.append(name)
        elif column.holds_categories():
            categorical.append(len(values))
            values[name] = column.categories()
        else:
            values[name] = column.numbers(notes)
    if not values:
        raise ValueError("The reference has no column to compare. Dates and the periods are left out.")
    if dates:
        notes.append(f"Left out of the comparison, as every new window has new dates: {quoted(dates)}.")
    return ReferenceTable(_stacked(values), list(values), categorical, dates, notes)


def read_window(
    frame: Any, columns: list[str], categorical: Sequence[int], left_out: Collection[str | None]
) -> tuple[Tensor, list[str]]:
    """The rows and the notes. Each column is read as the reference's was, whatever dtype it has now."""
    labels = column_labels("window", frame)
    match_columns("window", [name for name in labels if name not in left_out], columns)
    values: dict[str, np.ndarray] = {}
    notes: list[str] = []
    for position, name in enumerate(columns):
        column = FrameColumn(f"window's column {name!r}", frame[labels[name]])
        values[name] = column.categories() if position in categorical else column.numbers(notes)
    return _stacked(values), notes


def _stacked(values: dict[str, np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(list(values.values()), axis=1))


class FrameColumn:
    """One column of a DataFrame, or any other vector. ``name`` is what messages call it."""

    def __init__(self, name: str, values: Any) -> None:
        self._name = name
        self._array = np.asarray(values)
        dtype = getattr(values, "dtype", self._array.dtype)
        self._declared_categorical = str(dtype).lower().startswith(("categor", "dictionary", "enum"))
        self._is_datetime = "M" in (getattr(dtype, "kind", None), self._array.dtype.kind)
        self._is_numeric = self._array.dtype.kind in "biuf"
        if self._array.dtype.kind == "m":
            self._array = self._array / np.timedelta64(1, "s")
            self._is_numeric = True
        self._distinct: tuple[list[Any], np.ndarray] | None = None

    def holds_dates(self) -> bool:
        return self._is_datetime or (not self._is_numeric and self._share(_is_date) > 0.5)

    def holds_categories(self) -> bool:
        """Text is categories, unless it mostly reads as numbers, as it does when a CSV column has one stray word."""
        if self._declared_categorical:
            return True
        if self._is_numeric:
            # An empty column may turn out to hold anything, and anything can be a category.
            return bool(np.isnan(self._array).all())
        holds_codes = self._share(lambda cell: isinstance(cell, str) and cell.isdigit()) == 1
        return holds_codes or self._share(lambda cell: _as_number(cell) is not None) <= 0.5

    def numbers(self, notes: list[str]) -> np.ndarray:
        """The cells as floats. One that is no number becomes a gap, and is reported in ``notes``."""
        if self._is_numeric:
            return read_numbers(self._name, self._array)
        cells, index = self._cells()
        numbers = [math.nan if _is_gap(cell) else _as_number(cell) for cell in cells]
        unreadable = np.array([number is None for number in numbers], dtype=bool)[index]
        if unreadable.any():
            row = int(unreadable.argmax())
            notes.append(
                f"The {self._name} holds numbers, but {unreadable.sum()} of its cells do not, such as "
                f"{cells[index[row]]!r} in row {row} (counting from 0). They count as gaps. "
                'If it holds categories, give it the dtype "category" in the reference.'
            )
        return np.array(numbers, dtype=np.float64)[index]

    def categories(self) -> np.ndarray:
        """A code for each cell that depends on its name alone, and NaN for a gap."""
        cells, index = self._cells()
        return np.array([math.nan if _is_gap(cell) else _category_code(cell) for cell in cells])[index]

    def _cells(self) -> tuple[list[Any], np.ndarray]:
        """The distinct cells, and each row's position among them. Python then looks at each only once."""
        if self._distinct is not None:
            return self._distinct
        if self._array.dtype.kind in "biufM":
            unique, index = np.unique(self._array, return_inverse=True)
            self._distinct = list(unique), index
            return self._distinct
        positions: dict[Any, int] = {}
        rows: list[int] = []
        for cell in self._array.tolist():
            if isinstance(cell, Collection | complex) and not isinstance(cell, str | bytes):
                raise TypeError(
                    f"The {self._name} holds a {type(cell).__name__} in row {len(rows)} (counting from 0). "
                    "Give each of its parts a column, or leave it out."
                )
            rows.append(positions.setdefault(cell, len(positions)))
        self._distinct = list(positions), np.array(rows, dtype=np.int64)
        return self._distinct

    def _share(self, passes: Callable[[Any], bool]) -> float:
        """The share of the filled cells that pass a test, or 0 if none is filled."""
        cells, index = self._cells()
        counts = np.bincount(index, minlength=len(cells))
        filled = [(cell, count) for cell, count in zip(cells, counts, strict=True) if not _is_gap(cell)]
        return sum(count for cell, count in filled if passes(cell)) / max(1, sum(count for _, count in filled))


def _is_gap(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    # Pandas' NA refuses to be compared. NaN and NaT differ from themselves.
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def _is_date(cell: Any) -> bool:
    if isinstance(cell, str):
        return _DATE_TEXT.fullmatch(cell.strip()) is not None
    return isinstance(cell, datetime.date | np.datetime64) or type(cell).__name__ == "Period"


def _as_number(cell: Any) -> float | None:
    """A cell's number, with durations and times of day in seconds. None if it has none."""
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if isinstance(cell, datetime.time):
        return 3600 * cell.hour + 60 * cell.minute + cell.second
    if isinstance(cell, str) and cell.strip().lower() in ("true", "false"):
        return float(cell.strip().lower() == "true")
    if not isinstance(cell, str | Real | Decimal | np.bool_):
        return None
    try:
        return float(cell)
    except (ValueError, OverflowError):
        return None


def _category_code(cell: Any) -> float:
    """48 bits of a hash, which a float64 holds exactly. 7, 7.0 and "7" are one category, as one gap makes 7 a float."""
    if isinstance(cell, float | np.floating) and cell.is_integer():
        cell = int(cell)
    name = cell if isinstance(cell, bytes) else str(cell).encode(errors="surrogatepass")
    return float(int.from_bytes(hashlib.blake2b(name, digest_size=6).digest()))
