"""Probabilities for other class shares than those that a model was trained for."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_SMALLEST_SHARE = 1e-4
_NUMBERS = 1 << 18  # Calibration reads at most this many logits.


def _log(mix: list[float]) -> Tensor:
    return torch.tensor(mix).clamp(min=_SMALLEST_SHARE / len(mix)).log()


class Priors(NamedTuple):
    """``scale`` × logits + ``bias`` are calibrated for ``source_mix``. All fields are JSON values.

    Attributes:
        own: The prior for which the model's logits stand as they are.
    """

    own: str
    source_mix: list[float]
    target_mix: list[float] | None = None
    scale: float = 1.0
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
        return self.scale * logits + bias.to(logits)


def calibrate(adapted: Tensor, plain: Tensor, source_mix: list[float], smoothing: float) -> tuple[float, list[float]]:
    """The scale and the biases that make ``adapted`` logits as sure as the sources' labels warrant.

    Training on its own pseudo-labels makes a model surer, with no new evidence. So the ``plain`` logits of the same
    rows, which only labels have shaped, stand in for labels, at the sources' shares and without the label smoothing.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    step, start = max(1, adapted.numel() // _NUMBERS), _log(source_mix).double().numpy()
    logits = adapted[::step].double().numpy()
    wanted = np.exp(log_softmax(plain[::step].double().numpy() + start, 1))
    wanted = np.maximum(wanted - smoothing * np.exp(start), smoothing**2 * wanted)
    wanted /= wanted.sum(1, keepdims=True)

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        # The penalty is that of one row, and keeps the fit finite where a class is never predicted.
        found = log_softmax((1 + change[0]) * logits + start + change[1:], 1)
        error = np.exp(found) - wanted
        gradient = np.append((error * logits).sum(), error.sum(0)) + change
        return (change @ change / 2 - (wanted * found).sum()) / len(logits), gradient / len(logits)

    bounds = [(-0.95, None), *[(None, None)] * len(start)]
    change = minimize(loss, np.zeros(1 + len(start)), jac=True, method="L-BFGS-B", bounds=bounds).x
    return 1 + float(change[0]), (start + change[1:]).tolist()
