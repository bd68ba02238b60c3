"""Whether two summaries are of the same rows, or of mostly the same, as an old and a new one of a site are.

The means of two samples of n and m rows lie (1/n + 1/m) variances apart on average, or further if their sites differ.
Only rows that both have can bring them much closer, in all directions at once.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from itertools import combinations
from typing import Any

import torch
from scipy.special import chdtr

from fedrf.errors import InputError, gather, quote
from fedrf.once.packing import NOISE_DEVIATIONS
from fedrf.once.summary import Summary
from fedrf.once.table_sums import TableSums
from fedrf.once.vector_sums import SIDE_WEIGHT, VectorSums

_NEAR = 0.6  # Two summaries of one size come this near if they share 40% of their rows.
_CHANCE = 1e-6
_WEAKEST_DIRECTION = 1e-5

# For two summaries: their squared distance over what sampling would give, and its degrees of freedom.
Nearness = Callable[[str, str], tuple[float, float]]


def check_duplicates(summaries: Mapping[str, Summary], sums: Mapping[str, Any]) -> list[str]:
    """Refuse a summary that repeats another, and warn of one that may. The ``sums`` have the same classes."""
    exact = {origin: sums[origin] for origin, summary in summaries.items() if not summary.noise}
    are_tables = isinstance(next(iter(sums.values())), TableSums)
    nearness = (_of_tables if are_tables else _of_wide_rows)(exact) if len(exact) > 1 else None
    notes = []
    for (first, a), (second, b) in combinations(summaries.items(), 2):
        if a.classes == b.classes and a.rows == b.rows and a.noise == b.noise and sums[first].resembles(sums[second]):
            raise InputError(f"{second} is a duplicate of {first}: they sum the same rows. Leave one out.")
        overlap = nearness is not None and first in exact and second in exact and _share_rows(*nearness(first, second))
        doubt = NOISE_DEVIATIONS / SIDE_WEIGHT * ((a.noise + b.noise) * len(a.classes)) ** 0.5
        same_name = (a.name, a.shard_of) == (b.name, b.shard_of)
        if same_name and (overlap or (doubt and abs(a.rows - b.rows) <= doubt)):
            raise InputError(
                f"{second} seems to be a duplicate of {first}: both are of {quote(a.name)}, with "
                f"{'mostly the same' if overlap else 'about as many'} rows. "
                "Leave one out, or have one source pass another --name."
            )
        is_part_beside_whole = bool(a.shard_of) != bool(b.shard_of) and (a.shard_of or a.name) == (b.shard_of or b.name)
        if overlap:
            notes.append(f"{second}: it seems to share many rows with {first}, and those count twice.")
        elif same_name or is_part_beside_whole:
            notes.append(
                f"{second}: like {first}, it is of {quote(a.shard_of or a.name)}, and both are used. "
                "If one replaces the other, leave that out."
            )
    return gather(notes)


def _share_rows(ratio: float, freedom: float) -> bool:
    freedom /= 2  # It is only an estimate.
    return ratio < _NEAR and chdtr(freedom, ratio * freedom) < _CHANCE


def _of_tables(sums: Mapping[str, TableSums]) -> Nearness:
    """Along the pooled rows' principal directions, each of which is scaled to a variance of 1."""
    values, vectors = torch.linalg.eigh(reduce(TableSums.merge, sums.values()).xx)
    strong = values > _WEAKEST_DIRECTION * values[-1].clamp(min=1e-9)
    whitening = vectors[:, strong] / values[strong].sqrt()
    means = {origin: each.x @ whitening for origin, each in sums.items()}
    errors = {origin: (whitening * (each.xx @ whitening)).sum(0) / each.rows**2 for origin, each in sums.items()}

    def nearness(first: str, second: str) -> tuple[float, float]:
        expected = errors[first] + errors[second]
        distance = (means[first] - means[second]).square().sum()
        return float(distance / expected.sum()), float(expected.sum().square() / expected.square().sum())

    return nearness


def _of_wide_rows(sums: Mapping[str, VectorSums]) -> Nearness:
    """Between the means of each class that both have."""

    def nearness(first: str, second: str) -> tuple[float, float]:
        a, b = sums[first], sums[second]
        shared = (a.counts > 0) & (b.counts > 0)
        distances = (a.means - b.means).square_().sum(1) / (1 / a.counts + 1 / b.counts)
        scatter = a.squares.sum() + b.squares.sum()
        spare_rows = a.rows + b.rows - (a.counts > 0).sum() - (b.counts > 0).sum()
        strengths = a.directions.square().sum(1) + b.directions.square().sum(1)
        directions = scatter.square() / (strengths.square().sum() + (a.remainder + b.remainder).square().sum())
        ratio = distances[shared].mean() * spare_rows / scatter
        return float(ratio), float(torch.minimum(shared.sum(), spare_rows) * directions)

    return nearness
