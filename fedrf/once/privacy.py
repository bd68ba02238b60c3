"""A differentially private summary: sums of bounded rows, with OpenDP's noise on every number.

Two data sets are neighbours if one has a row more, so the counts are private too. docs/privacy.md has the argument.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch import Tensor

from fedrf.config import SMALLEST_GROUP
from fedrf.errors import InputError
from fedrf.once.features import TableFeatures
from fedrf.once.table_sums import TableSums
from fedrf.once.vector_sums import SIDE_WEIGHT, VectorSums
from fedrf_kernels._statistics.privacy import add_gaussian_noise

NAMING_SHARE = 0.2  # Of ε, to choose the class names that may be told, unless they are public. That takes half of δ.
_ROUNDING = 1.001  # The sensitivity has this much room for the rounding of sums.


@dataclass(frozen=True)
class Budget:
    """ε and δ for the whole file, and what is public about its labels."""

    epsilon: float
    delta: float
    classes: tuple[str, ...] = ()
    label_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if find_spec("opendp") is None:
            raise ImportError("A private summary needs OpenDP: pip install 'fedrf[privacy]'.")
        if not (0 < self.epsilon <= 100 and 0 < self.delta < 1):
            raise InputError("A private summary needs both --epsilon, above 0 and up to 100, and --delta, below 1.")
        if self.label_range and not -math.inf < self.label_range[0] < self.label_range[1] < math.inf:
            raise InputError("--label-range takes the least and then the greatest value.")


def nameable_classes(counts: Mapping[str, int], budget: Budget) -> Budget:
    """The budget that is left, with the classes whose noisy counts show that no single row brought them in."""
    import opendp.prelude as dp

    dp.enable_features("contrib")
    epsilon, delta = NAMING_SHARE * budget.epsilon, budget.delta / 2
    space = (
        dp.map_domain(dp.atom_domain(T=str), dp.atom_domain(T="i64")),
        dp.l01inf_distance(dp.absolute_distance("i64")),
    )
    threshold = 2 + math.ceil(math.log(1 / delta) / epsilon)
    choose = dp.m.make_laplace_threshold(*space, scale=_ROUNDING / epsilon, threshold=threshold)
    spent_epsilon, spent_delta = choose.map((1, 1, 1))
    if not (classes := tuple(sorted(choose(dict(counts))))):
        raise InputError(f"No class has the {threshold} rows or so that keep its name private. List them in --classes.")
    return replace(budget, epsilon=budget.epsilon - spent_epsilon, delta=budget.delta - spent_delta, classes=classes)


def _noisy(parts: list[Tensor], squared_sensitivity: float, budget: Budget) -> tuple[list[Tensor], float]:
    flat = torch.cat([part.flatten() for part in parts])
    flat, variance = add_gaussian_noise(flat, _ROUNDING * squared_sensitivity**0.5, budget.epsilon, budget.delta)
    pieces = flat.split([part.numel() for part in parts])
    return [piece.view_as(part) for piece, part in zip(pieces, parts, strict=True)], variance


def bounded_rows(x: Tensor, features: TableFeatures, hats: Tensor) -> Tensor:
    """1, then the hats: no entry is beyond ±1, and the squares add up to at most one more than there are columns."""
    z = (features(x)[:, : features.additive].double() @ hats.T).clamp(-1, 1)
    z = z.renorm(2, 0, (len(features.columns) + len(features.categories)) ** 0.5) if z.numel() else z
    return torch.cat([z.new_ones(len(z), 1), z], 1)


def squared_sensitivity(features: TableFeatures, labels_per_row: int) -> float:
    """Of the upper triangle of z·zᵀ, of z·yᵀ and of y², for a bounded row z and labels within ±1."""
    length = 1 + len(features.columns) + len(features.categories)
    return (length**2 + length) / 2 + length * labels_per_row + labels_per_row


def private_table_sums(
    chunks: Iterable[tuple[Tensor, Tensor]], features: TableFeatures, task: str, outputs: int, budget: Budget
) -> TableSums:
    low, high = budget.label_range if task == "regression" and budget.label_range else (-1.0, 1.0)
    middle, half = (low + high) / 2, (high - low) / 2
    hats, size = features.to_hats(), 1 + features.additive
    gram, cross, squares = (hats.new_zeros(shape) for shape in ((size, size), (size, outputs), (outputs,)))
    for x, labels in chunks:
        z, y = bounded_rows(x, features, hats), ((labels.double() - middle) / half).clamp(-1, 1)
        gram, cross, squares = gram + z.T @ z, cross + z.T @ y, squares + y.square().sum(0)

    upper = torch.ones_like(gram, dtype=torch.bool).triu()
    sensitivity = squared_sensitivity(features, outputs if task == "multilabel" else 1)
    (triangle, cross, squares), variance = _noisy([gram[upper], cross, squares], sensitivity, budget)

    # From here on, only the noisy sums are used.
    gram = torch.zeros_like(gram).masked_scatter(upper, triangle)
    back = torch.linalg.inv(torch.block_diag(hats.new_ones(1, 1), hats))
    gram, cross = back @ (gram + gram.triu(1).T) @ back.T, back @ cross
    rows = max(SMALLEST_GROUP, round(float(gram[0, 0])))
    x, y = gram[0, 1:] / rows, cross[0] / rows
    xx, xy, yy = gram[1:, 1:] - rows * x.outer(x), cross[1:] - rows * x.outer(y), squares - rows * y.square()
    return TableSums(rows, x, middle + half * y, xx, half * xy, half**2 * yy, variance)


def private_vector_sums(exact: VectorSums, budget: Budget) -> VectorSums:
    """A row adds to one class only: 1 to its count, and a vector of length at most 1 each to its sum and sketch."""
    counts = exact.counts[:, None]
    parts = [SIDE_WEIGHT * counts, counts * exact.means, SIDE_WEIGHT * counts * exact.sketches]
    (counts, sums, sketches), variance = _noisy(parts, 1 + 2 * SIDE_WEIGHT**2, budget)
    counts = (counts / SIDE_WEIGHT).round().clamp(min=1)
    means, sketches, width = sums / counts, sketches / (SIDE_WEIGHT * counts), sums.shape[1]
    return VectorSums(counts[:, 0], means, sketches, torch.zeros(0, width), torch.zeros(width), variance)
