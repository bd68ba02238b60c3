"""Each column by itself: its quantiles and ranks, and a score from 0 to 1 for how far it has moved."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .encoding import ClippingLimits, bounded, gap_as_category

_MOST_QUANTILES = 1024
_COLUMNS_AT_ONCE = 64
_CELLS_AT_ONCE = 2**20


def quantiles(rows: Tensor, most: int = _MOST_QUANTILES) -> Tensor:
    """A row for each column: up to ``most`` of its values in order, evenly spaced over those that are not gaps."""
    count = min(len(rows), most)
    parts = []
    for part in rows.split(_COLUMNS_AT_ONCE, dim=1):
        ordered = part.T.contiguous().sort().values  # Gaps come last.
        filled = (~ordered.isnan()).sum(1, keepdim=True)
        places = (2 * torch.arange(count) + 1) * filled // (2 * count)
        parts.append(bounded(ordered.gather(1, places)))
    return torch.cat(parts)


def centred_ranks(columns: Tensor) -> Tensor:
    """For ``(columns, rows)``: how many values lie below each, less how many lie above. A gap gets 0."""
    ordered, places = columns.contiguous().sort()  # Gaps come last.
    is_gap = ordered.isnan()
    rises = ordered.diff() != 0
    positions = torch.arange(1, columns.shape[1])
    below = pad(rises * positions, (1, 0)).cummax(1).values
    above = pad(rises.flip(1) * positions, (1, 0)).cummax(1).values.flip(1) - is_gap.sum(1, keepdim=True)
    ranks = (below - above).float().masked_fill(is_gap, 0)
    return torch.empty_like(ranks).scatter_(1, places, ranks)


def snap_to_reference(window: Tensor, reference_quantiles: Tensor) -> Tensor:
    """A copy of the window, in which a cell that is one of the reference's values but for rounding has that value.

    A CSV parser may change a number's last bit, and float32 changes many. To ranks, a 0.1 that lies just above the
    reference's 0.1 would be a shift of all those rows.
    """
    snapped = torch.empty_like(window)
    last = reference_quantiles.shape[1] - 1
    step = max(1, _CELLS_AT_ONCE // window.shape[1])
    for start in range(0, len(window), step):
        cells = window[start : start + step].T.double().contiguous()
        above = torch.searchsorted(reference_quantiles, cells)
        for places in (above, above - 1):
            near = reference_quantiles.gather(1, places.clamp(0, last))
            same_in_float32 = (cells.float() == near) | (near.float() == cells)
            same_but_last_bits = (cells - near).abs() <= 1e-15 * near.abs()
            cells = near.where(same_in_float32 | same_but_last_bits, cells)
        snapped[start : start + step] = cells.T
    return snapped


def column_distances(reference: Tensor, reference_quantiles: Tensor, window: Tensor, categorical: list[int]) -> Tensor:
    """The score of each column: 0 if it has the same distribution on both sides, and at most 1."""
    x = reference_quantiles.T
    y = quantiles(window).T
    # One wild cell would outweigh all others in a mean distance. So they count by their share, as gaps do.
    fences = ClippingLimits.of(x).union(ClippingLimits.of(y))
    x_is_wild = (x < fences.low) | (x > fences.high)
    y_is_wild = (y < fences.low) | (y > fences.high)
    wild = _share_distance(_share(x_is_wild), _share(y_is_wild))
    values = _energy_distance(
        quantiles(x.masked_fill(x_is_wild, math.nan)), quantiles(y.masked_fill(y_is_wild, math.nan))
    )

    x_gaps = _share(reference.isnan())
    y_gaps = _share(window.isnan())
    gaps = _share_distance(x_gaps, y_gaps)
    # A column that is nearly empty has few values, whose distance is mostly noise.
    filled = ((1 - x_gaps) * (1 - y_gaps)).sqrt()
    scores = gaps + (1 - gaps) * filled * (wild + (1 - wild) * values)
    for position in categorical:
        scores[position] = _category_distance(reference[:, position], window[:, position])
    return scores


def _share(mask: Tensor) -> Tensor:
    return mask.count_nonzero(0).double() / len(mask)


def _share_distance(p: Tensor, q: Tensor) -> Tensor:
    """``_energy_distance`` for columns of 0 and 1, from their shares of ones."""
    return ((p - q).square() / (p * (1 - q) + q * (1 - p))).nan_to_num(0.0)


def _energy_distance(x: Tensor, y: Tensor) -> Tensor:
    """1 − (E|x − x′| + E|y − y′|) / 2 E|x − y| for each column, from its quantiles."""
    across = 2 * _mean_distance(x, y)
    return ((across - _mean_distance(x, x) - _mean_distance(y, y)) / across).nan_to_num(0.0).clamp(0, 1)


def _mean_distance(a: Tensor, b: Tensor) -> Tensor:
    """E|a − b| for each row of sorted values, from the running sums of b."""
    a = a - b[:, :1]
    b = b - b[:, :1]
    below = torch.searchsorted(b, a)
    sums = pad(b.cumsum(1), (1, 0))
    return (a * (2 * below - b.shape[1]) - 2 * sums.gather(1, below) + sums[:, -1:]).mean(1) / b.shape[1]


def _category_distance(x: Tensor, y: Tensor) -> Tensor:
    """‖p − q‖² / (‖p‖² + ‖q‖²) for the shares of the categories: 1 less the Morisita–Horn overlap.

    The numerator leaves out each row's pair with itself, so a column of identifiers, which never repeat, scores 0.
    """
    distinct, index = gap_as_category(torch.cat([x, y])).unique(return_inverse=True)
    p = index[: len(x)].bincount(minlength=len(distinct)).double() / len(x)
    q = index[len(x) :].bincount(minlength=len(distinct)).double() / len(y)
    noise = (1 - p @ p) / max(1, len(x) - 1) + (1 - q @ q) / max(1, len(y) - 1)
    return (((p - q).square().sum() - noise) / (p @ p + q @ q)).clamp(0, 1)
