"""What a table's sums say about whether the model can be used: shifted columns, and scores on unseen sources."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrf.data.layout import Layout
from fedrf.evaluation.shifts import MOST_SITES, shifted_columns
from fedrf.federation.findings import USELESS
from fedrf.once.features import TableFeatures
from fedrf.once.least_squares import _ridge
from fedrf.once.table_sums import TableSums

_COMPARED_ROWS = 8192


def _largest(sources: Mapping[str, TableSums]) -> list[str]:
    """Private summaries lack the features that these checks need."""
    names = [name for name, sums in sources.items() if not sums.noise]
    return sorted(names, key=lambda name: (-sources[name].rows, name))[:MOST_SITES]


def shifts_of(
    layout: Layout, features: TableFeatures, sources: Mapping[str, TableSums], target: str, rows: Tensor
) -> tuple[list[dict[str, Any]], list[str]]:
    """``shifted_columns``, from the softly clipped numbers. Undoing the clip gives rough means and deviations."""
    end, count = features.additive, len(features.columns)
    if features.width - features.waves - end != count or any(sums.noise for sums in sources.values()):
        return [], []
    own = features(rows[:_COMPARED_ROWS]).double()
    sites = {target: (own.mean(0), own.var(0, correction=0))}
    sites |= {name: (sources[name].x, sources[name].xx.diagonal() / sources[name].rows) for name in _largest(sources)}
    numbers, categories = slice(end, end + count), slice(end - sum(features.categories), end)

    def unclipped(scores: Tensor) -> Tensor:
        return features.centre + features.spread * 2 * (scores / 2).sinh()

    def moments(mean: Tensor, variance: Tensor) -> np.ndarray:
        middle, deviation = mean[numbers], variance[numbers].clamp(min=0).sqrt()
        deviation = deviation * (deviation > 1e-5)  # Less is the rounding of a constant.
        spread = (unclipped(middle + deviation) - unclipped(middle - deviation)) / 2
        means, variances = [unclipped(middle), mean[categories]], [spread.square(), variance[categories]]
        return torch.stack([torch.cat(means), torch.cat(variances)]).numpy()

    sizes = {name: round(sums.rows) for name, sums in sources.items()} | {target: len(own)}
    each = {name: moments(*pair) for name, pair in sites.items()}
    return shifted_columns(each, sizes, layout.numbers, layout.categories)


def left_out_scores(
    sources: Mapping[str, TableSums], features: TableFeatures, penalties: Mapping[str, float]
) -> dict[str, float]:
    """For each source, the squared correlation of its labels with the predictions of the others' model, signed.

    Unlike R², it is not spoilt by a source's own class mix.
    """
    names, scores = _largest(sources), {}
    if len(names) < 2 or "ridge_of_fourier_features" not in penalties:
        return {}
    ridge = penalties["ridge"]
    for name in sorted(names):
        own, rest = sources[name], reduce(TableSums.merge, (sources[other] for other in names if other != name))
        weights = _ridge(rest, features, ridge, penalties["ridge_of_fourier_features"] / ridge).weights
        covariance, variances = (weights * own.xy).sum(), (weights * (own.xx @ weights)).sum() * own.yy.sum()
        if own.yy.any():
            scores[name] = float(covariance * covariance.abs() / variances.clamp(min=1e-300))
    return scores


def chance_notes(scores: Mapping[str, float], sources: Mapping[str, TableSums], losses: Tensor | None) -> list[str]:
    """A lone source has no ``scores``, and is judged by the ``losses`` on its folds."""
    if scores:
        # Each correlation has a standard error of 1 / √rows. With two sources, both rest on the same coincidence.
        rows = np.array([sources[name].rows for name in scores])
        signed = np.array(list(scores.values()))
        useless = rows @ (np.sign(signed) * np.sqrt(np.abs(signed))) <= 2 * np.sqrt(2 * rows.sum())
    elif len(sources) == 1 and losses is not None and not (own := next(iter(sources.values()))).noise:
        useless = losses.sum(2).min() >= own.yy.sum() / own.rows * (1 - 4 / own.rows)
    else:
        return []
    return [f"The model is no better than chance on source rows that it has not seen. {USELESS}"] * bool(useless)
