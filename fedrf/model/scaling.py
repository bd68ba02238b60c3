"""Putting raw columns on one scale, from moments that the sources send."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedrf.data.moments import WIDE, Moments
from fedrf.data.standard import LARGEST_SCORE, are_counts, column_statistics, gains, standardised

MOMENTS = 5  # Per column: mean and variance, the same of the square root, and the share of negative values.
CHANNEL_NOISE = 0.2


def is_measured(x: Tensor) -> Tensor:
    """For each column, whether it holds other values than the 0 and 1 of a flag or a category."""
    return ((x != 0) & (x != 1)).any(0)


def moments_of(x: Tensor) -> Tensor:
    """What a source sends about its columns, less their wild cells: ``(MOMENTS, columns)``, on the CPU."""
    plain, roots, negative_shares = column_statistics(x.detach().cpu().double().numpy())
    return torch.from_numpy(np.stack([plain.mean, plain.variance, roots.mean, roots.variance, negative_shares]))


class Scaler(nn.Module):
    """Standardises each column, as ``data/standard.py`` says. Wide rows also get unit length."""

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
        root = self.is_wide and are_counts(stacked[:, 4].max(axis=0))
        sent = zip(rows, stacked[:, 2:4] if root else stacked[:, :2], strict=True)
        each = (Moments(np.full(len(means), count), means, variances.clip(0)) for count, (means, variances) in sent)
        pooled = reduce(Moments.merge, each)
        self.root.fill_(root)
        self.mean.copy_(torch.from_numpy(pooled.mean))
        self.gain.copy_(torch.from_numpy(gains(pooled, constant=0)))

    def recentre(self, x: Tensor) -> None:
        """Make the mean of these rows the origin."""
        self.mean += torch.where(self.gain > 0, self.shift_of(x) / self.gain, 0)

    def shift_of(self, x: Tensor) -> Tensor:
        """The rows' mean in standard deviations. A column of 0 and 1 has no offset, only another share, and gets 0."""
        shift = self._scores(x).clamp_(-LARGEST_SCORE, LARGEST_SCORE).mean(0)
        return shift * is_measured(x)

    def _scores(self, x: Tensor) -> Tensor:
        return standardised(x, self.mean, self.gain, self.root).float()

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


class _Standard(nn.Module):
    """A layer that knows the sources' mean and deviation of something."""

    mean: Tensor
    deviation: Tensor

    def _unscaled(self, size: int) -> None:
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("deviation", torch.ones(size, dtype=torch.float64))

    def fit(self, mean: Tensor, variance: Tensor) -> None:
        self.mean.copy_(mean)
        self.deviation.copy_(variance.sqrt().where(variance.sqrt() > 1e-12 * mean.abs(), 1))


class ChannelScaler(_Standard):
    """Standardises each channel of series ``(n, channels, steps)``."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self._unscaled(channels)

    def forward(self, x: Tensor, noise: float = 0.0) -> Tensor:
        """In training, each channel of each window is stretched and shifted at random, by about ``noise``."""
        x = standardised(x, self.mean[:, None], 1 / self.deviation[:, None]).float()
        x = x.clamp_(-LARGEST_SCORE, LARGEST_SCORE)
        if not noise:
            return x
        gain, offset = noise * torch.randn(2, *x.shape[:2], 1, device=x.device)
        return offset.addcmul(x, 1 + gain)

    def noise_for(self, rows: int) -> float:
        """It does not fade with the number of rows, since sensors differ in just these ways."""
        return CHANNEL_NOISE


class Regressor(_Standard):
    """A linear layer that learns standardised labels, and answers in their own unit, in float64."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs)
        self._unscaled(outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.mean.addcmul(self.linear(features).double(), self.deviation)
