"""Least-squares scores as logits, with the sources' sums as the calibrator's evidence.

Both functions take ``excess``, by which each label's mean squared error rises on sources that were left out. Without
it, a model would be as sure of the target's rows as of those that it was fitted to.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedrf.evaluation.calibration import calibrate, evidence_of, minimize_lbfgs
from fedrf.once.fitting import Linear, rows_for
from fedrf.once.table_sums import TableSums

_L2_PENALTY = 10.0  # The target's few rows may move a weight by about a fifth of a logit.
_REWEIGHTING_PENALTY = 0.01  # A target unlike its sources would need extreme weights, which this forbids.
_EXCESS_ERROR_FACTOR = 0.1  # With many classes, most of the excess is a shift of the scores that keeps their order.
_GRID = 64  # So many evenly spread scores join the target's, which need not cover the sources' range.
_LABELS_AT_ONCE = 64  # The optimiser holds some thirty numbers for each weight.


def label_logits(model: Linear, sums: TableSums, excess: Tensor, x: Tensor) -> Linear:
    """Logistic regression of each 0-or-1 label.

    It needs E[y·x], which the sums give, and the distribution of x at the sources, which they do not. The target's rows
    ``x`` stand in for that, reweighted so that their scores have the sources' mean and variance.
    """
    return Linear.side_by_side(
        _label_logits(model.outputs(places), sums.relabelled(places), excess[places], x)
        for places in torch.arange(len(excess)).split(_LABELS_AT_ONCE)
    )


def _label_logits(model: Linear, sums: TableSums, excess: Tensor, x: Tensor) -> Linear:
    fitted = (model.weights * sums.xy).sum(0) / sums.rows
    trust = (1 - excess / (2 * fitted.clamp(min=1e-12))).clamp(min=0.25)
    line, weights = _on_score(model, sums, trust, x)
    weights, start, centred = weights[: len(x)], line(x), x - x.mean(0)

    def logits(change: Tensor) -> Tensor:
        return start + (centred @ change.to(x.dtype)).double()

    # Least squares leaves no residual along any feature, so its predictions, taken as labels, have the right E[y·x].
    unchanged = torch.zeros_like(line.weights)
    evidence = evidence_of(logits, weights, sums.y + trust * (model(x) - sums.y), unchanged)
    change = calibrate(logits, weights, evidence, start=unchanged, penalty=_L2_PENALTY / len(x), each_alone=True)
    return _on_score(Linear(line.weights + change, line.bias), sums, trust, x)[0]


def _on_score(model: Linear, sums: TableSums, trust: Tensor, x: Tensor) -> tuple[Linear, Tensor]:
    """Logistic regression on the model's score alone, and the weights of the rows."""
    share = sums.y.clamp(0.5 / sums.rows, 1 - 0.5 / sums.rows)
    unit = ((model.weights * (sums.xx @ model.weights)).sum(0) / sums.rows).clamp(min=1e-12).rsqrt()
    standard = model.times(unit, -model(sums.x) * unit)
    covariance = trust * (standard.weights * sums.xy).sum(0) / sums.rows

    scores = torch.cat([standard(x).double(), torch.linspace(-3, 3, _GRID)[:, None].expand(-1, len(share))])
    powers = torch.stack([scores, scores.square() - 1])
    tilt = minimize_lbfgs(lambda t: (t[:, None] * powers).sum(0).logsumexp(0).sum(), torch.zeros(2, len(share)))
    weights = (tilt[:, None] * powers).sum(0).softmax(0)

    slope, intercept = calibrate(
        lambda line: line[0] * scores + line[1],
        weights,
        torch.stack([covariance, share]),
        start=torch.stack([torch.ones_like(share), share.logit()]),
        penalty=torch.tensor([[_slope_penalty(sums, scores)], [0.0]]),
        each_alone=True,
    )
    return standard.times(slope, intercept), weights


def _slope_penalty(sums: TableSums, scores: Tensor) -> float:
    """That of one row. It keeps the slope finite where the classes do not overlap."""
    return 1 / (2 * min(sums.rows, len(scores)))


def class_logits(model: Linear, sums: TableSums, excess: Tensor, x: Tensor) -> Linear:
    """Multinomial regression in the same way, with one factor on the scores and one on the classes' log shares.

    A free bias for each class would learn the target's shift, and undo it.
    """
    shares = F.normalize(sums.y.clamp(min=0.5 / sums.rows), p=1, dim=0)
    spread = ((model.weights * (sums.xx @ model.weights)).sum() / sums.rows).clamp(min=1e-12).sqrt()
    standard = model.times(1 / spread, -model(sums.x) / spread)
    fitted = (model.weights * sums.xy).sum() / sums.rows
    covariance = (fitted - _EXCESS_ERROR_FACTOR * excess.sum()).clamp(min=fitted / 4) / spread

    # The mean scores of each class at the sources join the target's, which may lack a class.
    common = shares.argsort(descending=True, stable=True)[: rows_for(4 * len(shares), len(shares))]
    typical = sums.xy.T[common] @ standard.weights / (sums.rows * shares[common, None])
    scores = torch.cat([standard(x).double(), typical, 2 * typical])
    squares = scores.square().sum(1) - 1

    def tilted(tilt: Tensor) -> Tensor:
        return scores @ tilt[:-1] + squares * tilt[-1]

    start = torch.zeros(len(shares) + 1)
    tilt = minimize_lbfgs(lambda t: tilted(t).logsumexp(0) + _REWEIGHTING_PENALTY * t.square().sum(), start)
    prior = shares.log()
    slope, lean = calibrate(
        lambda line: line[0] * scores + line[1] * prior,
        tilted(tilt).softmax(0)[:, None],
        torch.stack([covariance, shares @ prior]),
        start=torch.ones(2),
        penalty=torch.tensor([_slope_penalty(sums, scores), _REWEIGHTING_PENALTY]),
        centre=torch.tensor([0.0, 1.0]),
    )
    return standard.times(slope, lean * prior)
