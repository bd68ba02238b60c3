"""The sketch on a GPU: its kernels run over chunks of rows, so that scratch memory does not grow with n."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._runtime.rows import clean_rows, normaliser
from .._runtime.scratch import ROW_ALIGNMENT, working_bytes
from . import configs, launch
from .planes import LONGEST_SUM

_LONGEST_CHUNK = 2**22  # Rows. Within a chunk, sums are float32 and row numbers 32 bits.


def shape_of(x: Tensor, omega: Tensor, weights: Tensor | None) -> configs.TileShape:
    return configs.shape(x.shape[0], x.shape[1], x.dtype, omega.dtype, 1 if weights is None else weights.shape[1])


class _SketchCall:
    def __init__(self, x: Tensor, omega: Tensor, weights: Tensor | None, scale: Tensor, center: Tensor | None) -> None:
        self.x, self.weights, self.scale = x, weights, scale.contiguous()
        self.center = None if center is None else center.contiguous()
        self.count, self.dim = omega.shape
        self.groups = 1 if weights is None else weights.shape[1]
        self.normaliser, self.shape = normaliser(x, omega, weights), shape_of(x, omega, weights)
        self.omega = launch.planes(omega, None, self.shape.width, self.shape.omega_split)

    def chunks(self, row_bytes: int, kept_rows: int = 0, longest: int = _LONGEST_CHUNK) -> Iterator[slice]:
        """Chunks for ``row_bytes`` of scratch a row besides the planes. None straddles the end of the kept rows."""
        x, width = self.x, self.shape.width
        row_bytes += (0 if launch.is_plane(x, width) else 2 * (1 + self.shape.x_split) * width) + 4 * self.groups
        step = min(longest, 2**30 // width, working_bytes() * 3 // 4 // row_bytes)
        step = max(1, step // ROW_ALIGNMENT) * ROW_ALIGNMENT
        kept_rows = min(kept_rows, len(x))
        for begin, end in ((0, kept_rows), (kept_rows, len(x))):
            yield from (slice(start, min(start + step, end)) for start in range(begin, end, step))

    def operands(self, rows: slice, clean: bool = False, samples: bool = True) -> launch.Operands:
        x, center = self.x[rows], self.center
        weights = None if self.weights is None else self.weights[rows].contiguous()
        if clean and weights is not None:
            x, center = clean_rows(x, weights, center, torch.float32), None
        planes = launch.planes(x, center, self.shape.width, self.shape.x_split) if samples else self.omega
        return launch.Operands(len(x), planes, self.omega, weights, self.scale, self.normaliser, self.shape)

    def sums(self, phases: Tensor | None, moment: bool) -> Tensor:
        kept_rows, total = 0 if phases is None else len(phases), None
        # With the samples as rows, each tile of 64 or more has partial sums of its own.
        row_bytes = self.groups * self.count // 8 if configs.samples_as_rows(self.shape) else 0
        for rows in self.chunks(row_bytes, kept_rows):
            keep = rows.stop <= kept_rows
            sums = self.operands(rows).sums(phases[rows] if phases is not None and keep else phases, keep, moment)
            part = sums.sum(0) if len(sums) > 1 else sums.view(sums.shape[1:])
            total = part if total is None else total.double() + part
        assert total is not None
        return total.float()

    def fused_x_grad(self, grad: Tensor) -> Tensor:
        if self.groups == 1:
            # φ stays within a quarter turn of 0, so that small slopes are not rounded away by a half turn.
            a, b = grad[0].chunk(2)
            grad = torch.cat([torch.hypot(a, b).copysign_(a), (b / a).atan_().nan_to_num_()])
        x_grad = self.x.new_empty(self.x.shape)
        parts = configs.fused_parts(self.count, x_grad.dtype)
        for rows in self.chunks(4 * parts * self.dim if parts > 1 else 0):
            self.operands(rows).x_grad(grad, x_grad[rows])
        return x_grad

    def grads_by_slopes(
        self, grad: Tensor, phases: Tensor, need_x: bool, need_omega: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        planes, width = 1 + self.shape.x_split, self.shape.width
        x_grad = self.x.new_empty(self.x.shape) if need_x else None
        omega_grad = grad.new_zeros((self.count, width), dtype=torch.float64) if need_omega else None
        # bfloat16 does not show the drift of a long sum, so cuBLAS can take its product.
        by_cublas = self.dim == width and not self.shape.x_split and not self.shape.omega_split
        row_bytes = 2 * planes * self.count + (16 * width if need_omega else 0)
        for rows in self.chunks(row_bytes, len(phases), LONGEST_SUM.value if need_omega else _LONGEST_CHUNK):
            kept = rows.stop <= len(phases)
            operands = self.operands(rows, need_omega, samples=need_omega or not kept)  # Kept phases need no x.
            slopes = operands.slopes(grad, phases[rows] if kept else phases, kept)
            if x_grad is not None and by_cublas:
                launch.mm(slopes, self.omega[0], x_grad[rows])
            elif x_grad is not None:
                operands.product(slopes, x_grad[rows])
            if omega_grad is not None:
                for plane in operands.x:
                    omega_grad += launch.mm(slopes.T, plane).view(planes, self.count, width).sum(0)
            del operands, slopes  # The next chunk's take their place.
        return x_grad, None if omega_grad is None else omega_grad[:, : self.dim].float().contiguous()

    def weights_grad(self, grad: Tensor) -> Tensor:
        result = grad.new_empty((len(self.x), self.groups))
        for rows in self.chunks(16 * self.shape.width):
            self.operands(rows, clean=True).weights_grad(grad, result[rows])
        return result


def forward(
    x: Tensor, omega: Tensor, weights: Tensor | None, scale: Tensor, center: Tensor | None, phases: Tensor
) -> Tensor:
    if len(phases) > len(x):
        phases[len(x) :].zero_()
    return _SketchCall(x, omega, weights, scale, center).sums(phases if len(phases) else None, moment=False)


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
    call = _SketchCall(x, omega, weights, scale, center)
    grad = grad.contiguous()
    needs_x, needs_omega, needs_weights, needs_scale = needs
    x_grad = omega_grad = weights_grad = scale_grad = None
    if needs_omega or (needs_x and not configs.is_fused(call.shape)):
        x_grad, omega_grad = call.grads_by_slopes(grad, phases, needs_x, needs_omega)
    elif needs_x:
        x_grad = call.fused_x_grad(grad)
    if needs_weights:
        weights_grad = call.weights_grad(grad)
    if needs_scale:
        scale_grad = launch.scale_grad(grad, call.sums(None, moment=True))
    return [x_grad, omega_grad, weights_grad, scale_grad]
