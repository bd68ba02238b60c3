"""The kernel inception distance over all rows, with its standard error."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._exact.tiles import pair_tiles
from .._features.kernels import cubic
from .._runtime.modes import no_autocast, widest_dtype
from .inputs import read_pair


@dataclass(frozen=True)
class KIDResult:
    value: float
    standard_error: float
    """The standard deviation of ``value`` over fresh samples of both sides, of these sizes."""


@torch.no_grad()
def kid(real: Any, generated: Any) -> KIDResult:
    """The unbiased squared MMD with k(x, y) = (x·y / dim + 1)³, over all pairs of rows. It may be negative.

    Its time is quadratic in the rows, and its memory linear.

    Args:
        real: Features ``(n, dim)``: a tensor, a NumPy array or a DataFrame, of at least 4 rows.
        generated: ``(m, dim)``, likewise.

    >>> result = kid(torch.randn(500, 16), torch.randn(300, 16) + 0.5)
    >>> result.value > 5 * result.standard_error
    True
    """
    x, y = read_pair("real", real, "generated", generated)
    n, m = len(x), len(y)
    if min(n, m) < 4:
        raise ValueError(f"A standard error needs at least 4 rows a side; real has {n} and generated has {m}.")
    with no_autocast(x.device):
        (xx, _, x_noise), (yy, _, y_noise), (xy, yx, cross_noise) = _means(x, None), _means(y, None), _means(x, y)
    # The variance of a U-statistic has a term for single rows and one for pairs. The rows' means are noisy
    # themselves, by twice the second term.
    pairs = 2 * x_noise / (n * (n - 1)) + 2 * y_noise / (m * (m - 1)) + 4 * cross_noise / (n * m)
    singles = 4 * (xx - xy).var() / n + 4 * (yy - yx).var() / m - 2 * pairs
    value = float(xx.mean() + yy.mean() - 2 * xy.mean())
    if not pairs.isfinite():
        raise ValueError(f"The features are too large for {x.dtype}: their kernel overflows. Pass them in float64.")
    return KIDResult(value, float((singles.clamp_min(0) + pairs).sqrt()))


def _means(a: Tensor, other: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel's mean for each row and each column, and its variance beyond those. No ``other``: a's own pairs."""
    b, own, wide = a if other is None else other, other is None, widest_dtype(a.device)
    rows, columns, squares = (a.new_zeros(shape, dtype=wide) for shape in (len(a), len(b), ()))
    for tile in pair_tiles(a[None], None if own else b[None], "polynomial"):
        k = cubic(tile.arguments[0])
        if own and tile.rows == tile.columns:
            k = k.triu_(1)
        rows[tile.rows] += k.sum(1)
        columns[tile.columns] += k.sum(0)
        squares += k.flatten().dot(k.flatten())
    if own:  # Only the pairs above the diagonal were visited.
        rows = columns = rows + columns
    rows, columns = rows / (len(b) - own), columns / (len(a) - own)
    variance = squares * (1 + own) / (len(a) * (len(b) - own)) - rows.mean().square()
    return rows, columns, (variance - rows.var(correction=0) - columns.var(correction=0)).clamp_min(0)
