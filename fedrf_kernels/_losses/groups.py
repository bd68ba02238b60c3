"""From a problem's weights and labels to its groups and their mix, in differentiable operations.

Groups that are compared with each other form a clique: the two sides of a class, or all groups of ``between``. With
G groups present in a clique, and ``share`` one over the number of cliques that have two, the clique adds

    share · 2/(G(G − 1)) · Σ over pairs of ‖μ_g − μ_h‖²  =  Σ_g own_g ‖μ_g‖² + cross · Σ_{g ≠ h} ⟨μ_g, μ_h⟩

``csrc/cpu/loss/groups.h`` and ``_triton/groups.py`` do the same for the fused losses.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime.checks import refuse_if
from .._runtime.modes import readable, result_dtype, widest_dtype
from .problem import Problem


def unbiased_gain(total: Tensor, squares: Tensor) -> Tensor:
    """The unbiased correction, from Σw and Σw² of a group's weights.

    Leaving out each row's pair with itself multiplies the group's own mean of k − 1 by 1/(1 − Σa²). The result is 0
    where one row has nearly all the weight, since that gain would magnify rounding.
    """
    rest = 1 - squares / total.square()
    return torch.where(rest > 1e-4, 1 / rest.clamp_min(1e-4), 0)


class Members(NamedTuple):
    """One side's rows as members of groups. All tensors have a leading dimension of sets."""

    weights: Tensor
    """``(sets, rows, classes)``, not normalised; or ``(sets, rows, 1)`` beside ``labels``."""
    labels: Tensor | None
    """``(sets, rows)``: each row's one class. This form's size does not grow with the classes."""
    classes: int

    @property
    def active(self) -> Tensor:
        return (self.weights != 0).any(-1)

    def dense(self) -> Tensor:
        if self.labels is None:
            return self.weights
        return self.weights * (self.labels[..., None] == torch.arange(self.classes, device=self.labels.device))

    def sums(self) -> Tensor:
        """Σw and Σw² of each class, ``(sets, classes, 2)``, in float64."""
        weights = self.weights.to(widest_dtype(self.weights.device))
        if self.labels is None:
            return torch.stack([weights.sum(1), weights.square().sum(1)], 2)
        terms = torch.cat([weights, weights.square()], 2)
        return terms.new_zeros(len(terms), self.classes, 2).scatter_add(
            1, self.labels[..., None].expand_as(terms), terms
        )

    def for_each_row(self, by_class: Tensor) -> Tensor:
        """Spreads ``(sets, classes)`` to the shape of the weights."""
        return by_class[:, None] if self.labels is None else by_class.gather(1, self.labels)[..., None]


class Mix(NamedTuple):
    """Each is ``(sets, cliques, groups)``. An absent group has a total of 1, and 0 in the others."""

    total: Tensor
    own: Tensor
    excess: Tensor
    """The part of ``own`` that the unbiased correction adds."""
    cross: Tensor


class Groups(NamedTuple):
    x: Members
    y: Members
    nan_if_invalid: Tensor | float
    """Added to the loss: NaN for bad values that could not be refused without waiting for the device."""

    def sums(self, problem: Problem) -> Tensor:
        """``(sets, cliques, groups, 2)``"""
        return self.x.sums()[:, None] if problem.mix == "groups" else torch.stack([self.x.sums(), self.y.sums()], 2)


def make_groups(problem: Problem, across_ranks: bool = False) -> Groups:
    """For a batch of sets. Where that takes no wait, classes that no row has are dropped."""
    dtype, soft = result_dtype(problem.x.dtype), problem.has_probabilities
    invalid: Tensor | float = 0.0
    sides = []
    for name, rows, weights, labels in (
        ("x", problem.x, problem.x_weights, problem.x_labels),
        ("y", problem.y, problem.y_weights, problem.y_labels),
    ):
        columns = rows.new_ones((), dtype=dtype).expand(*rows.shape[:2], 1)
        if weights is not None:
            columns = weights.to(dtype)[..., None]
            if problem.mix != "signed":
                invalid = invalid + _refuse_signed(f"{name}_weights", weights)
        if labels is not None and problem.is_soft(labels):
            invalid = invalid + _refuse_signed(f"{name}_labels (class probabilities, not logits)", labels)
            columns, labels = columns * labels.to(dtype), None
        elif labels is not None:
            labels = labels.long()
            if problem.classes:
                called = "groups" if problem.mix == "groups" else f"{name}_labels"
                outside = (labels < 0) | (labels >= problem.classes)
                invalid = invalid + refuse_if(outside, f"{called} must lie between 0 and {problem.classes - 1}.")
                labels = labels.clamp(0, problem.classes - 1)
        side = Members(columns, labels, problem.classes)
        sides.append(side._replace(weights=side.dense(), labels=None) if soft else side)
    x, y = sides
    if x.labels is not None and problem.y_within is None and not across_ranks:
        x, y = _without_absent_classes(x, y)
    return Groups(x, y, invalid)


