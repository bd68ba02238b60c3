"""The sketch. Each program owns some frequencies and a run of rows, and writes partial sums: no atomics."""

import triton
import triton.language as tl

from .planes import dot_planes, inner_products, load_planes
from .trig import cos, fraction_of_turn, sin


@triton.jit(do_not_specialize=["run", "keep", "rows", "groups"])
def sketch_kernel(
    x: tl.tensor,
    omega: tl.tensor,
    scale: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    phases: tl.tensor,
    run: tl.int32,
    keep: tl.int32,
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
    MOMENT: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    BY_ROWS: tl.constexpr,
    FREQUENCIES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """``sums`` is (runs, groups, 2N). With MOMENT each term is multiplied by xΩᵀ, for the scale's gradient."""
    j = tl.program_id(0) * FREQUENCIES + tl.arange(0, FREQUENCIES)
    g = tl.program_id(2) * GROUP_TILE + tl.arange(0, GROUP_TILE)
    begin = tl.program_id(1) * run
    end = tl.minimum(begin + run, rows)
    scales = tl.load(scale + j, j < N, 0.0)[:, None]
    if WIDTH == DEPTH:
        w, w_low = load_planes(omega, omega_plane, j, N, tl.arange(0, DEPTH), WIDTH, OMEGA_SPLIT)
    if GROUP_TILE == 1:
        cos_sum = tl.zeros([FREQUENCIES], tl.float32)
    else:
        cos_sum = tl.zeros([FREQUENCIES, GROUP_TILE], tl.float32)
    sin_sum = cos_sum

    # BY_ROWS, each thread holds many frequencies, whose running sums would spill. A run is then a single tile.
    for step in range(1 if BY_ROWS else tl.cdiv(end - begin, ROWS)):
        i = begin + step * ROWS + tl.arange(0, ROWS)
        if WIDTH == DEPTH:
            high, low = load_planes(x, x_plane, i, end, tl.arange(0, DEPTH), WIDTH, X_SPLIT)
            product = tl.zeros([FREQUENCIES, ROWS], tl.float32)
            product = dot_planes(w, w_low, tl.trans(high), tl.trans(low), product, OMEGA_SPLIT, X_SPLIT)
        elif BY_ROWS:  # The accumulator has the samples as its rows. Transposing it moves no data.
            product = inner_products(x, x_plane, i, end, omega, omega_plane, j, N, WIDTH, DEPTH, X_SPLIT, OMEGA_SPLIT)
            product = tl.trans(product)
        else:
            product = inner_products(omega, omega_plane, j, N, x, x_plane, i, end, WIDTH, DEPTH, OMEGA_SPLIT, X_SPLIT)
        if phases is not None:
            if (keep != 0) & (tl.program_id(2) == 0):
                pointers = phases + (begin + step * ROWS).to(tl.int64) * N + (tl.arange(0, ROWS) * N + j[:, None])
                tl.store(pointers, fraction_of_turn(product * scales), (i[None, :] < end) & (j[:, None] < N))

        if GROUP_TILE > 1:
            inside = (i[:, None] < end) & (g[None, :] < groups)
            weight = tl.load(weights + i[:, None].to(tl.int64) * groups + g[None, :], inside, 0.0)
            product = tl.where(tl.max(tl.abs(weight), 1)[None, :] == 0, 0.0, product)  # Padding may hold NaN.
        elif weights is not None:
            weight = tl.load(weights + i, i < end, 0.0)[None, :]
            product = tl.where(weight == 0, 0.0, product)
        z = product * scales
        cosines, sines = cos(z), sin(z)
        if MOMENT:
            cosines, sines = cosines * product, sines * product
        if GROUP_TILE > 1:
            cos_sum += tl.dot(cosines, weight, input_precision=PRECISION)
            sin_sum += tl.dot(sines, weight, input_precision=PRECISION)
        elif weights is not None:
            cos_sum += tl.sum(cosines * weight, 1)
            sin_sum += tl.sum(sines * weight, 1)
        else:
            cos_sum += tl.sum(tl.where(i[None, :] < end, cosines, 0.0), 1)
            sin_sum += tl.sum(sines, 1)

    out = sums + tl.program_id(1).to(tl.int64) * groups * 2 * N
    if GROUP_TILE == 1:
        out, stored = out + j, j < N
    else:
        out, stored = out + g[None, :].to(tl.int64) * 2 * N + j[:, None], (j[:, None] < N) & (g[None, :] < groups)
    tl.store(out, cos_sum * normaliser, stored)
    tl.store(out + N, sin_sum * normaliser, stored)
