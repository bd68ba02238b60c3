"""The kernels around the sketch of a random-feature loss: the frequencies' scale, and from the sketches to the loss."""

import triton
import triton.language as tl

from ..trig import TURN, cos, sin
from .table import CROSS, EXCESS, FIELDS, WITHIN, field

_BLOCK = tl.constexpr(1024)


@triton.jit
def scale_kernel(tail: tl.tensor, sigmas: tl.tensor, scale: tl.tensor, N: tl.constexpr, BANDS: tl.constexpr) -> None:
    j = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(scale + j, tl.load(tail + j, j < N, 0.0) / tl.load(sigmas + j % BANDS), j < N)


@triton.jit
def _polar(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(r, φ) with b·cos z − a·sin z = r·sin(φ − z), and φ within a quarter turn of 0. Newton's method finds it."""
    size = tl.maximum(tl.abs(a) + tl.abs(b), 1e-37)
    along, across = tl.abs(a) / size, tl.where(a < 0, -b, b) / size
    length = tl.maximum(tl.sqrt(along * along + across * across), 0.5)
    angle = across * (TURN / 4)
    for _ in tl.static_range(2):
        angle += (across * cos(angle) - along * sin(angle)) / length
    return tl.where((a == 0) & (b == 0), 0.0, tl.where(a < 0, -length, length) * size), angle


@triton.jit
def difference_kernel(
    sums: tl.tensor,
    table: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    polar: tl.tensor,
    N: tl.constexpr,
) -> None:
    """One program: ‖Σℓ‖² from one signed sketch, and its gradient by that sketch."""
    squares = tl.zeros([_BLOCK], tl.float64)
    for start in range(0, N, _BLOCK):
        j = start + tl.arange(0, _BLOCK)
        a, b = tl.load(sums + j, j < N, 0.0), tl.load(sums + N + j, j < N, 0.0)
        squares += a * a + b * b
        a, b = (2 * a).to(tl.float32), (2 * b).to(tl.float32)
        tl.store(grad + j, a, j < N)
        tl.store(grad + N + j, b, j < N)
        if polar is not None:
            amplitude, offset = _polar(a, b)
            tl.store(polar + j, amplitude, j < N)
            tl.store(polar + N + j, offset, j < N)
    tl.store(value, tl.sum(squares) + tl.load(field(table, FIELDS, 0, 1)))


@triton.jit(do_not_specialize=["classes"])
def means_kernel(
    sums: tl.tensor,
    table: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    classes: tl.int32,
    N: tl.constexpr,
    BETWEEN: tl.constexpr,
) -> None:
    """One program: ``loss_of_sketches`` of all groups' sketches (2·classes, 2N), and its gradient."""
    loss = tl.load(field(table, FIELDS, 0, classes))
    # A clique's groups lie `stride` apart in the table. Between groups, y's half of it is empty, and gets zeros.
    if BETWEEN:
        cliques, stride = 1, 1
    else:
        cliques, stride = classes, classes
    for clique in range(cliques):
        count = tl.zeros([], tl.float64)
        for group in range(clique, 2 * classes, stride):
            count += tl.load(field(table, CROSS, group, classes)) != 0
        for start in range(0, 2 * N, _BLOCK):
            j = start + tl.arange(0, _BLOCK)
            average = tl.zeros([_BLOCK], tl.float64)
            for group in range(clique, 2 * classes, stride):
                if tl.load(field(table, CROSS, group, classes)) != 0:
                    average += tl.load(sums + tl.cast(group, tl.int64) * 2 * N + j, j < 2 * N, 0.0)
            average /= tl.maximum(count, 1.0)
            for group in range(clique, 2 * classes, stride):
                first = tl.cast(group, tl.int64) * 2 * N
                mean = tl.load(sums + first + j, j < 2 * N, 0.0)
                apart = -count * tl.load(field(table, CROSS, group, classes))
                excess = tl.load(field(table, EXCESS, group, classes))
                offset = mean - average
                # Features have norm 1, so that is the pair with itself which the unbiased estimate leaves out.
                within = tl.sum(mean * mean) - (start == 0)
                loss += apart * tl.sum(offset * offset) + excess * within
                tl.store(grad + first + j, 2 * (apart * offset + excess * mean), j < 2 * N)
                before = tl.load(field(table, WITHIN, group, classes), start > 0, 0.0)
                tl.debug_barrier()  # Every thread reads it, and one writes it.
                tl.store(field(table, WITHIN, group, classes), before + within)
            tl.debug_barrier()
    tl.store(value, loss)


@triton.jit(do_not_specialize=["columns"])
def sigmas_kernel(
    moments: tl.tensor,
    grad: tl.tensor,
    scale: tl.tensor,
    sigmas: tl.tensor,
    sigmas_grad: tl.tensor,
    columns: tl.int32,
    N: tl.constexpr,
    BANDS: tl.constexpr,
) -> None:
    """One program for each band: its gradient, from the sums (columns, 2N) whose terms are times xΩᵀ."""
    band = tl.program_id(0)
    total = tl.zeros([_BLOCK], tl.float64)
    for start in range(band, N, _BLOCK * BANDS):
        j = start + tl.arange(0, _BLOCK) * BANDS
        for column in range(columns):
            first = tl.cast(column, tl.int64) * 2 * N
            a, b = tl.load(grad + first + j, j < N, 0.0), tl.load(grad + first + N + j, j < N, 0.0)
            cosines = tl.load(moments + first + j, j < N, 0.0)
            sines = tl.load(moments + first + N + j, j < N, 0.0)
            total += (b * cosines - a * sines) * tl.load(scale + j, j < N, 0.0)
    tl.store(sigmas_grad + band, -tl.sum(total) / tl.load(sigmas + band))
