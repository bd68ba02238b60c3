"""Probabilities for other class shares than those that a model was trained for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SMALLEST_SHARE = 0.02  # This fraction of an equal share is added to every share, so that its logarithm is finite.
_NO_SHARE = 1e-4
_TRUST = 0.9  # What a row says against the prior counts for this much, since the labels came from other sites.
_UNCHANGED = 1.0, 0.0
_NUMBERS = 1 << 18  # Calibration reads at most this many logits.


def _log(mix: list[float]) -> Tensor:
    return torch.tensor(mix).clamp(min=_NO_SHARE / len(mix)).log()


def _powers(logits: Tensor) -> Tensor:
    """Features of unit length make logits level off, and self-training steepens their middle. A cube undoes both."""
    centred = logits - logits.mean(1, keepdim=True)
    return torch.stack([centred, centred**3 / 10], 2)


def bias_for(logits: Tensor, mix: Tensor) -> Tensor:
    """What to add to the logits so that their mean probabilities are ``mix``, by damped Sinkhorn steps."""
    bias, floor = torch.zeros_like(mix), SMALLEST_SHARE / len(mix)
    for _ in range(30):
        bias += ((mix + floor) / ((logits + bias).softmax(1).mean(0) + floor)).log() / 2
    return bias


class Priors(NamedTuple):
    """``_powers(logits) @ scales + bias`` are calibrated for ``source_mix``. All fields are JSON values.

    Attributes:
        own: The prior for which the model's logits stand as they are.
    """

    own: str
    source_mix: list[float]
    target_mix: list[float] | None = None
    scales: Sequence[float] = _UNCHANGED
    bias: list[float] | None = None

    def apply(self, logits: Tensor, prior: str) -> Tensor:
        """The logits for this prior. Without an estimate, ``estimated`` is ``sources``."""
        if prior == self.own:
            return logits
        sources = _log(self.source_mix)
        bias = sources * (self.own == "equal") if self.bias is None else torch.tensor(self.bias)
        if prior == "equal":
            bias = bias - sources
        elif prior == "estimated" and self.target_mix is not None:
            bias = bias - sources + _log(self.target_mix)
        return _powers(logits) @ logits.new_tensor(self.scales) + bias.to(logits)


def calibrate(
    adapted: Tensor, plain: Tensor, source_mix: list[float], prior: list[float], smoothing: float
) -> tuple[list[float], list[float]]:
    """The scales and the biases that make ``adapted`` logits as sure as the sources' labels warrant.

    Training on its own pseudo-labels makes a model surer, with no new evidence. So the ``plain`` logits of the same
    rows, which only labels have shaped, stand in for labels: under the ``prior`` that fits the sources' rows, and
    without the label smoothing towards ``source_mix``.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    step, start = max(1, adapted.numel() // _NUMBERS), _log(source_mix).double().numpy()
    powers = _powers(adapted[::step].double()).numpy()
    wanted = np.exp(log_softmax(plain[::step].double().numpy() + _log(prior).numpy(), 1))
    wanted = np.maximum(wanted - smoothing * np.exp(start), smoothing**2 * wanted)
    wanted = wanted**_TRUST * np.exp((1 - _TRUST) * start)
    wanted /= wanted.sum(1, keepdims=True)

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        # The penalty is that of one row, and keeps the fit finite where a class is never predicted.
        found = log_softmax(powers @ (change[:2] + _UNCHANGED) + start + change[2:], 1)
        error = np.exp(found) - wanted
        gradient = np.append(np.tensordot(error, powers, 2), error.sum(0)) + change
        return (change @ change / 2 - (wanted * found).sum()) / len(powers), gradient / len(powers)

    bounds = [(-0.95, None), (0, None), *[(None, None)] * len(start)]
    change = minimize(loss, np.zeros(2 + len(start)), jac=True, method="L-BFGS-B", bounds=bounds).x
    return (change[:2] + _UNCHANGED).tolist(), (start + change[2:]).tolist()
