"""The sketch and its gradients in plain PyTorch, a chunk of rows at a time.

It serves float64, devices without a fused kernel and machines without a compiler, and every back
end's second derivatives. The arguments are those of the operators in ``operator``.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._runtime.modes import no_autocast, widest_dtype
from .._runtime.rows import clean_rows, normaliser
from .._runtime.scratch import working_bytes

_TEMPORARIES = 8  # Matrices of phases that are alive at once, at most.
_CPU_CHUNK_BYTES = 2**21  # Larger chunks leave the cache, and their pages are faulted in anew each time.


def chunks(x: Tensor, omega: Tensor) -> Iterator[slice]:
    budget = working_bytes() // _TEMPORARIES
    if x.is_cpu:
        budget = min(budget, _CPU_CHUNK_BYTES)
    step = max(1, min(4096, budget // (omega.element_size() * max(omega.shape))))
    return (slice(start, start + step) for start in range(0, len(x), step))


def _chunk_weights(weights: Tensor | None, rows: slice, x: Tensor, like: Tensor) -> Tensor:
    return like.new_ones(len(x[rows]), 1) if weights is None else weights[rows]


def forward(x: Tensor, omega: Tensor, weights: Tensor | None, scale: Tensor, center: Tensor | None) -> Tensor:
    omega = omega.to(scale.dtype)
    groups = 1 if weights is None else weights.shape[1]
    total = scale.new_zeros(groups, 2 * len(omega), dtype=widest_dtype(x.device))
    for rows in chunks(x, omega):
        w = _chunk_weights(weights, rows, x, scale)
        z = (clean_rows(x[rows], None if weights is None else w, center, scale.dtype) @ omega.T).mul_(scale)
        total += torch.cat([w.T @ z.cos(), w.T @ z.sin_()], 1)
    return (total * normaliser(x, omega, weights)).to(scale.dtype)


def _chunk_gradients(
    grad: Tensor, x: Tensor, omega: Tensor, weights: Tensor, scale: Tensor, center: Tensor | None, needs: Sequence[bool]
) -> dict[int, Tensor]:
    """One chunk's share of the gradients of x, Ω, weights and scale, by position. Differentiable."""
    x = clean_rows(x, weights, center, scale.dtype)
    product = x @ omega.T
    z = product * scale
    cos, sin = z.cos(), z.sin()
    grad_cos, grad_sin = grad.chunk(2, 1)
    slope = cos * (weights @ grad_sin) - sin * (weights @ grad_cos)
    formulas = (
        lambda: (slope * scale) @ omega,
        lambda: (slope * scale).T @ x,
        lambda: cos @ grad_cos.T + sin @ grad_sin.T,
        lambda: (slope * product).sum(0),
    )
    return {index: formula() for index, formula in enumerate(formulas) if needs[index]}


def backward(
    grad: Tensor,
    x: Tensor,
    omega: Tensor,
    weights: Tensor | None,
    scale: Tensor,
    center: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    likes = (x, scale.new_empty(()).expand(omega.shape), weights, scale)
    outputs = [
        like.new_zeros(like.shape) if need and like is not None else None
        for like, need in zip(likes, needs, strict=True)
    ]
    grad, omega = grad * normaliser(x, omega, weights), omega.to(scale.dtype)
    for rows in chunks(x, omega):
        w = _chunk_weights(weights, rows, x, scale)
        for index, part in _chunk_gradients(grad, x[rows], omega, w, scale, center, needs).items():
            output = outputs[index]
            assert output is not None
            output[rows if index in (0, 2) else slice(None)] += part
    return outputs


def double_backward(
    cotangents: Sequence[Tensor],
    grad: Tensor,
    x: Tensor,
    omega: Tensor,
    weights: Tensor | None,
    scale: Tensor,
    center: Tensor | None,
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """Pull cotangents of ``backward``'s outputs back to grad, x, Ω, weights and scale."""
    factor, wide_omega = normaliser(x, omega, weights), omega.to(scale.dtype)
    shared = [torch.zeros_like(tensor) for tensor in (grad, wide_omega, scale)]
    x_parts, weight_parts = [], []

    def gradients(x: Tensor, w: Tensor, grad: Tensor, omega: Tensor, scale: Tensor) -> dict[int, Tensor]:
        return _chunk_gradients(grad * factor, x, omega, w, scale, center, needs)

    with no_autocast(x.device):
        for rows in list(chunks(x, wide_omega)) or [slice(0)]:
            w = _chunk_weights(weights, rows, x, scale)
            parts, pull_back, *_ = torch.func.vjp(gradients, x[rows], w, grad, wide_omega, scale)
            x_part, weight_part, *rest = pull_back(
                {i: (cotangents[i][rows] if i in (0, 2) else cotangents[i]).to(scale.dtype) for i in parts}
            )
            x_parts.append(x_part)
            weight_parts.append(weight_part)
            shared = [total + part for total, part in zip(shared, rest, strict=True)]
    weights_grad = None if weights is None else torch.cat(weight_parts)
    return shared[0], torch.cat(x_parts), shared[1].to(omega.dtype), weights_grad, shared[2]
