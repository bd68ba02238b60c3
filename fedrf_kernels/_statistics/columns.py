"""How far each column has moved by itself, on a scale that has no unit."""

import torch
from torch import Tensor

_KEPT = 1024


def order_statistics(rows: Tensor) -> Tensor:
    """``(dim, at most 1024)``: each column's values in order, evenly thinned out."""
    count = min(len(rows), _KEPT)
    places = (2 * torch.arange(count, device=rows.device) + 1) * len(rows) // (2 * count)
    return torch.cat([part.T.contiguous().sort().values[:, places].cpu().double() for part in rows.split(64, 1)])


def column_distances(first: Tensor, second: Tensor) -> Tensor:
    """From ``order_statistics``: the energy distance over 2 E|x − y|. It is 0 for equal columns, and at most 1."""
    apart = 2 * _mean_gap(first, second)
    return ((apart - _own_gap(first) - _own_gap(second)) / apart).nan_to_num(0.0).clamp(0, 1)


def _own_gap(a: Tensor) -> Tensor:
    count = a.shape[1]
    return (a - a[:, :1]) @ torch.arange(1 - count, count, 2, dtype=a.dtype, device=a.device) * 2 / count**2


def _mean_gap(a: Tensor, b: Tensor) -> Tensor:
    """E|a − b| for each column, from the running sums of b."""
    a, b = a - b[:, :1], b - b[:, :1]
    below, sums = torch.searchsorted(b, a), torch.nn.functional.pad(b.cumsum(1), (1, 0))
    return (a * (2 * below - b.shape[1]) - 2 * sums.gather(1, below) + sums[:, -1:]).mean(1) / b.shape[1]
