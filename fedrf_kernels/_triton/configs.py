"""Tile sizes. They follow from dtype, width and the card's shared memory, never from n, so nothing is autotuned."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton

FUSED_WIDTH = 256  # Up to here a tile holds whole rows, and the backward pass is one kernel.
_SMALL_CARD = 99 * 2**10


class Tiles(NamedTuple):
    frequencies: int
    rows: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


class Shape(NamedTuple):
    """What a kernel is compiled for, as far as its tiles depend on it."""

    width: int
    x_split: bool
    omega_split: bool
    grouped: bool


def padded_width(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length()) if dim <= FUSED_WIDTH else -(-dim // 64) * 64


@functools.cache
def shared_memory(device: torch.device) -> int:
    """The most that one program may use. The interpreter gets an A100's."""
    if device.type != "cuda":
        return 163 * 2**10
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index or 0)["max_shared_mem"])


def _preferred(kernel: str, shape: Shape) -> Tiles:
    """Tiles that suit an H200, or the nearest that do not spill. Groups hold more in registers, and take less."""
    width, depth = shape.width, min(shape.width, 64)
    if kernel == "fused":
        if width == 16 and not shape.grouped:
            return Tiles(64, 128, width, 4, 3)
        return Tiles(32 if shape.grouped else 64, 64, width, 4, 2)
    if kernel == "weights" or shape.grouped:
        return Tiles(64, 64, depth, 4, 2)
    if kernel == "slopes":
        return Tiles(128, 128, depth, 8, 3)  # 256 frequencies spill registers.
    if not shape.x_split:
        return Tiles(64, 64, width, 4, 2) if width <= FUSED_WIDTH else Tiles(128, 256, depth, 8, 3)
    return Tiles(128, 64, width, 4, 3) if width <= 64 else Tiles(128, 128, depth, 8, 3)


def _bytes_needed(kernel: str, shape: Shape, tiles: Tiles) -> int:
    """An upper estimate, which ``python -m bench.kernels.compiled`` checks against the compiler."""
    x = 2 * (1 + shape.x_split) * tiles.rows * tiles.depth
    omega = 2 * (1 + shape.omega_split) * tiles.frequencies * tiles.depth
    extra = 2**11 + (2**14 if shape.grouped or kernel == "weights" else 0)
    if kernel == "fused":
        return x + tiles.stages * omega + extra
    if kernel == "sketch" and shape.width == tiles.depth:
        return omega + tiles.stages * x + extra
    return tiles.stages * (x + omega) + extra


def _smaller(tiles: Tiles) -> Tiles:
    if tiles.stages > 2:
        return tiles._replace(stages=tiles.stages - 1)
    if tiles.rows > max(tiles.frequencies, 64) or tiles.frequencies == 16:
        return tiles._replace(rows=tiles.rows // 2)
    return tiles._replace(frequencies=tiles.frequencies // 2)


@functools.cache
def _fitted(kernel: str, shape: Shape, limit: int) -> Tiles:
    tiles = _preferred(kernel, shape)
    while _bytes_needed(kernel, shape, tiles) > max(limit, _SMALL_CARD):
        tiles = _smaller(tiles)
    return tiles


_pinned: dict[str, Tiles] = {}


def choose(kernel: str, shape: Shape, device: torch.device) -> Tiles:
    """``kernel`` is "sketch", "fused", "slopes" or "weights"."""
    if kernel in _pinned:
        depth = shape.width if kernel == "fused" else _pinned[kernel].depth
        return _pinned[kernel]._replace(depth=min(depth, shape.width & -shape.width))
    return _fitted(kernel, shape, shared_memory(device))


@contextmanager
def pinned(tiles: dict[str, Tiles]) -> Iterator[None]:
    """Override the choice for some kernels, to tune another card."""
    _pinned.update(tiles)
    try:
        yield
    finally:
        _pinned.clear()
