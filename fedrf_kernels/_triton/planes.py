"""Matrices as tensor cores read them: one or two planes of bfloat16, whose sum is the value.

Two planes hold float16 exactly, and float32 to 16 bits. Rows are dense and padded with zeros to
``WIDTH``. Splitting is a kernel of its own: done inside a pipelined loop, it has given sporadic
NaNs on Hopper.

Tensor cores truncate as they accumulate, so a long sum drifts towards 0. Where the result has float32's precision,
no accumulator therefore takes more than LONGEST_SUM terms; its sum is then added to the total, with rounding.
"""

import triton
import triton.language as tl

from .trig import INTERPRETED

LONGEST_SUM = tl.constexpr(1024)


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 rounded to ``dtype``."""
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter's cast truncates.
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def split(value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The high plane is rounded by a mask, since converting there and back would compete with the sines for one unit.

    The mask may turn a NaN into 0, but the low plane keeps it.
    """
    bits = (value.to(tl.uint32, bitcast=True) + 0x8000) & 0xFFFF0000
    high = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return high, narrow(value - bits.to(tl.float32, bitcast=True), tl.bfloat16)


@triton.jit
def to_planes(value: tl.tensor, SPLIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two planes; or one, twice."""
    if SPLIT:
        return split(value)
    else:
        high = narrow(value, tl.bfloat16)
        return high, high


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def dot_planes(
    a: tl.tensor,
    a_low: tl.tensor,
    b: tl.tensor,
    b_low: tl.tensor,
    total: tl.tensor,
    A_SPLIT: tl.constexpr,
    B_SPLIT: tl.constexpr,
) -> tl.tensor:
    """total + a b, the smallest terms first."""
    if A_SPLIT and B_SPLIT:
        total = _dot(a_low, b_low, total)
    if A_SPLIT:
        total = _dot(a_low, b, total)
    if B_SPLIT:
        total = _dot(a, b_low, total)
    return _dot(a, b, total)


@triton.jit
def load_planes(
    base: tl.tensor,
    plane: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the high plane and of the low one, ``plane`` elements on. Rows from ``end`` read as 0."""
    pointers = base + rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
    high = tl.load(pointers, rows[:, None] < end, 0.0)
    low = high
    if SPLIT:
        low = tl.load(pointers + plane, rows[:, None] < end, 0.0)
    return high, low


@triton.jit
def inner_products(
    a_base: tl.tensor,
    a_plane: tl.tensor,
    a_rows: tl.tensor,
    a_end: tl.tensor,
    b_base: tl.tensor,
    b_plane: tl.tensor,
    b_rows: tl.tensor,
    b_end: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    A_SPLIT: tl.constexpr,
    B_SPLIT: tl.constexpr,
) -> tl.tensor:
    """A tile of a bᵀ, ``DEPTH`` columns at a time."""
    length: tl.constexpr = LONGEST_SUM if (A_SPLIT or B_SPLIT) and WIDTH > LONGEST_SUM else WIDTH
    total = tl.zeros([a_rows.shape[0], b_rows.shape[0]], tl.float32)
    for first in range(0, WIDTH, length):
        part = tl.zeros([a_rows.shape[0], b_rows.shape[0]], tl.float32)
        for start in range(first, tl.minimum(first + length, WIDTH), DEPTH):
            columns = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)
            a, a_low = load_planes(a_base, a_plane, a_rows, a_end, columns, WIDTH, A_SPLIT)
            b, b_low = load_planes(b_base, b_plane, b_rows, b_end, columns, WIDTH, B_SPLIT)
            part = dot_planes(a, a_low, tl.trans(b), tl.trans(b_low), part, A_SPLIT, B_SPLIT)
        total = part if length == WIDTH else total + part
    return total


