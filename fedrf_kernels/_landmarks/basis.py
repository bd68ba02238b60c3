"""Landmarks, and the estimate of the kernel that they give.

Rows are centred. With q the squared distance, f(q) = k − 1 and w = −f′, Nyström's method gives features with

    w(qᵢⱼ) ≈ ψᵢ·ψⱼ        f(qᵢⱼ) − hᵢ − hⱼ ≈ χᵢ·χⱼ        where hᵢ = f(‖zᵢ‖²)

The gradient needs only w, and still multiplies whole rows, so it is not confined to the landmarks' span. For the value,
the first-order term outside that span is added, with c a row's coordinates within it:

    f(qᵢⱼ) ≈ hᵢ + hⱼ + χᵢ·χⱼ + 2 ψᵢ·ψⱼ (zᵢ·zⱼ − cᵢ·cⱼ)

Every tensor may have leading dimensions, for several sets of landmarks at once.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._features.kernels import KERNELS, mean_profile
from .._runtime.modes import widest_dtype

SAMPLE_PER_LANDMARK = 4
# Both are shares of a typical squared norm. Rows beyond the first get no features, since float32 would lose all else
# beside their products. The second is added to q in w, where the kernel's cusp would make it infinite.
_FAR, _SOFTNESS = 1000, 1 / 16
_RIDGE = 1e-4


def landmark_count(kernel: str, bands: int) -> int:
    """Also the rows of a block. A cusp, or a narrow band among several, leaves much more for the blocks to correct."""
    return 128 if bands > 1 or KERNELS[kernel].cusp else 64


class Features(NamedTuple):
    rows: Tensor
    """z, ``(rows, dim)``"""
    norms: Tensor
    """‖z‖², ``(rows, 1)``"""
    to_center: Tensor
    """h, ``(rows, 1)``"""
    slope: Tensor
    """ψ, ``(rows, landmarks)``"""
    kernel: Tensor
    """χ, likewise"""
    span: Tensor
    """c, likewise"""


class LandmarkSums(NamedTuple):
    """Sums over rows with weights a. They give the estimate for any other row's pairs with all of those."""

    rows: Tensor
    """Σ a ψ zᵀ, ``(landmarks, dim)``"""
    span: Tensor
    """Σ a ψ [c, 1, ‖z‖²]ᵀ, ``(landmarks, landmarks + 2)``"""
    kernel: Tensor
    """Σ a [χ, 1, h], ``(1, landmarks + 2)``"""

    @classmethod
    def of(cls, features: Features, weights: Tensor) -> Self:
        """``weights`` are ``(1, rows)``."""
        ones = torch.ones_like(features.norms)
        weighted = features.slope.mT * weights
        span = torch.cat([features.span, ones, features.norms.clamp_max(1e30)], -1)
        kernel = torch.cat([features.kernel, ones, features.to_center], -1)
        return cls(weighted @ features.rows, weighted @ span, weights @ kernel)

    def plus(self, other: "LandmarkSums", factor: float = 1.0) -> "LandmarkSums":
        return LandmarkSums(*(ours.add(theirs, alpha=factor) for ours, theirs in zip(self, other, strict=True)))


class Sums(NamedTuple):
    """For each row i, the estimate of sums over the rows j of some moments."""

    potential: Tensor
    """Σ aⱼ f(qᵢⱼ), ``(rows, 1)``"""
    gradient: Tensor
    """Its gradient by zᵢ, ``(rows, dim)``"""
    stretch: Tensor
    """Σ aⱼ f′(qᵢⱼ) qᵢⱼ, its derivative by log γ, ``(rows, 1)``"""


def estimate_sums(features: Features, moments: LandmarkSums) -> Sums:
    pulls = features.slope @ moments.rows
    span, mass, norms = (features.slope @ moments.span).split([features.span.shape[-1], 1, 1], -1)
    along = (pulls * features.rows).sum(-1, keepdim=True)
    outside = along - (span * features.span).sum(-1, keepdim=True)
    own = torch.cat([features.kernel, features.to_center, torch.ones_like(features.norms)], -1)
    stretch = 2 * along - norms - mass * features.norms.clamp_max(1e30)
    return Sums(own @ moments.kernel.mT + 2 * outside, 2 * (pulls - mass * features.rows), stretch)


