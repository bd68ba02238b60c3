"""The exact loss: one kernel goes from the products of planes to each pair's slope, and one from those to the gradient.

Both are pipelined matrix products on tensor cores. The slopes pass through scratch memory, for so many columns of
pairs at a time as fit it. Products lose the difference of two rows that nearly coincide, so a row with such a near
pair takes its distances from direct differences, and a tile with one takes its gradient so too. Up to NARROW columns,
where near pairs are common and differences cheap, all pairs take those at once.
"""

import triton
import triton.language as tl

from ..planes import inner_products, long_product, split, unchained_inner_products
from .rows import load_pooled, store_pooled
from .table import CROSS, FIELDS, OWN, field, table_of

TILE = tl.constexpr(64)
NARROW = 8
# A distance from products errs by eps·(|a|² + |b|²). Below the first share of that sum, a pair is near. Up to the
# second, γ times that sum is too small for a smooth kernel to show the error.
_NEAR, _HARMLESS = tl.constexpr(1 / 16), tl.constexpr(8.0)


@triton.jit
def _decay(exponent: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """exp(exponent), and the same less 1 without cancellation."""
    value = tl.exp(exponent)
    series = 1 + exponent * (1 / 2 + exponent * (1 / 6 + exponent * (1 / 24 + exponent * (1 / 120))))
    return value, tl.where(exponent > -0.125, exponent * series, value - 1)


@triton.jit
def _profile(t: tl.tensor, KERNEL: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """k(t) − 1 and dk/dt, as in ``_features.kernels``."""
    if KERNEL == "gaussian":
        k, similarity = _decay(-0.5 * t)
        slope = -0.5 * k
    elif KERNEL == "laplacian":
        r = tl.sqrt(t)
        k, similarity = _decay(-r)
        slope = tl.where(r == 0, 0.0, -0.5 * k / tl.maximum(r, 1e-30))
    elif KERNEL == "matern32":
        r = tl.sqrt(3 * t)
        falling, less_one = _decay(-r)
        similarity, slope = less_one + r * falling, -1.5 * falling
    elif KERNEL == "matern52":
        r = tl.sqrt(5 * t)
        falling, less_one = _decay(-r)
        similarity, slope = less_one + (r + (5 / 3) * t) * falling, (-5 / 6) * (1 + r) * falling
    elif KERNEL == "rational_quadratic":
        k = 1 / (1 + 0.5 * t)
        similarity, slope = -0.5 * t * k, -0.5 * k * k
    elif KERNEL == "inverse_multiquadric":
        k = 1 / tl.sqrt(1 + t)
        similarity, slope = -t * k * k / (1 + k), -0.5 * k * k * k
    elif KERNEL == "energy":
        similarity = -tl.sqrt(t)
        slope = tl.where(similarity == 0, 0.0, 0.5 / tl.minimum(similarity, -1e-30))
    else:
        tl.static_assert(KERNEL == "polynomial")
        similarity, slope = t * (3 + t * (3 + t)), 3 * (1 + t) * (1 + t)
    return similarity, slope


@triton.jit
def _column(
    z: tl.tensor, i: tl.tensor, j: tl.tensor, rows: tl.tensor, k: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One column's entries, of the tile's rows and of its columns."""
    return tl.load(z + i * DIM + k, i < rows, 0.0)[:, None], tl.load(z + j * DIM + k, j < rows, 0.0)[None, :]


@triton.jit
def _mend_near_rows(
    squares: tl.tensor, marked: tl.tensor, z: tl.tensor, i: tl.tensor, j: tl.tensor, rows: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Takes the marked rows' distances from direct differences, a row at a time and 32 columns at a step."""
    row = tl.min(tl.where(marked, i, rows))
    while row < rows:
        total = tl.zeros([TILE, 32], tl.float32)
        # The bound is DIM. As a constant it would unroll the loop, whose addresses would then spill registers.
        for start in range(0, tl.minimum(DIM, rows * DIM).to(tl.int32), 32):
            k = start + tl.arange(0, 32)[None, :]
            others = tl.load(z + j[:, None] * DIM + k, (j[:, None] < rows) & (k < DIM), 0.0)
            differences = tl.load(z + row * DIM + k, k < DIM, 0.0) - others
            total += differences * differences
        squares = tl.where(i[:, None] == row, tl.sum(total, 1)[None, :], squares)
        row = tl.min(tl.where(marked & (i > row), i, rows))
    return squares


@triton.jit
def _soft_coefficients(
    left: tl.tensor,
    right: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    CHAINED: tl.constexpr,
) -> tl.tensor:
    """left · rightᵀ at float32's precision. On tensor cores that is a chain of three products."""
    total = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, columns, 16):
        c = first + tl.arange(0, 16)[None, :]
        a = tl.load(left + i[:, None] * columns + c, (i[:, None] < rows) & (c < columns), 0.0)
        b = tl.load(right + j[:, None] * columns + c, (j[:, None] < rows) & (c < columns), 0.0)
        total += tl.dot(a, tl.trans(b), input_precision="tf32x3" if CHAINED else "ieee")
    return total


@triton.jit
def _add_to_tile_sum(pointer: tl.tensor, value: tl.tensor, first_tile: tl.tensor) -> None:
    before = tl.load(pointer, first_tile > 0, 0.0)
    tl.debug_barrier()  # Every thread reads it, and one writes it.
    tl.store(pointer, before + value)


@triton.jit(do_not_specialize=["n", "rows", "own_rows", "classes", "first_tile", "span"])
def pairs_kernel(
    z: tl.tensor,
    planes: tl.tensor,
    norms: tl.tensor,
    columns: tl.tensor,
    left: tl.tensor,
    groups: tl.tensor,
    table: tl.tensor,
    sigmas: tl.tensor,
    tile_sums: tl.tensor,
    row_sums: tl.tensor,
    slopes: tl.tensor,
    near_tiles: tl.tensor,
    similarities: tl.tensor,
    n: tl.int32,
    rows: tl.int32,
    own_rows: tl.int32,
    classes: tl.int32,
    first_tile: tl.int32,
    span: tl.int32,
    KERNEL: tl.constexpr,
    BETWEEN: tl.constexpr,
    DIAGONAL: tl.constexpr,
    BANDS: tl.constexpr,
    BY_GAMMA: tl.constexpr,
    DIRECT: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One tile of the pairs between the first ``own_rows`` rows and ``span`` tiles of columns from ``first_tile``.

    With P the rows padded to whole tiles, the outputs have a leading dimension of sets, and are:

        tile_sums     (P/TILE, span, 1 + BANDS)   the value and its derivatives by log γ, added up over launches
        row_sums      (span, 1, P)                each row's sum of slopes; or if DIRECT, (span, DIM, P): its pulls
        slopes        (2, P, span·TILE)           their planes
        near_tiles    (P/TILE, span)              whether the tile has a near pair of distinct rows
        similarities  (P, span·TILE)              k − 1, for the weights' gradient
    """
    tiles = tl.cdiv(own_rows, TILE)
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    tile = tl.program_id(0).to(tl.int64) * span + tl.program_id(1)
    i = (tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)).to(tl.int64)
    within_span = tl.program_id(1) * TILE + tl.arange(0, TILE)
    j = (first_tile * TILE + within_span).to(tl.int64)
    table = table_of(table, batch, classes)
    z += batch * rows * DIM
    sigmas += batch * BANDS
    plane = rows.to(tl.int64) * WIDTH
    planes += batch * 2 * plane
    runs = tl.arange(0, RUNS)[None, :]
    row_norms = tl.sum(tl.load(norms + (batch * rows + i[:, None]) * RUNS + runs, i[:, None] < rows, 0.0), 1)
    column_norms = tl.sum(tl.load(norms + (batch * rows + j[:, None]) * RUNS + runs, j[:, None] < rows, 0.0), 1)
    counted = (i[:, None] < own_rows) & (j[None, :] < rows) & ((i[:, None] != j[None, :]) | DIAGONAL)
    if groups is not None:
        row_groups = tl.load(groups + batch * rows + i, i < rows, 0)
        column_groups = tl.load(groups + batch * rows + j, j < rows, 0)
        if not BETWEEN:
            counted = counted & ((row_groups % classes)[:, None] == (column_groups % classes)[None, :])

    is_near = False
    if DIRECT:
        arguments = tl.zeros([TILE, TILE], tl.float32)
        for k in range(DIM):
            a, b = _column(z, i, j, rows, k, DIM)
            arguments += a * b if KERNEL == "polynomial" else (a - b) * (a - b)
    else:
        if CHAINED:
            arguments = inner_products(planes, plane, i, rows, planes, plane, j, rows, WIDTH, DEPTH, True, True)
        else:
            arguments = unchained_inner_products(planes, plane, i, j, rows, WIDTH, DEPTH)
        if KERNEL != "polynomial":
            sizes = row_norms[:, None] + column_norms[None, :]
            arguments = tl.maximum(sizes - 2 * arguments, 0.0)
            floor = tl.zeros([], tl.float32)
            if KERNEL != "laplacian" and KERNEL != "energy":
                floor = tl.full([], float("inf"), tl.float32)
                for band in range(BANDS):
                    floor = tl.minimum(floor, tl.load(sigmas + band) * tl.load(sigmas + band) * _HARMLESS)
            marked = tl.max((counted & (arguments < sizes * _NEAR) & (sizes > floor)).to(tl.int32), 1) > 0
            if tl.max(marked.to(tl.int32)) > 0:
                arguments = _mend_near_rows(arguments, marked, z, i, j, rows.to(tl.int64), DIM)
                apart = counted & (arguments > 0) & (arguments < (row_norms[:, None] + column_norms[None, :]) * _NEAR)
                is_near = tl.max(apart.to(tl.int32)) > 0
    arguments = tl.where(counted, arguments, 0.0)

    # Where y's own pairs are known, its rows are passed over, and x's rows count their pairs with y twice.
    twice = tl.where((own_rows < rows) & (j >= n), 2.0, 1.0)[None, :]
    if groups is None:
        first = batch * rows * 2 * classes
        coefficients = _soft_coefficients(left + first, columns + first, i, j, rows, 2 * classes, CHAINED)
    else:
        columns += 2 * batch * rows
        row_weights = tl.load(columns + 2 * i + (i >= n), i < rows, 0.0)
        column_weights = tl.load(columns + 2 * j + (j >= n), j < rows, 0.0)[None, :]
        own = row_weights * tl.load(field(table, OWN, row_groups, classes))
        cross = row_weights * tl.load(field(table, CROSS, row_groups, classes))
        same = row_groups[:, None] == column_groups[None, :]
        coefficients = column_weights * tl.where(same, own.to(tl.float32)[:, None], cross.to(tl.float32)[:, None])
    coefficients = tl.where(counted, coefficients, 0.0)

    similarity, pulls = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    for band in range(BANDS):
        sigma = tl.load(sigmas + band)
        gamma = 1 / (sigma * sigma * (DIM if KERNEL == "polynomial" else 1))
        band_similarity, slope = _profile(arguments * gamma, KERNEL)
        slope = slope * coefficients * (gamma / BANDS)
        similarity += band_similarity * (1 / BANDS)
        pulls += slope
        if BY_GAMMA:
            stretch = tl.sum(tl.sum(slope * arguments * twice, 1).to(tl.float64))
            _add_to_tile_sum(tile_sums + tile * (1 + BANDS) + 1 + band, stretch, first_tile)

    if groups is None:
        value = tl.sum(tl.sum(coefficients * similarity * twice, 1).to(tl.float64))
    else:
        # The factors stay in float64, or their rounding would not cancel between the two kinds of pair.
        weighted = similarity * (column_weights * twice)
        value = tl.sum(
            own * tl.sum(tl.where(same, weighted, 0.0), 1) + cross * tl.sum(tl.where(same, 0.0, weighted), 1)
        )
    # An infinite row is merely far from all others; this term is NaN then, and 0 otherwise.
    _add_to_tile_sum(tile_sums + tile * (1 + BANDS), value + tl.sum(column_norms * 0), first_tile)

    padded, length = tiles.to(tl.int64) * TILE, span.to(tl.int64) * TILE
    if similarities is not None:
        tl.store(similarities + (batch * padded + i[:, None]) * length + within_span[None, :], similarity)
    if row_sums is not None:
        if DIRECT:
            row_sums += (batch * span + tl.program_id(1)) * DIM * padded + i
            for k in range(DIM):
                a, b = _column(z, i, j, rows, k, DIM)
                tl.store(row_sums + k * padded, tl.sum(pulls * (-b if KERNEL == "polynomial" else a - b), 1))
        else:
            if KERNEL != "polynomial":
                pulls = tl.where(arguments > 0, pulls, 0.0) if is_near else pulls
            total = tl.where(is_near or KERNEL == "polynomial", 0.0, tl.sum(pulls, 1))
            tl.store(row_sums + (batch * span + tl.program_id(1)) * padded + i, total)
            tl.store(near_tiles + tile, tl.cast(is_near, tl.int32))
            pointers = slopes + (2 * batch * padded + i[:, None]) * length + within_span[None, :]
            high, low = split(pulls)
            tl.store(pointers, high)
            tl.store(pointers + padded * length, low)


@triton.jit(do_not_specialize=["n", "m", "own_rows", "first_tile", "span", "used", "first_moving", "moving", "segment"])
def pulls_kernel(
    z: tl.tensor,
    planes: tl.tensor,
    row_sums: tl.tensor,
    slopes: tl.tensor,
    near_tiles: tl.tensor,
    x_grad: tl.tensor,
    y_grad: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    own_rows: tl.int32,
    first_tile: tl.int32,
    span: tl.int32,
    used: tl.int32,
    first_moving: tl.int32,
    moving: tl.int32,
    segment: tl.int32,
    PRODUCTS: tl.constexpr,
    DIRECT: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Adds 4 Σⱼ slopeᵢⱼ (zᵢ − zⱼ) over ``used`` tiles of a span, for ``moving`` tiles of rows from ``first_moving``."""
    batch, rows, tiles = (tl.program_id(0) // moving).to(tl.int64), n + m, tl.cdiv(own_rows, TILE)
    row_tile = first_moving + tl.program_id(0) % moving
    i = (row_tile * TILE + tl.arange(0, TILE)).to(tl.int64)
    k = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    padded, length = tiles.to(tl.int64) * TILE, span.to(tl.int64) * TILE
    if DIRECT:
        gradient = tl.zeros([TILE, DEPTH], tl.float32)
        for tile in range(used):
            pointers = row_sums + ((batch * span + tile) * DIM + k[None, :]) * padded + i[:, None]
            gradient += tl.load(pointers, k[None, :] < DIM, 0.0)
    else:
        plane = rows.to(tl.int64) * WIDTH
        planes += batch * 2 * plane
        slopes += (2 * batch * padded + i[:, None]) * length
        near_tiles += (batch * tiles + row_tile) * span
        first = first_tile.to(tl.int64) * TILE
        gradient = -long_product(
            slopes, padded * length, planes + first * WIDTH, plane, rows - first, used, segment, near_tiles, k,
            WIDTH, TILE, False, True, True,
        )  # fmt: skip
        total = tl.zeros([TILE], tl.float32)
        for tile in range(used):
            total += tl.load(row_sums + (batch * span + tile) * padded + i)
        pointers, inside = planes + i[:, None] * WIDTH + k[None, :], i[:, None] < rows
        centred = tl.load(pointers, inside, 0.0).to(tl.float32) + tl.load(pointers + plane, inside, 0.0).to(tl.float32)
        gradient += total[:, None] * centred

        z += batch * rows * DIM
        own = tl.load(z + i[:, None] * DIM + k[None, :], inside & (k[None, :] < DIM), 0.0)
        for tile in range(used):
            if tl.load(near_tiles + tile) != 0:
                for column in range(tile * TILE, tl.minimum((tile + 1) * TILE, rows - first_tile * TILE)):
                    slope = tl.load(slopes + column).to(tl.float32) + tl.load(slopes + padded * length + column).to(
                        tl.float32
                    )
                    gradient += slope * (own - tl.load(z + (first + column) * DIM + k[None, :], k[None, :] < DIM, 0.0))
    before = load_pooled(x_grad, y_grad, batch, tl.where(first_tile > 0, i, -1), k, n, m, DIM)
    store_pooled(x_grad, y_grad, batch, i, k, n, m, before + (-2 if PRODUCTS else 4) * gradient, DIM)


@triton.jit(do_not_specialize=["count", "classes"])
def total_kernel(
    tile_sums: tl.tensor,
    table: tl.tensor,
    sigmas: tl.tensor,
    value: tl.tensor,
    sigmas_grad: tl.tensor,
    count: tl.int32,
    classes: tl.int32,
    BANDS: tl.constexpr,
    CLAMP: tl.constexpr,
) -> None:
    """Adds up a set's ``count`` tiles: in the first program its value, and in any others the bandwidths' gradient."""
    batch, entry = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sums = tl.zeros([1024], tl.float64)
    for start in range(0, count, 1024):
        tile = start + tl.arange(0, 1024)
        sums += tl.load(tile_sums + (batch * count + tile) * (1 + BANDS) + entry, tile < count, 0.0)
    total = tl.sum(sums)
    if entry == 0:
        loss = total + tl.load(field(table_of(table, batch, classes), FIELDS, 0, classes))
        tl.store(value + batch, tl.where((loss < 0) & CLAMP, 0.0, loss))
    elif sigmas_grad is not None:
        band = batch * BANDS + entry - 1
        tl.store(sigmas_grad + band, -2 * total / tl.load(sigmas + band))
