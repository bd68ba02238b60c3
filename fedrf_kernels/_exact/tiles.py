"""The pairs of two samples, a tile at a time. The exact loss, the exact test and ``kid`` all go through these."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._features.kernels import KERNELS
from .._runtime.modes import result_dtype, widest_dtype
from .._runtime.scratch import working_bytes

TILE = 512  # A few such tiles fit a processor's cache.
_GPU_TILE = 4096
_NEAR = 1e-6  # A distance from products errs by eps·(|a|² + |b|²). Below this share of that sum, a pair is near.


class NearPairs(NamedTuple):
    """Pairs whose difference a matrix product would lose."""

    places: tuple[Tensor, ...]
    """Their set, row and column within a tile."""
    differences: Tensor


class Tile(NamedTuple):
    rows: slice
    columns: slice
    left: Tensor
    """The rows ``(sets, rows, dim)``, centred unless the kernel is one of products."""
    right: Tensor
    arguments: Tensor
    """``(sets, rows, columns)`` in float64: squared distances, or products. Times 1/σ², they are the kernel's t."""
    near: Callable[[], Iterator[NearPairs]]


def tile_size(device: torch.device) -> int:
    return min(TILE if device.type == "cpu" else _GPU_TILE, int((working_bytes() / 128) ** 0.5))


def spans(count: int, device: torch.device) -> list[slice]:
    size = tile_size(device)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def pair_tiles(
    a: Tensor, b: Tensor | None, kernel: str, wanted: Callable[[slice, slice], bool] = lambda rows, columns: True
) -> Iterator[Tile]:
    """The tiles of ``a`` against ``b``, both ``(sets, rows, dim)``. Without ``b``: a's own, from the diagonal up."""
    other, wide = a if b is None else b, widest_dtype(a.device)
    center = a.mean(1, keepdim=True, dtype=wide)
    for rows in spans(a.shape[1], a.device):
        for columns in spans(other.shape[1], a.device):
            if (b is None and columns.start < rows.start) or not wanted(rows, columns):
                continue
            first, second = a[:, rows], other[:, columns]
            if KERNELS[kernel].of_products:
                first, second = first.to(result_dtype(a.dtype)), second.to(result_dtype(a.dtype))
                products = (first @ second.mT).to(wide) / (a.shape[2] if kernel == "polynomial" else 1)
                yield Tile(rows, columns, first, second, products, lambda: iter(()))
            else:
                yield _distance_tile(rows, columns, first.to(wide), second.to(wide), center, KERNELS[kernel].cusp)


def _distance_tile(rows: slice, columns: slice, first: Tensor, second: Tensor, center: Tensor, cusp: bool) -> Tile:
    left, right = first - center, second - center
    if not first.is_cpu and (cusp or first.dtype == torch.float32):
        # Here products would show their error, and picking out the near pairs would wait for the device.
        distances = torch.cdist(first, second, compute_mode="donot_use_mm_for_euclid_dist")
        return Tile(rows, columns, left, right, distances.square(), lambda: iter(()))
    sizes = left.square().sum(2, keepdim=True) + right.square().sum(2).unsqueeze(1)
    squares = torch.baddbmm(sizes, left, right.mT, alpha=-2).clamp_min_(0)
    found = (squares < _NEAR * sizes).nonzero() if first.is_cpu else None

    def near() -> Iterator[NearPairs]:
        for chunk in () if found is None else found.split(max(1, working_bytes() // (64 * first.shape[2]))):
            sets, i, j = chunk.unbind(1)
            yield NearPairs((sets, i, j), first[sets, i] - second[sets, j])

    for pairs in near():
        squares[pairs.places] = pairs.differences.square().sum(1)
    return Tile(rows, columns, left, right, squares, near)


def add_pulls(tile: Tile, slopes: Tensor, kernel: str, to_rows: Tensor, to_columns: Tensor | None) -> None:
    """Add the gradient of Σ slopes · arguments to the rows' and the columns' own parts of a gradient."""
    left, right = tile.left.to(slopes.dtype), tile.right.to(slopes.dtype)
    if KERNELS[kernel].of_products:
        factor = 1 / left.shape[2] if kernel == "polynomial" else 1
        to_rows.baddbmm_(slopes, right, alpha=factor)
        if to_columns is not None:
            to_columns.baddbmm_(slopes.mT, left, alpha=factor)
        return
    for pairs in tile.near():
        sets, i, j = pairs.places
        pulls = 2 * slopes[pairs.places][:, None] * pairs.differences
        to_rows.index_put_((sets, i), pulls, accumulate=True)
        if to_columns is not None:
            to_columns.index_put_((sets, j), -pulls, accumulate=True)
        slopes[pairs.places] = 0
    to_rows.addcmul_(left, slopes.sum(2, keepdim=True), value=2).baddbmm_(slopes, right, alpha=-2)
    if to_columns is not None:
        to_columns.addcmul_(right, slopes.sum(1).unsqueeze(2), value=2).baddbmm_(slopes.mT, left, alpha=-2)
