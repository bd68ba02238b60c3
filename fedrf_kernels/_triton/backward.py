"""The sketch's gradients.

With upstream gradients a and b of the cosines and sines, a phase's slope is Σ_groups w·(b·cos z − a·sin z).
Then dx = (scale · slope) Ω, dΩ = (scale · slope)ᵀ x and dw = a·cos z + b·sin z.
"""

import triton
import triton.language as tl

from .planes import LONGEST_SUM, dot_planes, inner_products, load_planes, long_product, narrow, to_planes
from .trig import TURN, cos, sin


@triton.jit
def _group_slopes(
    z: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    a, b = tl.zeros_like(z), tl.zeros_like(z)
    for start in range(0, groups, 16):
        g = start + tl.arange(0, 16)
        inside = (i[:, None] < rows) & (g[None, :] < groups)
        weight = tl.load(weights + i[:, None].to(tl.int64) * groups + g[None, :], inside, 0.0)
        pointers, inside = grad + g[:, None].to(tl.int64) * 2 * N + j[None, :], (g[:, None] < groups) & (j[None, :] < N)
        a = tl.dot(weight, tl.load(pointers, inside, 0.0), a, input_precision=PRECISION)
        b = tl.dot(weight, tl.load(pointers + N, inside, 0.0), b, input_precision=PRECISION)
    return b * cos(z) - a * sin(z)


@triton.jit
def _apply_weights(
    values: tl.tensor, weights: tl.tensor, i: tl.tensor, rows: tl.tensor, groups: tl.tensor, GROUPED: tl.constexpr
) -> tl.tensor:
    """Multiply by a single group's weights. Rows of weight 0, which may hold NaN, become 0."""
    if GROUPED:
        largest = tl.zeros([i.shape[0]], tl.float32)
        for start in range(0, groups, 16):
            g = start + tl.arange(0, 16)
            inside = (i[:, None] < rows) & (g[None, :] < groups)
            weight = tl.load(weights + i[:, None].to(tl.int64) * groups + g[None, :], inside, 0.0)
            largest += tl.sum(tl.abs(weight), 1)
        values = tl.where(largest[:, None] == 0, 0.0, values)
    elif weights is not None:
        weight = tl.load(weights + i, i < rows, 0.0)[:, None]
        values = tl.where(weight == 0, 0.0, values * weight)
    return values


@triton.jit(do_not_specialize=["rows", "groups"])
def fused_kernel(
    x: tl.tensor,
    omega: tl.tensor,
    scale: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    x_grad: tl.tensor,
    rows: tl.int32,
    groups: tl.int32,
    x_plane: int,
    omega_plane: int,
    normaliser: float,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    X_SPLIT: tl.constexpr,
    OMEGA_SPLIT: tl.constexpr,
    PRECISION: tl.constexpr,
    GROUPED: tl.constexpr,
    DIM: tl.constexpr,
    LENGTH: tl.constexpr,
    FREQUENCIES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """dx for narrow samples, which stay on chip with their gradient while the frequencies stream past.

    For one group ``grad`` holds (r, φ), with b·cos z − a·sin z = r·sin(φ − z): one sine per element.
    A second accumulator would not fit the registers. So ``x_grad`` is (parts, rows, DIM), a part for each LENGTH
    frequencies.
    """
    part = tl.program_id(1)
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    k = tl.arange(0, WIDTH)
    high, low = load_planes(x, x_plane, i, rows, k, WIDTH, X_SPLIT)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(0, LENGTH, FREQUENCIES):
        j = tl.multiple_of(part * LENGTH + start, 16) + tl.arange(0, FREQUENCIES)
        w, w_low = load_planes(omega, omega_plane, j, N, k, WIDTH, OMEGA_SPLIT)
        scales = tl.load(scale + j, j < N, 0.0)[None, :]
        product = tl.zeros([ROWS, FREQUENCIES], tl.float32)
        z = dot_planes(high, low, tl.trans(w), tl.trans(w_low), product, X_SPLIT, OMEGA_SPLIT) * scales
        if not GROUPED:
            amplitude = tl.load(grad + j, j < N, 0.0)[None, :]
            slopes = (amplitude * scales) * sin(tl.load(grad + N + j, j < N, 0.0)[None, :] - z)
        else:
            slopes = scales * _group_slopes(z, weights, grad, i, j, rows, groups, N, PRECISION)
        slopes_high, slopes_low = to_planes(slopes, X_SPLIT)
        total = dot_planes(slopes_high, slopes_low, w, w_low, total, X_SPLIT, OMEGA_SPLIT)
    total = _apply_weights(total * normaliser, weights, i, rows, groups, GROUPED)
    pointers = x_grad + (part.to(tl.int64) * rows + i[:, None]) * DIM + k[None, :]
    tl.store(pointers, narrow(total, x_grad.dtype.element_ty), (i[:, None] < rows) & (k[None, :] < DIM))


@triton.jit(do_not_specialize=["rows", "groups", "kept"])
def slopes_kernel(
    x: tl.tensor,
    omega: tl.tensor,
    scale: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    phases: tl.tensor,
    out: tl.tensor,
    kept: tl.int32,
    rows: tl.int32,
    groups: tl.int32,
    x_plane: int,
    omega_plane: int,
    normaliser: float,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    X_SPLIT: tl.constexpr,
    OMEGA_SPLIT: tl.constexpr,
    PRECISION: tl.constexpr,
    FREQUENCIES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """scale · slope to ``out``, (rows, planes, N), to be multiplied by Ω or x."""
    across: tl.constexpr = (N + FREQUENCIES - 1) // FREQUENCIES
    i = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    j = tl.program_id(0) % across * FREQUENCIES + tl.arange(0, FREQUENCIES)
    inside = (i[:, None] < rows) & (j[None, :] < N)
    scales = tl.load(scale + j, j < N, 0.0)[None, :]
    if phases is None:
        z = inner_products(x, x_plane, i, rows, omega, omega_plane, j, N, WIDTH, DEPTH, X_SPLIT, OMEGA_SPLIT) * scales
    elif kept != 0:
        z = tl.load(phases + i[:, None].to(tl.int64) * N + j[None, :], inside, 0.0).to(tl.float32) * TURN
    else:
        z = inner_products(x, x_plane, i, rows, omega, omega_plane, j, N, WIDTH, DEPTH, X_SPLIT, OMEGA_SPLIT) * scales
    if not GROUPED:
        a, b = tl.load(grad + j, j < N, 0.0)[None, :], tl.load(grad + N + j, j < N, 0.0)[None, :]
        slopes = b * cos(z) - a * sin(z)
    else:
        slopes = _group_slopes(z, weights, grad, i, j, rows, groups, N, PRECISION)
    high, low = to_planes(_apply_weights(slopes * (scales * normaliser), weights, i, rows, groups, GROUPED), X_SPLIT)
    pointers = out + i[:, None].to(tl.int64) * (2 * N if X_SPLIT else N) + j[None, :]
    tl.store(pointers, high, inside)
    if X_SPLIT:
        tl.store(pointers + N, low, inside)


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    slopes: tl.tensor,
    omega: tl.tensor,
    x_grad: tl.tensor,
    rows: tl.int32,
    N: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    X_SPLIT: tl.constexpr,
    OMEGA_SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """dx for wide samples, from the slopes. cuBLAS would take all N terms into one accumulator."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    i = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    k = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    # Rows and columns past the end read others again, and are not stored.
    own = slopes + tl.minimum(i, rows - 1) * (2 * N if X_SPLIT else N)
    total = long_product(
        own, N, omega, N * WIDTH, N, (N + STEP - 1) // STEP, LONGEST_SUM // STEP, None, k % WIDTH,
        WIDTH, STEP, True, X_SPLIT, OMEGA_SPLIT,
    )  # fmt: skip
    tl.store(x_grad + i * DIM + k[None, :], narrow(total, x_grad.dtype.element_ty), (i < rows) & (k[None, :] < DIM))


@triton.jit(do_not_specialize=["rows", "groups"])
def weights_kernel(
    x: tl.tensor,
    omega: tl.tensor,
    scale: tl.tensor,
    grad: tl.tensor,
    weights_grad: tl.tensor,
    rows: tl.int32,
    groups: tl.int32,
    x_plane: int,
    omega_plane: int,
    normaliser: float,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    X_SPLIT: tl.constexpr,
    OMEGA_SPLIT: tl.constexpr,
    PRECISION: tl.constexpr,
    FREQUENCIES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    g = tl.program_id(1) * 16 + tl.arange(0, 16)
    total = tl.zeros([ROWS, 16], tl.float32)
    for start in range(0, N, FREQUENCIES):
        j = start + tl.arange(0, FREQUENCIES)
        product = inner_products(x, x_plane, i, rows, omega, omega_plane, j, N, WIDTH, DEPTH, X_SPLIT, OMEGA_SPLIT)
        z = product * tl.load(scale + j, j < N, 0.0)[None, :]
        pointers, inside = grad + g[None, :].to(tl.int64) * 2 * N + j[:, None], (j[:, None] < N) & (g[None, :] < groups)
        part = tl.dot(cos(z), tl.load(pointers, inside, 0.0), input_precision=PRECISION)
        total += tl.dot(sin(z), tl.load(pointers + N, inside, 0.0), part, input_precision=PRECISION)
    pointers = weights_grad + i[:, None].to(tl.int64) * groups + g[None, :]
    tl.store(pointers, total * normaliser, (i[:, None] < rows) & (g[None, :] < groups))
