"""Calls that between them launch every shipped configuration of the Triton kernels."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fedrf_kernels._features.kernels import KERNELS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DIMS = (13, 32, 64, 100, 256, 600)  # One for each padded width that has tiles of its own.


class Variant(NamedTuple):
    dim: int
    dtype: torch.dtype
    omega_dtype: torch.dtype = BF16
    groups: int = 0
    """0 for no weights."""
    all_gradients: bool = False

    def __str__(self) -> str:
        dtypes = "/".join(str(dtype).removeprefix("torch.") for dtype in (self.dtype, self.omega_dtype))
        return f"dim {self.dim} {dtypes} groups {self.groups}{' all gradients' * self.all_gradients}"

    def inputs(self, rows: int, count: int, device: str) -> list[Tensor | None]:
        """x, Ω, weights and scale, requiring the gradients that this variant is about."""
        x, omega = torch.randn(rows, self.dim).to(self.dtype), torch.randn(count, self.dim).to(self.omega_dtype)
        weights = torch.randn(rows, self.groups) if self.groups else None
        scale = (0.5 + torch.rand(count)) / self.dim**0.5
        return [
            None if tensor is None else tensor.to(device).requires_grad_(tensor is x or self.all_gradients)
            for tensor in (x, omega, weights, scale)
        ]


def sketch_variants() -> Iterator[Variant]:
    for dim, dtype, omega_dtype, groups in itertools.product(DIMS, (BF16, FP32), (BF16, FP32), (0, 1, 10)):
        yield Variant(dim, dtype, omega_dtype, groups)
    for dim in (13, 256, 600):
        yield Variant(dim, FP16)
        yield Variant(dim, BF16, BF16, 1, all_gradients=True)
        yield Variant(dim, FP32, FP32, 70, all_gradients=True)


def exact_variants() -> Iterator[tuple[str, int]]:
    """Kernel and dim."""
    return zip(KERNELS, itertools.cycle((64, 3, 100)), strict=False)
