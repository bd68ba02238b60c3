"""The exact quadratic form of ``_exact.tiles``, with its gradients, as one kernel.

Each program owns some rows and a run of columns, and adds to its own part of the outputs: no
atomics, and no limit on dim.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._runtime.scratch import working_bytes
from . import launch

_TILE = 64
_PROGRAMS = 512  # Enough to fill a large card.


@triton.jit
def _profile(t: tl.tensor, KERNEL: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """k(t) − 1 and dk/dt, as in ``_features.kernels``."""
    if KERNEL == "gaussian":
        k = tl.exp(-0.5 * t)
        slope = -0.5 * k
    elif KERNEL == "laplacian":
        r = tl.sqrt(t)
        k = tl.exp(-r)
        slope = tl.where(r == 0, 0.0, -0.5 * k / tl.maximum(r, 1e-30))
    elif KERNEL == "matern32":
        r = tl.sqrt(3 * t)
        k, slope = (1 + r) * tl.exp(-r), -1.5 * tl.exp(-r)
    elif KERNEL == "matern52":
        r = tl.sqrt(5 * t)
        k, slope = (1 + r + (5 / 3) * t) * tl.exp(-r), (-5 / 6) * (1 + r) * tl.exp(-r)
    elif KERNEL == "inverse_multiquadric":
        k = 1 / tl.sqrt(1 + t)
        slope = -0.5 * k * k * k
    elif KERNEL == "energy":
        k = -tl.sqrt(t)
        slope = tl.where(k == 0, 0.0, 0.5 / tl.minimum(k, -1e-30))
    else:
        tl.static_assert(KERNEL == "rational_quadratic")
        k = 1 / (1 + 0.5 * t)
        slope = -0.5 * k * k
    return k if KERNEL == "energy" else k - 1, slope


@triton.jit
def _tile(base: tl.tensor, rows: tl.tensor, end: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(
        base + rows[:, None] * width + columns[None, :], (rows[:, None] < end) & (columns[None, :] < width), 0.0
    )


@triton.jit
def _add_to(
    base: tl.tensor, rows: tl.tensor, end: tl.tensor, columns: tl.tensor, width: tl.tensor, values: tl.tensor
) -> None:
    pointers, inside = (
        base + rows[:, None] * width + columns[None, :],
        (rows[:, None] < end) & (columns[None, :] < width),
    )
    tl.store(pointers, tl.load(pointers, inside) + values, inside)


@triton.jit
def _differences(z: tl.tensor, i: tl.tensor, j: tl.tensor, n: tl.tensor, k: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(z + i * DIM + k, i < n, 0.0)[:, None] - tl.load(z + j * DIM + k, j < n, 0.0)[None, :]


@triton.jit(do_not_specialize=["n", "run", "columns"])
def form_kernel(
    z: tl.tensor,
    centered: tl.tensor,
    norms: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    gammas: tl.tensor,
    potentials: tl.tensor,
    z_grad: tl.tensor,
    gammas_grad: tl.tensor,
    n: tl.int32,
    run: tl.int32,
    columns: tl.int32,
    DIM: tl.constexpr,
    BANDS: tl.constexpr,
    KERNEL: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    i = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)
    own = tl.program_id(1).to(tl.int64) * n + i  # These rows in this run's part of the outputs.
    own_end = (tl.program_id(1).to(tl.int64) + 1) * n
    row_norms = tl.load(norms + i, i < n, 0.0)
    steepest = tl.load(gammas)
    for band in range(1, BANDS):
        steepest = tl.maximum(steepest, tl.load(gammas + band))

    for start in range(tl.program_id(1) * run, tl.minimum((tl.program_id(1) + 1) * run, n), TILE):
        j = (start + tl.arange(0, TILE)).to(tl.int64)
        gram = tl.zeros([TILE, TILE], tl.float32)
        for first in range(0, DIM, DEPTH):
            k = first + tl.arange(0, DEPTH)
            a, b = _tile(centered, i, n, k, DIM), _tile(centered, j, n, k, DIM)
            gram += tl.dot(a, tl.trans(b), input_precision="tf32x3")
        sizes = row_norms[:, None] + tl.load(norms + j, j < n, 0.0)[None, :]
        distinct = (i[:, None] < n) & (j[None, :] < n) & (i[:, None] != j[None, :])
        squares = tl.where(distinct, tl.maximum(sizes - 2 * gram, 0.0), 0.0)
        # A Gram distance errs by eps·sizes. Where that could show, the whole tile takes direct differences.
        near = distinct & (squares < 1e-2 * sizes)
        if KERNEL != "laplacian" and KERNEL != "energy":
            near = near & (sizes * steepest > 16)
        direct = tl.max(near.to(tl.int32)) > 0
        if direct:
            squares = tl.zeros([TILE, TILE], tl.float32)
            for column in range(DIM):
                difference = _differences(z, i, j, n, column, DIM)
                squares += difference * difference
            squares = tl.where(distinct, squares, 0.0)

        coefficients = tl.zeros([TILE, TILE], tl.float32)
        for first in range(0, columns, 16):
            g = first + tl.arange(0, 16)
            u, v = _tile(left, i, n, g, columns), _tile(right, j, n, g, columns)
            coefficients += tl.dot(u, tl.trans(v), input_precision="tf32x3")
        similarity, slopes = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
        for band in range(BANDS):
            gamma = tl.load(gammas + band)
            value, slope = _profile(squares * gamma, KERNEL)
            similarity += value
            slopes += gamma * slope
            if gammas_grad is not None:
                part = tl.sum(coefficients * slope * squares, 1)[:, None]
                _add_to(gammas_grad, own, own_end, band + tl.arange(0, 1), BANDS, part)
        for first in range(0, columns, 16):
            g = first + tl.arange(0, 16)
            part = tl.dot(similarity, _tile(right, j, n, g, columns), input_precision="tf32x3")
            _add_to(potentials, own, own_end, g, columns, part)

        if z_grad is not None:
            slopes = tl.where(distinct, slopes * coefficients, 0.0)
            if direct:
                for column in range(DIM):
                    pull = tl.sum(slopes * _differences(z, i, j, n, column, DIM), 1)[:, None]
                    _add_to(z_grad, own, own_end, column + tl.arange(0, 1), DIM, pull)
            else:
                totals = tl.sum(slopes, 1)[:, None]
                for first in range(0, DIM, DEPTH):
                    k = first + tl.arange(0, DEPTH)
                    towards = tl.dot(slopes, _tile(centered, j, n, k, DIM), input_precision="tf32x3")
                    _add_to(z_grad, own, own_end, k, DIM, totals * _tile(centered, i, n, k, DIM) - towards)
        tl.debug_barrier()  # Another thread may read these sums for the next tile.


def sums(
    z: Tensor,
    centered: Tensor,
    norms: Tensor,
    left: Tensor,
    right: Tensor,
    gammas: Tensor,
    kernel: str,
    need_z: bool,
    need_gammas: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Summed over the bandwidths: (K − 1)·right, a quarter of z's gradient, and that of ``gammas``. Float32 goes in."""
    (n, dim), columns, bands = z.shape, right.shape[1], len(gammas)
    tiles = triton.cdiv(n, _TILE)
    runs = max(1, min(triton.cdiv(_PROGRAMS, tiles), working_bytes() // (4 * n * (dim + 2 * columns + bands))))
    length = triton.cdiv(tiles, runs) * _TILE
    runs = triton.cdiv(n, length)
    potentials = z.new_zeros((runs, n, columns), dtype=torch.float64)
    z_grad = z.new_zeros((runs, n, dim)) if need_z else None
    gammas_grad = potentials.new_zeros((runs, n, bands)) if need_gammas else None
    tensors = (z, centered, norms, left, right, gammas, potentials, z_grad, gammas_grad)
    constants = (dim, bands, kernel, _TILE, 16 if dim <= 16 else 32)
    # One stage: a pipelined loop could read the running sums before the previous step has written them.
    launch.run(form_kernel, (tiles, runs), *tensors, n, length, columns, *constants, num_warps=8, num_stages=1)
    return (
        potentials.sum(0),
        None if z_grad is None else z_grad.sum(0),
        None if gammas_grad is None else gammas_grad.sum((0, 1)),
    )


def form(
    z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, need_z: bool, need_gammas: bool
) -> tuple[Tensor, Tensor, Tensor]:
    centered, bands = z - z.mean(0), len(gammas)
    inputs = (z, centered, centered.square().sum(1), (v @ mix).float(), v.float(), gammas.float())
    potentials, z_grad, gammas_grad = sums(*inputs, kernel, need_z, need_gammas)
    return (
        potentials / bands,
        torch.zeros_like(z) if z_grad is None else z_grad.mul_(4 / bands),
        torch.zeros_like(gammas) if gammas_grad is None else gammas_grad / bands,
    )
