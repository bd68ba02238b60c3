"""Statistics of columns: their means and variances, merged over blocks and sites, with wild cells kept out."""

from typing import NamedTuple

import numpy as np
import torch

WIDE = 256  # From this many columns, a row is treated as one feature vector rather than as separate measurements.
# A cell is wild if it lies this many median absolute deviations from its column's median, and this many times as far
# as any ordinary cell. The second spares long tails, such as incomes.
_DEVIATIONS, _GAP = 30, 5
_FEWEST_WITNESSES = 8  # So many ordinary cells must differ from the commonest value, or a column shows no scale.
_SAMPLE_ROWS, _SAMPLE_NUMBERS = 4096, 1 << 20


class Moments(NamedTuple):
    """Count, mean and variance of each column's values, less the missing ones."""

    present: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        gaps = np.isnan(values)
        has_gaps = bool(gaps.any())
        count = np.full(values.shape[1], float(len(values)))
        centred = values.astype(np.float64, order="C")
        if has_gaps:
            count -= gaps.sum(axis=0)
            centred[gaps] = 0
        mean = centred.sum(axis=0) / np.maximum(count, 1)
        centred -= mean
        if has_gaps:
            centred[gaps] = 0
        return cls(count, mean, np.einsum("ij,ij->j", centred, centred) / np.maximum(count, 1))

    def merge(self, other: "Moments") -> "Moments":
        count = self.present + other.present
        share, step = other.present / np.maximum(count, 1), other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * step**2
        return Moments(count, self.mean + share * step, variance)

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(np.stack(self))


class Fences(NamedTuple):
    """For each column, the range outside which a cell is wild. It is infinite in a column that has no such cell."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Fences":
        sample = Sample(values.shape[1])
        sample.add(values)
        return sample.fences()

    def wild(self, values: np.ndarray) -> np.ndarray:
        return (values < self.low) | (values > self.high)


def tamed(values: np.ndarray) -> np.ndarray:
    """The values, with NaN in place of each wild cell."""
    return np.where(Fences.of(values).wild(values), np.nan, values)


class Sample:
    """A bounded number of evenly spaced rows from a stream, and each column's extremes."""

    def __init__(self, columns: int) -> None:
        self._most = min(_SAMPLE_ROWS, max(128, _SAMPLE_NUMBERS // max(columns, 1)))
        self._rows, self._extremes = np.empty((0, columns)), np.full((2, columns), np.nan)
        self._seen, self._stride = 0, 1

    def add(self, values: np.ndarray) -> None:
        if not values.size:
            return
        while self._seen + len(values) > self._most * self._stride:
            # Thirds, since rows often alternate between two classes.
            self._rows, self._stride = self._rows[::3], 3 * self._stride
        self._rows = np.concatenate([self._rows, values[-self._seen % self._stride :: self._stride]])
        self._seen += len(values)
        for extreme, pick in zip(self._extremes, (np.fmin, np.fmax), strict=True):
            pick(extreme, pick.reduce(values, axis=0), out=extreme)

    def rows(self) -> np.ndarray:
        """Those that were kept, and the extremes if any were not."""
        return self._rows if self._stride == 1 else np.concatenate([self._rows, self._extremes])

    def fences(self) -> Fences:
        """Median and deviation are those of the distinct values, so a code such as -999 counts once however often
        it occurs, and so does the 0 of a sparse column.
        """
        rows = self.rows()
        low, high = np.full(rows.shape[1], -np.inf), np.full(rows.shape[1], np.inf)
        if len(rows) <= _FEWEST_WITNESSES:
            return Fences(low, high)
        distinct = np.sort(np.ascontiguousarray(rows.T))
        distinct[:, 1:][distinct[:, 1:] == distinct[:, :-1]] = np.nan
        distinct.sort()
        count = (~np.isnan(distinct)).sum(axis=1, keepdims=True)
        median = np.take_along_axis(distinct, count // 2, 1)
        distances = np.sort(np.abs(distinct - median))
        reach = np.maximum(_GAP * distances, _DEVIATIONS * np.take_along_axis(distances, (count - 1) // 2, 1))
        if len(distances) >= WIDE:
            # A network's unit may fire just once, as strongly as the others often do.
            typical, large = np.quantile(np.nan_to_num(np.fmax.reduce(distances, axis=1)), [0.5, 0.9])
            reach = np.maximum(reach, min(_GAP * large, _DEVIATIONS * typical))
        gaps = distances[:, 1:] > reach[:, :-1]
        for column in np.flatnonzero(gaps.any(axis=1)):
            centre, radius = median[column, 0], reach[column, gaps[column].argmax()]
            away = np.abs(rows[:, column] - centre)
            _, repeats = np.unique(rows[away <= radius, column], return_counts=True)
            if repeats.sum() - repeats.max() >= max(_FEWEST_WITNESSES, (away > radius).sum()):
                low[column], high[column] = centre - radius, centre + radius
        return Fences(low, high)
