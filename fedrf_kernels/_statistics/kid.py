"""The kernel inception distance over all rows, with its standard error."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._exact.tiles import spans
from .._runtime.modes import no_autocast, result_dtype, widest_dtype
from .inputs import read_pair


@dataclass(frozen=True)
class KIDResult:
    """What ``kid`` returns.

    Attributes:
        value: The unbiased squared MMD. It may be negative.
        standard_error: The standard deviation of ``value`` over fresh samples of both sides, of these sizes.
    """

    value: float
    standard_error: float


class _PairSums(NamedTuple):
    """Sums of the kernel over the pairs of two samples."""

    by_row: Tensor
    by_column: Tensor
    of_squares: Tensor


@torch.no_grad()
def kid(real: Any, generated: Any) -> KIDResult:
    """The kernel inception distance: the unbiased squared MMD with a cubic kernel, over all pairs of rows.

        KID = mean k(xᵢ, xⱼ) + mean k(yᵢ, yⱼ) − 2 mean k(xᵢ, yⱼ),    k(x, y) = (x·y / dim + 1)³,

    where i ≠ j within a side. Its time is quadratic in the rows, and its memory linear.

    Args:
        real: Features ``(n, dim)`` with n ≥ 4: a tensor, a NumPy array or a DataFrame of numbers.
        generated: ``(m, dim)``, likewise. A DataFrame's columns are matched by name.

    Returns:
        A ``KIDResult``: the floats ``value`` and ``standard_error``.

    Raises:
        ValueError: A side has fewer than 4 rows, a NaN or an infinity; the columns differ; or the kernel overflows.
        TypeError: A side does not hold numbers.

    Warns:
        UserWarning: The features have heavy tails. The standard error is then too narrow, since it cannot know of
            the still larger rows that a fresh sample may hold.

    Examples:
        >>> result = kid(torch.randn(500, 16), torch.randn(300, 16) + 0.5)
        >>> result.value > 5 * result.standard_error
        True
    """
    x, y = read_pair("real", real, "generated", generated)
    n, m = len(x), len(y)
    if min(n, m) < 4:
        raise ValueError(f"A standard error needs at least 4 rows a side; real has {n} and generated has {m}.")
    with no_autocast(x.device):
        kernel = _CentredCubic(x)
        xx = kernel.sums_within(x)
        yy = kernel.sums_within(y)
        xy = kernel.sums_across(x, y)
        value = xx.by_row.mean() / (n - 1) + yy.by_row.mean() / (m - 1) - 2 * xy.by_row.mean() / m
        variance = _variance(xx, yy, xy)
        if not variance.isfinite():
            raise ValueError(f"The features are too large for {x.dtype}: their kernel overflows. Pass them in float64.")
        _warn_of_heavy_tails("real", kernel.diagonal(x))
        _warn_of_heavy_tails("generated", kernel.diagonal(y))
    return KIDResult(float(value), float(variance.sqrt()))


class _CentredCubic:
    """k(x, y) − k(x, c) − k(c, y) + k(c, c), for a point c amid the rows. It has the same MMD as k.

    Far from 0, the terms that it leaves out are nearly all of k, and rounding them would drown the rest. With

        s = 1 + c·c / dim,    u = (x − c)·c / dim,    v = (y − c)·c / dim,    w = (x − c)·(y − c) / dim,

    k is (s + u + v + w)³, and those terms cancel on paper.
    """

    def __init__(self, sample: Tensor) -> None:
        self._wide = widest_dtype(sample.device)
        self._dim = sample.shape[1]
        # One wild row would drag a mean far from all the others.
        some_rows = sample[:: 1 + len(sample) // 256]
        self._centre = some_rows.to(result_dtype(sample.dtype)).nanmedian(0).values
        self._s = 1 + self._centre.to(self._wide).square().mean()

    def sums_across(self, a: Tensor, b: Tensor) -> _PairSums:
        sums = self._zeros(a, b)
        for rows in spans(len(a), a.device):
            for columns in spans(len(b), b.device):
                _add(sums, rows, columns, self._tile(a[rows], b[columns]))
        return sums

    def sums_within(self, a: Tensor) -> _PairSums:
        """Over the pairs of different rows. Only those above the diagonal are computed."""
        upper = self._zeros(a, a)
        tiles = spans(len(a), a.device)
        for position, rows in enumerate(tiles):
            for columns in tiles[position:]:
                k = self._tile(a[rows], a[columns])
                _add(upper, rows, columns, k.triu_(1) if rows == columns else k)
        by_row = upper.by_row + upper.by_column
        return _PairSums(by_row, by_row, 2 * upper.of_squares)

    def diagonal(self, a: Tensor) -> Tensor:
        """Each row with itself: its squared distance from the centre, in the kernel's feature space."""
        parts = []
        for rows in spans(len(a), a.device):
            offsets, u = self._offsets(a[rows])
            parts.append(self._value(u, u, offsets.to(self._wide).square().mean(1)))
        return torch.cat(parts)

    def _zeros(self, a: Tensor, b: Tensor) -> _PairSums:
        return _PairSums(*(a.new_zeros(shape, dtype=self._wide) for shape in (len(a), len(b), ())))

    def _offsets(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        offsets = rows - self._centre
        return offsets, (offsets @ self._centre).to(self._wide) / self._dim

    def _tile(self, a: Tensor, b: Tensor) -> Tensor:
        left, u = self._offsets(a)
        right, v = self._offsets(b)
        return self._value(u[:, None], v, (left @ right.T).to(self._wide).div_(self._dim))

    def _value(self, u: Tensor, v: Tensor, w: Tensor) -> Tensor:
        """w (3t (t + w) + w²) + 3uv (s + t), where t = s + u + v."""
        t = (self._s + u) + v
        k = (t + w).mul_(t).mul_(3).addcmul_(w, w).mul_(w)
        return k.addcmul_(t.add_(self._s).mul_(v), u, value=3)


def _add(sums: _PairSums, rows: slice, columns: slice, k: Tensor) -> None:
    sums.by_row[rows] += k.sum(1)
    sums.by_column[columns] += k.sum(0)
    sums.of_squares.add_(k.flatten().dot(k.flatten()))


def _variance(xx: _PairSums, yy: _PairSums, xy: _PairSums) -> Tensor:
    """The variance of a U-statistic has a term for single rows and a term for pairs.

    Write k(a, b) as an effect of a, plus an effect of b, plus an interaction. The first term comes from the variance
    of the effects, and the second from that of the interactions.
    """
    n, m = len(xx.by_row), len(yy.by_row)
    within_x = _interaction_within(xx)
    within_y = _interaction_within(yy)
    across = _interaction_across(xy)
    pairs = 2 * within_x / (n * (n - 1)) + 2 * within_y / (m * (m - 1)) + 4 * across / (n * m)
    # A row's sum over the n − 1 others holds its own effect n − 2 times, beside a total that all rows share.
    x_effects = xx.by_row / (n - 2) - xy.by_row / m
    y_effects = yy.by_row / (m - 2) - xy.by_column / n
    # The effects are estimates, whose noise from the interactions is no part of their true variance.
    x_variance = x_effects.var() - within_x / (n - 2) - across / m
    y_variance = y_effects.var() - within_y / (m - 2) - across / n
    return pairs + (4 * x_variance / n + 4 * y_variance / m).clamp_min(0)


def _interaction_within(sums: _PairSums) -> Tensor:
    """The interactions' variance without bias: the mean square of the U-centred kernel matrix."""
    n = len(sums.by_row)
    explained = 2 * sums.by_row.square().sum() / (n - 2) - sums.by_row.sum().square() / ((n - 1) * (n - 2))
    return (sums.of_squares - explained).clamp_min(0) / (n * (n - 3))


def _interaction_across(sums: _PairSums) -> Tensor:
    """The interactions' variance without bias, as in a two-way analysis of variance."""
    n, m = len(sums.by_row), len(sums.by_column)
    explained = sums.by_row.square().sum() / m + sums.by_column.square().sum() / n - sums.by_row.sum() ** 2 / (n * m)
    return (sums.of_squares - explained).clamp_min(0) / ((n - 1) * (m - 1))


def _warn_of_heavy_tails(name: str, sizes: Tensor) -> None:
    """``sizes`` has the kernel's diagonal. Where a handful of rows make up its sum, they decide the variance too."""
    effective_rows = (sizes / sizes.sum()).square().sum().reciprocal()
    if effective_rows < min(10, len(sizes) / 5):
        warnings.warn(
            f"fedrf: {name} has heavy tails: a few of its {len(sizes):,} rows decide KID, most of all row "
            f"{int(sizes.argmax())} (counting from 0). The standard error is then likely too narrow. "
            "Check those rows, or transform the features, as with asinh.",
            UserWarning,
            stacklevel=4,  # One level is torch.no_grad's.
        )
