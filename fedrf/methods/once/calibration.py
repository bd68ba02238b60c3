"""Least-squares scores as logits, from the sources' sums and with no labelled row.

Both functions take ``excess``, by which each label's mean squared error rises on sources that were left out. Without
it, a model would be as sure of the target's rows as of those that it was fitted to.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fedrf.methods.once.fitting import Linear
from fedrf.methods.once.table_sums import TableSums

_DRAWN_ROWS = 4096
_STIFFNESS = 10.0  # The target's few rows may move a weight by about a fifth of a logit.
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


def class_logits(model: Linear, sums: TableSums, excess: Tensor) -> Linear:
    """One factor, and a bias for each class, fitted to normal distributions with the moments of the scores."""
    shares = F.normalize(sums.y.clamp(min=0.5 / sums.rows), p=1, dim=0)
    offsets = sums.xy.T @ model.weights / (sums.rows * shares[:, None])
    within = model.weights.T @ sums.xx @ model.weights / sums.rows - offsets.T @ (shares[:, None] * offsets)
    values, vectors = torch.linalg.eigh(within)
    deviations = (values.clamp(min=0) + excess.sum() / len(values)).sqrt()

    labels = torch.arange(len(shares)).repeat(max(1, _DRAWN_ROWS // len(shares)))
    noise = torch.randn(len(labels), len(shares), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    scores = model(sums.x) + offsets[labels] + noise @ (vectors * deviations).T

    def log_loss(line: Tensor) -> Tensor:
        return F.cross_entropy(line[0] * scores + line[1:], labels, shares, label_smoothing=1 / (sums.rows + 1))

    line = _minimum(log_loss, F.pad(torch.zeros_like(shares), (1, 0), value=4.0))
    return model.times(line[0], line[1:])
