"""Autograd for a scalar whose gradients are computed with its value, so that the backward pass only scales them.

``csrc/loss_autograd.cpp`` is the same in C++, for eager mode. Neither has a ``jvp``, so forward mode raises.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .modes import no_autocast, no_saved_tensors_hooks, transforming

Tensors: TypeAlias = Sequence[Tensor | None]
Curvature: TypeAlias = Callable[[Tensors, dict[int, Tensor]], dict[int, Tensor]]
"""Takes the inputs, and cotangents of their gradients by position. Returns the Hessian's product with those."""


def gradient_needs(inputs: Tensors) -> list[bool]:
    # Under vmap, a tensor does not tell whether an outer transform wants its gradient.
    return [
        each is not None
        and each.is_floating_point()
        and (transforming() or (each.requires_grad and torch.is_grad_enabled()))
        for each in inputs
    ]


def with_gradients(
    compute: Callable[..., Sequence[Tensor]], curvature: Curvature, needs: Sequence[bool], *inputs: Tensor | None
) -> tuple[Tensor, ...]:
    """All that ``compute`` returns for the inputs: a value, one gradient for each of ``needs``, and any others.

    The value may have one entry for each set, if the inputs that need a gradient have that leading dimension too.
    """
    if torch.compiler.is_compiling() and not any(needs):
        return tuple(compute(*inputs))  # The compiler would inline ``forward``, and miscount its arguments.
    return _Finished.apply(compute, curvature, tuple(needs), *inputs)


def with_curvature(curvature: Curvature, inputs: Tensors, gradients: dict[int, Tensor]) -> tuple[Tensor, ...]:
    """The same gradients, as differentiable functions of the inputs."""
    return _Gradients.apply(curvature, tuple(gradients), *inputs, *gradients.values())


def curvature_of(gradients: Callable[[Tensors], Sequence[Tensor | None]]) -> Curvature:
    """For gradients that are themselves written in differentiable operations."""

    def curvature(inputs: Tensors, cotangents: dict[int, Tensor]) -> dict[int, Tensor]:
        def chosen(moving: dict[int, Tensor]) -> dict[int, Any]:
            found = gradients([moving.get(index, each) for index, each in enumerate(inputs)])
            return {index: found[index] for index in moving}

        found, pull_back, *_ = torch.func.vjp(chosen, {index: inputs[index] for index in cotangents})
        return pull_back({index: each.to(found[index].dtype) for index, each in cotangents.items()})[0]

    return curvature


class _Finished(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(compute: Any, curvature: Curvature, needs: tuple[bool, ...], *inputs: Any) -> tuple[Tensor, ...]:
        return tuple(compute(*inputs))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _, ctx.curvature, needs, *inputs = arguments
        ctx.count = len(inputs)
        ctx.needed = [index for index, need in enumerate(needs) if need]
        ctx.save_for_backward(*inputs, *(output[1 + index] for index in ctx.needed))
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs, gradients = saved[: ctx.count], saved[ctx.count :]
        results: list[Tensor | None] = [None] * ctx.count
        if upstream is None:
            return None, None, None, *results
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            gradients = with_curvature(ctx.curvature, inputs, dict(zip(ctx.needed, gradients, strict=True)))
        for index, gradient in zip(ctx.needed, gradients, strict=True):
            factor = upstream.reshape(upstream.shape + (1,) * (gradient.ndim - upstream.ndim)).to(gradient.dtype)
            # It is rounded to the input's dtype only after a GradScaler's factor has applied.
            results[index] = (gradient * factor).to(inputs[index].dtype)
        return None, None, None, *results


class _Gradients(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(curvature: Curvature, needed: tuple[int, ...], *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(gradient.clone() for gradient in tensors[-len(needed) :])

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.curvature, ctx.needed, *tensors = arguments
        ctx.save_for_backward(*tensors[: -len(ctx.needed)])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        with no_autocast(inputs[0].device), no_saved_tensors_hooks():
            found = ctx.curvature(inputs, dict(zip(ctx.needed, cotangents, strict=True)))
        results = [found[index].to(each.dtype) if index in found else None for index, each in enumerate(inputs)]
        return None, None, *results, *[None] * len(ctx.needed)
