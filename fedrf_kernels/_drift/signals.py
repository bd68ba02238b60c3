"""The ways in which a period's columns can differ from those of the other periods.

Each signal summarises every period, and returns ``(periods, columns)`` standard scores of the summaries' distances.
A share p is compared as 2√p or 2 arcsin √p, whose sampling variance is 1 / rows whatever p is.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .columns import centred_ranks, quantiles
from .encoding import ClippingLimits, Encoding, bounded, numeric_columns
from .unusual import mean_of_others, score_distances, score_summaries, size_weights

_BINS = 10
_MOST_CATEGORIES = 64
_MOST_PAIRED_CATEGORIES = 512  # Of all columns together, as their correlations take quadratic time.
_FITTED_ROWS = 200  # Of each period, for the bins' edges and the regression.
# Gaps, spreads and residuals jump on ordinary days too, as when a sensor is out for an hour. With this much variance
# assumed, a change of 0.1 counts as one standard deviation at most.
_JUMP_VARIANCE = 0.1**2


class Signal(NamedTuple):
    name: str
    columns: Tensor
    """The positions of the columns that it applies to."""
    scores: Tensor


class CategoryRanks(NamedTuple):
    """A column's categories over all periods, numbered from the commonest. A gap has no rank and is not new."""

    ranks: Tensor
    """For each row. The rarest categories and the new ones share the last rank."""
    is_new: Tensor
    """For each row, whether no other period has its category."""


def signals(periods: list[Tensor], categorical: list[int]) -> Iterator[Signal]:
    """All signals for ``periods``, which are float64 matrices with their rows in random order."""
    every = torch.arange(periods[0].shape[1])
    numeric = numeric_columns(len(every), categorical)
    sizes = torch.tensor([len(rows) for rows in periods])
    period_of_row = torch.arange(len(periods)).repeat_interleave(sizes)
    filled = torch.stack([rows.isnan().logical_not().sum(0) for rows in periods]).double()
    all_rows = sizes[:, None].double().expand_as(filled)
    yield Signal("gaps", every, score_summaries(_angle(1 - filled / all_rows), all_rows, _JUMP_VARIANCE))

    numbers = [rows[:, numeric] for rows in periods]
    if len(numeric):
        counts = filled[:, numeric]
        histograms = _histograms(numbers)
        yield Signal("histogram", numeric, _score_histograms(histograms))
        yield Signal("mean rank", numeric, score_summaries(_mean_ranks(histograms), counts))
        means, spreads = _means_and_spreads(numbers)
        yield Signal("mean", numeric, _score_gross_shifts(means, spreads, counts))
        yield Signal("mean logarithm", numeric, _score_gross_shifts(*_means_and_spreads(_logarithms(numbers)), counts))
        yield Signal("spread", numeric, _score_ratios(spreads, counts))
        if len(numeric) > 1:
            yield Signal("residual", numeric, _score_ratios(_residuals(numbers), counts))

    ranks = []
    for position in categorical:
        column = _rank_categories(torch.cat([rows[:, position] for rows in periods]), period_of_row)
        ranks.append(column.ranks.split(sizes.tolist()))
        histograms = torch.stack([_count_bins(each[None], _MOST_CATEGORIES + 1) for each in ranks[-1]])
        yield Signal("categories", every[[position]], _score_histograms(histograms))
        counts = filled[:, [position]]
        new_rows = period_of_row[column.is_new].bincount(minlength=len(periods))[:, None]
        yield Signal("new categories", every[[position]], score_summaries(_angle(new_rows / counts), counts))

    if len(every) > 1:
        order = torch.cat([numeric, every[categorical]])
        yield Signal("correlations", order, _score_correlations(numbers, ranks, filled[:, order]))


def _angle(shares: Tensor) -> Tensor:
    return 2 * shares.sqrt().asin()


def _count_bins(bins: Tensor, count: int) -> Tensor:
    """``(columns, count)`` from ``(columns, rows)`` numbers of bins, in which NaN is a gap."""
    is_filled = bins.isnan().logical_not().double()
    return is_filled.new_zeros(len(bins), count).scatter_add_(1, bins.nan_to_num(0.0).long(), is_filled)


