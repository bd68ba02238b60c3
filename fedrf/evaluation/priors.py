"""Probabilities for other class shares than those that a model was trained for."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedrf.evaluation.calibration import calibrate, evidence_of

SMALLEST_SHARE = 0.02  # This fraction of an equal share is added to every share, so that its logarithm is finite.
_NO_SHARE = 1e-4
_TRUST = 0.9  # What a row says against the prior counts for this much, since the labels came from other sites.
_UNCHANGED = 1.0, 0.0
_LEAST_SCALES = 0.05, 0.0  # The curve must rise.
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


def scales_and_bias(
    adapted: Tensor, plain: Tensor, source_mix: list[float], prior: list[float], smoothing: float
) -> tuple[list[float], list[float]]:
    """The scales and the biases that make ``adapted`` logits as sure as the sources' labels warrant.

    Training on its own pseudo-labels makes a model surer, with no new evidence. So the ``plain`` logits of the same
    rows, which only labels have shaped, stand in for labels: under the ``prior`` that fits the sources' rows, and
    without the label smoothing towards ``source_mix``.
    """
    step, log_mix = max(1, adapted.numel() // _NUMBERS), _log(source_mix).double()
    powers = _powers(adapted[::step].double())
    wanted = (plain[::step].double() + _log(prior)).softmax(1)
    wanted = torch.maximum(wanted - smoothing * log_mix.exp(), smoothing**2 * wanted)
    wanted = (_TRUST * wanted.log() + (1 - _TRUST) * log_mix).softmax(1)

    def logits(theta: Tensor) -> Tensor:
        return powers @ theta[:2] + theta[2:]

    unchanged = torch.cat([log_mix.new_tensor(_UNCHANGED), log_mix])
    least = torch.cat([log_mix.new_tensor(_LEAST_SCALES), torch.full_like(log_mix, -torch.inf)])
    weights = log_mix.new_full((len(powers), 1), 1 / len(powers))
    evidence = evidence_of(logits, weights, wanted, unchanged)
    # The penalty is that of one row, and keeps the fit finite where a class is never predicted.
    theta = calibrate(
        logits, weights, evidence, start=unchanged, penalty=0.5 / len(powers), centre=unchanged, least=least
    )
    return theta[:2].tolist(), theta[2:].tolist()
