"""The two samples of a loss: as the caller gave them, and with one column of weights for each class."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.checks import check_count, check_device, check_matrix, check_tensor, rank_hint, refuse_if
from .._runtime.modes import result_dtype, widest_dtype


class Pair(NamedTuple):
    x: Tensor
    y: Tensor
    x_weights: Tensor | None = None
    """``(n, classes)``, not normalised; None for equal weights."""
    y_weights: Tensor | None = None
    conditional: bool = False
    """Whether the columns are classes, which a side may lack."""
    poison: Tensor | float = 0.0
    """Added to the loss: NaN for bad values that could not be refused without waiting for the device."""
    normalised: bool = True

    def sides(self) -> tuple[tuple[Tensor, Tensor | None], tuple[Tensor, Tensor | None]]:
        return (self.x, self.x_weights), (self.y, self.y_weights)


class Batch(NamedTuple):
    """A call's tensors, with shapes and devices checked. Nothing has been computed from them yet."""

    x: Tensor
    y: Tensor
    x_weights: Tensor | None = None
    y_weights: Tensor | None = None
    x_labels: Tensor | None = None
    y_labels: Tensor | None = None
    classes: int = 1
    normalised: bool = True
    """Otherwise the weights count as they are, and may be negative."""

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.x, self.y, self.x_weights, self.y_weights, self.x_labels, self.y_labels

    def pair(self) -> Pair:
        dtype, columns = result_dtype(self.x.dtype), []
        poison: Tensor | float = 0.0
        for side, weights, labels in (("x", self.x_weights, self.x_labels), ("y", self.y_weights, self.y_labels)):
            column = None if weights is None else weights.to(dtype)[:, None]
            if weights is not None and self.normalised:
                poison = poison + _refuse_signed(f"{side}_weights", weights)
            if labels is not None:
                classes, bad = _class_columns(f"{side}_labels", labels, self.classes, dtype)
                column, poison = classes if column is None else classes * column, poison + bad
            columns.append(column)
        return Pair(self.x, self.y, columns[0], columns[1], self.x_labels is not None, poison, self.normalised)


def check_samples(x: Tensor, y: Tensor, names: tuple[str, str] = ("x", "y")) -> tuple[Tensor, Tensor]:
    """The samples in their promoted dtype."""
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
    if x.dtype == y.dtype:
        return x, y
    dtype = torch.promote_types(x.dtype, y.dtype)
    return x.to(dtype), y.to(dtype)


def check_rows(x: Tensor, y: Tensor, *, unbiased: bool = False) -> None:
    if x.shape[0] == 0 or y.shape[0] == 0:
        raise ValueError(f"x has {x.shape[0]} rows and y has {y.shape[0]}; an empty sample has no MMD.")
    if unbiased and (x.shape[0] == 1 or y.shape[0] == 1):
        raise ValueError(f"unbiased=True needs at least 2 rows a side; x has {x.shape[0]} and y has {y.shape[0]}.")


def check_weights(name: str, weights: Tensor, x: Tensor) -> None:
    check_tensor(name, weights)
    check_device(name, weights, "its sample", x)
    if weights.shape != x.shape[:1]:
        raise ValueError(f"{name} has shape {tuple(weights.shape)}; it must be ({x.shape[0]},), one weight per row.")


def _refuse_signed(name: str, weights: Tensor) -> Tensor:
    return refuse_if(~((weights >= 0) & weights.isfinite()), f"{name} must be finite and not negative.")


