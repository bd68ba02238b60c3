"""The target's class shares: estimating them, and deciding whether they really differ from the sources'."""

import numpy as np
import torch
from torch import Tensor

RIDGE = 100.0  # The penalty is this many times the part of the target's sketch that no mix explains.
SAME_MIX, OTHER_MIX = 0.4, 0.7  # Gaps between two mixes, in units of the classifier's expected error rate.
RARE = 0.4  # A class is rare if it has at most this fraction of an equal share.
SMALLEST_SHARE = 0.02  # This fraction of an equal share is added to every share, so that its logarithm is finite.
ROWS_PER_CLASS = 15  # With fewer, even a target drawn from the sources' mix is far from it.


def estimate_mix(per_class: Tensor, target: Tensor, predicted: Tensor, free: Tensor) -> Tensor:
    """The shares π for which Σ π_c · per_class[c] is nearest to the target's sketch.

    Without domain shift the fit is exact and stands alone. The more of the sketch it leaves unexplained, the less
    it can tell similar classes apart, and the more it leans on the ``predicted`` shares. Classes that are not
    ``free`` keep those.
    """
    mix, total = predicted.clone(), float(predicted[free].sum())
    if total == 0:
        return mix
    columns = per_class[free].T.double().numpy()
    rest = (target - predicted[~free] @ per_class[~free]).double().numpy()
    unexplained = np.square(columns @ _fit_shares(columns, rest, total) - rest).sum()
    ridge = np.sqrt(RIDGE * unexplained)
    stacked = np.vstack([columns, ridge * np.eye(columns.shape[1])])
    mix[free] = torch.from_numpy(_fit_shares(stacked, np.append(rest, ridge * predicted[free].numpy()), total)).float()
    return mix


def _fit_shares(columns: np.ndarray, wanted: np.ndarray, total: float) -> np.ndarray:
    """Least squares over non-negative shares that add up to ``total``, which one heavy equation enforces."""
    from scipy.optimize import nnls  # Only the target needs it, once.

    heavy = 1e3
    system = np.vstack([columns, np.full(columns.shape[1], heavy)])
    shares = nnls(system, np.append(wanted, heavy * total), maxiter=30 * columns.shape[1])[0]
    return shares * total / shares.sum()


def has_rare_class(counts: Tensor) -> bool:
    return bool(counts.min() * len(counts) <= RARE * counts.sum())


def logit_offsets(labels: Tensor, counts: Tensor) -> Tensor:
    """What to add to the logits in training, so that the model need not learn the pseudo-labels' shares.

    Learning them favours large classes: good for accuracy, bad for balanced accuracy. Half of them serves both. But
    where the sources' ``counts`` show a rare class, finding it is the task, and the shares are kept out altogether.
    """
    return (labels.mean(0) + SMALLEST_SHARE / len(counts)).log() * (1.0 if has_rare_class(counts) else 0.5)


def pull_to_sources(mix: Tensor, counts: Tensor, error_rate: float, rows: int) -> float:
    """How far, from 0 to 1, to assume that the target has the sources' mix after all.

    A classifier that errs on a share e of the rows misjudges the mix by up to e. A gap well below that is more
    likely its bias, and worth correcting; a larger one is real. A rare class is never pulled: a classifier that
    treats all classes alike rightly predicts it more often than it occurs.
    """
    classes = len(mix)
    if has_rare_class(counts):
        return 0.0
    gap = (mix - counts / counts.sum()).abs().sum() / 2
    sameness = ((OTHER_MIX - gap / max(error_rate, 1e-6)) / (OTHER_MIX - SAME_MIX)).clamp(0, 1)
    return float(sameness) * min(1.0, rows / (ROWS_PER_CLASS * classes))


def balanced(labels: Tensor, mix: Tensor) -> Tensor:
    """Soft labels with one factor for each class, found by damped Sinkhorn steps, so that their mean is ``mix``."""
    logits, floor = labels.clamp(min=1e-8).log(), SMALLEST_SHARE / len(mix)
    for _ in range(30):
        logits += ((mix + floor) / (logits.softmax(1).mean(0) + floor)).log() / 2
    return logits.softmax(1)
