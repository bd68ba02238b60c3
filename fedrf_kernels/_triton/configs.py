"""Tile sizes. They follow from dtype, width, the card and whether the rows are few, so nothing is autotuned."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton

from .planes import LONGEST_SUM
from .trig import INTERPRETED

FUSED_WIDTH = 256  # Up to here a tile can hold whole rows, so that the backward pass is one kernel.
FEW_ROWS = 256  # Up to here only narrow tiles give each of a card's processors some work.
_SMALL_CARD = 99 * 2**10


class Tiles(NamedTuple):
    frequencies: int
    rows: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


class TileShape(NamedTuple):
    """What a kernel is compiled for, as far as its tiles depend on it."""

    width: int
    x_split: bool
    omega_split: bool
    grouped: bool
    few_rows: bool


class Card(NamedTuple):
    shared_memory: int
    """The most that one program may use."""
    tensor_memory: bool
    """Whether accumulators live in memory of their own, as on B200 and B300."""
    operands_in_registers: bool = False
    """Whether tensor cores read registers alone, as on all cards but Hopper and those two."""


def padded_width(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length()) if dim <= FUSED_WIDTH else -(-dim // 64) * 64


def shape(rows: int, dim: int, dtype: torch.dtype, omega_dtype: torch.dtype, groups: int) -> TileShape:
    width = padded_width(dim)
    splits = (dtype != torch.bfloat16, omega_dtype != torch.bfloat16)
    return TileShape(width, *splits, groups > 1, rows <= FEW_ROWS and width >= 128)


def is_fused(shape: TileShape) -> bool:
    """Whether the backward pass is one kernel. Second planes and several groups need more of its registers."""
    split = shape.x_split or shape.omega_split
    return shape.width <= (64 if shape.grouped else 128 if split else FUSED_WIDTH)


def fused_parts(count: int, dtype: torch.dtype) -> int:
    """The fused backward kernel takes so many sums over frequencies, for a gradient of this dtype."""
    return -(-count // LONGEST_SUM.value) if dtype == torch.float32 else 1


def group_tile(groups: int) -> int:
    return 1 if groups == 1 else 16 if groups <= 16 else 32


def stages(device: torch.device) -> int:
    """For the exact loss's products. See ``_fitted`` for cards with tensor memory."""
    return 1 if card(device).tensor_memory else 2 if card(device).shared_memory <= _SMALL_CARD else 3


def pair_tile(slots: int) -> int:
    """The side of a tile of the median's distances. The interpreter's time goes with the number of programs."""
    return min(slots, 128) if INTERPRETED.value else 16


def step_of_columns(width: int) -> int:
    """For the kernels that find the centre, which compare all of its rows with all."""
    return min(width & -width, 256 if INTERPRETED.value else 32)


def samples_as_rows(shape: TileShape) -> bool:
    """Which side of the forward pass's product runs along the tensor cores' rows."""
    return not shape.grouped and (shape.few_rows or (shape.x_split and shape.width >= 256))


@functools.cache
def card(device: torch.device) -> Card:
    """The interpreter gets an A100."""
    if device.type != "cuda":
        return Card(163 * 2**10, False, True)
    shared = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)["max_shared_mem"]
    generation = torch.cuda.get_device_capability(device)[0]
    return Card(int(shared), generation in (10, 11), generation not in (9, 10, 11))


