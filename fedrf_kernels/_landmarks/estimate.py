"""An unbiased estimate of the form Σᵢⱼ Cᵢⱼ f(qᵢⱼ) and of its gradients, in time linear in the rows.

With f̂ the landmarks' estimate of f = k − 1 (see ``basis``), and pᵢⱼ the chance that a pair meets in a block (``deal``):

    estimate = Σ over all pairs of Cᵢⱼ f̂ᵢⱼ  +  Σ over the pairs that met of Cᵢⱼ (fᵢⱼ − f̂ᵢⱼ) / pᵢⱼ

The first sum factorises, and the second removes its bias. The gradient takes the same two steps with f′ for f.
The energy kernel has no bound, so that a single pair of outliers can outweigh all others. The first outliers therefore
get a block of their own, where pᵢⱼ = 1.

The tensors are those of ``_exact.form`` for one set and one clique, with one column of ``right`` for each group.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._features.kernels import mean_profile
from .._runtime.finished import Tensors, curvature_of, gradient_needs, with_gradients
from .._runtime.library import define
from .._runtime.modes import no_autocast
from .._runtime.rows import CENTER_ROWS, column_medians
from .._runtime.scratch import working_bytes
from .basis import SAMPLE_PER_LANDMARK, Basis, Features, LandmarkSums, estimate_pairs, estimate_sums, landmark_count
from .deal import deal, most_copies


def landmark_form(
    z: Tensor, left: Tensor, right: Tensor, gammas: Tensor, members: Tensor, key: Tensor, kernel: str, x_rows: int
) -> Tensor:
    """``members`` marks the clique's rows. ``x_rows`` counts x's if each side has equal weights, and is else 0."""
    needs = gradient_needs((z, left, right, gammas))
    *_, needs_right, needs_gammas = needs
    size = landmark_count(kernel, gammas.shape[0])

    def compute(*tensors: Tensor | None) -> Sequence[Tensor]:
        return _operator(*tensors, kernel, size, x_rows, needs_right)

    def gradients(inputs: Tensors) -> Sequence[Tensor]:
        return _estimate(*inputs, kernel, size, x_rows, needs_right)[1:]  # type: ignore[arg-type, call-arg]

    # The landmarks estimate the bandwidths' mean kernel. To learn the bandwidths, each needs an estimate of its own.
    parts = gammas.split(1) if needs_gammas else [gammas]
    values = [
        with_gradients(compute, curvature_of(gradients), needs, z, left, right, each, members, key) for each in parts
    ]
    return torch.stack([each[0] for each in values]).mean()


def chunk_rows(dim: int, size: int, columns: int = 1) -> int:
    """Rows that are worked on at once. Few and large chunks, as each costs a GPU some sixty launches."""
    return max(size, working_bytes() // (columns * (dim + 4 * size)))


def _estimate(
    z: Tensor,
    left: Tensor,
    right: Tensor,
    gammas: Tensor,
    members: Tensor,
    key: Tensor,
    kernel: str,
    size: int,
    x_rows: int,
    need_factors: bool,
) -> tuple[Tensor, ...]:
    """The value, and its gradients by z, left, right and gammas. It is differentiable, with the landmarks fixed."""
    weights = right.detach().abs().sum(1)
    most = most_copies(x_rows, len(z) - x_rows, equal_weights=x_rows > 0)
    dealt = members if need_factors else weights != 0
    cards = deal(weights, dealt, key, size, most, (CENTER_ROWS, SAMPLE_PER_LANDMARK * size))
    # A row of weight 0 may hold anything, so it has no say in the centre and the landmarks.
    few, sample = (z.detach()[rows].where(weights[rows, None] != 0, torch.nan) for rows in cards.picks)
    center = column_medians(few)
    narrow_gammas = gammas.to(z.dtype)
    basis = Basis.fit((sample - center).nan_to_num(0.0), kernel, narrow_gammas.detach())

    def describe(rows: Tensor) -> Features:
        return basis.describe(rows - center, kernel, narrow_gammas)

    # The gradient needs one sum over all rows for each column of `right`, and the gradient by `right` one for `left`'s.
    groups = right.shape[1]
    factors = (torch.cat([right, left], 1) if need_factors else right).to(z.dtype)
    step = chunk_rows(z.shape[1], size, factors.shape[1])
    moments, far = None, []
    for rows, some in zip(z.split(step), factors.split(step), strict=True):
        features = describe(rows)
        part = LandmarkSums.of(features, some.mT.unsqueeze(1))
        moments = part if moments is None else moments.plus(part)
        far.append(basis.is_far(features.norms)[:, 0])
    assert moments is not None
    outliers = _first_outliers(torch.cat(far) & dealt, size) if kernel == "energy" else None

    totals = _RunningSums(torch.zeros_like(z), left.new_zeros(factors.shape), left.new_zeros(()))
    for seats, taken in zip(cards.seats.split(step // size), cards.taken.split(step // size), strict=True):
        rows = seats.flatten()
        share = (taken.flatten() / cards.copies[rows].clamp_min(1).to(z.dtype))[:, None]
        own_left, features = left[rows].to(z.dtype) * share, describe(z[rows])
        counts = cards.factors
        if outliers is not None:
            counts = counts * ~(outliers.marked[seats][:, :, None] & outliers.marked[seats][:, None])
        missed = _missed(features, own_left, factors[rows] * share, counts, kernel, narrow_gammas)
        estimated = estimate_sums(features, moments)
        gradient = (estimated.gradient[:groups] * own_left.mT.unsqueeze(2)).sum(0) + missed.gradient
        potentials = (estimated.potential.squeeze(2).mT + missed.potentials) * share
        stretch = (estimated.stretch[:groups].squeeze(2).mT * own_left).sum(dtype=left.dtype) + missed.stretch
        totals = totals.plus(rows, _RunningSums(gradient, potentials, stretch))
    if outliers is not None:
        rows, share = outliers.seats, outliers.taken[:, None]
        own_left, ones = left[rows].to(z.dtype) * share, torch.ones_like(cards.factors)
        missed = _missed(describe(z[rows]), own_left, factors[rows] * share, ones, kernel, narrow_gammas)
        totals = totals.plus(rows, missed._replace(potentials=missed.potentials * share))
    by_left, by_right = totals.potentials[:, :groups].clone(), totals.potentials[:, groups:].clone()
    return (left * by_left).sum(), 2 * totals.gradient, by_left, by_right, totals.stretch / gammas


class _RunningSums(NamedTuple):
    gradient: Tensor
    """Half of each row's gradient."""
    potentials: Tensor
    """For each row and column of weights a, Σⱼ aⱼ fᵢⱼ."""
    stretch: Tensor
    """The form's derivative by log γ."""

    def plus(self, rows: Tensor, part: "_RunningSums") -> "_RunningSums":
        add_rows = torch.index_add if torch.is_grad_enabled() else Tensor.index_add_
        potentials = add_rows(self.potentials, 0, rows, part.potentials.to(self.potentials.dtype))
        return _RunningSums(add_rows(self.gradient, 0, rows, part.gradient), potentials, self.stretch + part.stretch)