@triton.jit
def unchained_inner_products(
    base: tl.tensor,
    plane: tl.tensor,
    a_rows: tl.tensor,
    b_rows: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """``inner_products`` among the rows of one split matrix, with each of the four pairs of planes as a step.

    Where tensor cores read registers, Triton gives each warp 16 whole rows of a chain of products. In a tile of 64
    rows, eight warps would then hold everything twice, and spill. A single product is divided among them evenly.
    """
    length: tl.constexpr = LONGEST_SUM if WIDTH > LONGEST_SUM else WIDTH
    total = tl.zeros([a_rows.shape[0], b_rows.shape[0]], tl.float32)
    for first in range(0, WIDTH, length):
        part = tl.zeros([a_rows.shape[0], b_rows.shape[0]], tl.float32)
        # A plane is never shorter than a row. Naming it keeps the loop from being unrolled, which would spill too.
        last = tl.minimum(tl.minimum(first + length, WIDTH), plane).to(tl.int32)
        for step in range(4 * first // DEPTH, 4 * last // DEPTH):
            columns = tl.multiple_of(step // 4 * DEPTH, DEPTH) + tl.arange(0, DEPTH)
            a_is_low, b_is_low = 1 - step // 2 % 2, 1 - step % 2
            a, _ = load_planes(base + a_is_low * plane, plane, a_rows, end, columns, WIDTH, False)
            b, _ = load_planes(base + b_is_low * plane, plane, b_rows, end, columns, WIDTH, False)
            part = _dot(a, tl.trans(b), part)
        total = part if length == WIDTH else total + part
    return total


@triton.jit
def long_product(
    a_rows: tl.tensor,
    a_plane: tl.tensor,
    b: tl.tensor,
    b_plane: tl.tensor,
    depth: tl.tensor,
    steps: tl.tensor,
    segment: tl.tensor,
    skipped: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    RAGGED: tl.constexpr,
    A_SPLIT: tl.constexpr,
    B_SPLIT: tl.constexpr,
) -> tl.tensor:
    """A tile of a b, for pointers (rows, 1) to a's rows, and b of ``depth`` rows. Unless RAGGED, a is padded with 0.

    It takes ``steps`` of STEP terms, ``segment`` of them to an accumulator, and passes over any that ``skipped`` marks.
    """
    total = tl.zeros([a_rows.shape[0], columns.shape[0]], tl.float32)
    for first in range(0, steps, segment):
        part = tl.zeros([a_rows.shape[0], columns.shape[0]], tl.float32)
        for step in range(first, tl.minimum(first + segment, steps)):
            terms = step * STEP + tl.arange(0, STEP)
            taken = (terms[None, :] < depth) | (not RAGGED)
            if skipped is not None:
                taken = taken & (tl.load(skipped + step) == 0)
            a = tl.load(a_rows + terms[None, :], taken, 0.0)
            a_low = a
            if A_SPLIT:
                a_low = tl.load(a_rows + a_plane + terms[None, :], taken, 0.0)
            high, low = load_planes(b, b_plane, terms, depth, columns, WIDTH, B_SPLIT)
            part = dot_planes(a, a_low, high, low, part, A_SPLIT, B_SPLIT)
        total += part
    return total


@triton.jit(do_not_specialize=["rows", "row_step", "column_step"])
def split_kernel(
    source: tl.tensor,
    center: tl.tensor,
    planes: tl.tensor,
    rows: tl.int32,
    row_step: tl.int64,
    column_step: tl.int64,
    plane: tl.int64,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    DENSE: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    i = (tl.program_id(0) // (WIDTH // DEPTH) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    k = (tl.program_id(0) % (WIDTH // DEPTH) * DEPTH + tl.arange(0, DEPTH))[None, :]
    offsets = i * DIM + k if DENSE else i * row_step + k.to(tl.int64) * column_step
    value = tl.load(source + offsets, (i < rows) & (k < DIM), 0.0).to(tl.float32)
    if center is not None:
        value -= tl.load(center + k, k < DIM, 0.0)
    high, low = to_planes(value, SPLIT)
    tl.store(planes + i * WIDTH + k, high, i < rows)
    if SPLIT:
        tl.store(planes + plane + i * WIDTH + k, low, i < rows)


@triton.jit(do_not_specialize=["count", "length"])
def add_parts_kernel(
    parts: tl.tensor, total: tl.tensor, count: tl.int32, length: tl.int32, ON_TOP: tl.constexpr
) -> None:
    """The sum of ``parts`` (count, length) to ``total``, or on top of what it holds."""
    j = tl.program_id(0) * 128 + tl.arange(0, 128)
    sums = tl.zeros([8, 128], tl.float64)
    for first in range(0, count, 8):
        part = (first + tl.arange(0, 8)).to(tl.int64)[:, None]
        sums += tl.load(parts + part * length + j[None, :], (part < count) & (j[None, :] < length), 0.0)
    tl.store(total + j, tl.sum(sums, 0) + tl.load(total + j, (j < length) & ON_TOP, 0.0), j < length)
