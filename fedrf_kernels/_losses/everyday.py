"""The losses of small batches, where overhead is all that counts: one fused call gives value and gradients.

It runs in eager mode only. A compiler fuses the composed loss by itself, and second derivatives come from that too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._exact.tiles import tile_rows
from .._extension import native
from .._features.bandwidth import Given, check_bands
from .._features.frequencies import Draw
from .._features.kernels import KERNELS
from .._runtime import proofs
from .._runtime.backends import choose_backend
from .._runtime.modes import needs_gradient, no_autocast, transforming
from .._runtime.scratch import working_bytes
from . import pool
from .composed import composed_loss
from .pair import Batch, Pair
from .sets import groups_loss
from .settings import Outcome, Settings

_MOST_ROWS = 2048  # Of both sides, on a GPU. Some of its kernels are a single program.


def everyday_loss(batch: Batch, bandwidth: Given | str, settings: Settings) -> tuple[Tensor, Tensor | None] | None:
    """As ``composed_loss``; or None, where no fused loss applies."""
    backend = _backend(batch.x, settings)
    inputs = (*batch.tensors(), bandwidth if isinstance(bandwidth, Tensor) else None)
    if backend is None or (backend == "cpp" and any(tensor is not None for tensor in inputs[2:6])):
        return None
    wanted = [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs]
    needs = (wanted[0] or wanted[1], *wanted[2:])
    with torch.no_grad():
        if backend == "cpp":
            outcome = _on_cpu(batch.x, batch.y, None, bandwidth, settings, needs)
        else:
            with no_autocast(batch.x.device):
                outcome = _on_gpu(batch, bandwidth, settings, needs)
    if outcome is None:
        return None
    compose = _composer(batch.classes, batch.normalised, bandwidth, settings)
    return _WithGradients.apply(outcome, compose, *inputs), outcome.median


def everyday_groups_loss(
    x: Tensor, groups: Tensor, count: int | None, bandwidth: Given | str, settings: Settings
) -> tuple[Tensor, Tensor | None] | None:
    """As ``groups_loss``; or None."""
    if _backend(x, settings) != "cpp" or (count is not None and not 0 <= groups.min() <= groups.max() < count):
        return None
    needs, nothing = (needs_gradient(x), isinstance(bandwidth, Tensor) and needs_gradient(bandwidth)), x.detach()[:0]
    with torch.no_grad():
        outcome = _on_cpu(x, nothing, groups.long().contiguous(), bandwidth, settings, needs)
    if outcome is None:
        return None

    def compose(x: Tensor, *_: None) -> Tensor:
        return groups_loss(x, groups, count, bandwidth, settings)[0]

    return _WithGradients.apply(outcome, compose, x, nothing, *[None] * 5), outcome.median


def _backend(x: Tensor, settings: Settings) -> str | None:
    if torch.compiler.is_compiling() or transforming() or settings.ranks is not None:
        return None
    backend = choose_backend(settings.backend, x.device, x.dtype)
    fused = settings.draw is None and settings.kernel == "gaussian" if backend == "cpp" else settings.kernel in KERNELS
    return backend if fused and backend != "reference" else None


def _composer(classes: int, normalised: bool, bandwidth: Given | str, settings: Settings) -> Callable[..., Tensor]:
    """The composed loss as a function of a batch's six tensors and of the bandwidth, if that is a tensor."""

    def compose(*inputs: Any) -> Tensor:
        batch = Batch(*inputs[:6])._replace(classes=classes, normalised=normalised)
        return composed_loss(batch, bandwidth if inputs[6] is None else inputs[6], settings)[0]

    return compose


def _on_cpu(
    x: Tensor, y: Tensor, groups: Tensor | None, bandwidth: Given | str, settings: Settings, needs: Sequence[bool]
) -> Outcome | None:
    if needs[-1] or type(x) not in (Tensor, torch.nn.Parameter) or type(y) not in (Tensor, torch.nn.Parameter):
        return None  # A subclass may have no memory of its own.
    x, y, n = x.float().contiguous(), y.float().contiguous(), x.shape[0]
    median = pool.median(Pair(x, y)) if isinstance(bandwidth, str) and n + y.shape[0] > pool.MEDIAN_ROWS else None
    given = bandwidth if median is None else median
    sigmas = given.tolist() if isinstance(given, Tensor) else () if isinstance(given, str) else given
    sigmas = sigmas if isinstance(sigmas, list | tuple) else (sigmas,)
    with no_autocast(x.device):
        result = native().cpu_gaussian_mmd(x, y, groups, sigmas, settings.unbiased, tile_rows(x), needs[0])
    if result is None:
        return None
    value, rows_grad, sigma = result
    if settings.scale_free:
        native().cpu_remove_scaling(x, y, rows_grad[:n], rows_grad[n:])
    return Outcome(value, sigma if isinstance(bandwidth, str) else None, (rows_grad, *[None] * 5))