def _histograms(numbers: list[Tensor]) -> Tensor:
    """``(periods, columns, bins)``: counts between the deciles of all periods, and on each decile itself."""
    sample = torch.cat([rows[:_FITTED_ROWS] for rows in numbers])
    edges = quantiles(sample, _BINS)
    histograms = []
    for rows in numbers:
        columns = rows.T.contiguous()
        bins = torch.searchsorted(edges, columns) + torch.searchsorted(edges, columns, right=True)
        histograms.append(_count_bins(bins.double().where(~columns.isnan(), math.nan), 2 * _BINS + 1))
    return torch.stack(histograms)


def _score_histograms(histograms: Tensor) -> Tensor:
    """Compare the periods' histograms by the Hellinger distance."""
    counts = histograms.sum(2)
    roots = 2 * (histograms / counts[..., None]).sqrt()
    distances = (roots - mean_of_others(roots, size_weights(counts)[..., None])).norm(dim=2)
    used_bins = (histograms.sum(0) > 0).sum(1)
    return score_distances(distances, counts, (used_bins - 1).clamp_min(1))


def _mean_ranks(histograms: Tensor) -> Tensor:
    """Each period's mean rank among all rows, where the ranks have variance 1. It sees a small shift first."""
    shares = normalize(histograms.sum(0), p=1, dim=1)
    ranks = math.sqrt(12) * (shares.cumsum(1) - shares / 2)
    return (histograms * ranks).sum(2) / histograms.sum(2)


