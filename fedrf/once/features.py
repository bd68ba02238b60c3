"""The fixed features that an invitation announces. Each is bounded, so no wild cell can drown a sum.

Rows come as float64: the columns of numbers, with NaN for a gap, then each category's number, or -1.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fedrf_kernels as fk
from fedrf.data.moments import WIDE
from fedrf.data.standard import LARGEST_SCORE, are_counts, column_statistics, gains, signed_root, standardised

TABLE_WIDTH = 840  # The triangle of a Gram matrix this wide takes 0.7 MB.
ADDITIVE_WIDTH = 520  # Of these, at most so many stand for single columns, unless there are too many columns.
MOST_CATEGORIES = 400
MOST_KNOTS, SMOOTH_KNOTS = 64, 24
_FEW_VALUES = 128  # A column with more is a measurement, whose single values mean nothing: it gets SMOOTH_KNOTS.
MOST_TABLE_COLUMNS = 2048
FEWEST_FREQUENCIES, VECTOR_FREQUENCIES = 64, 128
_TAIL = 0.005  # The outermost knots leave out this share of a column on each side.
_FAR = 1e4  # A centre this many deviations from zero, as a timestamp's is, needs float64.
_FOURIER_HEIGHT = 0.35  # The height of a Fourier feature, beside the 1 of every additive feature.
_ORDERS = (2, 3, 5, 10**6)  # A frequency involves this many columns, since most interactions are among a few.


class Column(NamedTuple):
    """What the features take from a column of numbers. With ``gaps``, a missing value has a feature of its own."""

    knots: list[float]
    centre: float
    spread: float
    gaps: bool

    @classmethod
    def of(cls, values: np.ndarray, most: int) -> "Column":
        present = values[~np.isnan(values)]
        if not len(present):
            return cls([], 0.0, 1.0, False)
        knots, counts = np.unique(present, return_counts=True)
        most = min(most, max(4, len(present) // 10), most if len(knots) <= _FEW_VALUES else SMOOTH_KNOTS)
        if len(knots) > most:
            # By the root of their counts, so that one common value, such as 0, does not take all the knots.
            mass = np.sqrt(counts).cumsum()
            knots = np.unique(knots[np.searchsorted(mass, np.linspace(_TAIL, 1 - _TAIL, most) * mass[-1])])
        centre = float(np.median(present))
        spread = 1.25 * float(np.abs(present.clip(knots[0], knots[-1]) - centre).mean())
        return cls(knots.tolist(), centre, spread or 1.0, len(present) < len(values))

    @classmethod
    def between(cls, low: float, high: float, most: int, gaps: bool) -> "Column":
        return cls(np.linspace(low, high, min(most, SMOOTH_KNOTS)).tolist(), (low + high) / 2, (high - low) / 4, gaps)


def knots_per_column(numbers: int, categories: int) -> int:
    return max(2, min(MOST_KNOTS, (ADDITIVE_WIDTH - categories) // max(numbers, 1)))


class TableFeatures(nn.Module):
    """The additive features; then each number, softly clipped; then random Fourier features.

    The additive ones are a piecewise linear encoding of each number, flags for gaps, and one-hot categories. That
    encoding has a feature for each segment between two knots, which rises from 0 to 1 along it.

    Attributes:
        width: How many features there are.
        additive: How many of them are additive. A private summary has only those.
        owner: The column of each segment.
    """

    centre: Tensor
    spread: Tensor
    owner: Tensor
    start: Tensor
    slope: Tensor
    flagged: Tensor
    category_column: Tensor
    category_code: Tensor
    omega: Tensor

    def __init__(self, columns: Sequence[Sequence[Any]], categories: Sequence[int], frequencies: int, seed: int):
        super().__init__()
        self.columns, self.categories = [Column(*column) for column in columns], list(categories)
        self._recipe = {"frequencies": frequencies, "seed": seed}
        knots = [(np.array(each.knots, dtype=float) - each.centre) / each.spread for each in self.columns]
        steps = np.array([max(len(each) - 1, 0) for each in knots], dtype=int)
        owner, sizes = np.repeat(np.arange(len(knots)), steps), np.array(categories, dtype=int)
        flagged = np.flatnonzero([each.gaps for each in self.columns])
        category_column = len(knots) + np.repeat(np.arange(len(sizes)), sizes)
        self.additive = len(owner) + len(flagged) + len(category_column)
        self._plain = len(knots) if len(knots) < WIDE else 0
        count = min(frequencies, max(FEWEST_FREQUENCIES, (TABLE_WIDTH - self.additive - self._plain) // 2))
        self.width = self.additive + self._plain + 2 * count

        # The Fourier features see each number as its rank: the mean of its encoding, scaled to a variance of 1.
        # RandomState, unlike NumPy's newer generators, promises the same draws in every release.
        random, total = np.random.RandomState(seed), len(knots) + len(sizes)
        orders = np.minimum(random.choice(_ORDERS, count), total)
        involved = (random.rand(total, count).argsort(0) < orders) * 1.5 / np.sqrt(orders)
        of_numbers = random.standard_normal((len(knots), count)) * involved[: len(knots)]
        of_categories = random.standard_normal((len(category_column), count)) * involved[category_column]
        omega = [of_numbers[owner] * 12**0.5 / steps[owner, None], np.zeros((len(flagged), count)), of_categories]
        buffers = {
            "centre": np.array([each.centre for each in self.columns], dtype=float),
            "spread": np.array([each.spread for each in self.columns], dtype=float),
            "owner": owner,
            "start": np.concatenate([[], *(each[:-1] for each in knots)]).astype(np.float32),
            "slope": 1 / np.concatenate([[], *map(np.diff, knots)]).clip(min=1e-12).astype(np.float32),
            "flagged": flagged,
            "category_column": category_column,
            "category_code": np.concatenate([[], *map(np.arange, sizes)]),
            "omega": np.concatenate(omega).astype(np.float32),
        }
        for name, value in buffers.items():
            self.register_buffer(name, torch.from_numpy(value), persistent=False)

    @property
    def num_fourier_features(self) -> int:
        """They come last. Their sums by class are a source's sketches."""
        return 2 * self.omega.shape[1]

    def state(self) -> dict[str, Any]:
        return {"columns": [list(each) for each in self.columns], "categories": self.categories, **self._recipe}

    def _scores(self, x: Tensor) -> Tensor:
        scores = standardised(x[:, : len(self.columns)].double(), self.centre, 1 / self.spread)
        return scores.float().nan_to_num(0, 1e18, -1e18)

    def _categories(self, x: Tensor) -> Tensor:
        return x[:, self.category_column] == self.category_code

    def forward(self, x: Tensor) -> Tensor:
        scores = self._scores(x)
        piecewise_linear = ((scores.index_select(1, self.owner) - self.start) * self.slope).clamp(0, 1)
        additive = torch.cat([piecewise_linear, x[:, self.flagged].isnan(), self._categories(x)], 1)
        phases = additive @ self.omega
        fourier = [_FOURIER_HEIGHT * phases.cos(), _FOURIER_HEIGHT * phases.sin()]
        return torch.cat([additive, _soft_clip(scores[:, : self._plain]), *fourier], 1)

    def points(self, x: Tensor) -> Tensor:
        """Rows as vectors in which distance means something."""
        return torch.cat([_soft_clip(self._scores(x)), self._categories(x)], 1)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest value of each feature."""
        sizes = torch.tensor([self.additive, self._plain, self.num_fourier_features])
        low = torch.tensor([0, -LARGEST_SCORE, -_FOURIER_HEIGHT])
        high = torch.tensor([1, LARGEST_SCORE, _FOURIER_HEIGHT])
        return low.repeat_interleave(sizes).double(), high.repeat_interleave(sizes).double()

    def category_shares(self, mean: Tensor) -> Tensor:
        """The share of each category within a mean of features."""
        return mean[self.additive - sum(self.categories) : self.additive]

    def sketch(self, mean: Tensor) -> Tensor:
        """The sketch within a mean of features."""
        return mean[-self.num_fourier_features :] / (_FOURIER_HEIGHT * math.sqrt(self.num_fourier_features / 2))

    def to_linear_bspline_basis(self) -> Tensor:
        """The matrix that turns the additive features into ones of which each column has a sum of at most 1.

        A B-spline is a segment's feature less the next one's. So a number has at most two that are not 0, and a gap
        has its flag alone.
        """
        segments = len(self.owner)
        matrix = torch.eye(self.additive, dtype=torch.float64)
        followed = (self.owner[1:] == self.owner[:-1]).nonzero()[:, 0]
        matrix[followed, followed + 1] = -1
        at_centre = matrix[:segments, :segments] @ (-self.start * self.slope).clamp(0, 1).double()
        flags = slice(segments, segments + len(self.flagged))
        matrix[:segments, flags] = -at_centre[:, None] * (self.owner[:, None] == self.flagged)
        return matrix


def _soft_clip(scores: Tensor) -> Tensor:
    """Linear near the centre, and logarithmic far from it."""
    # This is 2·asinh(scores / 2), whose own kernel is not vectorised.
    half = scores.abs() / 2
    return (2 * (half + (half.square() + 1).sqrt()).log()).clamp(max=LARGEST_SCORE) * scores.sign()


class VectorFeatures(nn.Module):
    """Wide rows, standardised and of unit length, after a square root if they are counts or activations.

    Attributes:
        signed: Whether a negative value keeps its sign under the root. Invitations of version 1 make it 0.
    """

    centre: Tensor
    gain: Tensor
    signed = False

    def __init__(
        self, centre: Tensor, gain: Tensor, root: bool, frequencies: int, seed: int, signed: bool = False
    ) -> None:
        super().__init__()
        self.register_buffer("centre", centre, persistent=False)
        self.register_buffer("gain", gain, persistent=False)
        self.root, self.signed, self.width, self._seed = root, signed, len(centre), seed
        self.frequencies = min(frequencies, VECTOR_FREQUENCIES)

    @classmethod
    def of(cls, x: np.ndarray, frequencies: int, seed: int) -> "VectorFeatures":
        plain, roots, negative_shares = column_statistics(x)
        root = are_counts(negative_shares)
        moments = roots if root else plain
        return cls._rounded(moments.mean, gains(moments, constant=1, damped=True), root, frequencies, seed)

    @classmethod
    def between(cls, low: np.ndarray, high: np.ndarray, frequencies: int, seed: int) -> "VectorFeatures":
        """Counts are mostly at the low end of their range."""
        if root := are_counts(low < 0):
            low, high = (signed_root(torch.from_numpy(end)).numpy() for end in (low, high))
        return cls._rounded(low if root else (low + high) / 2, 4 / (high - low), root, frequencies, seed)

    @classmethod
    def _rounded(
        cls, centre: np.ndarray, gain: np.ndarray, root: bool, frequencies: int, seed: int
    ) -> "VectorFeatures":
        dtype = torch.float64 if np.abs(centre * gain).max() > _FAR else torch.float32
        gain = gain.clip(max=np.finfo(np.float32).max)
        return cls(torch.tensor(centre, dtype=dtype), torch.tensor(gain).float(), root, frequencies, seed, signed=True)

    def state(self) -> dict[str, Any]:
        recipe = {"root": self.root, "frequencies": self.frequencies, "seed": self._seed}
        return {"centre": self.centre, "gain": self.gain, **recipe} | ({"signed": True} if self.signed else {})

    def random_features(self) -> fk.RandomFeatures:
        """Those of the sketches. Rows lie on the unit sphere, so one σ suits all data."""
        size, seed = self.frequencies, self._seed
        return fk.RandomFeatures(self.width, bandwidth=1.0, num_frequencies=size, sampling="orthogonal", seed=seed)

    def forward(self, x: Tensor) -> Tensor:
        if self.root and not self.signed:
            x = x.float().clamp(min=1e-30)
        scores = standardised(x, self.centre, self.gain, self.root).float()
        return F.normalize(scores.nan_to_num(0).clamp(-LARGEST_SCORE, LARGEST_SCORE), dim=1)


Features = TableFeatures | VectorFeatures


def features_from(state: dict[str, Any]) -> Features:
    """Raises ValueError, or another error of a wrong type, unless ``state`` describes sound features."""
    if "columns" in state and (
        len(state["columns"]) > MOST_TABLE_COLUMNS or sum(state["categories"]) > MOST_CATEGORIES
    ):
        raise ValueError("it has too many columns or categories")
    for knots, _, spread, _ in state.get("columns", ()):
        if len(knots) > MOST_KNOTS or sorted(knots) != knots or not spread > 0:
            raise ValueError("a column's knots are malformed")
    features = TableFeatures(**state) if "columns" in state else VectorFeatures(**state)
    if not all(buffer.isfinite().all() for buffer in features.buffers()):
        raise ValueError("it holds NaN or infinity")
    return features