class _Outliers(NamedTuple):
    marked: Tensor
    """For each row, whether it is an outlier."""
    seats: Tensor
    taken: Tensor


def _first_outliers(far: Tensor, size: int) -> _Outliers:
    running, numbers = far.cumsum(0), torch.arange(1, size + 1, device=far.device)
    seats = torch.searchsorted(running, numbers).clamp_max(len(far) - 1)
    return _Outliers(far & (running <= size), seats, numbers <= running[-1])


def _missed(
    features: Features, left: Tensor, factors: Tensor, counts: Tensor, kernel: str, gammas: Tensor
) -> _RunningSums:
    """What the landmarks miss on the pairs within blocks, each pair taken ``counts`` times."""
    size = counts.shape[-1]
    blocks = Features(*(each.unflatten(0, (-1, size)) for each in features))
    left, factors = left.unflatten(0, (-1, size)), factors.unflatten(0, (-1, size))
    products = blocks.rows @ blocks.rows.mT
    sizes = blocks.norms + blocks.norms.mT
    squares = sizes - 2 * products
    # Picking out near pairs would wait for the device. Those that the products cannot tell apart count as equal.
    apart = squares > 32 * torch.finfo(squares.dtype).eps * sizes
    squares = squares.where(apart, 0)
    similarity, slope = mean_profile(kernel, squares, gammas)
    estimated_similarity, estimated_slope = estimate_pairs(blocks, products)
    potentials = ((similarity - estimated_similarity) * counts) @ factors
    slopes = (slope - estimated_slope) * (counts * apart) * (left @ factors[..., : left.shape[2]].mT)
    gradient = 2 * (slopes.sum(2, keepdim=True) * blocks.rows - slopes @ blocks.rows)
    return _RunningSums(gradient.flatten(0, 1), potentials.flatten(0, 1), (slopes * squares).sum())


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    with no_autocast(arguments[0].device), torch.no_grad():
        return tuple(each.contiguous() for each in _estimate(*arguments))


def _fake_forward(z: Tensor, left: Tensor, right: Tensor, gammas: Tensor, *options: Any) -> tuple[Tensor, ...]:
    by_right = left.new_empty((left.shape[0], left.shape[1] if options[-1] else 0))
    return (
        left.new_empty(()),
        z.new_empty(z.shape),
        left.new_empty(left.shape),
        by_right,
        gammas.new_empty(gammas.shape),
    )


_operator = define(
    "landmark_form(Tensor z, Tensor left, Tensor right, Tensor gammas, Tensor members, Tensor key, str kernel,"
    " int size, SymInt x_rows, bool need_factors) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
