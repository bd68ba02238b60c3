"""The last kernels of a loss whose weights or class probabilities need a gradient."""

import triton
import triton.language as tl

from .pairs import TILE
from .table import CROSS, ENTRIES, GAIN, OWN, SUM, TOTAL, WITHIN, field, members, table_of


@triton.jit(do_not_specialize=["rows", "tiles", "width", "first_tile", "span", "used"])
def potentials_kernel(
    similarities: tl.tensor,
    columns: tl.tensor,
    potentials: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    width: tl.int32,
    first_tile: tl.int32,
    span: tl.int32,
    used: tl.int32,
) -> None:
    """Adds Σ a (k − 1) over a span of the exact loss's pairs, for each of the ``width`` columns of weights a."""
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    i = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    c = (tl.program_id(1) * 16 + tl.arange(0, 16))[None, :]
    total = tl.load(potentials + i * width + c, (c < width) & (first_tile > 0), 0.0)
    for start in range(0, used * TILE, 32):
        within_span = start + tl.arange(0, 32)
        j = (first_tile * TILE + within_span)[:, None]
        weights = tl.load(columns + (batch * rows + j) * width + c, (j < rows) & (c < width), 0.0)
        similarity = tl.load(similarities + i * span * TILE + within_span[None, :])
        total += tl.dot(similarity, weights, input_precision="tf32x3")
    tl.store(potentials + i * width + c, total, c < width)


@triton.jit
def _by_weight(
    sums: tl.tensor,
    table: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    c: tl.tensor,
    classes: tl.tensor,
    SIDE: tl.constexpr,
    SUMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The derivative by each normalised weight, and each row's sum of k − 1 over its own group."""
    present = inside[:, None] & (c[None, :] < classes)
    width, column = classes, c[None, :]
    if SUMS == "by side":
        width, column = 1, column * 0
    same = tl.load(sums + (2 * row[:, None] + SIDE) * width + column, present, 0.0).to(tl.float64)
    if SUMS == "derivatives":
        return same, same
    else:
        other = tl.load(sums + (2 * row[:, None] + 1 - SIDE) * width + column, present, 0.0)
        own = tl.load(field(table, OWN, SIDE * classes + c, classes), c < classes, 0.0)[None, :]
        cross = tl.load(field(table, CROSS, SIDE * classes + c, classes), c < classes, 0.0)[None, :]
        return 2 * (own * same + cross * other), same


@triton.jit(do_not_specialize=["rows", "pooled_rows", "offset", "classes"])
def factors_kernel(
    sums: tl.tensor,
    table: tl.tensor,
    weights: tl.tensor,
    labels: tl.tensor,
    weights_grad: tl.tensor,
    labels_grad: tl.tensor,
    rows: tl.int32,
    pooled_rows: tl.int32,
    offset: tl.int32,
    classes: tl.int32,
    SIDE: tl.constexpr,
    SOFT: tl.constexpr,
    SUMS: tl.constexpr,
    SIGNED: tl.constexpr,
    UNBIASED: tl.constexpr,
    MASSES: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """The gradients of one side's weights and class probabilities. One program takes one set.

    For each pooled row, ``sums`` has Σ a (k − 1) "by side" or "by group"; or for each group, the "derivatives".
    """
    batch = tl.program_id(0).to(tl.int64)
    table = table_of(table, batch, classes)
    ROWS: tl.constexpr = ENTRIES // 2 // CLASSES
    for first in range(0, classes, CLASSES):
        c = first + tl.arange(0, CLASSES)
        group = SIDE * classes + c
        total = tl.load(field(table, TOTAL, group, classes), c < classes, 1.0)[None, :]
        through_total, within = tl.zeros([CLASSES], tl.float64), tl.zeros([CLASSES], tl.float64)
        squares = within
        for start in range(0, 0 if SIGNED else rows, ROWS):
            i = start + tl.arange(0, ROWS)
            weight, member, _ = members(weights, labels, batch * rows + i, i < rows, c, classes, SOFT)
            slope, same = _by_weight(sums, table, batch * pooled_rows + offset + i, i < rows, c, classes, SIDE, SUMS)
            share = weight * member / total
            through_total += tl.sum(share * slope, 0)
            within += tl.sum(share * same, 0)
            squares += tl.sum(share * share, 0)
        if SUMS == "derivatives":
            within = tl.load(field(table, WITHIN, group, classes), c < classes, 0.0)
        own = tl.load(field(table, OWN, group, classes), c < classes, 0.0)
        through_gain = 2 * own * tl.load(field(table, GAIN, group, classes), c < classes, 0.0) * within * UNBIASED
        through_total += through_gain * squares
        if MASSES:
            through_total -= 2 * (
                tl.load(field(table, SUM, SIDE, classes)) - tl.load(field(table, SUM, 1 - SIDE, classes))
            )
        for start in range(0, rows, ROWS):
            i = start + tl.arange(0, ROWS)
            row = batch * rows + i
            weight, member, _ = members(weights, labels, row, i < rows, c, classes, SOFT)
            slope = _by_weight(sums, table, batch * pooled_rows + offset + i, i < rows, c, classes, SIDE, SUMS)[0]
            slope = (slope + through_gain[None, :] * (weight * member / total) - through_total[None, :]) / total
            if labels_grad is not None:
                inside = (i[:, None] < rows) & (c[None, :] < classes)
                tl.store(labels_grad + row[:, None] * classes + c[None, :], slope * weight, inside)
            if weights_grad is not None:
                before = tl.load(weights_grad + row, (i < rows) & (first > 0), 0.0)
                tl.store(weights_grad + row, before + tl.sum(slope * member, 1), i < rows)
        tl.debug_barrier()  # Another thread may add the next classes' part.
