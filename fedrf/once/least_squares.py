"""Tables: ridge regression from the sources' sums, for numbers, classes and labels alike.

Sums with noise come here only from private summaries of version 1. ``with_noise`` fits all others.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fedrf.once.features import TableFeatures
from fedrf.once.fitting import NEIGHBOUR_ROWS, STEPS, Fit, Linear, left_out, nearly_best, pseudo_labels, rows_for
from fedrf.once.logits import class_logits, label_logits
from fedrf.once.table_sums import TableSums

# The candidates: the penalty for each row, and how many times that the Fourier features get.
PENALTIES = torch.logspace(-5, 0, 11, dtype=torch.float64)
FOURIER_FACTORS = torch.tensor([0.3, 3.0, 30.0], dtype=torch.float64)
CANDIDATES = len(PENALTIES), len(FOURIER_FACTORS)
_CALIBRATION_ROWS, _ROWS_AT_ONCE = 8192, 1024


def _pooled(parts: Sequence[TableSums], features: TableFeatures) -> TableSums:
    """Their sum. Where it has privacy noise, no direction is left weaker than the noise."""
    total = reduce(TableSums.merge, parts)
    if not total.noise:
        return total
    to_splines = features.to_linear_bspline_basis()
    values, vectors = torch.linalg.eigh(to_splines @ total.xx @ to_splines.T)
    back = torch.linalg.solve(to_splines, vectors)
    return replace(total, xx=back * values.clamp(min=(total.noise * len(values)) ** 0.5) @ back.T)


def _ridge(sums: TableSums, features: TableFeatures, penalty: float, fourier_factor: float) -> Linear:
    ridge = torch.full_like(sums.x, penalty)
    ridge[features.width - features.num_fourier_features :] *= fourier_factor
    system = sums.xx / sums.rows
    system.diagonal().add_(ridge)
    weights = torch.cholesky_solve(sums.xy / sums.rows, torch.linalg.cholesky(system))
    return Linear(weights, sums.y - sums.x @ weights)


def _mean_error(parts: Sequence[TableSums], models: Callable[[list[TableSums]], Iterable[Linear]]) -> Tensor:
    """Each fold's mean squared error under the models of the other folds, averaged: ``(models, labels)``."""
    errors, weights = [], []
    for rest, held in left_out(parts):
        unseen = reduce(TableSums.merge, held)
        weights.append(unseen.rows**0.5)  # Between one vote for each source and one for each row.
        errors.append(torch.stack([unseen.squared_error(*model) for model in models(rest)]) / unseen.rows * weights[-1])
    return torch.stack(errors).sum(0) / sum(weights)


def held_out_losses(parts: Sequence[TableSums], features: TableFeatures) -> Tensor:
    """Each candidate's mean squared error on parts that it was not fitted to, ``(*CANDIDATES, labels)``."""

    def candidates(rest: list[TableSums]) -> Iterable[Linear]:
        known = _pooled(rest, features)
        if known.noise:  # Private sums have no Fourier features.
            return (each for p in PENALTIES for each in [_ridge(known, features, float(p), 1.0)] * len(FOURIER_FACTORS))
        return (_ridge(known, features, float(p), float(k)) for p in PENALTIES for k in FOURIER_FACTORS)

    return _mean_error(parts, candidates).view(*CANDIDATES, -1)


class _Choice(NamedTuple):
    """``excess`` is how much worse the model does on a source that it has not seen than on one that it has."""

    model: Linear
    penalty: float
    fourier_factor: float
    excess: Tensor


def _choose(sources: Sequence[TableSums], total: TableSums, losses: Tensor | None, features: TableFeatures) -> _Choice:
    if losses is None:
        losses = _generalised_losses(total, features)
    overall = losses.sum(2)
    chances = nearly_best(overall, 2 * float(overall.min().abs()) / total.rows**0.5)
    penalty = float((chances.sum(1) @ PENALTIES.log()).exp())
    fourier_factor = float((chances.sum(0) @ FOURIER_FACTORS.log()).exp())
    model = _ridge(total, features, penalty, fourier_factor)
    excess = (torch.tensordot(chances, losses, 2) - _mean_error(sources, lambda _: [model])[0]).clamp(min=0)
    if total.noise:  # The privacy noise of small sources would swamp that estimate.
        excess.zero_()
    return _Choice(model, penalty, fourier_factor, excess)


def fit(
    sources: Sequence[TableSums],
    losses: Tensor | None,
    features: TableFeatures,
    rows: Tensor,
    task: str,
    *,
    adapts: bool = True,
) -> Fit:
    """The model for a target with these rows. ``losses`` is None for a lone private source, which sends no folds."""
    total = _pooled(sources, features)
    plain, penalty, fourier_factor, excess = _choose(sources, total, losses, features)
    adapted = plain

    most = rows_for(2 * len(total.y), _CALIBRATION_ROWS) if task == "classification" else _CALIBRATION_ROWS
    x, step = _features_of(rows[:most], features, total), 0.0
    if adapts and task == "classification" and len(total.y) > 2:
        ridge = partial(_ridge, features=features, penalty=penalty, fourier_factor=fourier_factor)
        own = _pseudo_labelled(plain, rows[:NEIGHBOUR_ROWS], features, total)
        adapted, step = _adapted(plain, ridge, total, own, len(sources), float(excess.sum()))
        del own

    def finished(model: Linear) -> Linear:
        if task == "multilabel" or (task == "classification" and len(total.y) == 2):
            model = label_logits(model, total, excess, x)
            if task == "classification":
                model = Linear(model.weights[:, 1:], model.bias[1:]).times(torch.tensor([-0.5, 0.5]))
        elif task == "classification":
            model = class_logits(model, total, excess, x)
        return model

    model, changed = finished(adapted), 0.0
    if step:
        near = x[:NEIGHBOUR_ROWS]
        changed = float((finished(plain)(near).argmax(1) != model(near).argmax(1)).float().mean())
    if total.noise:
        model = model._replace(weights=F.pad(model.weights, (0, 0, 0, features.width - len(total.x))))
    shares = torch.tensor([source.rows / total.rows for source in sources])
    penalties = {"ridge": penalty} | ({} if total.noise else {"ridge_of_fourier_features": penalty * fourier_factor})
    return Fit(model, changed, penalties, shares, step)