def _means_and_spreads(numbers: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Each period's means and mean absolute deviations, with the cells clipped that are wild within it."""
    means, spreads = [], []
    for rows in numbers:
        clipped = ClippingLimits.of(rows).clip(rows)
        # Measured from a cell of its own, a constant column has no rounding error that could pass for a spread.
        origin = clipped.nanmedian(0).values
        offsets = clipped - origin
        means.append(origin + offsets.nanmean(0))
        spreads.append((offsets - offsets.nanmean(0)).abs().nanmean(0))
    return torch.stack(means), torch.stack(spreads)


def _logarithms(numbers: list[Tensor]) -> list[Tensor]:
    """A change of unit is a shift of these. asinh is a logarithm that also takes zeros and negative numbers."""
    magnitudes = torch.stack([rows.abs().where(rows != 0, math.nan).nanmedian(0).values for rows in numbers])
    small = magnitudes.nan_to_num(math.inf).amin(0) / 4
    return [bounded(rows / small).asinh() for rows in numbers]


def _score_gross_shifts(means: Tensor, spreads: Tensor, counts: Tensor) -> Tensor:
    """Unlike shares and ranks, means have no bound, so they find a gross fault in a column that varies much anyway.

    Their tails are heavy on ordinary days too. So only a shift of several times the rows' spread scores high, and the
    period's own spread counts: a rainy day's mean is far from 0, but so is its spread.
    """
    centred = means - means.nanmedian(0).values
    shifts = (centred - mean_of_others(centred, size_weights(counts))).abs()
    usual = spreads.square().nanmean(0)
    usual = usual.where(usual > 0, centred.square().nanmean(0))  # Such a column is constant within each period.
    distances = shifts / (usual + spreads.square()).sqrt()
    return score_distances(distances.clamp_max(1e6), counts, degrees=1.0, floor=0.5)


def _score_ratios(sizes: Tensor, counts: Tensor) -> Tensor:
    """For spreads and other sizes, which change by factors. The offset lets a size be 0."""
    return score_summaries((sizes / sizes.nanmean(0) + 0.05).log(), counts, _JUMP_VARIANCE)


def _residuals(numbers: list[Tensor]) -> Tensor:
    """Each period's median error when one linear regression predicts each column from the others.

    It finds a column that no longer fits the rest, though its values are ordinary: a summer's day in °C, read as °F.
    """
    samples = [rows[:_FITTED_ROWS] for rows in numbers]
    pooled = torch.cat(samples)
    features = Encoding.fit(pooled, [])(pooled)
    features -= features.mean(0)
    covariance = features.T @ features / len(features)
    covariance.diagonal().add_(1e-3)
    precision = torch.linalg.inv(covariance)
    errors = (features @ (precision / precision.diagonal())[:, : pooled.shape[1]]).abs()
    errors = errors.where(~pooled.isnan(), math.nan) + 0.01  # Below a hundredth of the spread, a fit is exact enough.
    return torch.stack([part.nanmedian(0).values for part in errors.split([len(rows) for rows in samples])])


def _rank_categories(codes: Tensor, period_of_row: Tensor) -> CategoryRanks:
    is_filled = ~codes.isnan()
    _, category, counts = codes[is_filled].unique(return_inverse=True, return_counts=True)
    periods = period_of_row[is_filled]
    first, last = (
        torch.zeros_like(counts).scatter_reduce_(0, category, periods, extreme, include_self=False)
        for extreme in ("amin", "amax")
    )
    in_one_period = first == last
    ranks = counts.masked_fill(in_one_period, 0).argsort(descending=True, stable=True).argsort()
    ranks = ranks.masked_fill(in_one_period, _MOST_CATEGORIES).clamp_max(_MOST_CATEGORIES)
    return CategoryRanks(
        ranks=codes.masked_scatter(is_filled, ranks[category].double()),
        is_new=is_filled.masked_scatter(is_filled, in_one_period[category]),
    )


def _score_correlations(numbers: list[Tensor], ranks: list[tuple[Tensor, ...]], filled: Tensor) -> Tensor:
    """Each column's most unusual pair, by the correlations within a period of ranks and of one-hot categories.

    The columns are those of ``numbers``, followed by those whose categories ``ranks`` has for each period.
    """
    num_periods, num_columns = filled.shape
    kept = torch.arange(min(32, _MOST_PAIRED_CATEGORIES // max(1, len(ranks))))
    widths = [1] * numbers[0].shape[1] + [len(kept)] * len(ranks)
    membership = torch.eye(num_columns).double().repeat_interleave(torch.tensor(widths), dim=0)  # (features, columns)

    def correlations(period: int) -> tuple[Tensor, Tensor]:
        """Of all pairs of features, with a mask of the pairs in which both vary."""
        parts = [centred_ranks(numbers[period].T).double()]
        for column in ranks:
            one_hot = (column[period] == kept[:, None]).double().where(~column[period].isnan(), math.nan)
            parts.append((one_hot - one_hot.nanmean(1, keepdim=True)).nan_to_num(0.0))
        features = normalize(torch.cat(parts))
        varies = features.any(1).double()
        return features @ features.T, varies.outer(varies)

    # The matrices are computed twice, since keeping them all would take periods × features² of memory.
    weights = size_weights(filled.amax(1))
    total, total_weight = membership.new_zeros(2, len(membership), len(membership))
    for period in range(num_periods):
        matrix, mask = correlations(period)
        total += weights[period] * matrix
        total_weight += weights[period] * mask
    squares, degrees = membership.new_zeros(2, num_periods, num_columns, num_columns)
    for period in range(num_periods):
        matrix, mask = correlations(period)
        others_weight = total_weight - weights[period] * mask
        mask = mask * (others_weight > 1e-9)
        others = (total - weights[period] * matrix) / others_weight.clamp_min(1e-9)
        squares[period] = membership.T @ (mask * (matrix - others).square()) @ membership
        degrees[period] = membership.T @ mask @ membership

    counts = torch.minimum(filled[:, :, None], filled[:, None]) * (degrees > 0)
    scores = score_distances(squares.sqrt(), counts, degrees.amax(0).clamp_min(1))
    scores.diagonal(dim1=1, dim2=2).zero_()
    # Both columns of a pair get its score. A little of the second pair singles out the one that broke with several.
    worst, second = scores.topk(2, dim=2).values.unbind(2)
    return 0.9 * worst + 0.1 * second
