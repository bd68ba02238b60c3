"""Putting raw columns on one scale, from moments that the sources send."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedrf.data.moments import WIDE, Fences, Moments

LARGEST_SCORE = 8.0  # Values are clipped at this many standard deviations, so that none drowns the rest of its row.
MOMENTS = 5  # Per column: mean and variance, the same of the square root, and the share of negative values.


def _root(x: Tensor) -> Tensor:
    # Counts are mostly 0, and on 0 the CPU's vector square root takes a path that is far slower.
    return x.clamp(min=1e-30).sqrt_()


def is_measured(x: Tensor) -> Tensor:
    """For each column, whether it holds other values than the 0 and 1 of a flag or a category."""
    return ((x != 0) & (x != 1)).any(0)


def moments_of(x: Tensor) -> Tensor:
    """What a source sends about its columns, less their wild cells: ``(MOMENTS, columns)``, on the CPU."""
    values = x.detach().cpu().double().numpy()
    values = np.where(Fences.of(values).wild(values), np.nan, values)
    plain, roots = Moments.of(values), Moments.of(_root(torch.from_numpy(values)).numpy())
    return torch.from_numpy(np.stack([*plain[1:], *roots[1:], (values < 0).mean(0)]))


class Scaler(nn.Module):
    """Standardises each column. Wide rows also get unit length, after a square root if they are never negative.

    Such rows are counts or activations, whose few large entries would otherwise decide every distance.
    """

    mean: Tensor
    gain: Tensor
    root: Tensor
    wide_columns = WIDE

    def __init__(self, columns: int, wide_columns: int = WIDE) -> None:
        super().__init__()
        self.wide_columns = wide_columns
        self.register_buffer("mean", torch.zeros(columns, dtype=torch.float64))
        self.register_buffer("gain", torch.ones(columns, dtype=torch.float64))
        self.register_buffer("root", torch.tensor(False))

    @property
    def is_wide(self) -> bool:
        return len(self.mean) >= self.wide_columns

    def fit(self, moments: Sequence[Tensor], rows: Sequence[int]) -> None:
        """Pool the sources' moments. A column that is constant there taught the model nothing, and is ignored."""
        stacked = torch.stack(list(moments)).cpu().numpy()
        root = self.is_wide and not stacked[:, 4].any()
        sent = zip(rows, stacked[:, 2:4] if root else stacked[:, :2], strict=True)
        each = (Moments(np.full(len(means), count), means, variances.clip(0)) for count, (means, variances) in sent)
        _, mean, variance = reduce(Moments.merge, each).tensor()
        deviation = variance.sqrt()
        self.root.fill_(root)
        self.mean.copy_(mean)
        self.gain.copy_(torch.where(deviation > 1e-12 * mean.abs(), 1 / deviation, 0))

    def recentre(self, x: Tensor) -> None:
        """Make the mean of these rows the origin."""
        self.mean += torch.where(self.gain > 0, self.shift_of(x) / self.gain, 0)

    def shift_of(self, x: Tensor) -> Tensor:
        """The rows' mean in standard deviations. A column of 0 and 1 has no offset, only another share, and gets 0."""
        shift = self._scores(x).clamp_(-LARGEST_SCORE, LARGEST_SCORE).mean(0)
        return shift * is_measured(x)

    def _scores(self, x: Tensor) -> Tensor:
        x = x if x.dtype == torch.float64 else x.float()
        # Reading the flag would stall every step on a GPU, and an exported graph cannot branch on it.
        if x.device.type != "cpu" or torch.compiler.is_exporting():
            x = torch.where(self.root, _root(x), x)
        elif self.root:
            x = _root(x)
        return (x - self.mean.to(x.dtype)).mul_(self.gain.to(x.dtype)).float()

    def forward(self, x: Tensor, noise: float = 0.0) -> Tensor:
        """Scaled rows. In training, ``noise`` adds that many standard deviations of Gaussian noise."""
        x = self._scores(x).clamp_(-LARGEST_SCORE, LARGEST_SCORE)
        if self.is_wide:
            x, noise = F.normalize(x, dim=1), noise / math.sqrt(len(self.mean))
        return x.add(torch.randn_like(x), alpha=noise) if noise else x

    def noise_for(self, rows: int) -> float:
        """The noise that keeps a model from memorising this many rows. It fades as rows outnumber columns."""
        columns = len(self.mean)
        variance = min(9 * columns / rows, 3.0 if self.is_wide else 1.0)
        return math.sqrt(variance) if variance > 0.01 else 0.0
