"""How large a drift is, on a ruler that the reference alone decides.

With a = E‖x − y‖ across the sides, and b the mean of E‖x − x′‖ and E‖y − y′‖ within them,

    effect size = √((a² − b²) / columns).

2(a − b) is the energy distance, so it is 0 only for equal distributions. For a shift of many columns, a² − b² is the
shift's squared length. No row is paired with itself, so a and b have no bias that depends on the number of rows.
"""

import dataclasses
import math

import torch
from torch import Tensor

from .encoding import ClippingLimits, Encoding, bounded, common_categories

_MOST_ROWS = 1000  # At most so many rows of each side, and of each period, are used.


def effect_size(reference: Tensor, window: Tensor, categorical: list[int], periods: list[Tensor] | None) -> float:
    """The rows of each argument are in random order. With ``periods``, each column's unit is its spread among them."""
    reference = bounded(reference[:_MOST_ROWS])
    window = bounded(window[:_MOST_ROWS])
    encoding = _in_standard_deviations(reference, window, categorical)
    x = encoding(reference)
    y = encoding(window)
    if periods is not None:
        units = _spread_between_periods(encoding, periods)
        x /= units
        y /= units
    across = float(torch.cdist(x, y).mean())
    within_reference = _mean_distance_within(x)
    within_window = _mean_distance_within(y) if len(y) > 1 else within_reference
    within = (within_reference + within_window) / 2
    return math.sqrt(max(0.0, across**2 - within**2) / reference.shape[1])


def _in_standard_deviations(reference: Tensor, window: Tensor, categorical: list[int]) -> Encoding:
    """The reference's units, with room for the window's new categories, new gaps and any shift of all its rows."""
    encoding = Encoding.fit(reference, categorical)
    numbers = window[:, encoding.numeric]
    deviations = encoding.fences.clip(reference[:, encoding.numeric]) - encoding.mean
    deviation = deviations.square().nanmean(0).sqrt()
    # A constant column has no spread, so its own size is the unit, or 1 if it is 0.
    size = encoding.mean.abs().where(encoding.mean != 0, 1)
    categories = {
        position: torch.cat([common, common_categories(window[:, position])]).unique()
        for position, common in encoding.categories.items()
    }
    return dataclasses.replace(
        encoding,
        fences=encoding.fences.union(ClippingLimits.of(numbers)),
        spread=deviation.where(encoding.fences.high > encoding.fences.low, size),
        has_gaps=encoding.has_gaps | numbers.isnan().any(0),
        categories=categories,
    )


def _spread_between_periods(encoding: Encoding, periods: list[Tensor]) -> Tensor:
    """For each feature, the standard deviation of the periods' means. A column's categories share one."""
    samples = [rows[:_MOST_ROWS] for rows in periods]
    sizes = torch.tensor([len(rows) for rows in samples], dtype=torch.float64)
    weights = sizes / sizes.sum()
    means = torch.stack([encoding(rows).mean(0) for rows in samples])
    variances = weights @ (means - weights @ means).square()
    for features in encoding.category_features():
        variances[features] = variances[features].sum()
    # Periods that agree more closely than independent rows would do not make the unit any smaller.
    return variances.clamp_min(1 / sizes.median()).sqrt()


def _mean_distance_within(points: Tensor) -> float:
    distances = torch.cdist(points, points).fill_diagonal_(0)
    return float(distances.sum()) / (len(points) * (len(points) - 1))
