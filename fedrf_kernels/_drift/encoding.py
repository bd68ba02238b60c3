"""Turns rows with categories, gaps and wild cells into points between which distances make sense."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

_LARGEST = 1e100
_FENCE_FACTOR = 10
_MOST_CATEGORIES = 64
_RARE_ROWS = 5
# Two categories, or a gap and a value, lie 2 apart, as do the two values of a balanced boolean once it is standardised.
_GAP_HEIGHT = 2.0
_CATEGORY_HEIGHT = 2**0.5


def bounded(values: Tensor) -> Tensor:
    """In float64, with infinities and absurd sizes cut to ±10¹⁰⁰, so that sums of their squares stay finite."""
    return values.double().clamp(-_LARGEST, _LARGEST)


class ClippingLimits(NamedTuple):
    """For each column, the limits beyond which a cell is wild. They are NaN for an empty column."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        """The median ± 10 times the upper quartile of the distances from it: about 11 σ for a normal column.

        Distances of 0 are left out, so that the rare values of a sparse column are not all wild. The largest distance
        never counts, so one cell cannot move a fence far, however few the rows.
        """
        median = rows.nanmedian(0).values
        distances = (rows - median).abs().nan_to_num(0.0).T.contiguous().sort(descending=True).values
        quartile = ((distances > 0).sum(1, keepdim=True) // 4).clamp_min(1).clamp_max(len(rows) - 1)
        radius = _FENCE_FACTOR * distances.gather(1, quartile)[:, 0]
        return cls(median - radius, median + radius)

    def union(self, other: "ClippingLimits") -> "ClippingLimits":
        """Within these, a cell is wild only if it is so for both samples. A shift of a whole sample is kept."""
        return ClippingLimits(self.low.fmin(other.low), self.high.fmax(other.high))

    def clip(self, rows: Tensor) -> Tensor:
        return rows.clamp(self.low, self.high)


def numeric_columns(count: int, categorical: list[int]) -> Tensor:
    """The positions of the other columns among ``count``."""
    is_numeric = torch.ones(count, dtype=torch.bool)
    is_numeric[categorical] = False
    return is_numeric.nonzero()[:, 0]


def gap_as_category(codes: Tensor) -> Tensor:
    """No category's code is negative, so −1 is free."""
    return codes.nan_to_num(-1.0)


@dataclass(frozen=True)
class Encoding:
    """Numbers are clipped and standardised, and a gap sits at their mean with a flag. Categories become one-hot."""

    numeric: Tensor
    """The positions of the columns of numbers. The next four fields have an entry for each of those."""
    fences: ClippingLimits
    mean: Tensor
    spread: Tensor
    has_gaps: Tensor
    categories: dict[int, Tensor]
    """For each column of categories, the codes that get a feature each. All others share one more."""

    @classmethod
    def fit(cls, rows: Tensor, categorical: list[int]) -> Self:
        """Fit the encoding to rows that have been ``bounded``."""
        numeric = numeric_columns(rows.shape[1], categorical)
        values = rows[:, numeric]
        fences = ClippingLimits.of(values)
        clipped = fences.clip(values)
        mean = clipped.nanmean(0)
        # A few foreign rows move the mean absolute deviation less than they would a standard deviation.
        spread = (clipped - mean).abs().nanmean(0)
        spread = spread.where(fences.high > fences.low, 1)
        common = {position: common_categories(rows[:, position]) for position in categorical}
        return cls(numeric, fences, mean, spread, values.isnan().any(0), common)

    def __call__(self, rows: Tensor) -> Tensor:
        """The features: first all numbers, then the flags of gaps, then a block for each column of categories."""
        values = rows[:, self.numeric].double()
        standardised = ((self.fences.clip(values) - self.mean) / self.spread).nan_to_num(0.0)
        flags = _GAP_HEIGHT * values[:, self.has_gaps].isnan()
        parts = [torch.cat([bounded(standardised), flags], dim=1)]
        for position, common in self.categories.items():
            matches = gap_as_category(rows[:, position, None]) == common
            one_hot = torch.cat([matches, ~matches.any(1, keepdim=True)], dim=1)
            parts.append(_CATEGORY_HEIGHT * one_hot.double())
        return torch.cat(parts, dim=1)

    def category_features(self) -> Iterator[slice]:
        """Where each column of categories has its block."""
        start = len(self.numeric) + int(self.has_gaps.sum())
        for common in self.categories.values():
            yield slice(start, start + len(common) + 1)
            start += len(common) + 1


def common_categories(codes: Tensor) -> Tensor:
    """The codes of up to 64 categories with at least 5 rows each. A gap is a category here."""
    distinct, counts = gap_as_category(codes).unique(return_counts=True)
    commonest = counts.argsort(descending=True, stable=True)[:_MOST_CATEGORIES]
    return distinct[commonest[counts[commonest] >= _RARE_ROWS]]
