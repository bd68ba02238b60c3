"""Sums of random features in which each row's term comes from that row alone, as a privacy bound needs.

A centre taken from the rows would save float32's digits, but one wild row could move it, and so all the terms.
Instead, a row that is far from the origin goes through float64.
"""

import torch
from torch import Tensor

from .._features.random_features import RandomFeatures
from .._runtime.modes import widest_dtype
from .._sketch.function import centered_sketch

_NEAR = 32  # Within so many bandwidths of the origin, float32 has a row's phases to about 1e-5.


def sum_of_features(features: RandomFeatures, x: Tensor, weights: Tensor | None) -> Tensor:
    """Σ wᵢ φ(xᵢ), ``(2N,)``, in float64 on the CPU. ``weights`` is ``(n, 1)``, or None for ones."""
    omega, scale = features._draw.omega, features._scale(widest_dtype(x.device))

    def sum_of(rows: Tensor, own: Tensor | None) -> Tensor:
        sketch = centered_sketch(rows, omega.to(rows.device), own, scale.to(rows.device), None)[0].cpu().double()
        return sketch * len(rows) if own is None else sketch

    if x.dtype != torch.float32:  # Half precision has no digits that one could save.
        return sum_of(x, weights)
    is_far = x.norm(dim=1) * scale.median().float() > _NEAR
    if not is_far.any():
        return sum_of(x, weights)
    wide = x.device if widest_dtype(x.device) == torch.float64 else torch.device("cpu")
    total = sum_of(x[is_far].to(wide).double(), None if weights is None else weights[is_far].to(wide))
    if not is_far.all():
        total += sum_of(x[~is_far], None if weights is None else weights[~is_far])
    return total
