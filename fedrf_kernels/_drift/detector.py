"""The detector as users call it: it reads their data, runs one of the two tests, and labels the result."""

import json
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .._runtime.checks import check_seed
from .._runtime.files import reading_tensors, write_tensors
from .._runtime.modes import no_autocast
from .._statistics.inputs import column_labels, is_frame, quoted, read_sample
from .columns import column_distances, quantiles, snap_to_reference
from .effect import effect_size
from .periods import check_periods, judge, notes_on_window, read_periods, split_periods
from .permutation import permutation_test, score_rows
from .table import read_reference, read_window

_FORMAT = "fedrf-drift"
_VERSIONS = ["1", "2"]
_FEWEST_ROWS = 10


@dataclass(frozen=True)
class DriftResult:
    """What ``DriftDetector.test`` found.

    The scores are tensors, NumPy arrays or pandas Series with the window's labels, as the window was.

    Attributes:
        drift: Whether ``p_value`` is at most the detector's level.
        p_value: The chance that a window without drift looks at least as unusual. It is never 0.
        row_scores: ``(m,)``, from 0 to 1: how well each row can be told from the reference. They rank the rows of
            one window.
        column_scores: ``(columns,)``: how far each column has moved. Without periods it is from 0 to 1. With them
            it is in standard deviations beyond an ordinary period, from 0 up.
        effect_size: √((a² − b²) / columns), where a is the mean distance between a row of the reference and one of
            the window, and b that between two rows of one side. A shift of every column by half of the reference's
            standard deviation gives about 0.5, at any number of rows. With periods, the unit is the standard
            deviation between them, so an ordinary period has about 1 or less. It is NaN in a result that was pickled
            without one.

    Examples:
        >>> result = DriftDetector(torch.randn(400, 16)).test(torch.randn(200, 16) + 2)
        >>> result.drift, round(result.effect_size), tuple(result.row_scores.shape)
        (True, 2, (200,))
    """

    drift: bool
    p_value: float
    row_scores: Any
    column_scores: Any
    effect_size: float = math.nan