def estimate_pairs(features: Features, products: Tensor) -> tuple[Tensor, Tensor]:
    """The estimates of f and f′ for the pairs of these rows, whose products are given."""
    weights = features.slope @ features.slope.mT
    outside = torch.where(weights == 0, 0, products - features.span @ features.span.mT)
    similarity = features.to_center + features.to_center.mT + features.kernel @ features.kernel.mT
    return similarity + 2 * weights * outside, -weights


class Basis(NamedTuple):
    landmarks: Tensor
    """``(landmarks, dim)``. The first is the centre."""
    typical: Tensor
    """A typical squared norm, ``(1, 1)``."""
    whitening: Tensor
    """``(3, landmarks, landmarks)``, for ψ, χ and c."""

    @classmethod
    def fit(cls, sample: Tensor, kernel: str, gammas: Tensor) -> Self:
        """From centred rows, SAMPLE_PER_LANDMARK for each landmark."""
        norms = sample.square().sum(-1, keepdim=True)
        # Seven eighths of the rows lie within it: few enough for outliers, and enough to see a side beside a tight one.
        ordered = norms.where(norms > 0, torch.inf).sort(-2).values
        typical = ordered.gather(-2, ((norms > 0).sum(-2, keepdim=True) - 1).clamp_min(0) * 7 // 8)
        typical = typical.nan_to_num(0.0, 0.0).clamp_max(1e30 / _FAR)
        later = torch.arange(sample.shape[-2], device=sample.device)[:, None] > 0
        landmarks = _move_to_means(sample.where(later & (norms <= _FAR * typical), 0))

        basis = cls(landmarks, typical, typical)
        matrices = basis._raw_features(landmarks, kernel, gammas)[2].to(widest_dtype(sample.device))
        identity = torch.eye(landmarks.shape[-2], dtype=matrices.dtype, device=sample.device)
        ridge = _RIDGE * matrices.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
        lower, failed = torch.linalg.cholesky_ex(matrices + ridge * identity)
        inverse = torch.linalg.solve_triangular(lower, identity.expand_as(lower), upper=False)
        # Without features the blocks still give an unbiased estimate.
        return basis._replace(whitening=inverse.mT.where((failed == 0)[..., None, None], 0).to(sample.dtype))

    def is_far(self, norms: Tensor) -> Tensor:
        return ~(norms <= _FAR * self.typical)

    def describe(self, rows: Tensor, kernel: str, gammas: Tensor) -> Features:
        norms, to_center, raw = self._raw_features(rows, kernel, gammas)
        return Features(rows, norms, to_center, *(raw @ self.whitening).unbind(-3))

    def _raw_features(self, rows: Tensor, kernel: str, gammas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """‖z‖², h, and the three kinds of features before they are whitened."""
        norms = rows.square().sum(-1, keepdim=True)
        own_norms = self.landmarks.square().sum(-1).unsqueeze(-2)
        products = rows @ self.landmarks.mT
        squares = (norms + own_norms - 2 * products).clamp_min(0)
        # The first landmark is the centre, so its column has each row's h. One more row gets the landmarks' own.
        similarity, slope = mean_profile(kernel, torch.cat([squares, own_norms], -2), gammas)
        if KERNELS[kernel].cusp:
            slope = mean_profile(kernel, squares + _SOFTNESS * self.typical, gammas)[1]
        to_center = similarity[..., :-1, :1]
        centred = similarity[..., :-1, :] - to_center - similarity[..., -1:, :]
        raw = torch.stack([-slope[..., : rows.shape[-2], :], centred, products], -3)
        return norms, to_center, raw.masked_fill(self.is_far(norms).unsqueeze(-3), 0)


def _move_to_means(sample: Tensor) -> Tensor:
    """One step of k-means from every fourth row, which takes a quarter off the error. The first stays at the centre."""
    start = sample[..., ::SAMPLE_PER_LANDMARK, :]
    numbers = torch.arange(start.shape[-2], device=sample.device)[:, None]
    # Distances are to points half way to the centre, or in many dimensions the shortest landmark would get every row.
    # Each counts a little more than the one before, so that rounding does not choose among equal landmarks.
    distances = start.square().sum(-1, keepdim=True) * (0.25 + 1e-5 * numbers) - start @ sample.mT
    nearest = distances.argmin(-2, keepdim=True)
    members = (nearest == numbers) & (nearest > 0)
    return members.to(sample.dtype) @ sample / members.sum(-1, keepdim=True).clamp_min(1)
