"""The median distance among the picked rows."""

import triton
import triton.language as tl

from .picks import CENTER_SLOTS
from .rows import load_pooled


@triton.jit(do_not_specialize=["n", "m"])
def distances_kernel(
    x: tl.tensor,
    y: tl.tensor,
    picks: tl.tensor,
    squares: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """The lower triangle of the picked rows' squared distances, row after row, by direct differences."""
    batch = tl.program_id(0).to(tl.int64)
    if tl.program_id(2) <= tl.program_id(1):
        a, b = tl.program_id(1) * SIDE + tl.arange(0, SIDE), tl.program_id(2) * SIDE + tl.arange(0, SIDE)
        picks += batch * (CENTER_SLOTS + SLOTS) + CENTER_SLOTS
        i, j = tl.load(picks + a), tl.load(picks + b)
        total = tl.zeros([SIDE, SIDE], tl.float32)
        for start in range(0, DIM, 16):
            k = start + tl.arange(0, 16)
            first, second = load_pooled(x, y, batch, i, k, n, m, DIM), load_pooled(x, y, batch, j, k, n, m, DIM)
            differences = first[:, None, :] - second[None, :, :]
            total += tl.sum(differences * differences, 2)
        total = tl.where((i[:, None] >= 0) & (j[None, :] >= 0) & (total > 0), total, 0.0)
        squares += batch * (SLOTS * SLOTS // 2)
        tl.store(squares + (a * (a - 1) // 2)[:, None] + b[None, :], total, b[None, :] < a[:, None])


@triton.jit
def median_kernel(squares: tl.tensor, median: tl.tensor, SLOTS: tl.constexpr) -> None:
    """A program holds a set's pairs in registers. Positive floats are ordered as their bits, which it finds in turn."""
    batch, pair = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS * SLOTS // 2)
    squares += batch * (SLOTS * SLOTS // 2)
    bits = tl.load(squares + pair, pair < SLOTS * (SLOTS - 1) // 2, 0.0).to(tl.int32, bitcast=True)
    positive = tl.sum((bits > 0).to(tl.int32))
    found = tl.zeros([], tl.int32)
    for step in range(31):
        trial = found | (1 << (30 - step))
        found = tl.where(tl.sum((bits >= trial).to(tl.int32)) >= positive // 2 + 1, trial, found)
    square = found.to(tl.float32, bitcast=True)
    distance = tl.where(square == float("inf"), float("nan"), tl.sqrt_rn(square))
    tl.store(median + batch, tl.where(positive == 0, 1.0, distance))
