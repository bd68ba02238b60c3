"""The median's gradient, which ``_losses.spread`` explains."""

import triton
import triton.language as tl

from .rows import find_center, load_pooled, pooled_active, store_pooled


@triton.jit(do_not_specialize=["n", "m", "classes", "runs"], do_not_specialize_on_alignment=["y_grad"])
def spread_kernel(
    x: tl.tensor,
    y: tl.tensor,
    x_weights: tl.tensor,
    y_weights: tl.tensor,
    x_labels: tl.tensor,
    y_labels: tl.tensor,
    picks: tl.tensor,
    x_grad: tl.tensor,
    y_grad: tl.tensor,
    parts: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    classes: tl.int32,
    runs: tl.int32,
    X_SOFT: tl.constexpr,
    Y_SOFT: tl.constexpr,
    PICKS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    APPLY: tl.constexpr,
) -> None:
    """``_losses.spread`` in two launches, each program on a run of rows and some columns.

    With d a row less an origin, the first leaves the count, Σd, Σd² and Σd·g of each column in ``parts``
    (sets, runs, 4, DIM). The gradients g sum to 0, so any origin serves the last.
    """
    batch, run = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs
    k = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    origin = find_center(x, y, picks + batch * PICKS, batch, k, n, m, DIM)
    parts += batch * runs * 4 * DIM
    if APPLY:
        scatter, along = tl.zeros([], tl.float64), tl.zeros([], tl.float64)
        for start in range(0, DIM, 128):
            count, offsets, squares, products = _add_parts(parts, runs, start + tl.arange(0, 128), DIM)
            scatter += tl.sum(squares - offsets * offsets / tl.maximum(count, 1.0))
            along += tl.sum(products)
        count, offsets, _, _ = _add_parts(parts, runs, k, DIM)
        mean = (offsets / tl.maximum(count, 1.0)).to(tl.float32)[None, :]
        factor = tl.where(scatter <= 0, 0.0, along / scatter).to(tl.float32)
    else:
        counts = tl.zeros([ROWS, DEPTH], tl.float32)
        sums, sums_of_squares, sums_of_products = counts, counts, counts
    for start in range(run * ROWS, n + m, runs * ROWS):
        i = start + tl.arange(0, ROWS)
        active = pooled_active(x_weights, y_weights, x_labels, y_labels, batch, i, n, m, classes, X_SOFT, Y_SOFT)
        i = tl.where(active, i, -1)
        offset = tl.where(active[:, None], load_pooled(x, y, batch, i, k, n, m, DIM) - origin, 0.0)
        gradient = load_pooled(x_grad, y_grad, batch, i, k, n, m, DIM)
        if APPLY:
            store_pooled(x_grad, y_grad, batch, i, k, n, m, gradient - factor * (offset - mean), DIM)
        else:
            counts += active[:, None]
            sums += offset
            sums_of_squares += offset * offset
            sums_of_products += offset * gradient
    if not APPLY:
        parts += run * 4 * DIM + k
        tl.store(parts, tl.sum(counts, 0), k < DIM)
        tl.store(parts + DIM, tl.sum(sums, 0), k < DIM)
        tl.store(parts + 2 * DIM, tl.sum(sums_of_squares, 0), k < DIM)
        tl.store(parts + 3 * DIM, tl.sum(sums_of_products, 0), k < DIM)


@triton.jit
def _add_parts(
    parts: tl.tensor, runs: tl.tensor, k: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    count = tl.zeros([k.shape[0]], tl.float64)
    offsets, squares, products = count, count, count
    for first in range(0, runs, 8):
        run = first + tl.arange(0, 8)[:, None]
        pointers, inside = parts + run * 4 * DIM + k[None, :], (run < runs) & (k[None, :] < DIM)
        count += tl.sum(tl.load(pointers, inside, 0.0), 0)
        offsets += tl.sum(tl.load(pointers + DIM, inside, 0.0), 0)
        squares += tl.sum(tl.load(pointers + 2 * DIM, inside, 0.0), 0)
        products += tl.sum(tl.load(pointers + 3 * DIM, inside, 0.0), 0)
    return count, offsets, squares, products
