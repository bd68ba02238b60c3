"""Kernels that turn a small batch into the operands of a loss: class weights, the median distance and pooled rows.

They do in three or four launches what ``_losses.pair`` and ``_losses.pool`` do in some seventy operations. Rows are
numbered through x and then y. Weights have a column for each side and class, so half of a row is 0.
"""

import triton
import triton.language as tl

from .._runtime.rows import MEDIAN_ROWS, TAME
from .planes import split

SLOTS = tl.constexpr(MEDIAN_ROWS)
PAIRS = tl.constexpr(MEDIAN_ROWS**2 // 2)
_TAME = tl.constexpr(TAME)
_ROWS = tl.constexpr(128)

# The rows of ``table``, (FIELDS, 2 · classes) in float64. See ``Estimator``; ``POISON`` is in its first column only.
SUM, SQUARES, TOTAL, GAIN, SHARE, POISON = (tl.constexpr(row) for row in range(6))
FIELDS = 6


@triton.jit
def factors(
    weights: tl.tensor,
    labels: tl.tensor,
    i: tl.tensor,
    c: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    SOFT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A side's weights (rows, 1) and memberships (rows, classes) in a tile; and which entries are not allowed."""
    inside = (i[:, None] < rows) & (c[None, :] < classes)
    member, bad = tl.where(inside, 1.0, 0.0), tl.zeros([i.shape[0], c.shape[0]], tl.int1)
    if SOFT:
        member = tl.load(labels + i[:, None] * classes + c[None, :], inside, 0).to(tl.float32)
        bad = ~((member >= 0) & (member < float("inf")))
    elif labels is not None:
        label = tl.load(labels + i, i < rows, 0).to(tl.int64)[:, None]
        member, bad = tl.where(label == c[None, :], member, 0.0), bad | (label < 0) | (label >= classes)
    weight = tl.full([i.shape[0], 1], 1.0, tl.float32)
    if weights is not None:
        weight = tl.load(weights + i, i < rows, 0).to(tl.float32)[:, None]
        bad = bad | ~((weight >= 0) & (weight < float("inf")))
    return weight, member, bad


@triton.jit
def _side(
    weights: tl.tensor,
    labels: tl.tensor,
    columns: tl.tensor,
    table: tl.tensor,
    active: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    SIDE: tl.constexpr,
    SOFT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Writes a side's columns and their sums. Returns the number of its rows of nonzero weight, and of bad entries."""
    faults = tl.zeros([], tl.int32)
    for first in range(0, classes, 16):
        c = first + tl.arange(0, 16)
        sums, squares = tl.zeros([16], tl.float64), tl.zeros([16], tl.float64)
        for start in range(0, rows, _ROWS):
            i = start + tl.arange(0, _ROWS)
            weight, member, bad = factors(weights, labels, i, c, rows, classes, SOFT)
            tile, inside = weight * member, (i[:, None] < rows) & (c[None, :] < classes)
            pointers = columns + i[:, None] * 2 * classes + c[None, :]
            tl.store(pointers + SIDE * classes, tile, inside)
            tl.store(pointers + (1 - SIDE) * classes, 0.0, inside)
            sums += tl.sum(tile.to(tl.float64), 0)
            squares += tl.sum(tile.to(tl.float64) * tile.to(tl.float64), 0)
            faults += tl.sum(bad.to(tl.int32))
        tl.store(table + (2 * SUM + SIDE) * classes + c, sums, c < classes)
        tl.store(table + (2 * SQUARES + SIDE) * classes + c, squares, c < classes)

    count = tl.zeros([], tl.int32)
    for start in range(0, rows, _ROWS):
        i = start + tl.arange(0, _ROWS)
        used = tl.zeros([_ROWS], tl.int32)
        for first in range(0, classes, 16):
            weight, member, _ = factors(weights, labels, i, first + tl.arange(0, 16), rows, classes, SOFT)
            used = tl.maximum(used, tl.max((weight * member != 0).to(tl.int32), 1))
        tl.store(active + i, used, i < rows)
        tl.store(order + count + tl.cumsum(used, 0) - 1, i, used != 0)
        count += tl.sum(used)
    return count, faults


@triton.jit
def field(table: tl.tensor, ROW: tl.constexpr, c: tl.tensor, classes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For x and for y; 1 past the last class."""
    pointers = table + 2 * ROW * classes + c
    return tl.load(pointers, c < classes, 1.0), tl.load(pointers + classes, c < classes, 1.0)


@triton.jit
def _estimator(
    table: tl.tensor,
    c: tl.tensor,
    classes: tl.tensor,
    SIDE: tl.constexpr,
    UNBIASED: tl.constexpr,
    NORMALISED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Total, gain and whether the class is usable, as in ``make_estimator``."""
    usable = c < classes
    total, gain = tl.full([16], 1.0, tl.float64), tl.full([16], 1.0, tl.float64)
    if NORMALISED:
        total = tl.load(table + (2 * SUM + SIDE) * classes + c, usable, 0.0)
        usable = total > 0
        total = tl.where(usable, total, 1.0)
    if UNBIASED:
        rest = 1 - tl.load(table + (2 * SQUARES + SIDE) * classes + c, c < classes, 0.0) / (total * total)
        usable = usable & (rest > 1e-4)
        gain = 1 / tl.where(usable, rest, 1.0)
    return total, gain, usable


@triton.jit(do_not_specialize=["n", "m", "classes"])
def columns_kernel(
    columns: tl.tensor,
    x_weights: tl.tensor,
    y_weights: tl.tensor,
    x_labels: tl.tensor,
    y_labels: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    classes: tl.int32,
    X_SOFT: tl.constexpr,
    Y_SOFT: tl.constexpr,
    UNBIASED: tl.constexpr,
    NORMALISED: tl.constexpr,
) -> None:
    """One program. ``index`` gets each side's count of active rows, a flag for each row, and those rows in order."""
    active, order = index + 2, index + 2 + n + m
    x_count, x_faults = _side(x_weights, x_labels, columns, table, active, order, n, classes, 0, X_SOFT)
    y_columns = columns + n * 2 * classes
    y_count, y_faults = _side(y_weights, y_labels, y_columns, table, active + n, order + n, m, classes, 1, Y_SOFT)
    tl.store(index, x_count)
    tl.store(index + 1, y_count)
    tl.debug_barrier()  # Other threads wrote the sums.

    present = tl.zeros([], tl.int32)
    for first in range(0, classes, 16):
        c = first + tl.arange(0, 16)
        _, _, x_usable = _estimator(table, c, classes, 0, UNBIASED, NORMALISED)
        _, _, y_usable = _estimator(table, c, classes, 1, UNBIASED, NORMALISED)
        present += tl.sum((x_usable & y_usable).to(tl.int32))
    for first in range(0, classes, 16):
        c = first + tl.arange(0, 16)
        x_total, x_gain, x_usable = _estimator(table, c, classes, 0, UNBIASED, NORMALISED)
        y_total, y_gain, y_usable = _estimator(table, c, classes, 1, UNBIASED, NORMALISED)
        share = (x_usable & y_usable).to(tl.float64) / tl.maximum(present, 1).to(tl.float64)
        for side in tl.static_range(2):
            tl.store(table + (2 * TOTAL + side) * classes + c, y_total if side else x_total, c < classes)
            tl.store(table + (2 * GAIN + side) * classes + c, y_gain if side else x_gain, c < classes)
            tl.store(table + (2 * SHARE + side) * classes + c, share, c < classes)
    faults = (x_faults + y_faults) * NORMALISED
    if x_labels is None:
        faults += 1 - present
    tl.store(table + 2 * POISON * classes, tl.where(faults > 0, float("nan"), 0.0).to(tl.float64))


@triton.jit
def pooled(x: tl.tensor, y: tl.tensor, i: tl.tensor, k: tl.tensor, n: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Rows ``i`` in float32, and 0 for the row −1."""
    offsets, inside = i[:, None] * DIM + k[None, :], (i[:, None] >= 0) & (k[None, :] < DIM)
    first = tl.load(x + offsets, inside & (i[:, None] < n), 0.0).to(tl.float32)
    return first + tl.load(y + (offsets - n * DIM), inside & (i[:, None] >= n), 0.0).to(tl.float32)


@triton.jit
def _picks(index: tl.tensor, slots: tl.tensor, n: tl.tensor, m: tl.tensor) -> tl.tensor:
    """The rows that ``sample_rows`` takes, or −1."""
    x_count, y_count = tl.load(index), tl.load(index + 1)
    pool = tl.maximum(x_count + y_count, SLOTS)
    x_quota, y_quota = x_count * SLOTS // pool, y_count * SLOTS // pool
    in_y = slots >= x_quota
    slot, count = tl.where(in_y, slots - x_quota, slots), tl.where(in_y, y_count, x_count)
    quota = tl.maximum(tl.where(in_y, y_quota, x_quota), 1)
    start, end = slot * count // quota, (slot + 1) * count // quota
    place = start + ((slot.to(tl.int64) * 2654435761 // 4096) % tl.maximum(end - start, 1)).to(tl.int32)
    first, taken = tl.where(in_y, n, 0), slots < x_quota + y_quota
    return tl.where(taken, first + tl.load(index + 2 + n + m + first + place, taken, 0), -1)


@triton.jit(do_not_specialize=["n", "m"])
def distances_kernel(
    x: tl.tensor,
    y: tl.tensor,
    index: tl.tensor,
    squares: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    DIM: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """The lower triangle of squared distances, row after row. By direct differences, as in ``median_distance``."""
    if tl.program_id(1) <= tl.program_id(0):
        a, b = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.program_id(1) * SIDE + tl.arange(0, SIDE)
        i, j = _picks(index, a, n, m), _picks(index, b, n, m)
        total = tl.zeros([SIDE, SIDE], tl.float32)
        for start in range(0, DIM, 16):
            k = start + tl.arange(0, 16)
            differences = pooled(x, y, i, k, n, DIM)[:, None, :] - pooled(x, y, j, k, n, DIM)[None, :, :]
            total += tl.sum(differences * differences, 2)
        total = tl.where((i[:, None] >= 0) & (j[None, :] >= 0) & (total > 0), total, 0.0)
        tl.store(squares + (a * (a - 1) // 2)[:, None] + b[None, :], total, b[None, :] < a[:, None])


@triton.jit
def median_kernel(squares: tl.tensor, median: tl.tensor) -> None:
    """One program holds all pairs in registers. Positive floats are ordered as their bits, which it finds in turn."""
    pair = tl.arange(0, PAIRS)
    bits = tl.load(squares + pair, pair < PAIRS - SLOTS // 2, 0.0).to(tl.int32, bitcast=True)
    positive = tl.sum((bits > 0).to(tl.int32))
    found = tl.zeros([], tl.int32)
    for step in range(31):
        trial = found | (1 << (30 - step))
        found = tl.where(tl.sum((bits >= trial).to(tl.int32)) >= positive // 2 + 1, trial, found)
    square = found.to(tl.float32, bitcast=True)
    tl.store(median, tl.where(positive == 0, 1.0, tl.where(square == float("inf"), float("nan"), tl.sqrt_rn(square))))


@triton.jit
def center(
    x: tl.tensor, y: tl.tensor, index: tl.tensor, k: tl.tensor, n: tl.tensor, m: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """In each column, the median of x's first and last active row and y's first."""
    x_count, y_count, order = tl.load(index), tl.load(index + 1), index + 2 + n + m
    one = tl.zeros([1], tl.int32)
    a = pooled(x, y, tl.load(order + one, one < x_count, -1), k, n, DIM)
    b = pooled(x, y, tl.load(order + x_count - 1 + one, one < x_count, -1), k, n, DIM)
    c = pooled(x, y, tl.load(order + n + one, one < y_count, -1 - n) + n, k, n, DIM)
    middle = tl.minimum(tl.maximum(a, tl.minimum(b, c)), tl.maximum(b, c))
    return tl.where(tl.abs(middle) < float("inf"), middle, 0.0)


@triton.jit
def _sigmas(tensor: tl.tensor, numbers: tl.tuple, band: tl.tensor, BANDS: tl.constexpr) -> tl.tensor:
    if tensor is not None:
        return tl.load(tensor + band % BANDS).to(tl.float32)
    else:
        sigmas = tl.zeros([band.shape[0]], tl.float32)
        for each in tl.static_range(BANDS):
            sigmas = tl.where(band % BANDS == each, numbers[each], sigmas)
        return sigmas


@triton.jit(do_not_specialize=["n", "m", "plane"])
def planes_kernel(
    x: tl.tensor,
    y: tl.tensor,
    index: tl.tensor,
    omega: tl.tensor,
    tail: tl.tensor,
    sigmas: tl.tensor,
    numbers: tl.tuple,
    planes: tl.tensor,
    padded_omega: tl.tensor,
    scale: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    plane: tl.int32,
    N: tl.constexpr,
    BANDS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLIT: tl.constexpr,
    CENTER: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """For random features: the centred rows' planes, the scale, and Ω padded to ``WIDTH`` if it is not that wide."""
    i, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    offsets, inside = i[:, None] * WIDTH + k[None, :], i < n + m
    value = pooled(x, y, tl.where(inside, i, -1), k, n, DIM)
    if CENTER:
        value -= center(x, y, index, k, n, m, DIM)
    active = tl.load(index + 2 + i, inside, 0)[:, None] != 0
    high, low = split(tl.where(active | (tl.abs(value) < _TAME), value, 0.0))
    tl.store(planes + offsets, high, inside[:, None])
    if SPLIT:
        tl.store(planes + plane + offsets, low, inside[:, None])
    if tl.program_id(1) == 0:
        tl.store(scale + i, tl.load(tail + i, i < N, 0.0) / _sigmas(sigmas, numbers, i, BANDS), i < N)
    if padded_omega is not None:
        entries = tl.load(omega + i[:, None] * DIM + k[None, :], (i[:, None] < N) & (k[None, :] < DIM), 0.0)
        tl.store(padded_omega + offsets, entries, i[:, None] < N)


@triton.jit(do_not_specialize=["n", "m", "classes"])
def rows_kernel(
    x: tl.tensor,
    y: tl.tensor,
    index: tl.tensor,
    columns: tl.tensor,
    table: tl.tensor,
    sigmas: tl.tensor,
    numbers: tl.tuple,
    z: tl.tensor,
    centered: tl.tensor,
    norms: tl.tensor,
    left: tl.tensor,
    gammas: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    classes: tl.int32,
    BANDS: tl.constexpr,
    DIM: tl.constexpr,
    KEEP_PADDING: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For the exact loss: the operands of ``form_kernel``. ``left`` has the factor 4 / BANDS of the rows' gradient."""
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = i < n + m
    active, squares = tl.load(index + 2 + i, inside, 0)[:, None] != 0, tl.zeros([ROWS], tl.float32)
    for start in range(0, DIM, 64):
        k = start + tl.arange(0, 64)
        value, middle = pooled(x, y, tl.where(inside, i, -1), k, n, DIM), center(x, y, index, k, n, m, DIM)
        # Padding moves amid the data, unless its place matters to its weight's gradient.
        value = tl.where(active | (tl.abs(value) < _TAME * KEEP_PADDING), value, middle)
        offsets, stored = i[:, None] * DIM + k[None, :], inside[:, None] & (k[None, :] < DIM)
        tl.store(z + offsets, value, stored)
        tl.store(centered + offsets, value - middle, stored)
        squares += tl.sum((value - middle) * (value - middle), 1)
    tl.store(norms + i, squares, inside)

    for first in range(0, classes, 16):
        c = first + tl.arange(0, 16)
        offsets, stored = i[:, None] * 2 * classes + c[None, :], inside[:, None] & (c[None, :] < classes)
        x_total, y_total = field(table, TOTAL, c, classes)
        x_gain, y_gain = field(table, GAIN, c, classes)
        share = field(table, SHARE, c, classes)[0] * 4 / BANDS
        a = tl.load(columns + offsets, stored, 0.0) / x_total[None, :]
        b = tl.load(columns + offsets + classes, stored, 0.0) / y_total[None, :]
        tl.store(left + offsets, (share / x_total)[None, :] * (x_gain[None, :] * a - b), stored)
        tl.store(left + offsets + classes, (share / y_total)[None, :] * (y_gain[None, :] * b - a), stored)
    if tl.program_id(0) == 0:
        for first in range(0, BANDS, 16):
            band = first + tl.arange(0, 16)
            sigma = _sigmas(sigmas, numbers, band, BANDS)
            tl.store(gammas + band, 1 / (sigma * sigma), band < BANDS)