def _on_gpu(batch: Batch, bandwidth: Given | str, settings: Settings, needs: Sequence[bool]) -> Outcome | None:
    x, draw = batch.x, settings.draw
    rows, dim, count = len(x) + len(batch.y), x.shape[1], 0 if draw is None else len(draw.tail)
    scratch = rows * (20 * dim + 4 * count + 40 * batch.classes) + count * (80 * batch.classes + 2 * dim)
    if rows > _MOST_ROWS or scratch > 2 * working_bytes() or hasattr(x, "fake_mode"):
        return None
    from .._triton import configs
    from . import launches

    bands = bandwidth.numel() if isinstance(bandwidth, Tensor) else len(bandwidth) if type(bandwidth) is tuple else 1
    if draw is not None:
        check_bands(bands, count)
    configuration = (
        *("exact loss" if draw is None else "loss", dim, count, settings.kernel, settings.unbiased, batch.normalised),
        *((tensor.dtype, tensor.ndim) if tensor is not None else None for tensor in batch.tensors()),
        *(getattr(bandwidth, "dtype", type(bandwidth).__name__), bands, configs.group_tile(2 * batch.classes)),
        *(rows <= configs.FEW_ROWS, configs.pinned_tiles(), settings.scale_free, *needs),
    )

    def prove() -> None:
        size = proofs.FEWER_ROWS if rows <= configs.FEW_ROWS else proofs.MORE_ROWS
        _prove(batch, bandwidth, settings, needs, size, bands)

    return proofs.guarded(x.device, configuration, prove, lambda: launches.loss(batch, bandwidth, settings, needs))


def _prove(
    batch: Batch, bandwidth: Given | str, settings: Settings, needs: Sequence[bool], rows: int, bands: int
) -> None:
    """Compare the fused loss with the composed one, on a small ragged batch of the same kind."""
    from . import launches

    samples, dim, classes = proofs.Samples(), batch.x.shape[1], min(batch.classes, 18)
    small = []
    for place, tensor in enumerate(batch.tensors()):
        side, size = place % 2, (rows - 60, 60)[place % 2]
        if place < 2:
            values = samples.normal(size, dim) + side
        elif tensor is not None and tensor.ndim == 2:
            values = samples.normal(size, classes).abs().ceil()
        else:
            values = torch.arange(size, device="cpu") % classes if place > 3 else samples.normal(size).abs().floor()
        small.append(None if tensor is None else values.to(tensor.device, tensor.dtype))
    # At σ = √dim the loss peaks, and a gradient of nearly 0 has no relative error to speak of.
    sigmas = tuple((2 + band / bands) * dim**0.5 for band in range(bands))
    if isinstance(bandwidth, Tensor):
        bandwidth = torch.tensor(sigmas, device="cpu").to(bandwidth.device, bandwidth.dtype)
    elif not isinstance(bandwidth, str):
        bandwidth = sigmas
    draw = settings.draw and Draw(samples.like(settings.draw.omega), 1 + samples.like(settings.draw.tail) / 8)
    settings = settings._replace(draw=draw)
    actual = launches.loss(Batch(*small, classes, batch.normalised), bandwidth, settings, needs)  # type: ignore[call-arg, arg-type]

    wide = [proofs.in_float64(tensor) for tensor in (*small, bandwidth if isinstance(bandwidth, Tensor) else None)]
    on_cpu = settings._replace(draw=draw and Draw(draw.omega.cpu(), draw.tail.cpu()), backend="reference")
    compose = _composer(classes, batch.normalised, bandwidth, on_cpu)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        value, (x_grad, y_grad, *others) = _composed_gradients(wide, compose, (needs[0], *needs), None)
    rows_grad = torch.cat([x_grad, y_grad]) if x_grad is not None and y_grad is not None else None
    proofs.compare([actual.value, *actual.gradients], [value, rows_grad, *others], batch.x.dtype)


def _composed_gradients(
    inputs: Sequence[Tensor | None], compose: Callable[..., Tensor], needs: Sequence[bool], upstream: Tensor | None
) -> tuple[Tensor, list[Tensor | None]]:
    """With ``upstream``, as a graph. Views keep the inputs apart, where one was computed from another."""
    views = [
        tensor.view_as(tensor).requires_grad_() if need and tensor is not None else tensor
        for tensor, need in zip(inputs, needs, strict=True)
    ]
    value = compose(*views)
    wanted = [view for view, need in zip(views, needs, strict=True) if need and view is not None]
    grads = iter(torch.autograd.grad(value, wanted, upstream, create_graph=upstream is not None) if wanted else ())
    return value, [next(grads) if need else None for need in needs]


class _WithGradients(torch.autograd.Function):
    """Ties a finished value and its finished gradients to the inputs they came from."""

    @staticmethod
    def forward(ctx: Any, outcome: Outcome, compose: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        ctx.compose = compose
        ctx.save_for_backward(*inputs, *outcome.gradients)
        return outcome.value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        inputs, (rows_grad, *others) = saved[:7], saved[7:]
        if torch.is_grad_enabled():
            return None, None, *_composed_gradients(inputs, ctx.compose, needs, upstream)[1]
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
