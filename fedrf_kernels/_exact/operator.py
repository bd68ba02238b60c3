"""The exact quadratic form of ``tiles`` as an operator and an autograd Function.

The value is a scalar, so the forward pass computes the gradients too, and backward only scales them.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime import proofs
from .._runtime.backends import choose_backend
from .._runtime.library import define
from .._runtime.modes import no_autocast, transforming
from . import batched, tiles


def _form(
    z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, need_z: bool, need_gammas: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    with no_autocast(z.device), torch.no_grad():
        arguments = (z.contiguous(), v.contiguous(), mix, gammas.contiguous(), kernel, need_z, need_gammas)
        if z.ndim == 3:
            return batched.form(*arguments, cpp=backend == "cpp")
        if backend == "cpp" and kernel == "energy" and v.shape[1] == 2 and not need_gammas:
            a, b, c, d = (tensor[None] for tensor in arguments[:4])
            potentials, z_grad, gammas_grad = batched.form(a, b, c, d, *arguments[4:], cpp=True)
            return potentials[0], z_grad[0], gammas_grad[0]
        if backend == "triton" and (result := _proven_form(*arguments)) is not None:
            return result
        return tiles.form(*arguments, cpp=backend == "cpp")


def _proven_form(
    z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, need_z: bool, need_gammas: bool
) -> tuple[Tensor, Tensor, Tensor] | None:
    """By the Triton kernel, once it has proven itself on a small ragged input; or None."""
    from .._triton import exact

    def prove() -> None:
        samples, dim = proofs.Samples(), z.shape[1]
        rows, half = samples.like(z, proofs.FEWER_ROWS, dim), samples.like(mix, 18, 18)
        rows[-1] = rows[-2] + 1e-3  # This pair's tile takes direct differences, where the kernel calls for them.
        small = (rows, samples.like(v, len(rows), 18), half + half.T, (1 + samples.like(gammas).abs()) / dim)
        a, b, c, d = (tensor.cpu().double() for tensor in small)
        potentials, z_grad, gammas_grad = exact.form(*small, kernel, need_z, need_gammas)
        actual = [potentials, z_grad if need_z else None, gammas_grad if need_gammas else None]
        proofs.compare(actual, tiles.form(a, b, c, d, kernel, True, True, cpp=False), z.dtype)

    def run() -> tuple[Tensor, Tensor, Tensor]:
        return exact.form(z, v, mix, gammas, kernel, need_z, need_gammas)

    return proofs.guarded(z.device, ("exact", z.shape[1], len(gammas), kernel, need_z, need_gammas), prove, run)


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
        mix_grad = v.mT @ potentials
        return (mix * mix_grad).sum((-2, -1)), z_grad, 2 * potentials @ mix, mix_grad, gammas_grad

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
            g * grad.to(g.dtype)[(..., *[None] * (g.ndim - grad.ndim))] if need else None
            for g, need in zip(gradients, ctx.needs_input_grad[:4], strict=True)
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
        inputs = ctx.saved_tensors
        if inputs[0].ndim == 2:
            return None, *tiles.second_derivatives(cotangents, inputs, ctx.kernel), None, None, None, None
        sets = zip(zip(*cotangents, strict=True), zip(*inputs, strict=True), strict=True)
        parts = zip(*(tiles.second_derivatives(*each, ctx.kernel) for each in sets), strict=True)
        return None, *map(torch.stack, parts), None, None, None, None


def quadratic_form(z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, backend: str) -> Tensor:
    """Σᵢⱼ (v·mix·vᵀ)ᵢⱼ (k(zᵢ, zⱼ) − 1). ``z`` is float32 or float64; the others are float64.

    All may have one more leading dimension, for a batch of small sets.
    """
    # Under vmap, a tensor does not tell whether an outer transform wants its gradient.
    need_z, need_gammas = (transforming() or (t.requires_grad and torch.is_grad_enabled()) for t in (z, gammas))
    return _Form.apply(z, v, mix, gammas, kernel, need_z, need_gammas, choose_backend(backend, z.device, z.dtype))[0]
