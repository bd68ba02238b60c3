"""The losses of small batches, where overhead is all that counts: one fused call gives value and gradients.

It runs in eager mode only. A compiler fuses the composed loss by itself, and second derivatives come from that too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._exact.tiles import tile_rows
from .._extension import native
from .._features.bandwidth import Given, check_bands
from .._features.frequencies import Draw
from .._runtime import proofs
from .._runtime.backends import choose_backend
from .._runtime.modes import no_autocast, transforming
from .._runtime.scratch import working_bytes
from . import pool
from .composed import composed_loss
from .pair import Batch
from .settings import Outcome, Settings

_MOST_ROWS = 2048  # Of both sides, on a GPU. Some of its kernels are a single program.


def everyday_loss(batch: Batch, bandwidth: Given | str, settings: Settings) -> tuple[Tensor, Tensor | None] | None:
    """As ``composed_loss``; or None, where no fused loss applies."""
    if torch.compiler.is_compiling() or transforming() or settings.ranks is not None:
        return None
    backend = choose_backend(settings.backend, batch.x.device, batch.x.dtype)
    if backend == "reference" or (backend == "cpp" and settings.draw is not None):
        return None
    inputs = (*batch.tensors(), bandwidth if isinstance(bandwidth, Tensor) else None)
    wanted = [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs]
    needs = (wanted[0] or wanted[1], *wanted[2:])
    with torch.no_grad(), no_autocast(batch.x.device):
        outcome = (_on_cpu if backend == "cpp" else _on_gpu)(batch, bandwidth, settings, needs)
    if outcome is None:
        return None
    given = bandwidth if outcome.median is None else outcome.median
    rest = (batch.classes, batch.normalised), None if given is inputs[-1] else given, settings
    return _WithGradients.apply(outcome, rest, *inputs), outcome.median


def _on_cpu(batch: Batch, bandwidth: Given | str, settings: Settings, needs: Sequence[bool]) -> Outcome | None:
    x, y, *factors = batch.tensors()
    assert x is not None
    assert y is not None
    if settings.kernel != "gaussian" or needs[-1] or any(factor is not None for factor in factors):
        return None
    if type(x) not in (Tensor, torch.nn.Parameter) or type(y) not in (Tensor, torch.nn.Parameter):
        return None  # A subclass may have no memory of its own.
    if bandwidth == "median" and len(x) + len(y) > pool.MEDIAN_ROWS:
        bandwidth = pool.median(batch.pair())
    sigmas = bandwidth.tolist() if isinstance(bandwidth, Tensor) else () if isinstance(bandwidth, str) else bandwidth
    sigmas = sigmas if isinstance(sigmas, list | tuple) else (sigmas,)
    result = native().cpu_gaussian_mmd(x.float(), y.float(), sigmas, settings.unbiased, tile_rows(x), needs[0])
    return None if result is None else Outcome(result[0], None, (result[1], *[None] * 5))


def _on_gpu(batch: Batch, bandwidth: Given | str, settings: Settings, needs: Sequence[bool]) -> Outcome | None:
    x, draw = batch.x, settings.draw
    rows, dim, count = len(x) + len(batch.y), x.shape[1], 0 if draw is None else len(draw.tail)
    scratch = rows * (20 * dim + 4 * count + 40 * batch.classes) + count * (80 * batch.classes + 2 * dim)
    if rows > _MOST_ROWS or scratch > 2 * working_bytes() or hasattr(x, "fake_mode"):
        return None
    from .._triton import configs, everyday

    bands = bandwidth.numel() if isinstance(bandwidth, Tensor) else len(bandwidth) if type(bandwidth) is tuple else 1
    if draw is not None:
        check_bands(bands, count)
    configuration = (
        *("exact loss" if draw is None else "loss", dim, count, settings.kernel, settings.unbiased, batch.normalised),
        *((tensor.dtype, tensor.ndim) if tensor is not None else None for tensor in batch.tensors()),
        *(getattr(bandwidth, "dtype", type(bandwidth).__name__), bands, configs.group_tile(2 * batch.classes)),
        *(rows <= configs.FEW_ROWS, configs.pinned_tiles(), *needs),
    )

    def prove() -> None:
        _prove(batch, bandwidth, settings, needs, 131 if rows <= configs.FEW_ROWS else 333, bands)

    return proofs.guarded(x.device, configuration, prove, lambda: everyday.loss(batch, bandwidth, settings, needs))


def _prove(
    batch: Batch, bandwidth: Given | str, settings: Settings, needs: Sequence[bool], rows: int, bands: int
) -> None:
    """Compare the fused loss with the composed one, on a small ragged batch of the same kind."""
    from .._triton import everyday

    samples, dim, classes = proofs.Samples(), batch.x.shape[1], min(batch.classes, 18)
    small = []
    for place, tensor in enumerate(batch.tensors()):
        side, size = place % 2, (rows - 60, 60)[place % 2]
        if place < 2:
            values = samples.normal(size, dim) + 0.5 * side
        elif tensor is not None and tensor.ndim == 2:
            values = samples.normal(size, classes).abs().ceil()
        else:
            values = torch.arange(size, device="cpu") % classes if place > 3 else samples.normal(size).abs().floor()
        small.append(None if tensor is None else values.to(tensor.device, tensor.dtype))
    sigmas = tuple((1 + band / bands) * dim**0.5 for band in range(bands))
    if isinstance(bandwidth, Tensor):
        bandwidth = torch.tensor(sigmas, device="cpu").to(bandwidth.device, bandwidth.dtype)
    elif not isinstance(bandwidth, str):
        bandwidth = sigmas
    draw = settings.draw and Draw(samples.like(settings.draw.omega), 1 + samples.like(settings.draw.tail) / 8)
    settings = settings._replace(draw=draw)
    actual = everyday.loss(Batch(*small, classes, batch.normalised), bandwidth, settings, needs)  # type: ignore[call-arg, arg-type]

    wide = [proofs.in_float64(tensor) for tensor in (*small, bandwidth if isinstance(bandwidth, Tensor) else None)]
    on_cpu = settings._replace(draw=draw and Draw(draw.omega.cpu(), draw.tail.cpu()), backend="reference")
    rest = (classes, batch.normalised), None if isinstance(bandwidth, Tensor) else bandwidth, on_cpu
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        value, (x_grad, y_grad, *others) = _composed_gradients(wide, rest, (needs[0], *needs), None)
    rows_grad = torch.cat([x_grad, y_grad]) if x_grad is not None and y_grad is not None else None
    proofs.compare([actual.value, *actual.gradients], [value, rows_grad, *others], batch.x.dtype)


def _composed_gradients(
    inputs: Sequence[Tensor | None], rest: Any, needs: Sequence[bool], upstream: Tensor | None
) -> tuple[Tensor, list[Tensor | None]]:
    """With ``upstream``, as a graph. Views keep the inputs apart, where one was computed from another."""
    options, bandwidth, settings = rest
    *tensors, sigmas = views = [
        tensor.view_as(tensor).requires_grad_() if need and tensor is not None else tensor
        for tensor, need in zip(inputs, needs, strict=True)
    ]
    value, _ = composed_loss(Batch(*tensors, *options), sigmas if bandwidth is None else bandwidth, settings)  # type: ignore[arg-type]
    wanted = [view for view, need in zip(views, needs, strict=True) if need and view is not None]
    grads = iter(torch.autograd.grad(value, wanted, upstream, create_graph=upstream is not None) if wanted else ())
    return value, [next(grads) if need else None for need in needs]


class _WithGradients(torch.autograd.Function):
    """Ties a finished value and its finished gradients to the inputs they came from."""

    @staticmethod
    def forward(ctx: Any, outcome: Outcome, rest: Any, *inputs: Tensor | None) -> Tensor:
        ctx.rest = rest
        ctx.save_for_backward(*inputs, *outcome.gradients)
        return outcome.value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        inputs, (rows_grad, *others) = saved[:7], saved[7:]
        if torch.is_grad_enabled():
            return None, None, *_composed_gradients(inputs, ctx.rest, needs, upstream)[1]
        sides = (None, None)
        if needs[0] or needs[1]:
            sides = _times(rows_grad, upstream, inputs[0]).split([len(inputs[0]), len(inputs[1])])
        rest = (
            _times(grad, upstream, like).reshape(like.shape).to(like.device) if need else None
            for grad, like, need in zip(others, inputs[2:], needs[2:], strict=True)
        )
        return None, None, *sides, *rest


def _times(grad: Tensor, upstream: Tensor, like: Tensor) -> Tensor:
    """In the input's dtype, but rounded only after a GradScaler's factor has applied."""
    if grad.dtype == like.dtype or transforming() or torch._C._functorch.is_legacy_batchedtensor(upstream):
        return (grad * upstream).to(like.dtype)
    return torch.mul(grad, upstream, out=grad.new_empty(grad.shape, dtype=like.dtype))
