"""The groups as the kernels of a loss read them: each row's weights, and a table of what each group adds up to.

A set's table is float64: for each of the fields below a row of x's classes and a row of y's, and then one constant.
"""

import triton
import triton.language as tl

SUM, TOTAL, GAIN, OWN, EXCESS, CROSS, WITHIN = (tl.constexpr(row) for row in range(7))
FIELDS = tl.constexpr(7)
ENTRIES = tl.constexpr(1024)  # A tile of rows × classes has this many entries.


@triton.jit
def table_of(table: tl.tensor, batch: tl.tensor, classes: tl.tensor) -> tl.tensor:
    return table + batch.to(tl.int64) * (FIELDS * 2 * classes + 1)


@triton.jit
def field(table: tl.tensor, ROW: tl.constexpr, group: tl.tensor, classes: tl.tensor) -> tl.tensor:
    """The address of an entry. A ``group`` is a class of x, or ``classes`` more than a class of y."""
    return table + 2 * ROW * classes + group


@triton.jit
def members(
    weights: tl.tensor,
    labels: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    c: tl.tensor,
    classes: tl.tensor,
    SOFT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A side's weights (rows, 1) and memberships (rows, classes) in a tile; and which entries are not allowed."""
    present = inside[:, None] & (c[None, :] < classes)
    member = tl.where(present, 1.0, 0.0)
    bad = tl.zeros([row.shape[0], c.shape[0]], tl.int1)
    if SOFT:
        member = tl.load(labels + row[:, None] * classes + c[None, :], present, 0).to(tl.float32)
        bad = ~((member >= 0) & (member < float("inf")))
    elif labels is not None:
        label = tl.load(labels + row, inside, 0).to(tl.int64)[:, None]
        member = tl.where(label == c[None, :], member, 0.0)
        bad = bad | (label < 0) | (label >= classes)
    weight = tl.full([row.shape[0], 1], 1.0, tl.float32)
    if weights is not None:
        weight = tl.load(weights + row, inside, 0).to(tl.float32)[:, None]
        bad = bad | ~((weight >= 0) & (weight < float("inf")))
    return weight, member, bad


@triton.jit
def is_active(
    weights: tl.tensor, labels: tl.tensor, row: tl.tensor, inside: tl.tensor, classes: tl.tensor, SOFT: tl.constexpr
) -> tl.tensor:
    """Whether each row has a weight that is not 0."""
    active = inside
    if weights is not None:
        active = active & (tl.load(weights + row, inside, 0) != 0)
    if SOFT:
        count = tl.zeros([row.shape[0]], tl.int32)
        for first in range(0, classes, 8):
            member = members(None, labels, row, inside, first + tl.arange(0, 8), classes, SOFT)[1]
            count += tl.sum((member != 0).to(tl.int32), 1)
        active = active & (count > 0)
    return active