class DriftDetector:
    """Tests whether windows of new rows have drifted from a reference, with false alarms at the rate ``level``.

    Without ``periods``, the rows must be independent, and the test permutes them:

        p = (1 + permutations at least as extreme as the window) / (1 + permutations).

    With ``periods``, rows of one day, batch or site may be alike. The window counts as one more period:

        p = (1 + periods at least as unusual as the window) / (1 + periods).

    Args:
        reference: ``(n, columns)`` with n ≥ 10: a tensor or NumPy array of finite numbers, or a DataFrame of numbers,
            booleans, categories and gaps. The detector keeps a copy on the CPU.
        level: The share of windows without drift that raise an alarm, from 0.001 to below 1. Defaults to 0.05.
        periods: Each row's day, batch or site: the name of a column of ``reference``, or ``(n,)`` values. It takes
            at least 1 / level − 1 periods. Defaults to None, for independent rows.
        seed: Decides the permutations and the samples of rows. Defaults to 0.

    Attributes:
        columns: The names of the columns that are compared, or None if the reference was no DataFrame.
        level: As given.

    Raises:
        ValueError: There are too few rows or periods, ``periods`` does not fit the reference, a tensor or array has
            a NaN or an infinity, or ``level`` or ``seed`` is out of range.
        TypeError: An array does not hold numbers, or a DataFrame's cell holds several values.

    Warns:
        UserWarning: A column of dates is left out, or text among numbers counts as gaps.

    Examples:
        >>> day = torch.arange(30).repeat_interleave(40)
        >>> rows = torch.randn(1200, 4) + torch.randn(30, 4)[day]  # Each day has its own mean.
        >>> detector = DriftDetector(rows, periods=day)
        >>> result = detector.test(torch.randn(40, 4) + torch.tensor([0, 0, 30, 0]))
        >>> result.drift, int(result.column_scores.argmax())
        (True, 2)
    """

    # A detector that was pickled before tables and periods lacks these, and falls back on the class's.
    _categorical: Sequence[int] = ()
    _dates: Sequence[str] = ()
    _period_column: str | None = None
    _periods: Tensor | None = None

    def __init__(self, reference: Any, level: float = 0.05, *, periods: Any = None, seed: int = 0) -> None:
        self.level = _checked_level(level)
        check_seed(seed)
        self._seed = int(seed)
        self.columns: list[str] | None = None

        rows = None if is_frame(reference) else read_sample("reference", reference).rows.cpu()
        if len(reference) < _FEWEST_ROWS:
            raise ValueError(f"The reference has {len(reference)} rows, and needs at least {_FEWEST_ROWS}.")
        # In random order, the first rows of the reference or of a period are a fair sample of it.
        order = torch.from_numpy(np.random.default_rng(seed).permutation(len(reference)))

        if periods is not None:
            index, self._period_column = read_periods(periods, reference)
            check_periods(index, self.level)
            self._periods = index[order]
        if rows is None:
            table = read_reference(reference, self._period_column)
            _warn(table.notes)
            rows = table.rows
            self.columns = table.columns
            self._categorical = table.categorical
            self._dates = table.dates
        self._rows = rows[order]
        self._ordered = quantiles(self._rows)

    @torch.no_grad()
    def test(self, window: Any) -> DriftResult:
        """Test one window against the reference. The detector does not change.

        Args:
            window: ``(m, columns)`` with m ≥ 1. A DataFrame's columns are matched by name, and it may have or lack
                those that were left out. With periods, it should be one period, or a random sample of one.

        Returns:
            A ``DriftResult``: ``drift``, ``p_value``, ``effect_size``, ``column_scores`` and ``row_scores``.

        Raises:
            ValueError: The window has no rows, its columns are not the reference's, or it has a NaN or an infinity
                where either side is no DataFrame.
            TypeError: The reference has categories and the window is no DataFrame.

        Warns:
            UserWarning: Text among numbers counts as gaps, or the window spans several periods.

        Examples:
            >>> detector = DriftDetector(torch.randn(300, 4))
            >>> result = detector.test(torch.randn(50, 4) + torch.tensor([0, 0, 2, 0]))
            >>> result.drift, int(result.column_scores.argmax())
            (True, 2)
        """
        rows = self._read(window)
        random = np.random.default_rng([self._seed, 1])
        order = torch.from_numpy(random.permutation(len(rows)))
        categorical = list(self._categorical)
        with no_autocast(rows.device):
            rows = snap_to_reference(rows[order], self._ordered)
            if self._periods is None:
                periods = None
                p_value, row_scores = permutation_test(self._rows, rows, categorical, self.level, random)
                column_scores = column_distances(self._rows, self._ordered, rows, categorical)
            else:
                periods = split_periods(self._rows, self._periods)
                p_value, column_scores = judge(rows, periods, categorical)
                row_scores = score_rows(self._rows, rows, categorical)
            effect = effect_size(self._rows, rows, categorical, periods)
        row_scores, column_scores = self._labelled(window, row_scores[order.argsort()], column_scores)
        return DriftResult(p_value <= self.level, p_value, row_scores, column_scores, effect)

    def _read(self, window: Any) -> Tensor:
        if is_frame(window) and self.columns is not None:
            rows, notes = read_window(window, self.columns, self._categorical, {*self._dates, self._period_column})
            notes += notes_on_window(window, self._period_column)
            _warn(notes, stacklevel=5)  # One level is torch.no_grad's.
        elif self.columns is not None and self._categorical:
            names = quoted([self.columns[position] for position in self._categorical])
            raise TypeError(f"The window must be a DataFrame, since the reference has categories in {names}.")
        else:
            rows = read_sample("window", window).rows.cpu()
            if rows.shape[1] != self._rows.shape[1]:
                raise ValueError(
                    f"The reference has {self._rows.shape[1]} columns, and the window has shape {tuple(rows.shape)}."
                )
        if len(rows) == 0:
            raise ValueError("The window has no rows.")
        return rows.to(torch.promote_types(rows.dtype, self._rows.dtype))

    def _labelled(self, window: Any, row_scores: Tensor, column_scores: Tensor) -> tuple[Any, Any]:
        """The scores in the window's own kind of container."""
        if isinstance(window, Tensor):
            return row_scores, column_scores
        if not hasattr(window, "iloc"):
            return row_scores.numpy(), column_scores.numpy()
        series = type(window.iloc[:, 0])
        labels = column_labels("window", window)
        names = [labels[name] for name in self.columns or labels]
        return series(row_scores.numpy(), window.index), series(column_scores.numpy(), names)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the detector to a safetensors file. **It holds the reference's rows**, with categories as hashes.

        Args:
            path: The file. One that exists is replaced only once the new one is whole.

        Raises:
            OSError: The file cannot be written.

        Examples:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     DriftDetector(torch.randn(100, 4), level=0.01).save(f"{folder}/detector.safetensors")
            ...     DriftDetector.load(f"{folder}/detector.safetensors").level
            0.01
        """
        details = {
            "columns": self.columns,
            "level": self.level,
            "seed": self._seed,
            "categorical": self._categorical,
            "dates": self._dates,
            "period_column": self._period_column,
        }
        tensors = {"rows": self._rows, "ordered": self._ordered}
        if self._periods is not None:
            tensors["periods"] = self._periods
        header = {"format": _FORMAT, "format_version": _VERSIONS[-1], "details": json.dumps(details)}
        write_tensors(path, tensors, header)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a detector that ``save`` wrote, in this release or an earlier one. Nothing is unpickled.

        Args:
            path: The file. ``save`` has an example.

        Returns:
            A detector that gives the same results as the one that was saved.

        Raises:
            FileNotFoundError: There is no such file.
            ValueError: The file is damaged, holds something else, or comes from a later release.
        """
        with reading_tensors(path, _FORMAT, _VERSIONS, "drift detector") as (header, tensors):
            details = json.loads(header["details"])
            detector = cls.__new__(cls)
            detector.columns = details["columns"]
            detector.level = _checked_level(details["level"])
            detector._seed = details["seed"]
            detector._rows = tensors["rows"]
            detector._ordered = tensors["ordered"]
            if header["format_version"] != "1":
                detector._categorical = details["categorical"]
                detector._dates = details["dates"]
                detector._period_column = details["period_column"]
                detector._periods = tensors.get("periods")
            return detector


def _checked_level(level: float) -> float:
    if not 0.001 <= level < 1:
        raise ValueError(f"level must be from 0.001 to below 1; got {level!r}.")
    return float(level)


def _warn(notes: list[str], stacklevel: int = 3) -> None:
    for note in notes:
        warnings.warn(f"fedrf: {note}", UserWarning, stacklevel=stacklevel)
