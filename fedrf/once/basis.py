"""The features of a private summary: a few numbers for each column, of length at most 1 together.

The noise is the same in every sum, so a basis decides what it drowns. A column with the knots v = 0 … K gives

    z_k(v) ∝ cos(π k (v + ½) / (K + 1)) / √k,    k = 1 … K,

of length 1 at each knot, and a straight line between them. The smooth trends thus stand well above the noise, and
the fine detail shows only where rows are many. A gap or a category has a number of its own.
"""

import math

import torch
from torch import Tensor

from fedrf.once.features import Features, TableFeatures

_SMOOTH_ORDERS = 4


class PrivateBasis:
    """From an invitation's features to z, which is affine in them. Wide rows are their own z.

    Attributes:
        width: How many numbers z has.
        columns: The greatest squared length of z.
        prior: ``(width,)``: how much each weight of a model is expected to vary, up to a common factor.
        groups: ``(width,)``: the weights that are expected to matter together have one number. A column's smooth
            trends are one group, and its fine detail another.
    """

    def __init__(self, features: Features) -> None:
        self.is_table = isinstance(features, TableFeatures)
        self._full_width = features.width
        if not isinstance(features, TableFeatures):
            self.width, self.columns = features.width, 1
            return
        self.width = features.additive
        self.columns = max(1, len(features.columns) + len(features.categories))
        self.matrix = torch.eye(self.width, dtype=torch.float64)
        self.offset = torch.zeros(self.width, dtype=torch.float64)
        self.prior = torch.ones(self.width, dtype=torch.float64)
        self.groups = torch.cat([2 * features.owner, 2 * features.flagged, 2 * features.category_column])
        flags = {column: len(features.owner) + place for place, column in enumerate(features.flagged.tolist())}
        at_centre = (-features.start * features.slope).clamp(0, 1).double()
        for column in features.owner.unique().tolist():
            segments = (features.owner == column).nonzero()[:, 0]
            at_knots = _cosines(len(segments))
            steps = at_knots.diff(dim=0)
            self.matrix[segments[:, None], segments] = steps
            self.offset[segments] = at_knots[0]
            # As in the exact model, each segment's weight varies alike, but a column of many gets less for each.
            self.prior[segments] = torch.linalg.inv(steps).square().sum(1) / len(segments) ** 0.5
            self.groups[segments[_SMOOTH_ORDERS:]] += 1
            if column in flags:  # A gap is encoded as the column's centre, which its flag takes away again.
                self.matrix[flags[column], segments] = -(at_knots[0] + at_centre[segments] @ steps)

    def __call__(self, features: Tensor) -> Tensor:
        """z in float64. Clipping enforces its bound, whatever the rows and the invitation say."""
        z = features[:, : self.width].double().nan_to_num(0, 0, 0)
        if self.is_table:
            z = z @ self.matrix + self.offset
        return z.renorm(2, 0, self.columns**0.5) if z.numel() else z

    def on_features(self, weights: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """A linear model of z as one of all the invitation's features."""
        if not self.is_table:
            return weights, bias
        unused = weights.new_zeros(self._full_width - self.width, weights.shape[1])
        return torch.cat([self.matrix @ weights, unused]), bias + self.offset @ weights


def _cosines(segments: int) -> Tensor:
    """z at each knot, ``(segments + 1, segments)``."""
    orders = torch.arange(1, segments + 1, dtype=torch.float64)
    places = (torch.arange(segments + 1, dtype=torch.float64) + 0.5) / (segments + 1)
    cosines = torch.cos(math.pi * places[:, None] * orders) / orders.sqrt()
    return cosines / cosines.norm(dim=1, keepdim=True)
