"""Least-squares scores as logits, from the sources' sums and with no labelled row.

Both functions take ``excess``, by which each label's mean squared error rises on sources that were left out. Without
it, a model would be as sure of the target's rows as of those that it was fitted to.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fedrf.once.fitting import Linear
from fedrf.once.table_sums import TableSums

_STIFFNESS = 10.0  # The target's few rows may move a weight by about a fifth of a logit.
_TILT = 0.01  # A target unlike its sources would need extreme weights, which this penalty forbids.
_DOUBT = 0.1  # With many classes, most of the excess is a shift of the scores that keeps their order.
_GRID = 64  # So many evenly spread scores join the target's, which need not cover the sources' range.


@torch.enable_grad()
def _minimum(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """Of a smooth convex function."""
    point = start.double().clone(memory_format=torch.contiguous_format).requires_grad_()
    optimizer = torch.optim.LBFGS([point], max_iter=100, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        value = loss(point)
        value.backward()
        return value

    optimizer.step(evaluate)
    return point.detach()


def label_logits(model: Linear, sums: TableSums, excess: Tensor, x: Tensor) -> Linear:
    """Logistic regression of each 0-or-1 label.

    It needs E[y·x], which the sums give, and the distribution of x at the sources, which they do not. The target's rows
    ``x`` stand in for that, reweighted so that their scores have the sources' mean and variance.
    """
    fitted = (model.weights * sums.xy).sum(0) / sums.rows
    trust = (1 - excess / (2 * fitted.clamp(min=1e-12))).clamp(min=0.25)
    line, weights = _on_score(model, sums, trust, x)
    # Least squares leaves no residual along any feature, so its predictions, taken as labels, have the right E[y·x].
    labels, start = sums.y + trust * (model(x) - sums.y), line(x)
    centred, weights = x - x.mean(0), weights[: len(x)]

    def log_loss(change: Tensor) -> Tensor:
        logits = start + centred @ change.to(x.dtype)
        return (weights * (F.softplus(logits) - labels * logits)).sum() + _STIFFNESS * change.square().sum() / len(x)

    change = _minimum(log_loss, torch.zeros_like(line.weights))
    return _on_score(Linear(line.weights + change, line.bias), sums, trust, x)[0]


def _on_score(model: Linear, sums: TableSums, trust: Tensor, x: Tensor) -> tuple[Linear, Tensor]:
    """Logistic regression on the model's score alone, and the weights of the rows."""
    share = sums.y.clamp(0.5 / sums.rows, 1 - 0.5 / sums.rows)
    unit = ((model.weights * (sums.xx @ model.weights)).sum(0) / sums.rows).clamp(min=1e-12).rsqrt()
    standard = model.times(unit, -model(sums.x) * unit)
    covariance = trust * (standard.weights * sums.xy).sum(0) / sums.rows

    scores = torch.cat([standard(x).double(), torch.linspace(-3, 3, _GRID)[:, None].expand(-1, len(share))])
    powers = torch.stack([scores, scores.square() - 1])
    tilt = _minimum(lambda t: (t[:, None] * powers).sum(0).logsumexp(0).sum(), torch.zeros(2, len(share)))
    weights = (tilt[:, None] * powers).sum(0).softmax(0)

    def log_loss(line: Tensor) -> Tensor:
        slope, intercept = line
        expected = (weights * F.softplus(slope * scores + intercept)).sum(0)
        # The penalty keeps the slope finite where the classes do not overlap.
        penalty = slope.square() / (2 * min(sums.rows, len(scores)))
        return (expected - slope * covariance - intercept * share + penalty).sum()

    return standard.times(*_minimum(log_loss, torch.stack([torch.ones_like(share), share.logit()]))), weights


def class_logits(model: Linear, sums: TableSums, excess: Tensor, x: Tensor) -> Linear:
    """Multinomial regression in the same way, with one factor on the scores and one on the classes' log shares.

    A free bias for each class would learn the target's shift, and undo it.
    """
    shares = F.normalize(sums.y.clamp(min=0.5 / sums.rows), p=1, dim=0)
    spread = ((model.weights * (sums.xx @ model.weights)).sum() / sums.rows).clamp(min=1e-12).sqrt()
    standard = model.times(1 / spread, -model(sums.x) / spread)
    fitted = (model.weights * sums.xy).sum() / sums.rows
    covariance = (fitted - _DOUBT * excess.sum()).clamp(min=fitted / 4) / spread

    # The mean scores of each class at the sources join the target's, which may lack a class.
    typical = sums.xy.T @ standard.weights / (sums.rows * shares[:, None])
    scores = torch.cat([standard(x).double(), typical, 2 * typical])
    powers = torch.cat([scores, scores.square().sum(1, keepdim=True) - 1], 1)
    tilt = _minimum(lambda t: (powers @ t).logsumexp(0) + _TILT * t.square().sum(), torch.zeros(powers.shape[1]))
    weights, prior = (powers @ tilt).softmax(0), shares.log()

    def log_loss(line: Tensor) -> Tensor:
        slope, lean = line
        expected = weights @ (slope * scores + lean * prior).logsumexp(1)
        penalty = slope.square() / (2 * min(sums.rows, len(scores))) + _TILT * (lean - 1).square()
        return expected - slope * covariance - lean * shares @ prior + penalty

    slope, lean = _minimum(log_loss, torch.ones(2))
    return standard.times(slope, lean * prior)
