"""Calls that between them launch every shipped configuration of the Triton kernels."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf_kernels._features.frequencies import Draw
from fedrf_kernels._features.kernels import KERNELS
from fedrf_kernels._losses.composed import composed_loss
from fedrf_kernels._losses.evaluation import evaluate
from fedrf_kernels._losses.pair import make_batch
from fedrf_kernels._losses.settings import Settings

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DIMS = (13, 32, 64, 100, 256, 600)  # One for each padded width that has tiles of its own.
Inputs = Sequence[Tensor | None]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class SketchVariant(NamedTuple):
    dim: int
    dtype: torch.dtype
    omega_dtype: torch.dtype = BF16
    groups: int = 0
    """0 for no weights."""
    all_gradients: bool = False
    few_rows: bool = False
    more_frequencies: int = 1
    phase: float = 1.0
    """The RMS size of the phases."""

    def __str__(self) -> str:
        notes = {"all gradients": self.all_gradients, "few rows": self.few_rows, "long sums": self.more_frequencies > 1}
        more = "".join(
            f", {note}" for note, holds in (notes | {f"phases {self.phase:g}": self.phase != 1}).items() if holds
        )
        return f"sketch, dim {self.dim}, {_name(self.dtype)}/{_name(self.omega_dtype)}, {self.groups} groups{more}"

    @property
    def bound(self) -> float:
        """As in docs/kernels.md. Half-precision gradients are rounded to their dtype, and bfloat16 slopes once more."""
        return max(2e-5, 5e-6 * 1.5 * self.phase) if self.dtype == FP32 else torch.finfo(self.dtype).eps

    def inputs(self, rows: int, count: int, device: str) -> Inputs:
        """x, Ω, weights and scale, requiring the gradients that this variant is about."""
        rows, count = rows % 200 + 1 if self.few_rows else rows, count * self.more_frequencies
        x, omega = torch.randn(rows, self.dim).to(self.dtype), torch.randn(count, self.dim).to(self.omega_dtype)
        weights = torch.randn(rows, self.groups) if self.groups else None
        scale = (0.5 + torch.rand(count)) * self.phase / self.dim**0.5
        return [
            None if tensor is None else tensor.to(device).requires_grad_(tensor is x or self.all_gradients)
            for tensor in (x, omega, weights, scale)
        ]

    def value(self, inputs: Inputs, backend: str) -> Tensor:
        x, omega, weights, scale = inputs
        return fk.sketch(x, omega, weights, scale=scale, backend=backend)  # type: ignore[arg-type]


class LossVariant(NamedTuple):
    dim: int
    kernel: str | None
    """Of the exact loss; None for random features."""
    dtype: torch.dtype = FP32
    options: bool = False
    """Weights, both kinds of labels, learned bandwidths and the unbiased estimate; otherwise only the median."""
    size: str = "few rows"
    """Or "more rows", which the fused loss takes too, or "composed"."""

    def __str__(self) -> str:
        loss = f"exact {self.kernel}" if self.kernel else "random-feature"
        return f"{loss} loss, dim {self.dim}, {_name(self.dtype)}, {self.size}{', all options' * self.options}"

    @property
    def bound(self) -> float:
        return 1e-4 if self.dtype == FP32 else torch.finfo(self.dtype).eps

    def inputs(self, rows: int, count: int, device: str) -> Inputs:
        m, n = 40, {"few rows": 20 + rows % 150, "more rows": 260 + rows % 700, "composed": 60 + rows // 8}[self.size]
        x, y = torch.randn(n, self.dim), torch.randn(m, self.dim) + 0.5
        y[:3] = x[:3] + torch.tensor([0, 1e-3, 1e-2])[:, None]
        moving = [x.to(self.dtype), y.to(self.dtype)]
        if self.options:
            moving += [torch.rand(n), torch.rand(m, 10), torch.tensor([0.4, 1]) * self.dim**0.5]
        fixed = [torch.randn(count, self.dim).bfloat16(), torch.arange(n) % 10]
        return [tensor.to(device) for tensor in fixed] + [tensor.to(device).requires_grad_() for tensor in moving]

    def value(self, inputs: Inputs, backend: str) -> Tensor:
        omega, labels, x, y, *options = (tensor for tensor in inputs if tensor is not None)
        draw = None if self.kernel else Draw(omega, torch.ones(len(omega), device=x.device))
        batch = make_batch(x, y, options[0], None, labels, options[1]) if options else make_batch(x, y)
        settings = Settings(self.kernel or "gaussian", self.options, draw, backend=backend)
        compute = composed_loss if self.size == "composed" else evaluate
        return compute(batch, options[2] if options else "median", settings)[0]


Variant = SketchVariant | LossVariant


def value_and_gradients(variant: Variant, inputs: Inputs, backend: str) -> list[Tensor]:
    value = variant.value(inputs, backend)
    # A loss is scaled up as in mixed-precision training: its gradient would be subnormal in float16.
    scale = 256 if isinstance(variant, LossVariant) else 1
    upstream = torch.arange(value.numel(), device=value.device).add(1).sin().mul(scale).view_as(value).to(value.dtype)
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    return [value.detach(), *torch.autograd.grad(value, wanted, upstream)]


def variants() -> Iterator[Variant]:
    """The commonest first."""
    for dim, dtype in ((600, FP32), (256, BF16), (13, FP32), (100, FP16)):
        yield from (LossVariant(dim, kernel, dtype) for kernel in (None, "gaussian"))
    for omega_dtype, groups, dim, dtype in itertools.product((BF16, FP32), (0, 1, 10), DIMS, (FP32, BF16)):
        yield SketchVariant(dim, dtype, omega_dtype, groups)
    for dim, dtype, groups in itertools.product((100, 256, 600), (FP32, BF16), (0, 10)):
        yield SketchVariant(dim, dtype, BF16, groups, few_rows=True)
    for dim in (13, 256, 600):
        yield SketchVariant(dim, FP16)
        yield SketchVariant(dim, BF16, BF16, 1, all_gradients=True)
        yield SketchVariant(dim, FP32, FP32, 70, all_gradients=True)
        yield from (LossVariant(dim, kernel, options=True, size="more rows") for kernel in (None, "gaussian"))
    for kernel, dim in zip(KERNELS, itertools.cycle((64, 3, 100)), strict=False):
        yield LossVariant(dim, kernel, options=True, size="composed")
    # The truncation in tensor cores' accumulators would show in these.
    yield from (SketchVariant(dim, FP32, more_frequencies=more) for dim, more in ((64, 8), (600, 8), (4099, 1)))
