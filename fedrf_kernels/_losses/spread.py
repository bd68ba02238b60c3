"""The gradient of the median bandwidth.

With σ the median distance, scaling all rows changes nothing. A detached σ would still tell a network that shrinking
helps, and it would follow that until its features are 0. So σ gets the gradient of the rows' RMS spread, which reaches
every row where the median's own reaches two. That comes to taking out of the gradient its part along z − mean.

This applies only when both sides need a gradient. Against fixed data, rows would fly apart to inflate σ.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime.modes import result_dtype, widest_dtype
from .ranks import Ranks


def without_scaling(
    x: Tensor, y: Tensor, x_active: Tensor | None, y_active: Tensor | None, ranks: Ranks | None
) -> tuple[Tensor, Tensor]:
    """The same rows, ``(sets, n, dim)``, with that gradient. Only the active ones ``(sets, n)`` take part."""
    masks = (None if active is None else active[..., None] for active in (x_active, y_active))
    return _ScaleFree.apply(x, y, *masks, ranks)


class _ScaleFree(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor, y: Tensor, x_active: Tensor | None, y_active: Tensor | None, ranks: Ranks | None
    ) -> tuple[Tensor, Tensor]:
        return x.view_as(x), y.view_as(y)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.ranks = inputs[4]

    @staticmethod
    def backward(ctx: Any, x_grad: Tensor, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, x_active, y_active = ctx.saved_tensors
        return *_removed((x, y), (x_active, y_active), (x_grad, y_grad), ctx.ranks), None, None, None


def _removed(
    sides: tuple[Tensor, Tensor], active: tuple[Tensor | None, ...], grads: tuple[Tensor, Tensor], ranks: Ranks | None
) -> list[Tensor]:
    def total(parts: list[Tensor]) -> Tensor:
        local = parts[0].sum(-2, keepdim=True, dtype=wide) + parts[1].sum(-2, keepdim=True, dtype=wide)
        return local if ranks is None else ranks.add_differing(local)

    dtype, wide = result_dtype(sides[0].dtype), widest_dtype(sides[0].device)
    masks = [
        z.new_ones((*z.shape[:-1], 1), dtype=torch.bool) if a is None else a for z, a in zip(sides, active, strict=True)
    ]
    rows = [z.to(dtype).where(mask, 0) for z, mask in zip(sides, masks, strict=True)]
    sums = total([torch.cat([z, mask], -1) for z, mask in zip(rows, masks, strict=True)])
    mean = sums[..., :-1] / sums[..., -1:]
    coarse, fine = mean.to(dtype), (mean - mean.to(dtype)).to(dtype)  # Far from the origin, one float would not do.
    offsets = [(z - coarse - fine).where(mask, 0) for z, mask in zip(rows, masks, strict=True)]
    products = [torch.stack([(d * g).sum(-1), d.square().sum(-1)], -1) for d, g in zip(offsets, grads, strict=True)]
    along, scatter = total(products).to(dtype).chunk(2, -1)
    scatter = scatter + (scatter == 0)
    one = (scatter.detach() / scatter).sqrt()  # Its derivative is part of the second derivative.
    return [((g - along / scatter * d) * one).to(g.dtype) for d, g in zip(offsets, grads, strict=True)]
