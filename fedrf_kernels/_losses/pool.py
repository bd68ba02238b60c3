"""What a loss reads from a few pooled rows: a centre and the median distance. Nothing waits for the device."""

import functools

import torch
from torch import Tensor

from .._extension import native
from .._runtime.backends import choose_backend
from .._runtime.library import define
from .._runtime.modes import eager, lasting_tensors, result_dtype
from .._runtime.rows import MEDIAN_ROWS
from .pair import Pair, make_batch
from .ranks import Ranks


def median_bandwidth(
    x: Tensor, y: Tensor | None = None, *, x_weights: Tensor | None = None, y_weights: Tensor | None = None
) -> Tensor:
    """The σ that ``bandwidth="median"`` stands for, as a detached 0-d tensor.

    It is the median (of two middle values, the lower) of the nonzero distances among at most 256
    rows of nonzero weight, spread over both samples; or 1 if there are no such distances.

    >>> median_bandwidth(torch.tensor([[0.0], [1.0]]), torch.tensor([[3.0]]))
    tensor(2.)
    """
    if y is not None:
        return median(make_batch(x, y, x_weights, y_weights).pair())
    pair = make_batch(x, x, x_weights).pair()
    return median(pair._replace(y=pair.x[:0]))


def _spread(slot: Tensor, count: Tensor | int, quota: Tensor | int) -> Tensor:
    """The position that each of ``quota`` slots takes among ``count``: one in each of as many equal runs.

    Its place in the run is scrambled, since a fixed stride would see one phase of periodic data.
    """
    start, end = slot * count // quota, (slot + 1) * count // quota
    return start + (slot * 2654435761 // 4096) % (end - start).clamp_min(1)


def _picks(count: int, quota: int, device: torch.device) -> Tensor:
    with lasting_tensors():
        return _spread(torch.arange(quota, device=device), count, quota)


_cached_picks = functools.lru_cache(maxsize=16)(_picks)


def _running_count(x: Tensor, weights: Tensor | None) -> tuple[Tensor | None, Tensor]:
    """For each row, the rows of nonzero weight up to it (None if all are); and their number."""
    if weights is None or x.shape[0] == 0:
        return None, torch.full((), x.shape[0], device=x.device)
    running = (weights != 0).any(1).cumsum(0)
    return running, running[-1]


def sample_rows(pair: Pair, size: int, ranks: Ranks | None = None) -> Tensor:
    """At most ``size`` detached rows of nonzero weight, filled up with rows of NaN.

    Which rows they are depends neither on the order of the sides, nor on padding, nor on how
    the rows are divided among ranks.
    """
    dtype, device = result_dtype(pair.x.dtype), pair.x.device
    x, y = pair.x.detach(), pair.y.detach()
    if pair.x_weights is None and pair.y_weights is None and ranks is None and not torch.compiler.is_compiling():
        total = len(x) + len(y)
        if total > size:
            picks = _cached_picks if eager(device) and x.is_cpu and type(x) is Tensor else _picks
            x, y = (side.index_select(0, picks(len(side), len(side) * size // total, device)) for side in (x, y))
        return torch.cat([x, y]).to(dtype)

    running, own_counts = zip(*(_running_count(rows, weights) for rows, weights in pair.sides()), strict=True)
    counts = own = torch.stack(own_counts)
    before = torch.zeros_like(own)
    if ranks is not None:
        everyone = ranks.gather(own)
        counts, before = everyone.sum(0), everyone[: ranks.rank].sum(0)
    quota = counts * size // counts.sum().clamp_min(size)
    slots = torch.arange(size, device=device)
    sample = x.new_zeros(size, x.shape[1], dtype=dtype)
    for side, (rows, slot) in enumerate(((x, slots), (y, slots - quota[0]))):
        if rows.shape[0] > 0:
            position = _spread(slot, counts[side], quota[side].clamp_min(1)) - before[side]
            here = (slot >= 0) & (slot < quota[side]) & (position >= 0) & (position < own[side])
            index = position if running[side] is None else torch.searchsorted(running[side], position + 1)
            sample = torch.where(here[:, None], rows[index.clamp(0, rows.shape[0] - 1)].to(dtype), sample)
    if ranks is not None:
        sample = ranks.add(sample)
    return torch.where((slots < quota.sum())[:, None], sample, torch.nan)


def center(pair: Pair) -> Tensor | None:
    """A point amid the data, to subtract before rounding eats the phases. Half precision has none to save.

    It is the median of three rows in each column: one outlier cannot move it, and equal rows become exactly 0.
    """
    if pair.x.dtype.itemsize < 4:
        return None
    x, y = pair.x.detach(), pair.y.detach()
    if pair.x_weights is None and pair.y_weights is None and min(x.shape[0], y.shape[0]) > 1:
        a, b, c = x[0], x[-1], y[0]
    else:
        rows = sample_rows(pair._replace(x_weights=_or_ones(x, pair.x_weights)), 4)
        a, b, c = torch.where(rows[:3].isnan(), rows[0], rows[:3])
    return a.clamp(torch.minimum(b, c), torch.maximum(b, c)).nan_to_num(0.0, 0.0, 0.0)


def _or_ones(x: Tensor, weights: Tensor | None) -> Tensor:
    return x.new_ones(1, 1).expand(x.shape[0], 1) if weights is None else weights


def _median_distance(rows: Tensor) -> Tensor:
    """The median of each set's distances above 0, or NaN. By direct differences: a Gram matrix misses equal rows."""
    if rows.is_cpu and choose_backend("auto", rows.device, rows.dtype) == "cpp":
        return native().cpu_median_distance(rows)
    if rows.ndim == 2:
        distances = torch.nn.functional.pdist(rows.contiguous())
    else:
        distances = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist").triu().flatten(1)
    counted = distances > 0
    ordered = torch.nn.functional.pad(distances.where(counted, torch.nan), (0, 1), value=torch.nan).sort().values
    return ordered.gather(-1, ((counted.sum(-1, keepdim=True) - 1) // 2).clamp_min(0)).reshape(rows.shape[:-2])


median_distance = define(
    "median_distance(Tensor rows) -> Tensor", _median_distance, lambda rows: rows.new_empty(rows.shape[:-2])
)


def median(pair: Pair, ranks: Ranks | None = None) -> Tensor:
    return _usable(median_distance(sample_rows(pair, MEDIAN_ROWS, ranks)))


def medians(x: Tensor, y: Tensor, x_weights: Tensor | None, y_weights: Tensor | None) -> Tensor:
    """The same for each set of a batch."""
    given = [tensor.detach() for tensor in (x, y, x_weights, y_weights) if tensor is not None]

    def sample(x: Tensor, y: Tensor, *weights: Tensor) -> Tensor:
        first, second = None if x_weights is None else weights[0], None if y_weights is None else weights[-1]
        return sample_rows(Pair(x, y, first, second), min(MEDIAN_ROWS, x.shape[0] + y.shape[0]))

    return _usable(median_distance(torch.func.vmap(sample)(*given)))


def _usable(median: Tensor) -> Tensor:
    """1 for equal rows. NaN if the distances overflow, where an infinite bandwidth would give a loss of 0."""
    return median.nan_to_num(nan=1.0, posinf=torch.nan)
