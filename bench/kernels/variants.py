"""Calls that between them launch every shipped configuration of the Triton kernels."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf_kernels._features.frequencies import Draw, Recipe, draw_anew
from fedrf_kernels._features.kernels import KERNELS
from fedrf_kernels._losses.dispatch import solve
from fedrf_kernels._losses.problem import LossSettings, Problem
from fedrf_kernels._sketch import hadamard, proven

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DIMS = (13, 32, 64, 100, 256, 600)  # One for each padded width that has tiles of its own.
# "Soft labels" come with weights, learned bandwidths and the unbiased estimate.
LOSS_OPTIONS = ("the median", "hard labels", "soft labels", "groups", "sets", "signed")
_PLANNED = 256  # Frequencies of a transform.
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
    options: str = "the median"
    """One of LOSS_OPTIONS."""
    few_rows: bool = True

    def __str__(self) -> str:
        loss = f"exact {self.kernel}" if self.kernel else "random-feature"
        rows = ", few rows" if self.few_rows else ""
        return f"{loss} loss, dim {self.dim}, {_name(self.dtype)}, {self.options}{rows}"

    @property
    def bound(self) -> float:
        return 1e-4 if self.dtype == FP32 else torch.finfo(self.dtype).eps

    def inputs(self, rows: int, count: int, device: str) -> Inputs:
        """Ω, the labels of x and y, x and y, their weights, and the bandwidths."""
        n, m = 20 + rows % 150 if self.few_rows else 260 + rows // 8, 40
        x, y = torch.randn(n, self.dim), torch.randn(m, self.dim) + 0.5
        y[:3] = x[:3] + torch.tensor([0, 1e-3, 1e-2])[:, None]
        if self.options == "sets":
            x, y = torch.stack([x[:11], x[-11:]]), y.view(2, -1, self.dim)
        classes, sigmas = torch.arange(n) % 10, torch.tensor([0.4, 1]) * self.dim**0.5
        x_labels, y_labels, *others = {
            "hard labels": (classes, torch.arange(m) % 10, torch.rand(n), None, None),
            "soft labels": (classes, torch.rand(m, 10), torch.rand(n), torch.rand(m), sigmas),
            "groups": (classes, None, None, None, None),
            "signed": (None, None, torch.randn(n), torch.randn(m), None),
        }.get(self.options, (None,) * 5)
        moving = [x_labels, y_labels, x.to(self.dtype), None if self.options == "groups" else y.to(self.dtype), *others]
        return [torch.randn(count, self.dim).bfloat16().to(device)] + [
            None if each is None else each.to(device).requires_grad_(each.is_floating_point()) for each in moving
        ]

    def value(self, inputs: Inputs, backend: str) -> Tensor:
        omega, x_labels, y_labels, x, y, x_weights, y_weights, sigmas = inputs
        assert omega is not None
        assert x is not None
        draw = None if self.kernel else Draw(omega, torch.ones(len(omega), device=x.device))
        mix = self.options if self.options in ("groups", "signed") else "sides"
        y = x.new_empty((0, self.dim)) if y is None else y
        problem = Problem(x, y, x_weights, y_weights, x_labels, y_labels, 1 if x_labels is None else 10, mix)
        estimator, unbiased = "exact" if self.kernel else "random", self.options == "soft labels"
        settings = LossSettings(self.kernel or "gaussian", unbiased, estimator, draw, backend=backend)
        fixed = "median" if self.options in ("the median", "sets") else (0.7 * self.dim**0.5, 2 * self.dim**0.5)
        return solve(problem, fixed if sigmas is None else sigmas, settings)[0]


class FrequencyVariant(NamedTuple):
    """A sketch with orthogonal frequencies, which a card expands for itself."""

    dim: int

    def __str__(self) -> str:
        return f"orthogonal frequencies, dim {self.dim}"

    @property
    def bound(self) -> float:
        return 2e-5

    def inputs(self, rows: int, count: int, device: str) -> Inputs:
        return [torch.randn(rows % 200, self.dim).to(device).requires_grad_()]

    def value(self, inputs: Inputs, backend: str) -> Tensor:
        (x,) = inputs
        assert x is not None
        plan, tail = draw_anew(Recipe(_PLANNED, "gaussian", "orthogonal", 0), self.dim, torch.device("cpu"))
        omega = (proven.expand if backend == "triton" else hadamard.expand)(plan, _PLANNED, self.dim, x.device)
        assert omega is not None
        return fk.sketch(x, omega, scale=tail.to(x.device) / self.dim**0.5, backend=backend)


Variant = SketchVariant | LossVariant | FrequencyVariant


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
        for kernel in (None, "gaussian"):
            yield LossVariant(dim, kernel, options="soft labels", few_rows=False)
    for options, kernel in itertools.product(LOSS_OPTIONS[1:], (None, "gaussian")):
        yield LossVariant(64, kernel, options=options)
    distinct = (kernel for kernel in KERNELS if kernel != "linear")  # That one needs no kernel of ours.
    for kernel, dim in zip(distinct, itertools.cycle((3, 64, 100)), strict=False):
        yield LossVariant(dim, kernel, options="soft labels")
    yield LossVariant(1100, "energy")
    yield from (FrequencyVariant(dim) for dim in (40, 600))
    # The truncation in tensor cores' accumulators would show in these.
    yield from (SketchVariant(dim, FP32, more_frequencies=more) for dim, more in ((64, 8), (600, 8), (4099, 1)))
