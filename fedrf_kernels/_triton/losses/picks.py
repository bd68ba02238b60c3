"""The few rows that decide the centre and the median, as in ``_losses.pool``."""

import triton
import triton.language as tl

from .table import ENTRIES, is_active

CENTER_SLOTS = tl.constexpr(16)  # The last stays empty.


@triton.jit
def count_active(
    weights: tl.tensor, labels: tl.tensor, first_row: tl.tensor, rows: tl.tensor, classes: tl.tensor, SOFT: tl.constexpr
) -> tl.tensor:
    count = rows.to(tl.int64)
    if weights is not None or SOFT:
        count = tl.zeros([], tl.int64)
        for start in range(0, rows, ENTRIES // (8 if SOFT else 1)):
            i = start + tl.arange(0, ENTRIES // (8 if SOFT else 1))
            count += tl.sum(is_active(weights, labels, first_row + i, i < rows, classes, SOFT).to(tl.int32))
    return count


@triton.jit
def _position(slot: tl.tensor, count: tl.tensor, quota: tl.tensor) -> tl.tensor:
    """As ``_spread`` in ``_losses.pool``."""
    start, end = slot * count // tl.maximum(quota, 1), (slot + 1) * count // tl.maximum(quota, 1)
    return start + (slot * 2654435761 // 4096) % tl.maximum(end - start, 1)


@triton.jit
def _pick_side(
    picks: tl.tensor,
    weights: tl.tensor,
    labels: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    count: tl.tensor,
    quota: tl.tensor,
    offset: tl.tensor,
    SOFT: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Writes ``offset`` + the numbers of ``quota`` of the side's ``count`` active rows."""
    if weights is None and not SOFT:
        slots = tl.arange(0, SLOTS).to(tl.int64)
        tl.store(picks + slots, offset + _position(slots, count, quota), slots < quota)
    else:
        before = tl.zeros([], tl.int64)
        for start in range(0, rows, 128 if SOFT else 512):
            i = start + tl.arange(0, 128 if SOFT else 512)
            active = is_active(weights, labels, first_row + i, i < rows, classes, SOFT)
            rank = before + tl.cumsum(active.to(tl.int32), 0) - 1
            slot = ((rank + 1) * quota - 1) // tl.maximum(count, 1)
            tl.store(picks + slot, offset + i, active & (quota > 0) & (_position(slot, count, quota) == rank))
            before += tl.sum(active.to(tl.int32))


@triton.jit
def pick(
    picks: tl.tensor,
    x_weights: tl.tensor,
    y_weights: tl.tensor,
    x_labels: tl.tensor,
    y_labels: tl.tensor,
    batch: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    classes: tl.tensor,
    x_count: tl.tensor,
    y_count: tl.tensor,
    X_SOFT: tl.constexpr,
    Y_SOFT: tl.constexpr,
    SIZE: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """The rows of ``Pool.sample``, filled up with −1."""
    pool = tl.maximum(x_count + y_count, SIZE)
    x_quota, y_quota = x_count * SIZE // pool, y_count * SIZE // pool
    _pick_side(picks, x_weights, x_labels, batch * n, n, classes, x_count, x_quota, 0, X_SOFT, SLOTS)
    _pick_side(picks + x_quota, y_weights, y_labels, batch * m, m, classes, y_count, y_quota, n, Y_SOFT, SLOTS)
    tl.store(picks + tl.arange(0, SLOTS), -1, tl.arange(0, SLOTS) >= x_quota + y_quota)
