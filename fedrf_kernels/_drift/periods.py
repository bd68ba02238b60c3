"""Judges a window against how the reference's own periods differ from each other.

Rows of one day share their weather, so any new day differs from the pooled reference by more than chance. Here the
window joins the periods as one more. Each gets a score for how unusual it is among the others, and the p-value is the
window's rank. If the window is like any other period, each rank is equally likely: a conformal p-value.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._statistics.inputs import column_labels, is_frame, quoted
from .encoding import bounded
from .signals import signals
from .table import FrameColumn
from .unusual import size_weights, standard_scores

_MOST_RELATED_COLUMNS = 128
_MOST_PAIRS = 2**21  # Over all periods, at one time.
# These are also averaged over the columns, which finds a small change in many of them.
_AVERAGED_SIGNALS = ("mean rank", "spread")


class Periods(NamedTuple):
    of_row: Tensor
    """For each row of the reference, its period's number from 0."""
    column: str | None
    """The reference's column that names the periods, if there is one."""


class Verdict(NamedTuple):
    p_value: float
    column_scores: Tensor


def read_periods(periods: Any, reference: Any) -> Periods:
    """From a column's name, or from one value for each row."""
    labels = column_labels("reference", reference) if is_frame(reference) else {}
    if not hasattr(periods, "__len__") or isinstance(periods, str) or _is_label(periods, labels):
        if str(periods) not in labels:
            known = f"Its columns are {quoted(list(labels))}." if labels else "Pass one value for each row."
            raise ValueError(f"periods={periods!r} names no column of the reference. {known}")
        column = str(periods)
        return Periods(_number_periods(reference[labels[column]]), column)

    values: Any = periods.cpu().numpy() if isinstance(periods, Tensor) else periods
    if np.shape(values) != (len(reference),):
        raise ValueError(
            f"periods has shape {np.shape(values)}. It must be one column's name, or one value for each of the "
            f"reference's {len(reference)} rows."
        )
    if hasattr(values, "iloc") and hasattr(reference, "iloc"):
        is_reordered = not values.index.equals(reference.index) and values.index.isin(reference.index).all()
        if is_reordered:
            raise ValueError(
                "periods has the reference's index in another order. Pass periods.loc[reference.index] to match them "
                "by label, or periods.to_numpy() to match them by position."
            )
    index = _number_periods(values)
    # Left in the table, a column with these very values would set every new period apart.
    listed = list(map(str, np.asarray(values)))
    copies = (name for name, label in labels.items() if _has_cells(reference[label], listed))
    return Periods(index, next(copies, None))


def _is_label(periods: Any, labels: dict[str, Any]) -> bool:
    """A tuple may be the label of a column with several levels."""
    return isinstance(periods, tuple) and str(periods) in labels


def _has_cells(column: Any, cells: list[str]) -> bool:
    return all(str(cell) == other for cell, other in zip(np.asarray(column), cells, strict=True))


def _number_periods(values: Any) -> Tensor:
    codes = torch.from_numpy(FrameColumn("argument periods", values).categories())
    if codes.isnan().any():
        row = int(codes.isnan().nonzero()[0])
        raise ValueError(f"periods has a gap in row {row} (counting from 0). Fill it in, or leave the row out.")
    return codes.unique(return_inverse=True)[1]


def check_periods(index: Tensor, level: float) -> None:
    """The smallest p-value is 1 / (periods + 1), which must reach the level."""
    sizes = index.bincount()
    needed = max(2, math.ceil(1 / level - 1e-9) - 1)
    if len(sizes) < needed:
        raise ValueError(
            f"A level of {level:g} takes at least {needed} periods, and the reference has {len(sizes)}. "
            "Add periods, use shorter ones, or raise the level."
        )
    if sizes.median() < 2:
        raise ValueError(
            f"Most of the reference's {len(sizes):,} periods have a single row. If they are times, round them to "
            'whole days or hours, as in times.dt.floor("D").'
        )


def notes_on_window(window: Any, period_column: str | None) -> list[str]:
    """Several periods together spread more than one does, which can pass for drift."""
    labels = column_labels("window", window)
    if period_column is None or period_column not in labels:
        return []
    codes = FrameColumn(f"window's column {period_column!r}", window[labels[period_column]]).categories()
    count = len(np.unique(codes))
    if count < 2:
        return []
    return [
        f"The window has {count} values of {period_column!r}, but is judged as one period, which raises more "
        "false alarms. Test each period by itself."
    ]


def split_periods(rows: Tensor, index: Tensor) -> list[Tensor]:
    """The rows of each period, in the order that they have."""
    return list(rows[index.argsort(stable=True)].split(index.bincount().tolist()))


def judge(window: Tensor, periods: list[Tensor], categorical: list[int]) -> Verdict:
    """Rank the window among the periods. The rows of each are in random order."""
    everyone = _of_like_size(window, periods)
    num_columns = window.shape[1]
    column_scores = torch.zeros(len(everyone), num_columns, dtype=torch.float64)
    averaged: dict[str, list[Tensor]] = {name: [] for name in _AVERAGED_SIGNALS}
    width = max(2, min(_MOST_RELATED_COLUMNS, math.isqrt(_MOST_PAIRS // len(everyone))))
    for start in range(0, num_columns, width):
        block = [bounded(rows[:, start : start + width]) for rows in everyone]
        block_categorical = [position - start for position in categorical if start <= position < start + width]
        for signal in signals(block, block_categorical):
            columns = start + signal.columns
            column_scores[:, columns] = column_scores[:, columns].maximum(signal.scores)
            if signal.name in averaged:
                averaged[signal.name].append(signal.scores)

    scores = column_scores.amax(1)
    weights = size_weights(torch.tensor([len(rows) for rows in everyone], dtype=torch.float64))
    for parts in filter(None, averaged.values()):
        each_column = torch.cat(parts, dim=1)
        # A tiny period's summaries are all biased one way, which a mean over columns would magnify.
        means = weights * each_column.mean(1)
        # The floor is about the variance that such a mean has among independent rows.
        scores = scores.maximum(standard_scores(means, floor=0.3 / each_column.shape[1]))
    at_least_as_unusual = scores >= scores[0] - 1e-6  # A tie must count, however it was rounded.
    return Verdict(int(at_least_as_unusual.sum()) / len(everyone), column_scores[0])


def _of_like_size(window: Tensor, periods: list[Tensor]) -> list[Tensor]:
    """The window, then the periods. A summary's noise depends on its rows, so an odd size would look like drift."""
    sizes = [len(rows) for rows in periods]
    if len(window) < np.median(sizes) / 2:
        return [window, *(rows[: len(window)] for rows in periods)]
    if len(window) > 2 * max(sizes):
        return [window[: max(sizes)], *periods]
    return [window, *periods]
