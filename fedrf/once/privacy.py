"""What a private summary releases, and what each release spends. docs/privacy.md has the argument.

Two data sets are neighbours if one has a row more, so the counts are private too. There are up to three releases: the
names of the classes, a count of the rows, and the sums. Their ε and δ add up to those of the file.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fedrf.errors import InputError
from fedrf.once.basis import PrivateBasis
from fedrf_kernels._statistics.privacy import add_gaussian_noise, noisy_count, opendp

NAMING_SHARE = 0.2  # Of ε, to choose the class names that may be told, unless they are public. That takes half of δ.
COUNTING_SHARE = 0.02  # Of ε, for the count that decides whether a table's Gram matrix is worth its share.
_GRAM_SHARE = 0.5  # The Gram matrix, where it is sent, takes this share of the squared sensitivity.
_ROWS_PER_DEVIATION = 6  # It is sent if there are this many rows for each standard deviation of its noise.
_ROUNDING = 1.001  # The sensitivity has this much room for the rounding of sums.


@dataclass(frozen=True)
class Budget:
    """ε and δ for the whole file, and what is public about its labels."""

    epsilon: float
    delta: float
    classes: tuple[str, ...] = ()
    label_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        opendp()
        if not (0 < self.epsilon <= 100 and 0 < self.delta < 1):
            raise InputError("A private summary needs both --epsilon, above 0 and up to 100, and --delta, below 1.")
        if self.label_range and not -1e38 < self.label_range[0] < self.label_range[1] < 1e38:
            raise InputError("--label-range takes the least and then the greatest value.")


def nameable_classes(counts: Mapping[str, int], budget: Budget) -> Budget:
    """The budget that is left, with the classes whose noisy counts show that no single row brought them in."""
    dp = opendp()
    epsilon = NAMING_SHARE * budget.epsilon
    scale = _ROUNDING / epsilon

    def delta_at(threshold: int) -> float:
        """The chance that a class of one row is named: its discrete Laplace noise reaches threshold − 1.

        OpenDP's own figure leaves out the mass at the threshold, and is e^ε times too small (opendp/opendp#2922).
        """
        return math.exp(-(threshold - 1) / scale) / (1 + math.exp(-1 / scale))

    threshold = 1 + math.ceil(scale * math.log(2 / budget.delta))
    space = (
        dp.map_domain(dp.atom_domain(T=str), dp.atom_domain(T="i64")),
        dp.l01inf_distance(dp.absolute_distance("i64")),
    )
    choose = dp.m.make_laplace_threshold(*space, scale=scale, threshold=threshold)
    # Numbers stand in for the names, since a name may hold what cannot pass to OpenDP, such as a zero byte.
    names = list(counts)
    chosen = choose({str(place): counts[name] for place, name in enumerate(names)}) if names else {}
    if not (classes := tuple(sorted(names[int(place)] for place in chosen))):
        raise InputError(f"No class has the {threshold} rows or so that keep its name private. List them in --classes.")
    rest = budget.delta - _ROUNDING * delta_at(threshold)
    return replace(budget, epsilon=budget.epsilon - epsilon, delta=rest, classes=classes)


class Scales(NamedTuple):
    """The factors on the sums before the noise is added, with which one row moves them by at most 1 in all.

    A row adds (a, z)·tᵀ, where t is its class as one-hot, or a 1 and then its centred labels. It may also add the
    triangle of z·zᵀ. The square of a regression's label takes the factor of its sum.
    """

    counts: float
    cross: float
    gram: float

    @classmethod
    def of(cls, basis: PrivateBasis, task: str, outputs: int, *, has_gram: bool) -> "Scales":
        constant = 0.1 * basis.columns  # This is a².
        labels = {"classification": 1, "regression": 2, "multilabel": 1 + outputs / 4}[task]
        squared = (constant + basis.columns) * labels + (constant if task == "regression" else 0)
        cross = math.sqrt((1 - _GRAM_SHARE if has_gram else 1) / squared)
        # With its diagonal divided by √2, the triangle of z·zᵀ has the squared length ‖z‖⁴ / 2.
        gram = math.sqrt(2 * _GRAM_SHARE) / basis.columns if has_gram else 0.0
        return cls(cross * math.sqrt(constant), cross, gram)


def _targets(labels: Tensor, task: str, budget: Budget) -> Tensor:
    """t, within its bound whatever the labels are."""
    labels = labels.double().nan_to_num(0)
    if task == "classification":
        return labels.renorm(2, 0, 1)
    low, high = budget.label_range if task == "regression" and budget.label_range else (0, 1)
    centred = (labels.clamp(low, high) - low) / (high - low) - 0.5
    return torch.cat([labels.new_ones(len(labels), 1), 2 * centred if task == "regression" else centred], 1)


def noisy_sums(
    chunks: Iterable[tuple[Tensor, Tensor]], basis: PrivateBasis, task: str, outputs: int, budget: Budget
) -> tuple[dict[str, Tensor], float]:
    """The sums of the features and labels in ``chunks`` by name, and the variance of the noise before ``Scales``."""
    size = outputs + (task != "classification")
    shapes = {"counts": (size,), "cross": (basis.width, size), "squares": (int(task == "regression"),)}
    sums = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    gram = torch.zeros((basis.width if basis.is_table else 0,) * 2, dtype=torch.float64)
    rows = 0
    for features, labels in chunks:
        z, t = basis(features), _targets(labels, task, budget)
        rows += len(z)
        sums["counts"] += t.sum(0)
        sums["cross"].addmm_(z.T, t)
        sums["squares"] += t[:, -1].square().sum()
        if basis.is_table:
            gram.addmm_(z.T, z)

    epsilon, has_gram = budget.epsilon, False
    if basis.is_table:
        counting = COUNTING_SHARE * epsilon
        epsilon -= counting
        deviation = _rough_deviation(epsilon, budget.delta) / Scales.of(basis, task, outputs, has_gram=True).gram
        has_gram = noisy_count(rows, counting) >= _ROWS_PER_DEVIATION * deviation
    scales = Scales.of(basis, task, outputs, has_gram=has_gram)
    factors: dict[str, Tensor | float] = {"counts": scales.counts, "cross": scales.cross, "squares": scales.counts}
    if has_gram:
        row, column = torch.triu_indices(basis.width, basis.width)
        sums["gram"] = gram[row, column]
        factors["gram"] = scales.gram / (1 + (row == column).double()).sqrt()

    flat = torch.cat([(sums[name] * factors[name]).flatten() for name in sums])
    flat, variance = add_gaussian_noise(flat, _ROUNDING, epsilon, budget.delta)
    pieces = flat.split([each.numel() for each in sums.values()])
    return {name: piece.view_as(sums[name]) / factors[name] for name, piece in zip(sums, pieces, strict=True)}, variance


def _rough_deviation(epsilon: float, delta: float) -> float:
    """Of the Gaussian noise for a sensitivity of 1. It only plans: OpenDP calibrates the noise itself."""
    log = math.log(1 / delta)
    return 0.87 / (math.sqrt(2) * (math.sqrt(log + epsilon) - math.sqrt(log)))
