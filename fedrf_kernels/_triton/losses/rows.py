"""Kernels that ready a loss's pooled rows: their planes, and their weights.

Within a set, rows are numbered through x and then y.
"""

import triton
import triton.language as tl

from ..._runtime.rows import TAME
from ..planes import to_planes
from .picks import CENTER_SLOTS
from .table import CROSS, OWN, TOTAL, field, is_active, members, table_of

_TAME = tl.constexpr(TAME)


@triton.jit
def load_pooled(
    x: tl.tensor,
    y: tl.tensor,
    batch: tl.tensor,
    i: tl.tensor,
    k: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Rows ``i`` in float32, and 0 for those that do not exist. Either side may be absent."""
    row, in_row = i[:, None].to(tl.int64), k[None, :] < DIM
    values = tl.zeros([i.shape[0], k.shape[0]], tl.float32)
    if x is not None:
        values += tl.load(x + (batch * n + row) * DIM + k[None, :], in_row & (row >= 0) & (row < n), 0.0)
    if y is not None:
        values += tl.load(y + (batch * m + row - n) * DIM + k[None, :], in_row & (row >= n) & (row < n + m), 0.0)
    return values


@triton.jit
def store_pooled(
    x: tl.tensor,
    y: tl.tensor,
    batch: tl.tensor,
    i: tl.tensor,
    k: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    values: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    row, in_row = i[:, None].to(tl.int64), k[None, :] < DIM
    if x is not None:
        tl.store(x + (batch * n + row) * DIM + k[None, :], values, in_row & (row >= 0) & (row < n))
    if y is not None:
        tl.store(y + (batch * m + row - n) * DIM + k[None, :], values, in_row & (row >= n) & (row < n + m))


@triton.jit
def find_center(
    x: tl.tensor,
    y: tl.tensor,
    picks: tl.tensor,
    batch: tl.tensor,
    k: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Each column's lower median over the picked rows, (1, columns): the value that half of the others lie below."""
    slots = tl.arange(0, CENTER_SLOTS)
    i = tl.load(picks + slots)
    values = load_pooled(x, y, batch, i, k, n, m, DIM)
    values = tl.where((i[:, None] >= 0) & (values == values), values, float("inf"))
    at_most = tl.sum((values[None, :, :] <= values[:, None, :]).to(tl.int32), 1)
    median = tl.min(tl.where(2 * at_most >= tl.sum((i >= 0).to(tl.int32)), values, float("inf")), 0)
    return tl.where(tl.abs(median) < float("inf"), median, 0.0)[None, :]


@triton.jit
def pooled_active(
    x_weights: tl.tensor,
    y_weights: tl.tensor,
    x_labels: tl.tensor,
    y_labels: tl.tensor,
    batch: tl.tensor,
    i: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    classes: tl.tensor,
    X_SOFT: tl.constexpr,
    Y_SOFT: tl.constexpr,
) -> tl.tensor:
    in_x = is_active(x_weights, x_labels, batch * n + i, i < n, classes, X_SOFT)
    return in_x | is_active(y_weights, y_labels, batch * m + i - n, (i >= n) & (i < n + m), classes, Y_SOFT)


@triton.jit(do_not_specialize=["n", "m", "classes", "first_row", "rows"])
def planes_kernel(
    x: tl.tensor,
    y: tl.tensor,
    x_weights: tl.tensor,
    y_weights: tl.tensor,
    x_labels: tl.tensor,
    y_labels: tl.tensor,
    picks: tl.tensor,
    planes: tl.tensor,
    z: tl.tensor,
    norms: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    classes: tl.int32,
    first_row: tl.int32,
    rows: tl.int32,
    X_SOFT: tl.constexpr,
    Y_SOFT: tl.constexpr,
    PICKS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    SPLIT: tl.constexpr,
    RUNS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The centred planes (sets, planes, rows, WIDTH) of ``rows`` rows from ``first_row``.

    The exact loss also takes the rows themselves in ``z``, and their squared ``norms`` (sets, rows, RUNS) in parts.
    """
    tiles = tl.cdiv(rows, ROWS)
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    own = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    i, inside = first_row + own, own[:, None] < rows
    active = pooled_active(x_weights, y_weights, x_labels, y_labels, batch, i, n, m, classes, X_SOFT, Y_SOFT)
    squares = tl.zeros([ROWS], tl.float32)
    for start in range(tl.program_id(1) * DEPTH, WIDTH, RUNS * DEPTH):
        k = start + tl.arange(0, DEPTH)
        center = tl.zeros([1, DEPTH], tl.float32)
        if CENTER:
            center = find_center(x, y, picks + batch * PICKS, batch, k, n, m, DIM)
        values = load_pooled(x, y, batch, i, k, n, m, DIM)
        values = tl.where(active[:, None] | (tl.abs(values) < _TAME), values, center)  # Padding may hold anything.
        if z is not None:
            tl.store(z + (batch * rows + own[:, None]) * DIM + k[None, :], values, inside & (k[None, :] < DIM))
        pointers = planes + (batch * (1 + SPLIT) * rows + own[:, None]) * WIDTH + k[None, :]
        high, low = to_planes(values - center, SPLIT)
        tl.store(pointers, high, inside)
        if SPLIT:
            tl.store(pointers + rows.to(tl.int64) * WIDTH, low, inside)
        if norms is not None:
            rounded = high.to(tl.float32) + low.to(tl.float32)
            squares += tl.sum(rounded * rounded, 1)
    if norms is not None:
        tl.store(norms + (batch * rows + own) * RUNS + tl.program_id(1), squares, own < rows)


@triton.jit
def _side_weights(
    table: tl.tensor,
    weights: tl.tensor,
    labels: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    c: tl.tensor,
    classes: tl.tensor,
    SIDE: tl.constexpr,
    SOFT: tl.constexpr,
) -> tl.tensor:
    """Normalised weights (rows, classes). They are 0 for the other side's rows."""
    weight, member, _ = members(weights, labels, row, inside, c, classes, SOFT)
    total = tl.load(field(table, TOTAL, SIDE * classes + c, classes), c < classes, 1.0)
    return (weight * member / total[None, :]).to(tl.float32)


@triton.jit(do_not_specialize=["n", "m", "classes", "first_row", "rows"])
def columns_kernel(
    table: tl.tensor,
    x_weights: tl.tensor,
    y_weights: tl.tensor,
    x_labels: tl.tensor,
    y_labels: tl.tensor,
    columns: tl.tensor,
    left: tl.tensor,
    groups: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    classes: tl.int32,
    first_row: tl.int32,
    rows: tl.int32,
    X_SOFT: tl.constexpr,
    Y_SOFT: tl.constexpr,
    FORM: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The rows' normalised weights, as ``columns`` (sets, rows, …) of one of these forms:

    "by group"   one for each side and class. ``left`` may get their product with the mix.
    "by side"    two, beside the number of each row's one group in ``groups``.
    "signed"     one, negative for y.
    "whole"      the same for equal weights, times n·m: whole numbers, which cancel exactly between equal samples.
    """
    tiles = tl.cdiv(rows, ROWS)
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    own = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    i, row, inside = first_row + own, batch * rows + own, own < rows
    table = table_of(table, batch, classes)
    in_x, in_y = inside & (i < n), inside & (i >= n)
    if FORM == "whole":
        tl.store(columns + row, tl.where(in_x, m, -n).to(tl.float32), inside)
    elif FORM == "by side":
        weight, group = tl.full([ROWS], 1.0, tl.float32), tl.zeros([ROWS], tl.int32)
        if x_weights is not None:
            weight = tl.where(in_x, tl.load(x_weights + batch * n + i, in_x, 0).to(tl.float32), weight)
        if y_weights is not None:
            weight = tl.where(in_y, tl.load(y_weights + batch * m + i - n, in_y, 0).to(tl.float32), weight)
        if x_labels is not None:
            group += tl.load(x_labels + batch * n + i, in_x, 0).to(tl.int32)
        if y_labels is not None:
            group += tl.load(y_labels + batch * m + i - n, in_y, 0).to(tl.int32)
        group = tl.minimum(tl.maximum(group, 0), classes - 1) + tl.where(in_y, classes, 0)
        compared = tl.load(field(table, CROSS, group, classes)) != 0
        weight = tl.where(compared, weight / tl.load(field(table, TOTAL, group, classes)), 0.0).to(tl.float32)
        tl.store(groups + row, group, inside)
        tl.store(columns + 2 * row, tl.where(in_x, weight, 0.0), inside)
        tl.store(columns + 2 * row + 1, tl.where(in_y, weight, 0.0), inside)
    else:
        for first in range(0, classes, CLASSES):
            c = first + tl.arange(0, CLASSES)
            a = _side_weights(table, x_weights, x_labels, batch * n + i, in_x, c, classes, 0, X_SOFT)
            b = _side_weights(table, y_weights, y_labels, batch * m + i - n, in_y, c, classes, 1, Y_SOFT)
            offsets, stored = 2 * classes * row[:, None] + c[None, :], inside[:, None] & (c[None, :] < classes)
            if FORM == "signed":
                tl.store(columns + row[:, None] + c[None, :], a - b, stored)
            else:
                tl.store(columns + offsets, a, stored)
                tl.store(columns + offsets + classes, b, stored)
            if left is not None:
                x_own = tl.load(field(table, OWN, c, classes), c < classes, 0.0)[None, :]
                y_own = tl.load(field(table, OWN, classes + c, classes), c < classes, 0.0)[None, :]
                cross = tl.load(field(table, CROSS, c, classes), c < classes, 0.0)[None, :]
                tl.store(left + offsets, a * x_own + b * cross, stored)
                tl.store(left + offsets + classes, a * cross + b * y_own, stored)
