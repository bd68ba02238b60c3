"""Kernels that end a small batch's loss: from sums to its value, and back to the weights. See ``batch`` for ``table``.

With a_xx, a_yy and a_xy the means of k − 1 over pairs, a class's loss is share · (gain_x a_xx + gain_y a_yy − 2 a_xy).
``pulls`` gets its derivatives by the sums of the weights and of their squares, in the layout of the table's first rows.
"""

import triton
import triton.language as tl

from .batch import GAIN, POISON, SHARE, SQUARES, SUM, TOTAL, center, factors, field, pooled


@triton.jit
def _store_pulls(
    pulls: tl.tensor,
    table: tl.tensor,
    c: tl.tensor,
    classes: tl.tensor,
    own: tl.tensor,
    by_total: tl.tensor,
    SIDE: tl.constexpr,
    UNBIASED: tl.constexpr,
    NORMALISED: tl.constexpr,
) -> None:
    """``own`` is this side's a, and ``by_total`` is gain · own − cross, over the same kernel as the direct gradient."""
    total, gain = field(table, TOTAL, c, classes)[SIDE], field(table, GAIN, c, classes)[SIDE]
    share, squares = field(table, SHARE, c, classes)[0], field(table, SQUARES, c, classes)[SIDE]
    by_squares = share * own * gain * gain / (total * total) * UNBIASED
    by_sum = -2 * (share * by_total + by_squares * squares) / total if NORMALISED else 2 * by_total
    tl.store(pulls + (2 * SUM + SIDE) * classes + c, by_sum, c < classes)
    tl.store(pulls + (2 * SQUARES + SIDE) * classes + c, by_squares, c < classes)


