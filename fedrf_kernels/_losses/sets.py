"""Losses over more than two sets of rows: a batch of pairs, and all pairs of the groups in one tensor."""

import torch
from torch import Tensor

from .._features.bandwidth import Given, as_vector, frequency_scale
from .._runtime.checks import check_device, check_matrix, check_tensor, refuse_if
from .._runtime.modes import result_dtype, widest_dtype
from .._runtime.rows import TAME
from .._sketch.function import centered_sketch
from . import pool
from .composed import kernel_sums
from .pair import Batch, Pair
from .settings import Settings
from .spread import scale_free


def check_sets(x: Tensor, y: Tensor, **others: Tensor | None) -> None:
    for name, tensor in {"y": y, **others}.items():
        if tensor is not None:
            check_tensor(name, tensor)
            if tensor.shape[:1] != x.shape[:1] or (tensor is y and y.ndim != 3):
                raise ValueError(
                    f"The batch sizes differ: x has shape {tuple(x.shape)}, and {name} {tuple(tensor.shape)}."
                )
    if x.shape[0] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; an empty batch has no MMD.")


def batched_loss(batch: Batch, bandwidth: Given | str, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """The exact losses ``(sets,)`` of tensors that have one more leading dimension and no labels; and their medians."""
    x, y, unbiased, wide = batch.x, batch.y, settings.unbiased, widest_dtype(batch.x.device)
    columns = [None if w is None else w.to(wide)[..., None] for w in (batch.x_weights, batch.y_weights)]
    median = None
    if isinstance(bandwidth, str):
        median = pool.medians(x, y, *columns)
        gammas = median.to(wide)[:, None] ** -2
    else:
        gammas = (as_vector(bandwidth, wide, x.device) ** -2).expand(x.shape[0], -1)
    if settings.scale_free:
        x, y = scale_free(x, y, columns[0], columns[1], None)
    z = torch.cat([x, y], 1).to(result_dtype(x.dtype))

    sides, gains = [], []
    poison: Tensor | float = 0.0
    for rows, w in zip((x, y), columns, strict=True):
        p = torch.full((*rows.shape[:2], 1), 1 / rows.shape[1], dtype=wide, device=x.device) if w is None else w
        if w is not None and batch.normalised:
            p = w / w.sum(1, keepdim=True)
            too_few = unbiased and p.square().sum(1, keepdim=True) > 1 - 1e-4
            message = f"Weights must be finite and not negative, with at least {1 + unbiased} above 0 in each set."
            poison = poison + refuse_if(~((w >= 0) & p.isfinite()) | too_few, message)
        sides.append(p)
        gains.append(1 / (1 - p.square().sum((1, 2))) if unbiased else None)
    v = torch.cat([sides[0], -sides[1]], 1)
    if any(w is not None for w in columns):
        # Padding moves amid the data, unless its place matters to its weight's gradient.
        keep = (v != 0) | (z.abs() < TAME) if v.requires_grad else v != 0
        z = z.where(keep, z.detach().gather(1, v.abs().argmax(1, keepdim=True).expand(-1, -1, z.shape[2])))
    mix = v.new_ones(v.shape[0], 1, 1)
    if gains[0] is not None and gains[1] is not None:
        v = _by_side(v, x.shape[1])
        mix = 1 + torch.diag_embed(torch.stack([gains[0], gains[1]], 1) - 1)
    value = kernel_sums(z, v, mix, gammas, settings, batch.normalised)
    if not batch.normalised and settings.kernel != "energy":
        value = value + v.sum((1, 2)).square()  # The masses may differ, so that the 1 in K − 1 does not cancel.
    return (value + poison).to(z.dtype), median


def _by_side(v: Tensor, n: int) -> Tensor:
    in_x = torch.arange(v.shape[1], device=v.device)[:, None] < n
    return torch.cat([v * in_x, v * ~in_x], 2)


def check_groups(x: Tensor, groups: Tensor) -> None:
    check_matrix("x", x)
    check_tensor("groups", groups)
    check_device("groups", groups, "x", x)
    if groups.shape != x.shape[:1] or groups.is_floating_point() or x.shape[0] == 0:
        raise ValueError(
            f"groups is {groups.dtype} of shape {tuple(groups.shape)}; for x of shape {tuple(x.shape)} it must hold "
            "one integer for each of at least one row."
        )


def groups_loss(
    x: Tensor, groups: Tensor, count: int | None, bandwidth: Given | str, settings: Settings
) -> tuple[Tensor, Tensor | None]:
    """The mean loss over all pairs of the groups that are present, and the median of all rows."""
    wide, dtype, median = widest_dtype(x.device), result_dtype(x.dtype), None
    if count is None and torch.compiler.is_compiling():
        raise ValueError("Pass num_groups: under torch.compile, the groups cannot tell it.")
    member = groups[:, None] == (groups.unique() if count is None else torch.arange(count, device=x.device))
    poison = 0.0 if count is None else refuse_if(~member.any(1), f"groups must lie between 0 and {count - 1}.")
    if isinstance(bandwidth, str):
        bandwidth = median = pool.median(Pair(x, x[:0]))
    if settings.scale_free:
        x = scale_free(x, x[:0], None, None, None)[0]

    sizes = member.sum(0).to(wide)
    present = (sizes > settings.unbiased).to(wide)
    pairs = present.sum() * (present.sum() - 1)
    gains = sizes / (sizes - 1).clamp_min(1) if settings.unbiased else 1.0
    # Each group meets all the others, and each pair counts twice.
    mix = ((present.sum() - 1) * gains + 1) * present.diag() - present.outer(present)
    mix, sizes = 2 * mix / pairs.clamp_min(1), sizes.clamp_min(1)
    if settings.draw is None:
        gammas = as_vector(bandwidth, wide, x.device) ** -2
        value = kernel_sums(x.to(dtype), member.to(wide), mix / sizes.outer(sizes), gammas, settings)
    else:
        scale, center = frequency_scale(settings.draw.tail, bandwidth, dtype), pool.center(Pair(x, x[:0]))
        means = centered_sketch(x, settings.draw.omega, member, scale, center).to(wide) / sizes[:, None]
        value = (mix * (means @ means.T - 1)).sum()
        value = value if settings.unbiased else value - value.detach().clamp_max(0)
    return (value + poison).to(dtype), median