def _preferred(kernel: str, shape: TileShape) -> Tiles:
    """Tiles that suit an H200, or the nearest that do not spill. Groups hold more in registers, and take less."""
    width, depth = shape.width, min(shape.width, 64)
    if kernel == "product":  # Its depth is the output's columns, and it takes so many frequencies at a step.
        return Tiles(64, 64, 64, 4, 3) if shape.few_rows else Tiles(64, 128, 128, 8, 3)
    if kernel == "fused":
        if width == 16 and not shape.grouped:
            return Tiles(64, 128, width, 4, 3)
        if shape.grouped:
            return Tiles(16 if shape.omega_split else 32, 64, width, 4, 2)
        return Tiles(32 if width == 128 and shape.omega_split else 64, 64, width, 4, 2)
    if shape.few_rows and kernel != "weights" and not shape.grouped:
        return Tiles(16, 64, min(128, width & -width), 4, 4)
    if kernel == "sketch" and shape.grouped and shape.x_split:
        return Tiles(64, 32, depth, 4, 2)
    if kernel == "weights" or shape.grouped:
        return Tiles(64, 64, depth, 4, 2)
    if kernel == "slopes":
        return Tiles(128, 128, depth, 8, 3)  # 256 frequencies spill registers.
    if not shape.x_split and width <= FUSED_WIDTH:
        return Tiles(64, 64, width, 4, 2)
    # The prototypes were fastest with 128 phases a thread, but those spill beside the weights and a second accumulator.
    return Tiles(128, 64, width, 4, 3) if width <= 64 else Tiles(128, 128, depth, 8, 3)


def _bytes_needed(kernel: str, shape: TileShape, tiles: Tiles) -> int:
    """An upper estimate, which ``python -m bench.kernels.compiled`` checks against the compiler."""
    x = 2 * (1 + shape.x_split) * tiles.rows * (tiles.frequencies if kernel == "product" else tiles.depth)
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


def _with_room_for_operands(kernel: str, shape: TileShape, tiles: Tiles) -> Tiles:
    """For cards on which the operands of a product take registers too."""
    split = shape.x_split or shape.omega_split
    if kernel == "product":
        return tiles._replace(frequencies=32, rows=64 if shape.omega_split else tiles.rows)
    if kernel == "fused":
        crowded = shape.width == FUSED_WIDTH or (shape.grouped and split)
        return tiles._replace(frequencies=max(16, tiles.frequencies // 2)) if crowded else tiles
    if shape.width <= 64:
        return tiles
    if split:
        tiles = tiles._replace(depth=min(tiles.depth, 32))
    # A long sum takes a second accumulator, and a second plane of Ω takes as much.
    if shape.width > LONGEST_SUM.value or shape.omega_split:
        tiles = tiles._replace(frequencies=min(tiles.frequencies, 64))
    if split and (shape.grouped or kernel == "weights"):
        tiles = tiles._replace(frequencies=32)
    return tiles


@functools.cache
def _fitted(kernel: str, shape: TileShape, card: Card) -> Tiles:
    tiles = _preferred(kernel, shape)
    if card.operands_in_registers:
        tiles = _with_room_for_operands(kernel, shape, tiles)
    is_wide = shape.width > FUSED_WIDTH or (shape.width == FUSED_WIDTH and kernel == "slopes" and shape.x_split)
    if card.tensor_memory and kernel in ("sketch", "slopes") and is_wide:
        tiles = tiles._replace(frequencies=min(tiles.frequencies, 64))  # More would spill registers.
    while _bytes_needed(kernel, shape, tiles) > max(card.shared_memory, _SMALL_CARD):
        tiles = _smaller(tiles)
    if card.tensor_memory:
        # Triton's pipeliner miscompiles products that share an accumulator there, silently: see triton-lang/triton
        # 10821, 10993 and 10590. With one stage it does not run. Each product also takes tensor memory of its own.
        tiles = tiles._replace(frequencies=min(tiles.frequencies, 128), rows=min(tiles.rows, 128), stages=1)
    return tiles


_pinned: dict[str, Tiles] = {}


def choose(kernel: str, shape: TileShape, device: torch.device) -> Tiles:
    """``kernel`` is "sketch", "fused", "slopes", "product" or "weights"."""
    if kernel in _pinned:
        depth = shape.width if kernel == "fused" else _pinned[kernel].depth
        return _pinned[kernel]._replace(depth=min(depth, shape.width & -shape.width))
    return _fitted(kernel, shape, card(device))


def pinned_tiles() -> tuple[tuple[str, Tiles], ...]:
    return tuple(_pinned.items())


@contextmanager
def pinned(tiles: dict[str, Tiles]) -> Iterator[None]:
    """Override the choice for some kernels, to tune another card."""
    _pinned.update(tiles)
    try:
        yield
    finally:
        _pinned.clear()