def pull_towards(
    other: Linear, sources: Sequence[TableSums], losses: Tensor | None, features: TableFeatures, *, each_label: bool
) -> Tensor:
    """The share α of an ``other`` model, which has not seen these sources, in the best mixture with their own.

    With errors E of their own and E′ of the other, and a mean squared difference D between the two, the mixture has

        (1 − α) E + α E′ − α (1 − α) D,    which is least at    α = ½ + (E − E′) / 2D.

    E lies between the errors on sources that were seen and left out, since leaving one out makes them fewer.
    """
    total = _pooled(sources, features)
    choice = _choose(sources, total, losses, features)
    error, other_error = _mean_error(sources, lambda _: [choice.model, other])
    difference = Linear(choice.model.weights - other.weights, choice.model.bias - other.bias)
    unlabelled = [replace(each, y=0 * each.y, xy=0 * each.xy, yy=0 * each.yy) for each in sources]
    distance = _mean_error(unlabelled, lambda _: [difference])[0]
    folds = len(sources) if len(sources) > 1 else 3
    gap = error + choice.excess * (2 * folds - 2) / (2 * folds - 1) - other_error
    if not each_label:
        gap, distance = gap.sum().expand_as(gap), distance.sum()
    return (0.5 + gap / (2 * distance).clamp(min=1e-300)).clamp(0, 1)


def _features_of(rows: Tensor, features: TableFeatures, sums: TableSums) -> Tensor:
    """The rows' features, without any that the sums lack."""
    return torch.cat([features(part)[:, : len(sums.x)] for part in rows.split(_ROWS_AT_ONCE)])


def _pseudo_labelled(model: Linear, rows: Tensor, features: TableFeatures, like: TableSums) -> TableSums | None:
    """The sums of the target's rows under the labels that their neighbours give them; None if those add nothing."""
    x = _features_of(rows, features, like)
    labels, informative = pseudo_labels(model(x), features.points(rows))
    size = rows_for(labels.shape[1], len(x))
    return reduce(TableSums.merge, map(TableSums.of, x.split(size), labels.split(size))) if informative else None


def _adapted(
    plain: Linear,
    ridge: Callable[[TableSums], Linear],
    total: TableSums,
    own: TableSums | None,
    sources: int,
    excess: float,
) -> tuple[Linear, float]:
    """The model with the target's ``own`` sums as one more source, and the weight of that source.

    It is the largest for which the sources' error stays nearer to that of a source seen than of one left out.
    """
    if own is None:
        return plain, 0.0
    allowed = total.squared_error(*plain).sum() / total.rows + excess / 2
    for share in STEPS:
        model = ridge(total.merge(own.weighted(share * total.rows / sources / own.rows)))
        if total.squared_error(*model).sum() / total.rows <= allowed:
            return model, share
    return plain, 0.0


def _generalised_losses(sums: TableSums, features: TableFeatures) -> Tensor:
    """Generalised cross-validation: the error with each row left out in turn, from the sums alone."""
    strengths, losses = torch.linalg.eigvalsh(sums.xx / sums.rows), []
    for penalty in PENALTIES:
        freedom = (1 - (strengths / (strengths + penalty)).sum() / sums.rows).clamp(min=0.01)
        error = sums.squared_error(*_ridge(sums, features, float(penalty), 1.0)) / sums.rows
        losses.append(error.clamp(min=sums.noise**0.5 / sums.rows) / freedom**2)
    return torch.stack(losses)[:, None].expand(*CANDIDATES, -1)


def left_out_scores(
    sources: Mapping[str, TableSums], features: TableFeatures, penalties: Mapping[str, float]
) -> dict[str, float]:
    """For each source, the squared correlation of its labels with the predictions of the others' model, signed.

    Unlike R², it is not spoilt by a source's own class mix.
    """
    if len(sources) < 2 or "ridge_of_fourier_features" not in penalties:
        return {}
    ridge, scores = penalties["ridge"], {}
    for name, own in sorted(sources.items()):
        rest = reduce(TableSums.merge, (sums for other, sums in sources.items() if other != name))
        weights = _ridge(rest, features, ridge, penalties["ridge_of_fourier_features"] / ridge).weights
        covariance = (weights * own.xy).sum()
        variances = (weights * (own.xx @ weights)).sum() * own.yy.sum()
        if own.yy.any():
            scores[name] = float(covariance * covariance.abs() / variances.clamp(min=1e-300))
    return scores