@triton.jit(do_not_specialize=["runs", "classes"])
def sketches_kernel(
    sums: tl.tensor,
    table: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    pulls: tl.tensor,
    runs: tl.int32,
    classes: tl.int32,
    N: tl.constexpr,
    UNBIASED: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program: the loss from Σwφ·√N, ``(runs, 2 · classes, 2N)``, and its gradient ``grad`` by those sums."""
    loss = tl.load(table + 2 * POISON * classes)
    for c in range(classes):
        x_total, y_total = field(table, TOTAL, c, classes)
        x_gain, y_gain = field(table, GAIN, c, classes)
        share = field(table, SHARE, c, classes)[0]
        xx, yy = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
        apart = tl.zeros([BLOCK], tl.float64)
        for start in range(0, 2 * N, BLOCK):
            j = start + tl.arange(0, BLOCK)
            a, b = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
            for run in range(runs):
                pointers = sums + (run * 2 * classes + c) * 2 * N + j
                a += tl.load(pointers, j < 2 * N, 0.0).to(tl.float64)
                b += tl.load(pointers + classes * 2 * N, j < 2 * N, 0.0).to(tl.float64)
            a, b = a / x_total, b / y_total
            xx, yy, apart = xx + a * a, yy + b * b, apart + (a - b) * (a - b)
            tl.store(grad + c * 2 * N + j, 2 * share / (N * x_total) * (x_gain * a - b), j < 2 * N)
            tl.store(grad + (classes + c) * 2 * N + j, 2 * share / (N * y_total) * (y_gain * b - a), j < 2 * N)
        x_norm, y_norm, distance = tl.sum(xx) / N, tl.sum(yy) / N, tl.sum(apart) / N
        loss += share * (distance + (x_gain - 1) * (x_norm - 1) + (y_gain - 1) * (y_norm - 1))
        if pulls is not None:
            cross = (x_norm + y_norm - distance) / 2
            x_pull, y_pull = (x_gain * x_norm - cross) * NORMALISED, (y_gain * y_norm - cross) * NORMALISED
            _store_pulls(pulls, table, c, classes, x_norm - 1, x_pull, 0, UNBIASED, NORMALISED)
            _store_pulls(pulls, table, c, classes, y_norm - 1, y_pull, 1, UNBIASED, NORMALISED)
    tl.store(value, loss)


@triton.jit(do_not_specialize=["rows", "classes"])
def potentials_kernel(
    potentials: tl.tensor,
    columns: tl.tensor,
    norms: tl.tensor,
    table: tl.tensor,
    value: tl.tensor,
    direct: tl.tensor,
    pulls: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    BANDS: tl.constexpr,
    UNBIASED: tl.constexpr,
    NORMALISED: tl.constexpr,
    AT_ZERO: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program: the loss from BANDS · (K − 1)v, and its gradient ``direct`` by v with the table held fixed."""
    loss = tl.load(table + 2 * POISON * classes)
    for first in range(0, classes, 16):
        c = first + tl.arange(0, 16)
        x_total, y_total = field(table, TOTAL, c, classes)
        x_gain, y_gain = field(table, GAIN, c, classes)
        share = field(table, SHARE, c, classes)[0]
        xx, yy, xy = tl.zeros([16], tl.float64), tl.zeros([16], tl.float64), tl.zeros([16], tl.float64)
        for start in range(0, rows, ROWS):
            i = start + tl.arange(0, ROWS)
            offsets, inside = i[:, None] * 2 * classes + c[None, :], (i[:, None] < rows) & (c[None, :] < classes)
            a = tl.load(potentials + offsets, inside, 0.0) / (BANDS * x_total[None, :])
            b = tl.load(potentials + offsets + classes, inside, 0.0) / (BANDS * y_total[None, :])
            u = tl.load(columns + offsets, inside, 0.0) / x_total[None, :]
            v = tl.load(columns + offsets + classes, inside, 0.0) / y_total[None, :]
            xx, yy, xy = xx + tl.sum(u * a, 0), yy + tl.sum(v * b, 0), xy + tl.sum(u * b + v * a, 0) / 2
            # An infinite row is merely far from all others; this term is NaN then, and 0 otherwise.
            loss += tl.sum(tl.load(norms + i, i < rows, 0.0) * 0)
            if direct is not None:
                tl.store(direct + offsets, (2 * share / x_total)[None, :] * (x_gain[None, :] * a - b), inside)
                tl.store(direct + offsets + classes, (2 * share / y_total)[None, :] * (y_gain[None, :] * b - a), inside)
        x_pull, y_pull = x_gain * xx - xy, y_gain * yy - xy
        loss += tl.sum(share * (x_pull + y_pull))
        if not NORMALISED:  # The masses may differ, so that the 1 in K − 1 does not cancel.
            x_sum, y_sum = field(table, SUM, c, classes)
            x_pull, y_pull = AT_ZERO * (x_sum - y_sum), AT_ZERO * (y_sum - x_sum)
            loss += tl.sum(x_pull * x_pull)
        if pulls is not None:
            _store_pulls(pulls, table, c, classes, xx, x_pull, 0, UNBIASED, NORMALISED)
            _store_pulls(pulls, table, c, classes, yy, y_pull, 1, UNBIASED, NORMALISED)
    tl.store(value, loss if UNBIASED or not NORMALISED else tl.where(loss < 0, 0.0, loss))


@triton.jit(do_not_specialize=["first_row", "rows", "classes"])
def factors_kernel(
    direct: tl.tensor,
    pulls: tl.tensor,
    weights: tl.tensor,
    labels: tl.tensor,
    weights_grad: tl.tensor,
    labels_grad: tl.tensor,
    first_row: tl.int32,
    rows: tl.int32,
    classes: tl.int32,
    SIDE: tl.constexpr,
    SOFT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The gradients of one side's weights and class probabilities, whose products the columns are."""
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros([ROWS], tl.float64)
    for first in range(0, classes, 16):
        c = first + tl.arange(0, 16)
        weight, member, _ = factors(weights, labels, i, c, rows, classes, SOFT)
        inside = (i[:, None] < rows) & (c[None, :] < classes)
        grad = tl.load(direct + (2 * (first_row + i[:, None]) + SIDE) * classes + c[None, :], inside, 0.0)
        by_sum, by_squares = field(pulls, SUM, c, classes)[SIDE], field(pulls, SQUARES, c, classes)[SIDE]
        wide = grad + by_sum[None, :] + 2 * weight * member * by_squares[None, :]
        total += tl.sum(wide * member, 1)
        if labels_grad is not None:
            tl.store(labels_grad + i[:, None] * classes + c[None, :], wide * weight, inside)
    if weights_grad is not None:
        tl.store(weights_grad + i, total, i < rows)


@triton.jit(do_not_specialize=["n", "m", "step"])
def spread_kernel(
    x: tl.tensor,
    y: tl.tensor,
    index: tl.tensor,
    grad: tl.tensor,
    parts: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    step: tl.int32,
    DIM: tl.constexpr,
    APPLY: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """``_losses.spread`` in two launches, each program on some columns. The first leaves its sums in ``parts``."""
    k = tl.program_id(0) * DEPTH + tl.arange(0, DEPTH)
    origin, mean = center(x, y, index, k, n, m, DIM), tl.zeros([DEPTH], tl.float32)
    for start in range(0, n + m, ROWS):
        i = start + tl.arange(0, ROWS)
        active = tl.load(index + 2 + i, i < n + m, 0) != 0
        mean += tl.sum(tl.where(active[:, None], pooled(x, y, tl.where(active, i, -1), k, n, DIM) - origin, 0.0), 0)
    mean = mean / tl.maximum(tl.load(index) + tl.load(index + 1), 1)
    along, scatter = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    if APPLY:
        for program in range(tl.cdiv(DIM, DEPTH)):
            along, scatter = along + tl.load(parts + 2 * program), scatter + tl.load(parts + 2 * program + 1)
    for start in range(0, n + m, ROWS):
        i = start + tl.arange(0, ROWS)
        active = tl.load(index + 2 + i, i < n + m, 0) != 0
        pointers, inside = grad + i[:, None] * step + k[None, :], active[:, None] & (k[None, :] < DIM)
        offsets = tl.where(inside, pooled(x, y, tl.where(active, i, -1), k, n, DIM) - origin - mean[None, :], 0.0)
        slopes = tl.load(pointers, inside, 0.0)
        if APPLY:
            tl.store(pointers, slopes - tl.where(scatter == 0, 0.0, along / scatter) * offsets, inside)
        else:
            along, scatter = along + tl.sum(offsets * slopes), scatter + tl.sum(offsets * offsets)
    if not APPLY:
        tl.store(parts + 2 * tl.program_id(0), along)
        tl.store(parts + 2 * tl.program_id(0) + 1, scatter)
