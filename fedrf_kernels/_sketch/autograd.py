"""The Python twin of ``csrc/autograd.cpp``, for ``torch.func`` and for machines without a compiler.

Neither Function has a ``jvp``, so forward mode raises instead of returning zeros.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime.library import LIBRARY
from . import operator, reference
from .hadamard import dense, is_plan


class SketchFunction(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor,
        omega: Tensor,
        weights: Tensor | None,
        scale: Tensor,
        center: Tensor | None,
        kept_rows: int,
        backend: str,
    ) -> tuple[Tensor, Tensor]:
        return operator.sketch_forward(x, omega, weights, scale, center, kept_rows, backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:5], output[1])
        ctx.mark_non_differentiable(output[1])
        ctx.backend = inputs[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        needs = tuple(ctx.needs_input_grad[:4])
        run = operator.sketch_backward if torch.compiler.is_compiling() else _GradientFunction.apply
        grads = run(grad, *ctx.saved_tensors, needs, ctx.backend)
        return *(g if need else None for g, need in zip(grads, needs, strict=True)), None, None, None


class _GradientFunction(torch.autograd.Function):
    """The fused backward pass, with the reference's derivative: without it, a gradient penalty would be zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return operator.sketch_backward(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs[:6])
        ctx.needs = inputs[7]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        grad, x, omega, weights, scale, center = ctx.saved_tensors
        matrix = dense(omega, scale.shape[0], x.shape[1])
        grads = reference.double_backward(cotangents, grad, x, matrix, weights, scale, center, ctx.needs)
        return *grads[:2], None if is_plan(omega) else grads[2], *grads[3:], None, None, None, None


for _operator, _function in ((operator.sketch_forward, SketchFunction), (operator.sketch_backward, _GradientFunction)):
    torch.library.register_autograd(_operator, _function.backward, setup_context=_function.setup_context, lib=LIBRARY)
