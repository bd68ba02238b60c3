"""The one problem that every loss is: rows, weights by group, and a mix of groups.

A group g has weights a that sum to 1, and so a mean embedding μ_g = Σ aᵢ φ(zᵢ). The loss is Σ mix[g, h] ⟨μ_g, μ_h⟩:

    "sides"    Each side of each class is a group. The loss is the mean of ‖μ_x − μ_y‖² over the classes that both
               sides have. Without labels there is one class.
    "groups"   x's labels name the groups, and y is empty. The loss is the mean of ‖μ_g − μ_h‖² over all their pairs.
    "signed"   As "sides" without labels, but the weights count as they are given, and may be negative.

A batch of sets is one more leading dimension in every tensor. The functions here only check shapes and build the
problem. Nothing is computed until ``dispatch.solve`` has chosen how.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._features.frequencies import Draw
from .._runtime.checks import check_count, check_device, check_matrix, check_tensor, is_plain_rows, rank_hint
from .ranks import Ranks

# The C++ code names these by their position.
MIXES = ("sides", "groups", "signed")
ESTIMATORS = ("exact", "landmarks", "random")


class Problem(NamedTuple):
    x: Tensor
    """``(n, dim)``"""
    y: Tensor
    x_weights: Tensor | None = None
    """``(n,)``"""
    y_weights: Tensor | None = None
    x_labels: Tensor | None = None
    """Integers ``(n,)``, or probabilities ``(n, classes)``."""
    y_labels: Tensor | None = None
    classes: int = 1
    """Labels lie below it. Groups may be any integers if it is 0."""
    mix: str = "sides"
    y_within: Tensor | None = None
    """``(classes,)`` in float64: the mean of k − 1 over y's own pairs, if that is known. They are then not visited."""

    @property
    def has_sets(self) -> bool:
        return self.x.ndim == 3

    @property
    def rows(self) -> int:
        """The number of rows on both sides of one set."""
        return self.x.shape[-2] + self.y.shape[-2]

    def is_soft(self, labels: Tensor | None) -> bool:
        return labels is not None and labels.ndim == self.x.ndim

    @property
    def has_probabilities(self) -> bool:
        return self.is_soft(self.x_labels) or self.is_soft(self.y_labels)

    def select(self, index: int | None) -> "Problem":
        """One set of a batch. The index None makes a batch of one."""

        def of_set(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor[index]

        return self._replace(
            x=self.x[index],
            y=self.y[index],
            x_weights=of_set(self.x_weights),
            y_weights=of_set(self.y_weights),
            x_labels=of_set(self.x_labels),
            y_labels=of_set(self.y_labels),
        )


class LossSettings(NamedTuple):
    """How a problem is to be solved, besides its bandwidth."""

    kernel: str
    unbiased: bool = False
    estimator: str = "exact"
    draw: Draw | None = None
    """The random estimator's frequencies."""
    key: Tensor | None = None
    """Decides the landmarks' draw."""
    ranks: Ranks | None = None
    backend: str = "auto"
    wide: bool = False
    """Whether the value stays in float64."""


def check_samples(x: Tensor, y: Tensor, names: tuple[str, str] = ("x", "y")) -> tuple[Tensor, Tensor]:
    """The samples in their promoted dtype."""
    if is_plain_rows(x) and is_plain_rows(y) and x.shape[1] == y.shape[1] and x.dtype == y.dtype:
        check_device(names[1], y, names[0], x)
        return x, y
    check_tensor(names[0], x)
    check_tensor(names[1], y)
    if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1]:
        raise ValueError(
            f"{names[0]} has shape {tuple(x.shape)} and {names[1]} has shape {tuple(y.shape)}; "
            f"they must be (n, dim) and (m, dim).{rank_hint(x, y)}"
        )
    check_device(names[1], y, names[0], x)
    check_matrix(names[0], x)
    check_matrix(names[1], y)
    dtype = torch.promote_types(x.dtype, y.dtype)
    return x.to(dtype), y.to(dtype)


