"""What every back end must do alike with rows."""

import math

import torch
from torch import Tensor

TAME = 1e15  # In a row of weight 0, larger values and NaN are read as 0. Its square fits float32.
MEDIAN_ROWS = 256  # The median distance is taken among at most so many.
CENTER_ROWS = 15  # The centre is each column's median over so many. It takes eight outliers among them to move it.


def normaliser(x: Tensor, omega: Tensor, weights: Tensor | None) -> float:
    """1/√N, and the 1/n that stands for missing weights."""
    return 1 / (math.sqrt(len(omega)) * (max(len(x), 1) if weights is None else 1))


def clean_rows(x: Tensor, weights: Tensor | None, center: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Rows as the sketch sees them: centred, and without what padding of weight 0 may hold that would overflow."""
    x = x.to(dtype) if center is None else x.to(dtype) - center
    return x if weights is None else torch.where((x.abs() < TAME) | (weights != 0).any(1, keepdim=True), x, 0)


def column_medians(rows: Tensor) -> Tensor:
    """Each column's lower median, passing over NaN; 0 where that is not finite."""
    ordered = rows.sort(-2).values  # NaN comes last.
    middle = ((~ordered.isnan()).sum(-2, keepdim=True) - 1).clamp_min(0) // 2
    return ordered.gather(-2, middle).squeeze(-2).nan_to_num(0.0, 0.0, 0.0)
