"""The one calibrator. It turns scores into logits, for a target that has no labels to fit them to.

Logits that are linear in some parameters θ have a log loss of the form

    Σᵢ wᵢ log Σ_c exp(logits(θ)ᵢc) − θ · evidence

in which the labels appear only through ``evidence``, the mean of each term at the true class. So whatever knows that
mean can stand in for labels: the sources' sums, or the probabilities of a model that only labels have shaped.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Function = Callable[[Tensor], Tensor]
_MOST_STEPS = 100


@torch.enable_grad()
def _with_gradient(function: Function, point: Tensor) -> tuple[float, Tensor]:
    point = point.detach().requires_grad_()
    value = function(point)
    return float(value.detach()), torch.autograd.grad(value, point)[0]


def minimize_lbfgs(loss: Function, start: Tensor, least: Tensor | None = None) -> Tensor:
    """The minimum of a smooth convex function, in float64. ``least`` bounds each parameter from below."""
    from scipy.optimize import Bounds, minimize  # torch's own optimisers take seconds to import.

    def flat_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = _with_gradient(loss, torch.from_numpy(flat).view(start.shape))
        return value, gradient.flatten().numpy()

    bounds = None if least is None else Bounds(least.flatten().numpy())
    options = {"maxiter": _MOST_STEPS, "ftol": 1e-10, "gtol": 1e-7}
    found = minimize(
        flat_loss, start.double().flatten().numpy(), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return torch.from_numpy(found.x).view(start.shape)


def evidence_of(logits: Function, weights: Tensor, probabilities: Tensor, like: Tensor) -> Tensor:
    """The ``evidence`` of rows with these ``probabilities`` for labels, for parameters shaped ``like`` these."""
    return _with_gradient(lambda theta: (weights * probabilities * logits(theta)).sum(), like.double())[1]


def calibrate(
    logits: Function,
    weights: Tensor,
    evidence: Tensor,
    *,
    start: Tensor,
    penalty: Tensor | float,
    centre: Tensor | float = 0.0,
    least: Tensor | None = None,
    each_alone: bool = False,
) -> Tensor:
    """The parameters θ with the least log loss + Σ penalty · (θ − centre)².

    Args:
        logits: From θ to ``(rows, classes)``.
        weights: Of the rows, ``(rows, 1)``, or ``(rows, classes)`` with ``each_alone``. Each column adds up to 1.
        least: Lower bounds on θ.
        each_alone: Whether each column is a label that a row has or lacks, whatever the others are.
    """

    def loss(theta: Tensor) -> Tensor:
        found = logits(theta)
        log_partition = F.softplus(found) if each_alone else found.logsumexp(1, keepdim=True)
        return (weights * log_partition).sum() - (theta * evidence).sum() + (penalty * (theta - centre).square()).sum()

    return minimize_lbfgs(loss, start, least)
