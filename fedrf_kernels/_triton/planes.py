"""Matrices as tensor cores read them: one or two planes of bfloat16, whose sum is the value.

Two planes hold float16 exactly, and float32 to 16 bits. Rows are dense and padded with zeros to
``WIDTH``. Splitting is a kernel of its own: done inside a pipelined loop, it has given sporadic
NaNs on Hopper.
"""

import triton
import triton.language as tl

from .trig import INTERPRETED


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
    high = narrow(value, tl.bfloat16)
    return high, narrow(value - high.to(tl.float32), tl.bfloat16)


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
    total = tl.zeros([a_rows.shape[0], b_rows.shape[0]], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        columns = start + tl.arange(0, DEPTH)
        a, a_low = load_planes(a_base, a_plane, a_rows, a_end, columns, WIDTH, A_SPLIT)
        b, b_low = load_planes(b_base, b_plane, b_rows, b_end, columns, WIDTH, B_SPLIT)
        total = dot_planes(a, a_low, tl.trans(b), tl.trans(b_low), total, A_SPLIT, B_SPLIT)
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
    high, low = split(value)
    tl.store(planes + i * WIDTH + k, high, i < rows)
    if SPLIT:
        tl.store(planes + plane + i * WIDTH + k, low, i < rows)
