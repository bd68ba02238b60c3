"""A few labels of the target's own: they correct a model's last layer, at a weight that they choose themselves.

With z the model's outputs and g its partly whitened features, the correction Δ has the least

    weight · Σᵢ loss(zᵢ + gᵢ Δ, yᵢ) + ½ ‖Δ‖²

So the model that the sources made is the prior, and weight 0 leaves it as it is. A class that no labelled row has
would be lost, since every row speaks against it. So two rows that the model gives to that class stand in for it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fedrf.evaluation.calibration import minimize_lbfgs

WEIGHTS = (0.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0)
FOLDS = 10
FEWEST_ROWS = 10  # With fewer, cross-validation cannot tell a gain from luck.
_WHITENING_FLOOR = 3.0  # Times the mean variance. Whitening brings out what the sources' labels left faint.
_BIAS = 0.15  # The constant feature, beside others that have length 1 in all.
_REGRESSION_PENALTY = 64.0  # A squared error curves far more than a log loss, so the same weights need this.
_MANY_ROWS = 200  # From so many on, three folds are as sure as ten were.


class Correction(NamedTuple):
    """Add ``features @ weights + bias`` to the outputs.

    Attributes:
        weight: That of the labelled rows.
        held_out: Each labelled row's outputs, from a correction that was not fitted to it.
    """

    weights: Tensor
    bias: Tensor
    weight: float
    held_out: Tensor


class ModelSample(NamedTuple):
    """The features and the outputs of some of the target's rows at large, with labels or not."""

    features: Tensor
    outputs: Tensor


def correct(features: Tensor, outputs: Tensor, labels: Tensor, sample: ModelSample, task: str) -> Correction:
    """From the labelled rows, as ``score`` takes their labels."""
    outputs, centre = outputs.double(), sample.features.double().mean(0)
    whitening = _whitening(sample.features.double() - centre)
    all_outputs, all_labels = outputs, labels
    if task == "classification":
        stand_ins = _stand_ins(sample.outputs, most_classes=len(labels))
        features = torch.cat([features, sample.features[stand_ins]])
        all_outputs = torch.cat([outputs, sample.outputs[stand_ins].double()])
        all_labels = torch.cat([labels, sample.outputs[stand_ins].argmax(1)])
    all_rows = F.pad((features.double() - centre) @ whitening, (0, 1), value=_BIAS)
    basis = torch.linalg.qr(all_rows.T).Q  # The best correction lies in the span of the rows that it is fitted to.
    all_rows = all_rows @ basis
    rows = all_rows[: len(labels)]

    def path(is_used: Tensor, count: int) -> list[Tensor]:
        if task == "classification":
            is_used = torch.cat([is_used, ~torch.isin(all_labels[len(labels) :], labels[is_used])])
        return _path(all_rows[is_used], all_outputs[is_used], all_labels[is_used], task, count)

    count = 3 if len(rows) >= _MANY_ROWS else FOLDS
    folds = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)) % count
    held_out = outputs.repeat(len(WEIGHTS), 1, 1)
    for fold in range(count):
        held = folds == fold
        for place, delta in enumerate(path(~held, len(WEIGHTS))):
            held_out[place, held] += rows[held] @ delta
    best = _choose(held_out, labels, task)
    # No row may have a say in the weight under which it is scored.
    scored = outputs.clone()
    for fold in range(count):
        held = folds == fold
        scored[held] = held_out[_choose(held_out[:, ~held], labels[~held], task), held]

    delta = basis @ path(torch.ones(len(rows), dtype=torch.bool), best + 1)[-1]
    weights = whitening @ delta[:-1]
    return Correction(weights, _BIAS * delta[-1] - centre @ weights, WEIGHTS[best], scored)


def _stand_ins(outputs: Tensor, most_classes: int) -> Tensor:
    """For each of the commonest predicted classes, the places of two rows from its surer half."""
    sureness, predicted = outputs.softmax(1).max(1)
    classes, counts = predicted.unique(return_counts=True)
    places = []
    for each in classes[counts.argsort(descending=True, stable=True)[:most_classes]]:
        members = (predicted == each).nonzero()[:, 0]
        members = members[sureness[members].argsort(descending=True, stable=True)]
        places += [members[len(members) // 8], members[3 * len(members) // 8]]
    return torch.stack(places)


def _whitening(centred: Tensor) -> Tensor:
    """``(features, directions)``, after which the rows have a mean squared length of 1."""
    _, strengths, directions = torch.linalg.svd(centred / len(centred) ** 0.5, full_matrices=False)
    variances = strengths.square()
    damped = variances + _WHITENING_FLOOR * variances.sum() / centred.shape[1] + 1e-30
    return directions.T / (damped * (variances / damped).sum().clamp(min=1e-9)).sqrt()


def _path(rows: Tensor, outputs: Tensor, labels: Tensor, task: str, count: int) -> list[Tensor]:
    """The correction for each of the first ``count`` weights. Each starts from the last."""
    deltas = [rows.new_zeros(rows.shape[1], outputs.shape[1])]
    for weight in WEIGHTS[1:count]:
        if task == "regression":
            system = rows.T @ rows + torch.eye(rows.shape[1]) * _REGRESSION_PENALTY / weight
            deltas.append(torch.linalg.solve(system, rows.T @ (labels - outputs)))
            continue

        def objective(delta: Tensor, weight: float = weight) -> Tensor:
            return _log_loss(outputs + rows @ delta, labels, task) + delta.square().sum() / (2 * weight)

        deltas.append(minimize_lbfgs(objective, deltas[-1]))
    return deltas


def _log_loss(logits: Tensor, labels: Tensor, task: str) -> Tensor:
    if task == "classification":
        return F.cross_entropy(logits, labels, reduction="sum")
    recorded = (~labels.isnan()).double()
    return F.binary_cross_entropy_with_logits(logits, labels.nan_to_num().double(), recorded, reduction="sum")


def _errors(outputs: Tensor, labels: Tensor, task: str) -> tuple[Tensor, Tensor]:
    """Each row's squared error, and how many of its decisions are wrong. Both are ``(weights, rows)``."""
    if task == "regression":
        squared = (outputs - labels).square().sum(2)
        return squared, squared
    if task == "classification":
        squared = (outputs.softmax(2) - F.one_hot(labels, outputs.shape[2])).square().sum(2)
        return squared, (outputs.argmax(2) != labels).double()
    is_wrong = ((outputs > 0) != labels) & ~labels.isnan()
    return (outputs.sigmoid() - labels).square().nansum(2), is_wrong.sum(2).double()


def _choose(held_out: Tensor, labels: Tensor, task: str) -> int:
    """The place of the weight with the least squared error, of those that are better than none.

    A weight must mend as many decisions as it spoils, and lower the squared error by half a standard error.
    """
    squared, wrong = _errors(held_out, labels, task)
    gains = squared[0] - squared
    is_better = gains.mean(1) > gains.std(1) / gains.shape[1] ** 0.5 / 2
    is_better &= wrong.sum(1) <= wrong[0].sum()
    return int(gains.mean(1).where(is_better, 0).argmax()) if is_better.any() else 0
