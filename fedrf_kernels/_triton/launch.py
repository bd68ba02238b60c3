"""Runs the sketch's kernels over chunks of rows, so that scratch memory does not grow with n."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from .._runtime.scratch import working_bytes
from .._sketch.operator import ROW_ALIGNMENT
from .._sketch.reference import clean_rows, normaliser
from . import configs
from .backward import fused_kernel, slopes_kernel, weights_kernel
from .forward import sketch_kernel
from .planes import split_kernel

_RUNS = 256  # Runs of rows that the forward pass sums apart: enough to fill a large card.
_LONGEST_CHUNK = 2**22  # Rows. Within a chunk, sums are float32 and row numbers 32 bits.
_DEEPEST_SUM = 4096  # Rows in one product for Ω's gradient: tensor cores truncate as they accumulate.


def run(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launch on the tensors' device, which Triton does not do by itself, and on its current stream."""
    with torch.cuda.device(args[0].device) if args[0].is_cuda else nullcontext():
        kernel[grid](*args, **options)


def _planes(matrix: Tensor, center: Tensor | None, width: int, split: bool) -> Tensor:
    """``(planes, rows, width)`` in bfloat16; the matrix itself if it already has that form."""
    rows, dim = matrix.shape
    dense = matrix.is_contiguous()
    if matrix.dtype == torch.bfloat16 and center is None and dense and dim == width and matrix.data_ptr() % 16 == 0:
        return matrix[None]
    planes = matrix.new_empty((1 + split, rows, width), dtype=torch.bfloat16)
    depth = min(width, 64)
    grid = (triton.cdiv(rows, 4096 // depth) * (width // depth),)
    sizes = (rows, *matrix.stride(), rows * width)
    run(split_kernel, grid, matrix, center, planes, *sizes, dim, width, dense, split, 4096 // depth, depth)
    return planes


def _mm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """A product of bfloat16 matrices, in float32 or in the dtype of ``out``."""
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=torch.float32) if out is None else out
    if not a.is_cuda:
        return out.copy_(a.float() @ b.float())
    if out.dtype == torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32, out=out)
    return torch.mm(a, b, out=out)


class _Call:
    """The operands of one pass, and the kernels that can run on them."""

    def __init__(self, x: Tensor, omega: Tensor, weights: Tensor | None, scale: Tensor, center: Tensor | None) -> None:
        self.x, self.weights, self.scale = x, weights, scale.contiguous()
        self.center = None if center is None else center.contiguous()
        self.count, self.dim = omega.shape
        self.groups = 1 if weights is None else weights.shape[1]
        self.normaliser = normaliser(x, omega, weights)
        splits = (x.dtype != torch.bfloat16, omega.dtype != torch.bfloat16)
        self.shape = configs.Shape(configs.padded_width(self.dim), *splits, self.groups > 1)
        self.omega = _planes(omega, None, self.shape.width, self.shape.omega_split)
        # Weights are float32. Three TF32 products are as exact; one is more than bfloat16 samples can show.
        precision = "tf32x3" if self.shape.x_split else "tf32"
        self.constants = (self.count, self.shape.width, self.groups, *splits, precision)

    def chunks(self, row_bytes: int, kept_rows: int = 0, longest: int = _LONGEST_CHUNK) -> Iterator[slice]:
        """Chunks for ``row_bytes`` of scratch a row besides the planes. None straddles the end of the kept rows."""
        x, width = self.x, self.shape.width
        in_place = not self.shape.x_split and self.dim == width and x.is_contiguous() and x.data_ptr() % 16 == 0
        row_bytes += (0 if in_place else 2 * (1 + self.shape.x_split) * width) + 4 * self.groups
        step = min(longest, 2**30 // width, working_bytes() * 3 // 4 // row_bytes)
        step = max(1, step // ROW_ALIGNMENT) * ROW_ALIGNMENT
        kept_rows = min(kept_rows, len(x))
        for begin, end in ((0, kept_rows), (kept_rows, len(x))):
            yield from (slice(start, min(start + step, end)) for start in range(begin, end, step))

    def samples(self, rows: slice, clean: bool = False) -> Tensor:
        if clean and self.weights is not None:
            x = clean_rows(self.x[rows], self.weights[rows], self.center, torch.float32)
            return _planes(x, None, self.shape.width, self.shape.x_split)
        return _planes(self.x[rows], self.center, self.shape.width, self.shape.x_split)

    def weights_of(self, rows: slice) -> Tensor | None:
        return None if self.weights is None else self.weights[rows].contiguous()

    def tiles(self, kernel: str) -> tuple[configs.Tiles, dict[str, int]]:
        tiles = configs.choose(kernel, self.shape, self.x.device)
        options = {"FREQUENCIES": tiles.frequencies, "ROWS": tiles.rows, "num_warps": tiles.warps}
        return tiles, options | {"num_stages": tiles.stages} | ({} if kernel == "fused" else {"DEPTH": tiles.depth})

    def common(self, rows: slice) -> tuple[Any, ...]:
        """The arguments that follow each kernel's own."""
        width = self.shape.width
        return (rows.stop - rows.start) * width, self.count * width, self.normaliser, *self.constants

    def sums(self, phases: Tensor | None, moment: bool) -> Tensor:
        tiles, options = self.tiles("sketch")
        group_tile = 16 if self.groups <= 16 else 32
        most_runs = max(1, min(_RUNS, working_bytes() // 4 // (8 * self.groups * self.count)))
        kept_rows = 0 if phases is None else len(phases)
        total = None
        for rows in self.chunks(0, kept_rows):
            size, keep = rows.stop - rows.start, rows.stop <= kept_rows
            length = triton.cdiv(size, most_runs * tiles.rows) * tiles.rows
            grid = (
                triton.cdiv(self.count, tiles.frequencies),
                triton.cdiv(size, length),
                triton.cdiv(self.groups, group_tile),
            )
            sums = self.scale.new_empty((grid[1], self.groups, 2 * self.count))
            kept = phases[rows] if phases is not None and keep else phases
            tensors = (self.samples(rows), self.omega, self.weights_of(rows), self.scale, sums, kept)
            run(
                sketch_kernel,
                grid,
                *tensors,
                size,
                length,
                int(keep),
                *self.common(rows),
                moment,
                group_tile,
                **options,
            )
            del tensors  # The next chunk's planes take the place of these.
            part = sums.sum(0) if len(sums) > 1 else sums.view(sums.shape[1:])
            total = part if total is None else total.double() + part
        assert total is not None
        return total.float()

    def fused_x_grad(self, grad: Tensor) -> Tensor:
        if self.groups == 1:
            # φ stays within a quarter turn of 0, so that small slopes are not rounded away by a half turn.
            a, b = grad[0].chunk(2)
            grad = torch.cat([torch.hypot(a, b).copysign_(a), (b / a).atan_().nan_to_num_()])
        tiles, options = self.tiles("fused")
        x_grad = self.x.new_empty(self.x.shape)
        for rows in self.chunks(0):
            size = rows.stop - rows.start
            tensors = (self.omega, self.weights_of(rows), self.scale, grad, x_grad[rows])
            grid = (triton.cdiv(size, tiles.rows),)
            run(fused_kernel, grid, self.samples(rows), *tensors, size, *self.common(rows), self.dim, **options)
        return x_grad

    def grads_by_slopes(
        self, grad: Tensor, phases: Tensor, need_x: bool, need_omega: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        tiles, options = self.tiles("slopes")
        planes, width = 1 + self.shape.x_split, self.shape.width
        x_grad = self.x.new_empty(self.x.shape) if need_x else None
        omega_grad = grad.new_zeros((self.count, width), dtype=torch.float64) if need_omega else None
        stacked = self.omega.repeat(1, planes, 1) if planes > 1 else self.omega  # Ω once for each plane of slopes
        direct = self.dim == width and self.x.dtype != torch.float16 and not self.shape.omega_split
        row_bytes = 2 * planes * self.count + width * (16 if need_omega else 0 if direct else 8)
        for rows in self.chunks(row_bytes, len(phases), _DEEPEST_SUM if need_omega else _LONGEST_CHUNK):
            size, kept = rows.stop - rows.start, rows.stop <= len(phases)
            x = self.omega if kept and not need_omega else self.samples(rows, need_omega)  # Kept phases need no x.
            slopes = x.new_empty((size, planes * self.count))
            grid = (triton.cdiv(size, tiles.rows) * triton.cdiv(self.count, tiles.frequencies),)
            tensors = (self.omega, self.weights_of(rows), self.scale, grad, phases[rows] if kept else phases, slopes)
            run(slopes_kernel, grid, x, *tensors, size, int(kept), *self.common(rows), **options)
            if x_grad is not None and direct:
                _mm(slopes, stacked[0], x_grad[rows])
            elif x_grad is not None:
                x_grad[rows] = _mm(slopes, stacked[0]).add_(_mm(slopes, stacked[1]) if len(stacked) > 1 else 0)[
                    :, : self.dim
                ]
            if omega_grad is not None:
                for plane in x:
                    omega_grad += _mm(slopes.T, plane).view(planes, self.count, width).sum(0)
            del x, slopes, tensors
        return x_grad, None if omega_grad is None else omega_grad[:, : self.dim].float().contiguous()

    def weights_grad(self, grad: Tensor) -> Tensor:
        tiles, options = self.tiles("weights")
        result = grad.new_empty((len(self.x), self.groups))
        for rows in self.chunks(16 * self.shape.width):
            size = rows.stop - rows.start
            grid = (triton.cdiv(size, tiles.rows), triton.cdiv(self.groups, 16))
            tensors = (self.omega, self.scale, grad, result[rows])
            run(weights_kernel, grid, self.samples(rows, True), *tensors, size, *self.common(rows), **options)
        return result


def forward(
    x: Tensor, omega: Tensor, weights: Tensor | None, scale: Tensor, center: Tensor | None, phases: Tensor
) -> Tensor:
    if len(phases) > len(x):
        phases[len(x) :].zero_()
    return _Call(x, omega, weights, scale, center).sums(phases if len(phases) else None, moment=False)


def backward(
    grad: Tensor,
    x: Tensor,
    omega: Tensor,
    weights: Tensor | None,
    scale: Tensor,
    center: Tensor | None,
    phases: Tensor,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    call, grad = _Call(x, omega, weights, scale, center), grad.contiguous()
    grads: list[Tensor | None] = [None] * 4
    if needs[1] or (needs[0] and call.shape.width > configs.FUSED_WIDTH):
        grads[:2] = call.grads_by_slopes(grad, phases, needs[0], needs[1])
    elif needs[0]:
        grads[0] = call.fused_x_grad(grad)
    if needs[2]:
        grads[2] = call.weights_grad(grad)
    if needs[3]:
        (a, b), (cos_moment, sin_moment) = grad.chunk(2, 1), call.sums(None, moment=True).chunk(2, 1)
        grads[3] = (b * cos_moment - a * sin_moment).sum(0)
    return grads
