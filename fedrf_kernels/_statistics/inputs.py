"""Samples as analysts have them: tensors, NumPy arrays and DataFrames. The last are matched by column name."""

import warnings
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._losses.problem import check_rows, check_samples
from .._runtime.checks import check_finite, check_matrix


class Sample(NamedTuple):
    rows: Tensor
    columns: list[str] | None


def read_sample(name: str, data: Any, columns: list[str] | None = None) -> Sample:
    """Finite rows of floats. A DataFrame's columns are put into the order of ``columns``, if those are known."""
    own = [str(column) for column in data.columns] if hasattr(data, "columns") else None
    if own is not None:
        if repeated := [column for column, count in Counter(own).items() if count > 1]:
            raise ValueError(f"{name} has several columns named {_few(repeated)}.")
        if columns is not None and set(own) != set(columns):
            lacking, extra = sorted(set(columns) - set(own)), sorted(set(own) - set(columns))
            faults = [f"{what} {_few(names)}" for what, names in (("lacks", lacking), ("also has", extra)) if names]
            raise ValueError(f"The columns differ: {name} {' and '.join(faults)}.")
        labels, own = dict(zip(own, data.columns, strict=True)), columns or own
        data = np.stack([_numbers(f"{name}'s column {column!r}", data[labels[column]]) for column in own], 1)
    if not isinstance(data, Tensor):
        with warnings.catch_warnings(action="ignore"):  # Torch warns of read-only arrays, which are only read here.
            data = torch.from_numpy(np.ascontiguousarray(_numbers(name, data)))
    rows = data.detach() if data.is_floating_point() or data.is_complex() else data.double()
    check_matrix(name, rows)
    check_finite(name, rows, own)
    return Sample(rows, own)


def read_pair(x_name: str, x: Any, y_name: str, y: Any) -> tuple[Tensor, Tensor]:
    first = read_sample(x_name, x)
    pair = check_samples(first.rows, read_sample(y_name, y, first.columns).rows, (x_name, y_name))
    check_rows(*pair)
    return pair


def _few(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _numbers(name: str, values: Any) -> np.ndarray:
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(float), np.nan)
    # Pandas' own dtypes have a kind too, and their gaps become NaN.
    kind = getattr(getattr(values, "dtype", None), "kind", None) or np.asarray(values).dtype.kind
    if kind not in "biuf":
        raise TypeError(f"{name} does not hold numbers. Encode it, or leave it out.")
    array = np.asarray(values)
    return array if array.dtype in (np.float16, np.float32, np.float64) else np.asarray(values, dtype=np.float64)