def _class_columns(name: str, labels: Tensor, classes: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if labels.ndim == 2:
        return labels.to(dtype), _refuse_signed(f"{name} (class probabilities, not logits)", labels)
    labels = labels.long()
    poison = refuse_if((labels < 0) | (labels >= classes), f"{name} must lie between 0 and {classes - 1}.")
    return (labels[:, None] == torch.arange(classes, device=labels.device)).to(dtype), poison


def _count_classes(x_labels: Tensor, y_labels: Tensor, across_ranks: bool) -> int:
    for labels in (x_labels, y_labels):
        if labels.ndim == 2:
            return labels.shape[1]
    if across_ranks or torch.compiler.is_compiling():
        raise ValueError("Pass num_classes: with a process_group or under torch.compile, labels cannot tell it.")
    return max(int(torch.maximum(x_labels.max(), y_labels.max())), 0) + 1


def make_batch(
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
) -> Batch:
    x, y = check_samples(x, y)
    if not across_ranks:
        check_rows(x, y, unbiased=unbiased)
    for name, weights, rows in (("x_weights", x_weights, x), ("y_weights", y_weights, y)):
        if weights is not None:
            check_weights(name, weights, rows)
    if x_labels is None and y_labels is None:
        return Batch(x, y, x_weights, y_weights)
    if x_labels is None or y_labels is None:
        raise ValueError("A class-conditional loss needs both x_labels and y_labels.")
    labelled = (("x_labels", x_labels, x), ("y_labels", y_labels, y))
    for name, labels, rows in labelled:
        check_tensor(name, labels)
        check_device(name, labels, "its sample", rows)
    if num_classes is None:
        num_classes = _count_classes(x_labels, y_labels, across_ranks)
    check_count("num_classes", num_classes)
    for name, labels, rows in labelled:
        n = rows.shape[0]
        if labels.shape != (n, num_classes) and (labels.shape != (n,) or labels.is_floating_point()):
            raise ValueError(
                f"{name} is {labels.dtype} of shape {tuple(labels.shape)}; it must be integer classes of shape "
                f"({n},) or probabilities of shape ({n}, {num_classes})."
            )
    return Batch(x, y, x_weights, y_weights, x_labels, y_labels, num_classes)


def weight_sums(x: Tensor, weights: Tensor | None) -> Tensor:
    """Σw and Σw² of each class, ``(classes, 2)``, in float64."""
    wide = widest_dtype(x.device)
    if weights is None:
        return torch.full((1, 2), x.shape[0], dtype=wide, device=x.device)
    weights = weights.to(wide)
    return torch.stack([weights.sum(0), weights.square().sum(0)], 1)


class Estimator(NamedTuple):
    """How each class's sums become the loss. With s = Σwφ / total for each side and q = 1 − 1/gain,

    loss = Σ_classes share · (gain_x·(‖s_x‖² − q_x) + gain_y·(‖s_y‖² − q_y) − 2 s_x·s_y) + poison.
    """

    total: Tensor
    """``(2, classes)``: Σw, or 1 where the class is left out."""
    gain: Tensor
    """``(2, classes)``: 1 if biased, else 1/(1 − q) with q the sum of the squared normalised weights."""
    share: Tensor
    """``(classes,)``: equal for the classes that both sides have, 0 for the others."""
    poison: Tensor | float


def make_estimator(pair: Pair, sums: Tensor, unbiased: bool) -> Estimator:
    """``sums`` stacks the ``weight_sums`` of x and y."""
    total, squares = sums.unbind(-1)
    if not pair.normalised:
        ones = torch.ones_like(total)
        return Estimator(ones, ones, ones[0], pair.poison)
    usable = total > 0
    total = torch.where(usable, total, 1)
    gain = torch.ones_like(total)
    if unbiased:
        rest = 1 - squares / total.square()
        usable = usable & (rest > 1e-4)  # Otherwise one row has nearly all the weight, and gain would magnify rounding.
        gain = 1 / torch.where(usable, rest, 1)
    present = usable.all(0).to(total.dtype)
    poison = pair.poison
    if not pair.conditional:
        least = "2 rows" if unbiased else "1 row"
        poison = poison + refuse_if(~usable, f"With unbiased={unbiased}, x and y each need {least} of nonzero weight.")
    return Estimator(total, gain, present / present.sum().clamp_min(1), poison)
