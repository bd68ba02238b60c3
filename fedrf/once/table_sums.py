"""A table's sums: all that least squares needs to know of the rows."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fedrf.once.features import TableFeatures
from fedrf.once.packing import NOISE_DEVIATIONS, TOLERANCE, pack_rows, pick, require, tensor_in

_STRIPS = 4


@dataclass(frozen=True)
class TableSums:
    """Moments of features x and labels y, about their means, in float64. A class is a label that is 0 or 1.

    Attributes:
        xx: The Gram matrix Σ (x − x̄)(x − x̄)ᵀ, ``(width, width)``.
        xy: Σ (x − x̄)(y − ȳ)ᵀ, ``(width, labels)``. With the means, it gives each class's sum, and so its sketch.
        yy: Σ (y − ȳ)², ``(labels,)``.
        noise: The variance of the privacy noise in each sum.
    """

    rows: float
    x: Tensor
    y: Tensor
    xx: Tensor
    xy: Tensor
    yy: Tensor
    noise: float = 0.0

    @classmethod
    def of(cls, x: Tensor, y: Tensor) -> "TableSums":
        mean, label_mean = x.mean(0), y.double().mean(0)
        x, y = x - mean, y - label_mean
        xx = x.new_empty(len(mean), len(mean))
        # The matrix is symmetric, so strips that start at its diagonal spare a third of the work.
        for start, stop in pairwise(len(mean) * strip // _STRIPS for strip in range(_STRIPS + 1)):
            xx[start:stop, start:] = x[:, start:stop].T @ x[:, start:]
            xx[stop:, start:stop] = xx[start:stop, stop:].T
        xy = (y.to(x.dtype).T @ x).T
        return cls(len(x), mean.double(), label_mean, xx.double(), xy.double(), y.square().sum(0))

    @property
    def counts(self) -> Tensor:
        return self.rows * self.y

    def merge(self, other: "TableSums") -> "TableSums":
        rows = self.rows + other.rows
        dx, dy, share = other.x - self.x, other.y - self.y, other.rows / rows
        weight = self.rows * share
        xx = (self.xx + other.xx).addr_(dx, dx, alpha=weight)
        xy = (self.xy + other.xy).addr_(dx, dy, alpha=weight)
        yy = self.yy + other.yy + weight * dy.square()
        return TableSums(rows, self.x + share * dx, self.y + share * dy, xx, xy, yy, self.noise + other.noise)

    def resembles(self, other: "TableSums") -> bool:
        """Whether the two could be of the same rows, in another order."""
        if not (torch.allclose(self.y, other.y, rtol=1e-9) and torch.allclose(self.x, other.x, atol=1e-5)):
            return False
        return torch.allclose(self.xy, other.xy, rtol=1e-3, atol=1e-5 * float(self.xy.abs().max()))

    def relabelled(self, places: Tensor) -> "TableSums":
        """With the labels at these places; -1 stands for a class that no row has."""
        return replace(self, y=pick(self.y, places), xy=pick(self.xy, places, 1), yy=pick(self.yy, places))

    def leading(self, width: int) -> "TableSums":
        """The sums of the first features alone."""
        return replace(self, x=self.x[:width], xx=self.xx[:width, :width], xy=self.xy[:width])

    def weighted(self, factor: float) -> "TableSums":
        """As if each row occurred this many times."""
        sums = {name: factor * getattr(self, name) for name in ("rows", "xx", "xy", "yy")}
        return replace(self, **sums, noise=factor**2 * self.noise)

    def squared_error(self, weights: Tensor, bias: Tensor) -> Tensor:
        """Σ (x·weights + bias − y)² for each label."""
        offset = self.x @ weights + bias - self.y
        return (weights * (self.xx @ weights - 2 * self.xy)).sum(0) + self.yy + self.rows * offset.square()

    def state(self) -> dict[str, Any]:
        state = {"x": self.x, "y": self.y, "xy": (self.xy / self.rows).float(), "yy": self.yy}
        upper = torch.ones_like(self.xx, dtype=torch.bool).triu()
        if self.noise:
            return state | {"xx": self.xx[upper].float()}
        # Rounded to 16 bits, the Cholesky factor still gives a Gram matrix, and keeps its weak directions.
        values, vectors = torch.linalg.eigh(self.xx / self.rows)
        factor = torch.linalg.qr((vectors * values.clamp(min=0).sqrt()).T, mode="r").R
        whole, units = pack_rows(factor, torch.int16)
        return state | {"factor": whole[upper], "factor_units": units}

    @classmethod
    def from_state(
        cls, state: dict[str, Any], features: TableFeatures, rows: int, labels: int, noise: float
    ) -> "TableSums":
        """Raises ValueError unless some rows could have these sums."""
        width = features.additive if noise else features.width
        upper = torch.ones(width, width, dtype=torch.bool).triu()
        xx = torch.zeros(width, width, dtype=torch.float64)
        xx[upper] = tensor_in(state, "xx" if noise else "factor", width * (width + 1) // 2)
        if noise:
            xx = xx + xx.triu(1).T
        else:
            factor = xx * tensor_in(state, "factor_units", width)[:, None]
            xx = rows * factor.T @ factor
        x, y, yy = tensor_in(state, "x", width), tensor_in(state, "y", labels), tensor_in(state, "yy", labels)
        self = cls(rows, x, y, xx, rows * tensor_in(state, "xy", width, labels), yy, noise)

        low, high = (bound[:width] for bound in features.bounds())
        slack = 1e-3 + self.slack(features)
        require((x >= low - slack) & (x <= high + slack), "a mean lies outside its feature's range")
        variance, most = xx.diagonal() / rows, (high - x) * (x - low)
        require(variance <= (1 + TOLERANCE) * most + 8 * slack * (1 + slack), "a variance is too large for its mean")
        if not noise:
            require(yy >= 0, "a sum of squares is negative")
            most = (variance[:, None] + 1e-6) * (yy / rows + 1e-12)
            require((self.xy / rows).square_() <= most.mul_(1 + TOLERANCE), "a correlation is above 1")
        return self

    def slack(self, features: TableFeatures) -> float:
        """How far privacy noise can move a mean. A segment adds up the noise of its column's B-splines."""
        return NOISE_DEVIATIONS * (self.noise * features.additive) ** 0.5 / self.rows
