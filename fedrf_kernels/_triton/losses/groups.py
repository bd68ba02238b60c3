"""The first kernel of a loss: from weights and labels to the table. One program takes one set.

It does in one launch what ``_losses.groups`` does in dozens of operations.
"""

import triton
import triton.language as tl

from .picks import CENTER_SLOTS, count_active, pick
from .table import CROSS, ENTRIES, EXCESS, FIELDS, GAIN, OWN, SUM, TOTAL, field, members, table_of


@triton.jit
def _sum_side(
    table: tl.tensor,
    weights: tl.tensor,
    labels: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    SIDE: tl.constexpr,
    SOFT: tl.constexpr,
    SIGNED: tl.constexpr,
    UNBIASED: tl.constexpr,
    CLASSES: tl.constexpr,
) -> tl.tensor:
    """Writes each class's sum, total and gain. Returns the number of entries that are not allowed."""
    faults = tl.zeros([], tl.int32)
    for first in range(0, classes, CLASSES):
        c = first + tl.arange(0, CLASSES)
        sums = tl.zeros([CLASSES], tl.float64)
        if weights is None and labels is None:
            sums += rows
            squares = sums
        else:
            squares = sums
            for start in range(0, rows, ENTRIES // CLASSES):
                i = start + tl.arange(0, ENTRIES // CLASSES)
                weight, member, bad = members(weights, labels, first_row + i, i < rows, c, classes, SOFT)
                entries = (weight * member).to(tl.float64)
                sums += tl.sum(entries, 0)
                squares += tl.sum(entries * entries, 0)
                faults += tl.sum(bad.to(tl.int32))
        total = tl.where((sums > 0) & (not SIGNED), sums, 1.0)
        gain = ((sums > 0) | SIGNED).to(tl.float64)
        if UNBIASED and not SIGNED:  # As `unbiased_gain`.
            rest = 1 - squares / (total * total)
            gain = tl.where(rest > 1e-4, gain / tl.maximum(rest, 1e-4), 0.0)
        tl.store(field(table, SUM, SIDE * classes + c, classes), sums, c < classes)
        tl.store(field(table, TOTAL, SIDE * classes + c, classes), total, c < classes)
        tl.store(field(table, GAIN, SIDE * classes + c, classes), gain, c < classes)
    return faults * (not SIGNED)


@triton.jit
def _present(table: tl.tensor, c: tl.tensor, classes: tl.tensor, BETWEEN: tl.constexpr) -> tl.tensor:
    """Whether each class is compared: between groups, if x has it; and otherwise if both sides have."""
    present = tl.load(field(table, GAIN, c, classes), c < classes, 0.0) > 0
    if not BETWEEN:
        present = present & (tl.load(field(table, GAIN, classes + c, classes), c < classes, 0.0) > 0)
    return present


@triton.jit(do_not_specialize=["n", "m", "classes", "sigmas_step"])
def groups_kernel(
    table: tl.tensor,
    picks: tl.tensor,
    sigmas: tl.tensor,
    x_weights: tl.tensor,
    y_weights: tl.tensor,
    x_labels: tl.tensor,
    y_labels: tl.tensor,
    y_within: tl.tensor,
    given_sigmas: tl.tensor,
    numbers: tl.tuple,
    n: tl.int32,
    m: tl.int32,
    classes: tl.int32,
    sigmas_step: tl.int32,
    X_SOFT: tl.constexpr,
    Y_SOFT: tl.constexpr,
    MIX: tl.constexpr,
    UNBIASED: tl.constexpr,
    MASSES: tl.constexpr,
    CLASSES: tl.constexpr,
    BANDS: tl.constexpr,
    MEDIAN_SLOTS: tl.constexpr,
) -> None:
    """Fills the table; ``picks``, with the rows for the centre and then the median's; and ``sigmas``, if given.

    With MASSES, the constant gets the square of what the sides' signed weights differ by.
    """
    batch = tl.program_id(0).to(tl.int64)
    table = table_of(table, batch, classes)
    picks += batch * (CENTER_SLOTS + MEDIAN_SLOTS)
    signed: tl.constexpr = MIX == "signed"
    between: tl.constexpr = MIX == "groups"
    faults = _sum_side(table, x_weights, x_labels, batch * n, n, classes, 0, X_SOFT, signed, UNBIASED, CLASSES)
    faults += _sum_side(table, y_weights, y_labels, batch * m, m, classes, 1, Y_SOFT, signed, UNBIASED, CLASSES)
    x_count = count_active(x_weights, x_labels, batch * n, n, classes, X_SOFT)
    y_count = count_active(y_weights, y_labels, batch * m, m, classes, Y_SOFT)
    pick(
        picks, x_weights, y_weights, x_labels, y_labels, batch, n, m, classes, x_count, y_count,
        X_SOFT, Y_SOFT, CENTER_SLOTS - 1, CENTER_SLOTS,
    )  # fmt: skip
    if MEDIAN_SLOTS > 0:
        pick(
            picks + CENTER_SLOTS, x_weights, y_weights, x_labels, y_labels, batch, n, m, classes, x_count, y_count,
            X_SOFT, Y_SOFT, MEDIAN_SLOTS, MEDIAN_SLOTS,
        )  # fmt: skip
    elif given_sigmas is not None:
        for band in range(BANDS):
            tl.store(sigmas + batch * BANDS + band, tl.load(given_sigmas + batch * sigmas_step + band))
    else:
        for band in tl.static_range(BANDS):
            tl.store(sigmas + batch * BANDS + band, numbers[band])
    tl.debug_barrier()  # Other threads wrote the gains.

    count = tl.zeros([], tl.float64)
    for first in range(0, classes, CLASSES):
        count += tl.sum(_present(table, first + tl.arange(0, CLASSES), classes, between).to(tl.int32))
    if between:
        share = tl.where(count > 1, 2 / tl.maximum(count, 1), 0.0)
        cross = -share / tl.maximum(count - 1, 1)
    else:
        share = 1 / tl.maximum(count, 1)
        cross = -share
    constant = tl.zeros([], tl.float64)
    for first in range(0, classes, CLASSES):
        c = first + tl.arange(0, CLASSES)
        present = _present(table, c, classes, between)
        for side in tl.static_range(2):
            group = side * classes + c
            gain = tl.load(field(table, GAIN, group, classes), c < classes, 0.0)
            compared = present & (gain > 0)  # Between groups, y's half of the table is empty.
            own = tl.where(compared, share * gain, 0.0)
            if side == 1 and y_within is not None:
                constant += tl.sum(tl.where(present, share * tl.load(y_within + c, c < classes, 0.0), 0.0))
                own = own * 0
            tl.store(field(table, OWN, group, classes), own, c < classes)
            tl.store(field(table, EXCESS, group, classes), tl.where(compared, share * (gain - 1), 0.0), c < classes)
            tl.store(field(table, CROSS, group, classes), tl.where(compared, cross, 0.0), c < classes)
    if MASSES:
        difference = tl.load(field(table, SUM, 0, classes)) - tl.load(field(table, SUM, 1, classes))
        constant += difference * difference
    if x_labels is None:  # A class may be missing, but not a side.
        faults += (count == 0).to(tl.int32)
    tl.store(field(table, FIELDS, 0, classes), tl.where(faults > 0, float("nan"), constant))
