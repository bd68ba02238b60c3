"""The exact quadratic form of ``_exact_tiles`` as an operator and an autograd Function.

The value is a scalar, so the forward pass computes the gradients too, and backward only scales them.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime.backends import choose_backend
from .._runtime.library import define
from .._runtime.modes import no_autocast, transforming
from . import tiles


def _form(
    z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, need_z: bool, need_gammas: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    with no_autocast(z.device), torch.no_grad():
        arguments = (z.contiguous(), v.contiguous(), mix, gammas.contiguous(), kernel, need_z, need_gammas)
        if backend == "triton":
            from .._triton import proven

            if (result := proven.exact_form(*arguments)) is not None:
                return result
        return tiles.form(*arguments, cpp=backend == "cpp")


def _fake_form(z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    return v.new_empty(v.shape), z.new_empty(z.shape), gammas.new_empty(gammas.shape)


kernel_form = define(
    "kernel_form(Tensor z, Tensor v, Tensor mix, Tensor gammas, str kernel, bool need_z, bool need_gammas,"
    " str backend) -> (Tensor, Tensor, Tensor)",
    _form,
    _fake_form,
)


class _Form(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, need_z: bool, need_gammas: bool, backend: str
    ) -> tuple[Tensor, ...]:
        potentials, z_grad, gammas_grad = kernel_form(z, v, mix, gammas, kernel, need_z, need_gammas, backend)
        mix_grad = v.T @ potentials
        return (mix * mix_grad).sum(), z_grad, 2 * potentials @ mix, mix_grad, gammas_grad

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs[:4], *output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.kernel = inputs[4]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = saved[4:]
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            gradients = _Gradients.apply(ctx.kernel, *saved)
        scaled = (
            g * grad.to(g.dtype) if need else None for g, need in zip(gradients, ctx.needs_input_grad[:4], strict=True)
        )
        return *scaled, None, None, None, None


class _Gradients(torch.autograd.Function):
    """Ties the finished gradients to the inputs they came from, for second derivatives."""

    generate_vmap_rule = True

    @staticmethod
    def forward(kernel: str, *saved: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.clone() for gradient in saved[4:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.kernel = inputs[0]
        ctx.save_for_backward(*inputs[1:5])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return None, *tiles.second_derivatives(cotangents, ctx.saved_tensors, ctx.kernel), None, None, None, None


def quadratic_form(z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, backend: str) -> Tensor:
    """Σᵢⱼ (v·mix·vᵀ)ᵢⱼ (k(zᵢ, zⱼ) − 1). ``z`` is float32 or float64; the others are float64."""
    # Under vmap, a tensor does not tell whether an outer transform wants its gradient.
    need_z, need_gammas = (transforming() or (t.requires_grad and torch.is_grad_enabled()) for t in (z, gammas))
    return _Form.apply(z, v, mix, gammas, kernel, need_z, need_gammas, choose_backend(backend, z.device, z.dtype))[0]