def check_rows(x: Tensor, y: Tensor, *, unbiased: bool = False) -> None:
    n, m = x.shape[-2], y.shape[-2]
    if n == 0 or m == 0:
        raise ValueError(f"x has {n} rows and y has {m}; an empty sample has no MMD.")
    if unbiased and (n == 1 or m == 1):
        raise ValueError(f"unbiased=True needs at least 2 rows a side; x has {n} and y has {m}.")


def check_weights(name: str, weights: Tensor, x: Tensor) -> None:
    check_tensor(name, weights)
    check_device(name, weights, "its sample", x)
    if weights.shape != x.shape[:-1]:
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}; it must be {tuple(x.shape[:-1])}, one weight per row."
        )


def _check_sets(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    check_tensor("y", y)
    if y.ndim != 3 or y.shape[0] != x.shape[0]:
        raise ValueError(f"The batch sizes differ: x has shape {tuple(x.shape)}, and y {tuple(y.shape)}.")
    if x.shape[0] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; an empty batch has no MMD.")
    dtype = check_samples(x.detach()[0], y.detach()[0])[0].dtype
    return x.to(dtype), y.to(dtype)


def _count_classes(problem: Problem, across_ranks: bool) -> int:
    assert problem.x_labels is not None
    assert problem.y_labels is not None
    for labels in (problem.x_labels, problem.y_labels):
        if problem.is_soft(labels):
            return labels.shape[-1]
    if across_ranks or torch.compiler.is_compiling():
        raise ValueError("Pass num_classes: with a process_group or under torch.compile, labels cannot tell it.")
    return max(int(torch.maximum(problem.x_labels.max(), problem.y_labels.max())), 0) + 1


def pair_problem(
    x: Tensor,
    y: Tensor,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    x_labels: Tensor | None = None,
    y_labels: Tensor | None = None,
    num_classes: int | None = None,
    *,
    unbiased: bool = False,
    across_ranks: bool = False,
    allow_sets: bool = False,
) -> Problem:
    """Two samples, compared as a whole or within each class."""
    has_sets = allow_sets and isinstance(x, Tensor) and x.ndim == 3
    x, y = _check_sets(x, y) if has_sets else check_samples(x, y)
    if not across_ranks:
        check_rows(x, y, unbiased=unbiased)
    if x_weights is not None:
        check_weights("x_weights", x_weights, x)
    if y_weights is not None:
        check_weights("y_weights", y_weights, y)
    if x_labels is None and y_labels is None:
        return Problem(x, y, x_weights, y_weights)
    if x_labels is None or y_labels is None:
        raise ValueError("A class-conditional loss needs both x_labels and y_labels.")
    labelled = (("x_labels", x_labels, x), ("y_labels", y_labels, y))
    for name, labels, rows in labelled:
        check_tensor(name, labels)
        check_device(name, labels, "its sample", rows)
    if num_classes is None:
        num_classes = _count_classes(Problem(x, y, None, None, x_labels, y_labels), across_ranks)
    check_count("num_classes", num_classes)
    for name, labels, rows in labelled:
        each_row = tuple(rows.shape[:-1])
        if labels.shape != (*each_row, num_classes) and (labels.shape != each_row or labels.is_floating_point()):
            raise ValueError(
                f"{name} is {labels.dtype} of shape {tuple(labels.shape)}; it must be integer classes of shape "
                f"{each_row} or probabilities of shape {(*each_row, num_classes)}."
            )
    return Problem(x, y, x_weights, y_weights, x_labels, y_labels, num_classes)


def groups_problem(x: Tensor, groups: Tensor, num_groups: int | None) -> Problem:
    """All pairs of the groups in one sample."""
    check_matrix("x", x)
    check_tensor("groups", groups)
    check_device("groups", groups, "x", x)
    if groups.shape != x.shape[:1] or groups.is_floating_point() or x.shape[0] == 0:
        raise ValueError(
            f"groups is {groups.dtype} of shape {tuple(groups.shape)}; for x of shape {tuple(x.shape)} it must hold "
            "one integer for each of at least one row."
        )
    if num_groups is not None:
        check_count("num_groups", num_groups)
    elif torch.compiler.is_compiling():
        raise ValueError("Pass num_groups: under torch.compile, the groups cannot tell it.")
    return Problem(x, x.new_empty((0, x.shape[1])), None, None, groups, None, num_groups or 0, "groups")
