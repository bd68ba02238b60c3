"""How unusual each period is among the others, on a scale that all signals share.

The first axis of every tensor here is the period. The window is one of them, and is treated like the rest.
"""

import math

from torch import Tensor


def mean_of_others(values: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """For each period, the weighted mean of all the others. A NaN has no weight."""
    weights = weights * values.isnan().logical_not().to(values.dtype)
    weighted = weights * values.nan_to_num(0.0)
    return (weighted.sum(0) - weighted) / (weights.sum(0) - weights)


def size_weights(counts: Tensor) -> Tensor:
    """A period with fewer rows than usual is noisier, so it has less say in what is usual."""
    return (counts / _typical(counts)).clamp_max(1).nan_to_num(0.0)


def standard_scores(values: Tensor, floor: Tensor | float) -> Tensor:
    """(value − the others' mean) / √(the others' variance + floor). It is 0 where a period has no value."""
    mean = mean_of_others(values)
    variance = (mean_of_others(values.square()) - mean.square()).clamp_min(0)
    return ((values - mean) / (variance + floor).sqrt()).nan_to_num(0.0)


def score_distances(distances: Tensor, counts: Tensor, degrees: Tensor | float, floor: float = 0.0) -> Tensor:
    """Standard scores of each period's distance from the others.

    Args:
        distances: In a unit in which sampling alone adds about ``degrees / counts`` to their square.
        counts: The rows that each distance rests on.
        degrees: The degrees of freedom of the summary whose distance it is.
        floor: A variance to assume even where the other periods agree exactly.
    """
    distances = distances.where(counts > 0, math.nan)
    typical = _typical(counts)
    between = (distances.square() - degrees / counts).nanmedian(0).values.clamp_min(0)
    # A small period lies far from the rest by chance. Its distance is shrunk to what it would be at the usual size.
    shrinkage = ((between + degrees / typical) / (between + degrees / counts)).sqrt().clamp_max(1)
    return standard_scores(distances * shrinkage, floor + 1 / typical)


def score_summaries(summaries: Tensor, counts: Tensor, floor: float = 0.0) -> Tensor:
    """``score_distances`` for one number of each period and column."""
    distances = (summaries - mean_of_others(summaries, size_weights(counts))).abs()
    return score_distances(distances, counts, 1.0, floor)


def _typical(counts: Tensor) -> Tensor:
    return counts.where(counts > 0, math.nan).nanmedian(0).values