def _refuse_signed(name: str, weights: Tensor) -> Tensor:
    return refuse_if(~((weights >= 0) & weights.isfinite()), f"{name} must be finite and not negative.")


def _without_absent_classes(x: Members, y: Members) -> tuple[Members, Members]:
    assert x.labels is not None
    if x.classes and not readable(x.labels):
        return x, y
    found, labels = (x.labels if y.labels is None else torch.cat([x.labels, y.labels], 1)).unique(return_inverse=True)
    n = x.labels.shape[1]
    y_labels = None if y.labels is None else labels[:, n:]
    return Members(x.weights, labels[:, :n], len(found)), Members(y.weights, y_labels, len(found))


def make_mix(problem: Problem, sums: Tensor, unbiased: bool) -> tuple[Mix, Tensor | float]:
    """From ``Groups.sums``. Also returns a term that is NaN if a side lacks the rows that it needs."""
    total, squares = sums.unbind(-1)
    if problem.mix == "signed":
        ones = torch.ones_like(total)
        return Mix(ones, ones, torch.zeros_like(total), -ones), 0.0
    present = total > 0
    total = torch.where(present, total, 1)
    gain = unbiased_gain(total, squares) * present if unbiased else present.to(total.dtype)
    count = (gain > 0).sum(2, keepdim=True).to(total.dtype)
    compared = count > 1
    share = (compared & (gain > 0)) * 2 / (count.clamp_min(1) * compared.sum(1, keepdim=True).clamp_min(1))
    mix = Mix(total, share * gain, share * (gain - 1), -share / (count - 1).clamp_min(1))
    if problem.x_labels is not None:
        return mix, 0.0  # A class may be missing, but not a side.
    least = "2 rows" if unbiased else "1 row"
    message = f"With unbiased={unbiased}, x and y each need {least} of nonzero weight: too few weights are above 0."
    return mix, refuse_if(~compared, message)


def coefficients(problem: Problem, groups: Groups, mix: Mix) -> tuple[Tensor, Tensor]:
    """``left`` and ``right``, ``(sets, rows, columns)``, whose product is the coefficient of each pair of rows.

    Where each row has one class, that holds only for pairs within a class. ``right`` has the normalised weights.
    """
    x, y = groups.x, groups.y
    if problem.mix == "groups":
        present = mix.own != 0
        right = x.dense() / mix.total * present
        return right * (mix.own - mix.cross) + right.sum(2, keepdim=True) * mix.cross, right
    first, second = (side.weights / side.for_each_row(mix.total[..., index]) for index, side in enumerate((x, y)))
    y_own = mix.own[..., 1] * (problem.y_within is None)
    x_left = [first * x.for_each_row(mix.own[..., 0]), first * x.for_each_row(mix.cross[..., 0])]
    y_left = [second * y.for_each_row(mix.cross[..., 0]), second * y.for_each_row(y_own)]
    width = first.shape[2]
    right = torch.cat([pad(first, (0, width)), pad(second, (width, 0))], 1)
    return torch.cat([torch.cat(x_left, 2), torch.cat(y_left, 2)], 1), right


def loss_of_means(means: Tensor, mix: Mix) -> Tensor:
    """Σ mix[g, h] ⟨μ_g, μ_h⟩ for explicit ``means`` ``(sets, cliques, groups, features)``.

    The mean over pairs is taken from each mean's distance to their average, so that nothing cancels.
    """
    present = mix.own != 0
    count = present.sum(2, keepdim=True)
    average = (means * present[..., None]).sum(2, keepdim=True) / count.clamp_min(1)[..., None]
    apart = -mix.cross * count * (means - average).square().sum(3)
    return (apart + mix.excess * means.square().sum(3)).sum((1, 2))
