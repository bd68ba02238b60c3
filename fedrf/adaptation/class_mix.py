"""The target's class shares: estimating them, and deciding whether they really differ from the sources'."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrf.evaluation.priors import SMALLEST_SHARE

RIDGE = 100.0  # The penalty is this many times the part of the target's sketch that no mix explains.
RARE = 0.4  # A class is rare if it has at most this fraction of an equal share.


class Estimate(NamedTuple):
    """Class shares, or None if the data cannot tell them from the sources', and their interval ``(2, classes)``."""

    mix: Tensor | None
    interval: Tensor


def estimate_mix(per_class: Tensor, counts: Tensor, rows: Tensor, predicted: Tensor) -> Estimate:
    """The target's class shares.

    The shares π are those for which Σ π_c · per_class[c] is nearest to the target's sketch. What the fit leaves
    unexplained is domain shift, and as much again may lie along the mixes, where it looks like other shares. The
    interval allows for that and for two standard errors, and reaches the ``predicted`` shares. The more is
    unexplained, the more the estimate leans on those. Where the sources' own mix fits within the same allowance,
    there is no estimate.

    Args:
        per_class: The sources' sketches, ``(classes, 2N)``, of ``counts`` rows. A class of 0 rows stays as predicted.
        rows: The random features of the target's rows, ``(n, 2N)``.
    """
    free, shares = (counts > 0).numpy(), predicted.double().numpy().copy()
    interval = torch.tensor([[0.0], [1.0]]).repeat(1, len(shares))
    if free.sum() < 2 or not (total := shares[free].sum()):
        return Estimate(None, interval)
    sketches, own, sizes = per_class.double().numpy(), rows.double().numpy(), counts.double().numpy()[free]
    columns, wanted = sketches[free].T, own.mean(0) - shares[~free] @ sketches[~free]
    fit = fit_shares(columns, wanted, total)
    shift = np.linalg.norm(columns @ fit - wanted)

    centred = columns - columns.mean(1, keepdims=True)
    inverse = np.linalg.pinv(centred, 1e-6)
    # Each row's own shares, whose mean is the fit. The sources' sketches add their sampling error to the target's.
    errors = (own - own.mean(0)) @ inverse.T * 2 * np.sqrt((1 / len(own) + (fit**2 / sizes).sum()) / len(own))
    reach = shift * np.linalg.norm(inverse, axis=1) + np.linalg.norm(errors, axis=0) if inverse.any() else 1.0

    ends = np.minimum(fit - reach, shares[free]), np.maximum(fit + reach, shares[free])
    interval[:, free] = torch.from_numpy(np.stack(ends).clip(0, 1)).float()

    gap = centred @ (total * sizes / sizes.sum() - fit)
    if gap @ gap <= shift**2 + np.square(errors @ centred.T).sum():
        return Estimate(None, interval)
    ridge = np.sqrt(RIDGE) * shift
    stacked = np.vstack([columns, ridge * np.eye(len(fit))])
    shares[free] = fit_shares(stacked, np.append(wanted, ridge * shares[free]), total)
    return Estimate(torch.from_numpy(shares).float(), interval)


def unexplained(per_class: Tensor, target: Tensor) -> float:
    """The squared distance from the target's sketch to the nearest mix of these sketches."""
    columns, wanted = per_class.T.double().numpy(), target.double().numpy()
    return float(np.square(columns @ fit_shares(columns, wanted, 1.0) - wanted).sum())


def sampling_error(counts: Tensor, rows: int) -> float:
    """The most that sampling adds to that distance on average, as random features have length 1."""
    return 1 / rows + 1 / int(counts.sum())


def fit_shares(columns: np.ndarray, wanted: np.ndarray, total: float) -> np.ndarray:
    """Least squares over non-negative shares that add up to ``total``, which one heavy equation enforces."""
    from scipy.optimize import nnls  # Only the target needs it, once.

    heavy = 1e3
    system = np.vstack([columns, np.full(columns.shape[1], heavy)])
    shares = nnls(system, np.append(wanted, heavy * total), maxiter=30 * columns.shape[1])[0]
    return shares * total / shares.sum()


def has_rare_class(mix: Tensor) -> bool:
    return bool(mix.min() * len(mix) <= RARE * mix.sum())


def logit_offsets(labels: Tensor, sources_mix: Tensor) -> Tensor:
    """What to add to the logits in training, so that the model need not learn the pseudo-labels' shares.

    Neighbours favour large classes. That is good for accuracy, so nothing is added unless the sources
    have a rare class: finding it is then the task.
    """
    return (labels.mean(0) + SMALLEST_SHARE / len(sources_mix)).log() * has_rare_class(sources_mix)
