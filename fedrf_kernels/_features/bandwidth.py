"""The forms that a bandwidth takes, and how it scales the frequencies."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._runtime.modes import readable, result_dtype

Bandwidth: TypeAlias = float | Sequence[float | Tensor] | Tensor | str
Given: TypeAlias = float | tuple[float, ...] | Tensor


def parse_bandwidth(bandwidth: Bandwidth, *, per_set: bool = False) -> Given | str:
    """A float, a tuple of floats, the caller's own tensor, or ``"median"``. ``per_set`` allows a matrix too."""
    if isinstance(bandwidth, str) and bandwidth == "median":
        return bandwidth
    if type(bandwidth) is float and 0 < bandwidth < math.inf:
        return bandwidth
    if per_set and _is_nested(bandwidth):
        bandwidth = torch.tensor(np.asarray(bandwidth, dtype=np.float64), device="cpu")
    if isinstance(bandwidth, Tensor):
        if bandwidth.ndim > 1 + per_set or bandwidth.numel() == 0 or bandwidth.is_complex():
            shapes = "scalar, vector or (sets, bands) matrix" if per_set else "scalar or vector"
            raise ValueError(f"A bandwidth tensor must be a real {shapes}; got shape {tuple(bandwidth.shape)}.")
        # Kernels depend on σ² alone, so a learned bandwidth may cross zero.
        if not bandwidth.requires_grad and readable(bandwidth):
            for extreme in bandwidth.aminmax():
                parse_bandwidth(extreme.item())
        return bandwidth
    if isinstance(bandwidth, list | tuple) and any(isinstance(each, Tensor) for each in bandwidth):
        parts = [parse_bandwidth(each) for each in bandwidth]
        like = next(each for each in parts if isinstance(each, Tensor))
        if not any(isinstance(each, str) for each in parts):
            return torch.cat([as_vector(each, result_dtype(like.dtype), like.device) for each in parts])  # type: ignore[arg-type]
    given = bandwidth.tolist() if isinstance(bandwidth, np.ndarray) else bandwidth
    values: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not values or not all(
        isinstance(v, Real) and not isinstance(v, bool) and 0 < float(v) < math.inf for v in values
    ):
        raise ValueError(
            f'bandwidth must be a positive number, a list of them, a tensor or "median"; got {bandwidth!r}.'
        )
    return tuple(float(v) for v in values) if isinstance(given, list | tuple) else float(values[0])


def _is_nested(bandwidth: Bandwidth) -> bool:
    if isinstance(bandwidth, np.ndarray):
        return bandwidth.ndim == 2
    return isinstance(bandwidth, list | tuple) and any(isinstance(each, list | tuple) for each in bandwidth)


def count_bands(bandwidth: Given | str) -> int:
    if isinstance(bandwidth, Tensor):
        return bandwidth.shape[-1] if bandwidth.ndim else 1
    return len(bandwidth) if isinstance(bandwidth, tuple) else 1


def as_vector(bandwidth: Given, dtype: torch.dtype, device: torch.device) -> Tensor:
    """``(bands,)``; or ``(sets, bands)``, if each set has its own."""
    if isinstance(bandwidth, Tensor):
        if bandwidth.ndim == 2:
            return bandwidth.to(device, dtype, non_blocking=bandwidth.is_cpu)
        if bandwidth.requires_grad or bandwidth.device == device or not readable(bandwidth):
            return bandwidth.to(device, dtype, non_blocking=bandwidth.is_cpu).reshape(-1)
        bandwidth = tuple(bandwidth.reshape(-1).tolist())
    values = bandwidth if isinstance(bandwidth, tuple) else (bandwidth,)
    # Filled on the device: a copy from the host would wait for it, and cannot be captured in a CUDA graph.
    return torch.stack([torch.full((), value, dtype=dtype, device=device) for value in values])


def check_bands(bands: int, count: int) -> None:
    if bands > count:
        raise ValueError(f"{bands} bandwidths need at least as many frequencies, but num_frequencies is {count}.")


def frequency_scale(tail: Tensor, bandwidth: Given, dtype: torch.dtype) -> Tensor:
    """The scale of each frequency. Several bandwidths take the frequencies in turn, which averages their kernels."""
    if isinstance(bandwidth, float):
        return tail.to(dtype) / bandwidth
    sigmas = as_vector(bandwidth, dtype, tail.device)
    count, kinds = tail.shape[0], sigmas.shape[0]
    check_bands(kinds, count)
    return tail.to(dtype) / (sigmas if kinds == 1 else sigmas.repeat((count + kinds - 1) // kinds)[:count])
