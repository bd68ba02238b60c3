"""Samples as analysts have them: tensors, NumPy arrays and DataFrames. The last are matched by column name."""

import warnings
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._losses.problem import check_rows, check_samples
from .._runtime.checks import check_finite, check_matrix


class NamedRows(NamedTuple):
    rows: Tensor
    columns: list[str] | None


def read_sample(name: str, data: Any, columns: list[str] | None = None) -> NamedRows:
    """Finite rows of floats. A DataFrame's columns are put into the order of ``columns``, if those are known."""
    names = None
    if is_frame(data):
        labels = column_labels(name, data)
        names = columns or list(labels)
        match_columns(name, list(labels), names)
        data = np.stack([read_numbers(f"{name}'s column {each!r}", data[labels[each]]) for each in names], axis=1)
    if not isinstance(data, Tensor):
        with warnings.catch_warnings(action="ignore"):  # Torch warns of read-only arrays, which are only read here.
            data = torch.from_numpy(np.ascontiguousarray(read_numbers(name, data)))
    rows = data.detach() if data.is_floating_point() or data.is_complex() else data.double()
    check_matrix(name, rows)
    check_finite(name, rows, names)
    return NamedRows(rows, names)


def read_pair(x_name: str, x: Any, y_name: str, y: Any) -> tuple[Tensor, Tensor]:
    first = read_sample(x_name, x)
    pair = check_samples(first.rows, read_sample(y_name, y, first.columns).rows, (x_name, y_name))
    check_rows(*pair)
    return pair


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns")


def column_labels(name: str, frame: Any) -> dict[str, Any]:
    """Each column's label, under its name as text. Names are what is matched and saved."""
    counts = Counter(str(label) for label in frame.columns)
    repeated = [column for column, count in counts.items() if count > 1]
    if repeated:
        raise ValueError(f"{name} has several columns named {quoted(repeated)}.")
    return {str(label): label for label in frame.columns}


def match_columns(name: str, found: list[str], expected: list[str]) -> None:
    """Refuse columns that differ in more than their order."""
    faults = []
    if lacking := sorted(set(expected) - set(found)):
        faults.append(f"lacks {quoted(lacking)}")
    if extra := sorted(set(found) - set(expected)):
        faults.append(f"also has {quoted(extra)}")
    if faults:
        raise ValueError(f"The columns differ: {name} {' and '.join(faults)}.")


def quoted(names: list[str]) -> str:
    """The first five names, for a message."""
    shown = ", ".join(map(repr, names[:5]))
    return f"{shown} and {len(names) - 5} more" if len(names) > 5 else shown


def read_numbers(name: str, values: Any) -> np.ndarray:
    """An array of floats, with NaN for gaps."""
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(float), np.nan)
    # Pandas' own dtypes have a kind too, and their gaps become NaN.
    kind = getattr(getattr(values, "dtype", None), "kind", None) or np.asarray(values).dtype.kind
    if kind not in "biuf":
        raise TypeError(f"{name} does not hold numbers. Encode it, or leave it out.")
    array = np.asarray(values)
    return array if array.dtype in (np.float16, np.float32, np.float64) else np.asarray(values, dtype=np.float64)
