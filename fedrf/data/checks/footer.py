"""Rows that are statistics of the other rows, as people put them below a table, or a total above it.

Their numbers give them away. The word "Total" is often in a column that is not read, or in another language.
"""

from collections import deque
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np

from fedrf.data.checks import Verdicts

COMPARED_COLUMNS = 64
_LAST_ROWS = 8
_TOWERING = 3  # A sum shows only in a column where it is this many times as large as any other cell.
_ROUNDING = 5e-3


class _Row(NamedTuple):
    values: np.ndarray
    has_label: bool
    where: Callable[[], str]


class _Totals:
    """Each column's count, sum and extremes, less its gaps."""

    def __init__(self, columns: int) -> None:
        self.count, self.sum = np.zeros((2, columns))
        self.least, self.greatest = np.full((2, columns), np.nan)

    def add(self, values: np.ndarray) -> None:
        if len(values):
            self.count += (~np.isnan(values)).sum(axis=0)
            self.sum += np.nansum(values, axis=0, dtype=np.float64)
            self.least = np.fmin(self.least, np.fmin.reduce(values, axis=0))
            self.greatest = np.fmax(self.greatest, np.fmax.reduce(values, axis=0))

    def are_summed_in(self, row: np.ndarray) -> bool:
        """A total row may have means in some columns, so a third of those where a sum would show will do."""
        largest = np.fmax(np.abs(self.least), np.abs(self.greatest))
        shows = ~np.isnan(row) & (np.abs(self.sum) > _TOWERING * largest)
        matches = shows & np.isclose(row, self.sum, rtol=_ROUNDING, atol=0)
        return bool(matches.any() and 3 * matches.sum() >= shows.sum())

    def statistic_in(self, row: np.ndarray) -> str:
        """The name of the statistic that the row holds in all its cells, or ""."""
        span = self.greatest - self.least
        filled = ~np.isnan(row) & (span > 0) & (self.count >= _LAST_ROWS)
        # A flag, a grade or a 0 often equals its column's least or greatest value, and so proves nothing.
        telling = filled & (row != 0) & ((row % 1 != 0) | (span >= 20))
        if telling.sum() < 2:
            return ""
        matches = {
            "least values": row == self.least,
            "greatest values": row == self.greatest,
            "means": np.abs(row - self.sum / np.maximum(self.count, 1)) <= span / 1000,
        }
        return next((name for name, match in matches.items() if match[filled].all()), "")


class Footer:
    """Watches one file. Its first row and its last few are held back, and compared with those between."""

    def __init__(self) -> None:
        self._first: _Row | None = None
        self._last: deque[_Row] = deque()
        self._between = _Totals(0)

    def add(self, values: np.ndarray, has_label: np.ndarray, where: Callable[[int], str]) -> None:
        def row(number: int) -> _Row:
            return _Row(values[number].astype(np.float64), bool(has_label[number]), partial(where, number))

        start = 0
        if self._first is None:
            self._first, self._between, start = row(0), _Totals(values.shape[1]), 1
        held_from = max(start, len(values) - _LAST_ROWS)
        self._between.add(values[start:held_from])
        self._last.extend(map(row, range(held_from, len(values))))
        while len(self._last) > _LAST_ROWS:
            self._between.add(self._last.popleft().values[None])

    def judge(self, verdicts: Verdicts, *, labels_matter: bool) -> None:
        """A sum is refused where its label would be learned or would swamp a score."""
        if self._first is None:
            return
        above = deepcopy(self._between)
        above.add(self._first.values[None])
        sums = []
        for row in self._last:
            if above.are_summed_in(row.values):
                sums.append(row)
            elif statistic := above.statistic_in(row.values):
                verdicts.warn(
                    f"{row.where()}: it holds the {statistic} of the rows above, and is read as one of them. "
                    "Remove any statistics from below the table."
                )
            else:
                above.add(row.values[None])
                self._between.add(row.values[None])
        if self._between.are_summed_in(self._first.values):
            sums.append(self._first)
        for row in sums:
            say = verdicts.refuse if labels_matter and row.has_label else verdicts.warn
            say(f"{row.where()}: it is the sum of the other rows, like a total below a table. Remove it.")
