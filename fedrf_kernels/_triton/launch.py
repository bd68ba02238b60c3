"""Launching each of the sketch's kernels once, on operands that are ready for it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import proofs
from .._runtime.scratch import working_bytes
from . import configs
from .backward import fused_kernel, product_kernel, slopes_kernel, weights_kernel
from .forward import sketch_kernel
from .hadamard import expand_kernel
from .planes import LONGEST_SUM, add_parts_kernel, split_kernel

_RUNS = 256  # Runs of rows that the forward pass sums apart: enough to fill a large card.
Run = Callable[..., object]


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def run(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
    """Launch on the tensors' device, which Triton does not do by itself, and on its current stream.

    Returns the compiled kernel, or None in the interpreter.
    """
    with torch.cuda.device(args[0].device) if args[0].is_cuda else nullcontext():
        return kernel[grid](*args, **options)


def is_plane(matrix: Tensor, width: int) -> bool:
    aligned = matrix.is_contiguous() and matrix.data_ptr() % 16 == 0
    return matrix.dtype == torch.bfloat16 and matrix.shape[1] == width and aligned


def planes(matrix: Tensor, center: Tensor | None, width: int, split: bool, launcher: Run | None = None) -> Tensor:
    """``(planes, rows, width)`` in bfloat16; the matrix itself if it already has that form."""
    if center is None and is_plane(matrix, width):
        return matrix[None]
    (rows, dim), depth = matrix.shape, min(width, 64)
    result = matrix.new_empty((1 + split, rows, width), dtype=torch.bfloat16)
    grid = (cdiv(rows, 4096 // depth) * (width // depth),)
    sizes = (rows, *matrix.stride(), rows * width, dim, width)
    constants = (matrix.is_contiguous(), split, 4096 // depth, depth)
    (launcher or run)(split_kernel, grid, matrix, center, result, *sizes, *constants)
    return result


def expand(plan: Tensor, count: int, dim: int, width: int, block: int) -> Tensor:
    omega, tile = plan.new_empty((count, dim), dtype=torch.bfloat16), 64
    run(expand_kernel, (cdiv(count, tile), cdiv(dim, tile)), plan, omega, count, dim, width, block, tile, num_stages=1)
    return omega


def add_parts(parts: Tensor, total: Tensor, on_top: bool, launcher: Run | None = None) -> None:
    """The sum over the first dimension, taken in float64."""
    length = total.numel()
    (launcher or run)(add_parts_kernel, (cdiv(length, 128),), parts, total, parts.shape[0], length, on_top)


def mm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """A product of bfloat16 matrices, in float32 or in the dtype of ``out``."""
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=torch.float32) if out is None else out
    if not a.is_cuda:
        return out.copy_(a.float() @ b.float())
    if out.dtype == torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32, out=out)
    return torch.mm(a, b, out=out)


class Operands(NamedTuple):
    """Some rows, as the kernels read them."""

    rows: int
    x: Tensor
    """The bfloat16 planes of the rows."""
    omega: Tensor
    """The bfloat16 planes of Ω."""
    weights: Tensor | None
    scale: Tensor
    normaliser: float
    shape: configs.TileShape
    launcher: Run | None = None
    """What launches a kernel, if not ``run``."""

    @property
    def groups(self) -> int:
        return 1 if self.weights is None else self.weights.shape[1]

    def _tiles(self, kernel: str) -> configs.Tiles:
        return configs.choose(kernel, self.shape, self.x.device)

    def _run(self, kernel: Any, tiles: configs.Tiles, grid: tuple[int, ...], *own: Any, **constants: Any) -> None:
        count, shape = len(self.scale), self.shape
        sizes = (self.rows, self.groups, self.rows * shape.width, count * shape.width, self.normaliser)
        # Weights are float32. Three TF32 products are as exact; one is more than bfloat16 samples can show.
        kinds = (count, shape.width, shape.x_split, shape.omega_split, "tf32x3" if shape.x_split else "tf32")
        sides = {"FREQUENCIES": tiles.frequencies, "ROWS": tiles.rows}
        depth = {} if kernel is fused_kernel else {"DEPTH": tiles.depth}
        options = sides | depth | {"num_warps": tiles.warps, "num_stages": tiles.stages} | constants
        if kernel is weights_kernel or (kernel in (fused_kernel, slopes_kernel) and shape.grouped):
            # Left to itself, the assembler spills, so that more programs could run at once.
            options["maxnreg"] = 255
        (self.launcher or run)(kernel, grid, self.x, self.omega, self.scale, *own, *sizes, *kinds, **options)

    def sums(self, phases: Tensor | None = None, keep: bool = False, moment: bool = False) -> Tensor:
        """The sketch in parts, ``(runs, groups, 2N)``."""
        tiles, count = self._tiles("sketch"), len(self.scale)
        group_tile = configs.group_tile(self.groups)
        # A proof has few rows, and takes them as one run so that the kernel's loop repeats.
        most_runs = 1 if proofs.proving() else max(1, min(_RUNS, working_bytes() // 4 // (8 * self.groups * count)))
        by_rows = configs.samples_as_rows(self.shape)
        length = tiles.rows * (1 if by_rows else cdiv(self.rows, most_runs * tiles.rows))
        runs = cdiv(self.rows, length)
        sums = self.scale.new_empty((runs, self.groups, 2 * count))
        grid = (cdiv(count, tiles.frequencies), runs, cdiv(self.groups, group_tile))
        constants = {"MOMENT": moment, "GROUP_TILE": group_tile, "BY_ROWS": by_rows}
        self._run(sketch_kernel, tiles, grid, self.weights, sums, phases, length, int(keep), **constants)
        return sums

    def x_grad(self, grad: Tensor, out: Tensor) -> None:
        tiles, count = self._tiles("fused"), len(self.scale)
        parts = configs.fused_parts(count, out.dtype)
        in_parts = out.new_empty((parts, *out.shape)) if parts > 1 else out
        length = LONGEST_SUM.value if parts > 1 else count
        constants = {"GROUPED": self.shape.grouped, "DIM": out.shape[1], "LENGTH": length}
        self._run(fused_kernel, tiles, (cdiv(self.rows, tiles.rows), parts), self.weights, grad, in_parts, **constants)
        if parts > 1:
            add_parts(in_parts, out, False, self.launcher)

    def slopes(self, grad: Tensor, phases: Tensor | None = None, kept: bool = False) -> Tensor:
        """scale · slope, ``(rows, planes · N)`` in bfloat16."""
        tiles, count = self._tiles("slopes"), len(self.scale)
        slopes = self.x.new_empty((self.rows, (1 + self.shape.x_split) * count))
        grid = (cdiv(self.rows, tiles.rows) * cdiv(count, tiles.frequencies),)
        self._run(slopes_kernel, tiles, grid, self.weights, grad, phases, slopes, int(kept), GROUPED=self.shape.grouped)
        return slopes

    def product(self, slopes: Tensor, out: Tensor) -> None:
        """The slopes times Ω, to ``out`` (rows, dim)."""
        tiles, shape = self._tiles("product"), self.shape
        grid = (cdiv(self.rows, tiles.rows) * cdiv(shape.width, tiles.depth),)
        sizes = (self.rows, len(self.scale), out.shape[1], shape.width, shape.x_split, shape.omega_split)
        sides = {"ROWS": tiles.rows, "COLUMNS": tiles.depth, "STEP": tiles.frequencies}
        launcher = self.launcher or run
        launcher(
            product_kernel,
            grid,
            slopes,
            self.omega,
            out,
            *sizes,
            **sides,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )

    def weights_grad(self, grad: Tensor, out: Tensor) -> None:
        tiles = self._tiles("weights")
        self._run(weights_kernel, tiles, (cdiv(self.rows, tiles.rows), cdiv(self.groups, 16)), grad, out)


def scale_grad(grad: Tensor, moments: Tensor) -> Tensor:
    """From the sums whose terms were multiplied by xΩᵀ."""
    (a, b), (cos_moment, sin_moment) = grad.chunk(2, 1), moments.chunk(2, 1)
    return (b * cos_moment).addcmul_(a, sin_moment, value=-1).sum(0)
