"""Whether two summaries are of the same rows, or of mostly the same, as an old and a new one of a site are.

The means of a class in two samples of n and m rows lie (1/n + 1/m) variances apart on average, or further if their
sites differ. Only rows that both have can bring them much closer, in all directions at once. Classes are compared one
by one, since sites that were given equally many rows of each have nearly the same mean anyway.
"""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import torch
from scipy.special import chdtr
from torch import Tensor

from fedrf.config import SMALLEST_GROUP
from fedrf.errors import InputError, gather, quote
from fedrf.once.noisy_sums import NoisySums
from fedrf.once.summary import Summary
from fedrf.once.table_sums import TableSums
from fedrf.once.vector_sums import VectorSums

_NEAR = 0.4  # Two summaries of one size come this near if they share 60% of their rows.
_CHANCE = 1e-6
_WEAKEST_DIRECTION = 1e-5


class _ClassMeans(NamedTuple):
    """A summary's rows by class, or as one group, in directions that are about uncorrelated.

    Attributes:
        means: ``(groups, directions)``.
        variances: Within the groups, along each direction or each of the strongest.
    """

    counts: Tensor
    means: Tensor
    variances: Tensor


def check_duplicates(summaries: Mapping[str, Summary], sums: Mapping[str, Any], task: str) -> list[str]:
    """Refuse a summary that repeats another, and warn of one that may. The ``sums`` have the same classes."""
    exact = {origin: sums[origin] for origin, summary in summaries.items() if not summary.noise}
    groups = _groups_of(exact, task) if len(exact) > 1 else {}
    notes = []
    for (first, a), (second, b) in combinations(summaries.items(), 2):
        is_alike = a.classes == b.classes and a.rows == b.rows and not a.noise and not b.noise
        if (a.digest == b.digest and a.classes == b.classes) or (is_alike and sums[first].resembles(sums[second])):
            raise InputError(f"{second} is a duplicate of {first}: they sum the same rows. Leave one out.")
        overlap = first in groups and second in groups and _share_rows(groups[first], groups[second])
        same_name = (a.name, a.shard_of) == (b.name, b.shard_of)
        if same_name and (overlap or _differ_by_noise_alone(sums[first], sums[second], task)):
            raise InputError(
                f"{second} seems to be a duplicate of {first}: both are of {quote(a.name)}, with mostly the same rows. "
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


def _differ_by_noise_alone(a: Any, b: Any, task: str) -> bool:
    """Whether two private tables' sums lie far nearer than those of two samples could, whatever the noise drew."""
    if not (isinstance(a, NoisySums) and isinstance(b, NoisySums)) or a.zz is None or b.zz is None:
        return False
    if task == "classification":
        apart, noise = (a.zy - b.zy).square().sum(), len(a.z) * (a.z_noise + b.z_noise)
        scatter = a.zz.trace() - (a.zy.square().sum(0) / a.counts.clamp(min=1)).sum()
    else:
        apart, noise = (a.z - b.z).square().sum(), len(a.z) * (a.z_noise + b.z_noise)
        scatter = a.zz.trace() - a.z.square().sum() / a.rows
    by_chance = 2 * float(scatter)
    return len(a.z) >= SMALLEST_GROUP and by_chance > 3 * noise and float(apart) < noise + by_chance / 5


def _share_rows(a: _ClassMeans, b: _ClassMeans) -> bool:
    # These weights favour the large classes, as the variances do.
    weights = (1 / (1 / a.counts + 1 / b.counts)).nan_to_num(0)
    variances = min(a.variances, b.variances, key=torch.sum)
    if not (weights.any() and variances.any()):
        return False
    ratio = float(
        weights.square() @ (a.means - b.means).norm(dim=1).double().square() / (weights.sum() * variances.sum())
    )
    freedom = _effective_number(weights) * _effective_number(variances) / 2  # Halved, since it is only an estimate.
    return ratio < _NEAR and chdtr(freedom, ratio * freedom) < _CHANCE


def _effective_number(sizes: Tensor) -> float:
    return float(sizes.sum().square() / sizes.square().sum())


def _groups_of(sums: Mapping[str, Any], task: str) -> dict[str, _ClassMeans]:
    if not isinstance(next(iter(sums.values())), TableSums):
        return {origin: _of_wide_rows(each) for origin, each in sums.items()}
    by_class = task == "classification"
    values, vectors = torch.linalg.eigh(sum(_scatter(each, by_class) for each in sums.values()))
    strong = values > _WEAKEST_DIRECTION * values[-1].clamp(min=1e-9)
    whitening = vectors[:, strong] / values[strong].sqrt()
    return {origin: _of_table(each, whitening, by_class) for origin, each in sums.items()}


def _scatter(sums: TableSums, by_class: bool) -> Tensor:
    return sums.xx - (sums.xy / sums.counts.clamp(min=1)) @ sums.xy.T if by_class else sums.xx


def _of_table(sums: TableSums, whitening: Tensor, by_class: bool) -> _ClassMeans:
    counts = sums.counts.round() if by_class else sums.x.new_tensor([sums.rows])
    means = sums.x + sums.xy.T / counts.clamp(min=1)[:, None] if by_class else sums.x[None]
    squares = (whitening * (_scatter(sums, by_class) @ whitening)).sum(0).clamp(min=0)
    return _ClassMeans(counts, (means @ whitening).float(), _per_spare_row(squares, counts))


def _of_wide_rows(sums: VectorSums) -> _ClassMeans:
    squares = torch.cat([sums.directions.double().square().sum(1), sums.remainder])
    return _ClassMeans(sums.counts, sums.means, _per_spare_row(squares, sums.counts))


def _per_spare_row(squares: Tensor, counts: Tensor) -> Tensor:
    """Each group's mean uses up one row. With none to spare, nothing is known of the variance."""
    spare = float(counts.sum() - (counts > 0).sum())
    return squares / spare if spare >= SMALLEST_GROUP / 2 else torch.zeros_like(squares)
