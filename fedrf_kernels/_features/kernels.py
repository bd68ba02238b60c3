"""The kernels, each as a function of t = r²/σ² and as a distribution of frequencies."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class KernelFunction(NamedTuple):
    profile: Callable[[Tensor], tuple[Tensor, Tensor]]
    """k(t) − 1 without cancellation, and dk/dt. A constant changes no MMD, since its coefficients sum to 0."""
    tail: Callable[[np.random.RandomState, int], np.ndarray] | None = None
    """Lengths that turn standard normal vectors into the kernel's frequencies; None if it has no random features."""
    cusp: bool = False
    """Whether it is steep between nearly equal rows, so that their distance must be exact."""
    of_products: bool = False
    """Whether t is x·y/σ² instead, divided by the width for the polynomial kernel."""


def _root(t: Tensor) -> Tensor:
    """√t, with derivative 0 instead of infinity between equal rows."""
    if not torch.is_grad_enabled():
        return t.sqrt()
    return torch.where(t == 0, 0, torch.where(t == 0, 1, t).sqrt())


def _decay(exponent: Tensor) -> tuple[Tensor, Tensor]:
    """exp(exponent), and the same less 1. Results near the smallest float are very slow, so they are 0."""
    floor = -600.0 if exponent.dtype == torch.float64 else -60.0
    exponent = exponent.clamp_min(floor)
    return torch.nn.functional.threshold(exponent.exp(), 1.001 * math.exp(floor), 0.0), exponent.expm1()


def _gaussian(t: Tensor) -> tuple[Tensor, Tensor]:
    k, similarity = _decay(t * -0.5)
    return similarity, k * -0.5


def _laplacian(t: Tensor) -> tuple[Tensor, Tensor]:
    r = _root(t)
    k, similarity = _decay(-r)
    return similarity, k / torch.where(r == 0, -torch.inf, -2 * r)  # The cusp's subgradient is 0.


def _matern32(t: Tensor) -> tuple[Tensor, Tensor]:
    r = _root(3 * t)
    falling, less_one = _decay(-r)
    return less_one + r * falling, -1.5 * falling


def _matern52(t: Tensor) -> tuple[Tensor, Tensor]:
    r = _root(5 * t)
    falling, less_one = _decay(-r)
    return less_one + (r + 5 / 3 * t) * falling, -5 / 6 * (1 + r) * falling


def _rational_quadratic(t: Tensor) -> tuple[Tensor, Tensor]:
    k = 1 / (1 + 0.5 * t)
    return -0.5 * t * k, -0.5 * k * k


def _inverse_multiquadric(t: Tensor) -> tuple[Tensor, Tensor]:
    k = (1 + t).rsqrt()
    return -t * k * k / (1 + k), -0.5 * k**3


def _energy(t: Tensor) -> tuple[Tensor, Tensor]:
    r = _root(t)
    return -r, 1 / torch.where(r == 0, -torch.inf, -2 * r)


def _linear(t: Tensor) -> tuple[Tensor, Tensor]:
    return t, torch.ones_like(t)


def cubic(t: Tensor) -> Tensor:
    """(1 + t)³ − 1"""
    return t * (3 + t * (3 + t))


def _polynomial(t: Tensor) -> tuple[Tensor, Tensor]:
    return cubic(t), 3 * (1 + t).square()


def _student(degrees: int) -> Callable[[np.random.RandomState, int], np.ndarray]:
    """The frequencies of a Matérn-ν kernel follow Student's t with 2ν degrees of freedom."""
    return lambda random, count: np.sqrt(degrees / random.chisquare(degrees, count))


# Saved modules and the C++ code name a kernel by its position here: add new ones at the end.
KERNELS = {
    "gaussian": KernelFunction(_gaussian, lambda random, count: np.ones(count)),
    "laplacian": KernelFunction(_laplacian, _student(1), cusp=True),
    "matern32": KernelFunction(_matern32, _student(3)),
    "matern52": KernelFunction(_matern52, _student(5)),
    "rational_quadratic": KernelFunction(
        _rational_quadratic, lambda random, count: np.sqrt(random.standard_exponential(count))
    ),
    "inverse_multiquadric": KernelFunction(
        _inverse_multiquadric, lambda random, count: np.sqrt(random.chisquare(1, count))
    ),
    "energy": KernelFunction(_energy, cusp=True),
    "linear": KernelFunction(_linear, of_products=True),
    "polynomial": KernelFunction(_polynomial, of_products=True),
}
NAMES = tuple(KERNELS)
_ALIASES = {"rbf": "gaussian", "imq": "inverse_multiquadric"}


def has_random_features(kernel: str) -> bool:
    return KERNELS[kernel].tail is not None


def has_bandwidth(kernel: str) -> bool:
    """The others are used on the rows as they are, unless a number is given to divide them by."""
    return kernel not in ("energy", "linear", "polynomial")


def mean_profile(kernel: str, arguments: Tensor, gammas: Tensor) -> tuple[Tensor, Tensor]:
    """k − 1 and its derivative by the arguments, such as r², averaged over the last dimension of ``gammas`` = 1/σ².

    Any other dimensions of ``gammas`` are the leading ones of the arguments.
    """
    similarities, slopes = [], []
    for gamma in gammas.unbind(-1):
        gamma = gamma.reshape(gamma.shape + (1,) * (arguments.ndim - gamma.ndim))
        similarity, slope = KERNELS[kernel].profile(arguments * gamma)
        similarities.append(similarity)
        slopes.append(slope * gamma)
    if len(slopes) == 1:
        return similarities[0], slopes[0]
    return sum(similarities[1:], similarities[0]) / len(slopes), sum(slopes[1:], slopes[0]) / len(slopes)


def parse_kernel(kernel: str, *, random: bool = False) -> str:
    name = _ALIASES.get(kernel, kernel) if isinstance(kernel, str) else None
    if name is None or name not in NAMES:
        raise ValueError(f"kernel must be one of {', '.join((*NAMES, *_ALIASES))}; got {kernel!r}.")
    if random and not has_random_features(name):
        raise ValueError(
            f'The kernel {kernel!r} has no random features. Use it exactly: with fk.mmd, or method="exact".'
        )
    return name
