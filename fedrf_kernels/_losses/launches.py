"""A small batch's whole loss and its gradients in about ten launches, where launches are all that takes time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from .._features.bandwidth import Given, as_vector
from .._triton import batch as kernels
from .._triton import configs, estimate, exact, launch
from .pair import Batch
from .settings import Outcome, Settings


class _Prepared(NamedTuple):
    x: Tensor
    y: Tensor
    active: Tensor
    columns: Tensor
    table: Tensor
    sigmas: Tensor | None
    numbers: tuple[float, ...] | None
    """The bandwidths are in one of these two."""
    bands: int
    classes: int
    modes: tuple[bool, bool]
    """Unbiased, and normalised."""


def _soft(labels: Tensor | None) -> bool:
    return labels is not None and labels.ndim == 2


def loss(batch: Batch, bandwidth: Given | str, settings: Settings, needs: Sequence[bool]) -> Outcome:
    """``needs`` says which gradients to compute, in the order of ``Outcome.gradients``."""
    x, y, *factors = (None if tensor is None else tensor.contiguous() for tensor in batch.tensors())
    assert x is not None
    assert y is not None
    n, m, classes, modes = len(x), len(y), int(batch.classes), (settings.unbiased, batch.normalised)
    columns = x.new_empty((n + m, 2 * classes), dtype=torch.float32)
    table = x.new_empty((kernels.FIELDS, 2 * classes), dtype=torch.float64)
    index = x.new_empty(2 + 2 * (n + m), dtype=torch.int32)
    kinds = (_soft(batch.x_labels), _soft(batch.y_labels), *modes)
    launch.run(kernels.columns_kernel, (1,), columns, *factors, table, index, n, m, classes, *kinds, num_stages=1)

    median = _median(x, y, index) if isinstance(bandwidth, str) else None
    given = bandwidth if median is None else median
    assert not isinstance(given, str)
    sigmas = as_vector(given, given.dtype, x.device).contiguous() if isinstance(given, Tensor) else None
    numbers = None if isinstance(given, Tensor) else given if isinstance(given, tuple) else (given,)
    bands = len(numbers or ()) if sigmas is None else len(sigmas)
    prepared = _Prepared(x, y, index, columns, table, sigmas, numbers, bands, classes, modes)

    value = columns.new_empty(())
    direct, pulls = (torch.empty_like(columns), torch.empty_like(table)) if any(needs[1:5]) else (None, None)
    compute = _exact if settings.draw is None else _random
    rows_grad, sigmas_grad = compute(prepared, settings, value, direct, pulls, needs[0], needs[5])
    if settings.scale_free and rows_grad is not None:
        programs = triton.cdiv(x.shape[1], 32)
        tensors, sizes = (
            (x, y, index, rows_grad, columns.new_empty(2 * programs)),
            (n, m, rows_grad.stride(0), x.shape[1]),
        )
        for apply in (False, True):
            launch.run(estimate.spread_kernel, (programs,), *tensors, *sizes, apply, 128, 32, num_stages=1)

    grads = [
        columns.new_empty(factor.shape) if need and factor is not None else None
        for factor, need in zip(factors, needs[1:5], strict=True)
    ]
    for side, (first, rows) in enumerate(((0, n), (n, m))):
        if needs[1 + side] or needs[3 + side]:
            own = (direct, pulls, *factors[side::2], *grads[side::2], first, rows, classes, side)
            launch.run(estimate.factors_kernel, (triton.cdiv(rows, 32),), *own, kinds[side], 32)
    return Outcome(value, median, (rows_grad, *grads, sigmas_grad))


def _median(x: Tensor, y: Tensor, index: Tensor) -> Tensor:
    squares, median = (x.new_empty(shape, dtype=torch.float32) for shape in ((kernels.PAIRS.value,), ()))
    grid = (kernels.SLOTS.value // (side := configs.pair_tile()),) * 2
    launch.run(kernels.distances_kernel, grid, x, y, index, squares, len(x), len(y), x.shape[1], side)
    launch.run(kernels.median_kernel, (1,), squares, median, num_warps=16)
    return median


def _random(
    given: _Prepared,
    settings: Settings,
    value: Tensor,
    direct: Tensor | None,
    pulls: Tensor | None,
    need_rows: bool,
    need_sigmas: bool,
) -> tuple[Tensor | None, Tensor | None]:
    assert settings.draw is not None
    x, y, index, columns, table, sigmas, numbers, bands, classes, modes = given
    (omega, tail), rows, dim = settings.draw, len(columns), x.shape[1]
    count, shape = len(tail), configs.shape(rows, dim, x.dtype, omega.dtype, 2 * classes)
    planes, scale = omega.new_empty((1 + shape.x_split, rows, shape.width)), torch.empty_like(tail)
    padded = None if launch.is_plane(omega, shape.width) else omega.new_empty((count, shape.width))
    depth = min(shape.width, 64)
    launch.run(
        kernels.planes_kernel,
        (triton.cdiv(max(rows, count), 64), shape.width // depth),
        *(x, y, index, omega.contiguous(), tail, sigmas, numbers, planes, padded, scale),
        *(len(x), len(y), rows * shape.width, count, bands, dim, shape.width),
        *(shape.x_split, x.dtype == torch.float32, 64, depth),
    )
    omega = omega if padded is None else padded
    operands = launch.Operands(rows, planes, omega, columns, scale, 1.0, shape)
    sums = operands.sums()
    grad = sums.new_empty(sums.shape[1:])
    tensors = (sums, table, value, grad, pulls)
    launch.run(estimate.sketches_kernel, (1,), *tensors, len(sums), classes, count, *modes, 2048, num_warps=8)

    rows_grad = sigmas_grad = None
    if need_rows:
        product = launch.mm(operands.slopes(grad).view(-1, count), omega).view(rows, -1, shape.width)[..., :dim]
        rows_grad = product.sum(1) if shape.x_split else product[:, 0]
    if direct is not None:
        operands.weights_grad(grad, direct)
    if need_sigmas:
        by_scale = launch.scale_grad(grad, operands.sums(moment=True).sum(0)).mul_(scale)
        by_band = torch.nn.functional.pad(by_scale, (0, -count % bands)).view(-1, bands).sum(0)
        sigmas_grad = by_band.div_(sigmas).neg_()  # type: ignore[arg-type]
    return rows_grad, sigmas_grad


def _exact(
    given: _Prepared,
    settings: Settings,
    value: Tensor,
    direct: Tensor | None,
    pulls: Tensor | None,
    need_rows: bool,
    need_sigmas: bool,
) -> tuple[Tensor | None, Tensor | None]:
    x, y, index, columns, table, sigmas, numbers, bands, classes, modes = given
    rows, dim = len(columns), x.shape[1]
    shapes = ((rows, dim), (rows, dim), (rows,), columns.shape, (bands,))
    z, centered, norms, left, gammas = (columns.new_empty(shape) for shape in shapes)
    launch.run(
        kernels.rows_kernel,
        (triton.cdiv(rows, 16),),
        *(x, y, index, columns, table, sigmas, numbers, z, centered, norms, left, gammas),
        *(len(x), len(y), classes, bands, dim, direct is not None, 16),
    )
    potentials, rows_grad, gammas_grad = exact.sums(
        z, centered, norms, left, columns, gammas, settings.kernel, need_rows, need_sigmas
    )
    tensors = (potentials, columns, norms, table, value, direct, pulls)
    launch.run(
        estimate.potentials_kernel,
        (1,),
        *tensors,
        rows,
        classes,
        bands,
        *modes,
        int(settings.kernel != "energy"),
        128,
        num_warps=8,
    )
    # dγ/dσ = −2γ/σ, and ``left`` has a factor 4 too many for this sum.
    return rows_grad, None if gammas_grad is None else gammas_grad.mul_(gammas).div_(sigmas).mul_(-0.5)  # type: ignore[arg-type]
