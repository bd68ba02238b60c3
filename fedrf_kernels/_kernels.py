"""The kernels k(r/σ), each as a function of t = r²/σ² and as a distribution of frequencies."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Kernel(NamedTuple):
    profile: Callable[[Tensor], tuple[Tensor, Tensor]]
    """k(t) and dk/dt."""
    tail: Callable[[np.random.RandomState, int], np.ndarray]
    """Lengths that turn standard normal vectors into the kernel's frequencies."""


def _root(t: Tensor) -> Tensor:
    """√t, with derivative 0 instead of infinity between equal rows."""
    if not torch.is_grad_enabled():
        return t.sqrt()
    return torch.where(t == 0, 0, torch.where(t == 0, 1, t).sqrt())


def _decay(exponent: Tensor) -> Tensor:
    """exp(exponent). Processors slow down a hundredfold on results near the smallest float, so those are 0."""
    floor = -600.0 if exponent.dtype == torch.float64 else -60.0
    return torch.nn.functional.threshold(exponent.clamp_min(floor).exp(), 1.001 * np.exp(floor).item(), 0.0)


def _gaussian(t: Tensor) -> tuple[Tensor, Tensor]:
    k = _decay(t * -0.5)
    return k, k * -0.5


def _laplacian(t: Tensor) -> tuple[Tensor, Tensor]:
    r = _root(t)
    k = _decay(-r)
    return k, k / torch.where(r == 0, -torch.inf, -2 * r)  # The cusp's subgradient is 0.


def _matern32(t: Tensor) -> tuple[Tensor, Tensor]:
    r = _root(3 * t)
    decay = _decay(-r)
    return (1 + r) * decay, -1.5 * decay


def _matern52(t: Tensor) -> tuple[Tensor, Tensor]:
    r = _root(5 * t)
    decay = _decay(-r)
    return (1 + r + 5 / 3 * t) * decay, -5 / 6 * (1 + r) * decay


def _rational_quadratic(t: Tensor) -> tuple[Tensor, Tensor]:
    k = 1 / (1 + 0.5 * t)
    return k, -0.5 * k * k


def _student(degrees: int) -> Callable[[np.random.RandomState, int], np.ndarray]:
    """The frequencies of a Matérn-ν kernel follow Student's t with 2ν degrees of freedom."""
    return lambda random, count: np.sqrt(degrees / random.chisquare(degrees, count))


# Saved modules name a kernel by its position here: add new ones at the end.
KERNELS = {
    "gaussian": Kernel(_gaussian, lambda random, count: np.ones(count)),
    "laplacian": Kernel(_laplacian, _student(1)),
    "matern32": Kernel(_matern32, _student(3)),
    "matern52": Kernel(_matern52, _student(5)),
    "rational_quadratic": Kernel(
        _rational_quadratic, lambda random, count: np.sqrt(random.standard_exponential(count))
    ),
}


def check_kernel(kernel: str) -> None:
    if not isinstance(kernel, str) or kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {', '.join(KERNELS)}; got {kernel!r}.")
