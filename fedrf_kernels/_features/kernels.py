"""The kernels k(r/σ), each as a function of t = r²/σ² and as a distribution of frequencies."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Kernel(NamedTuple):
    profile: Callable[[Tensor], tuple[Tensor, Tensor]]
    """k(t) and dk/dt."""
    tail: Callable[[np.random.RandomState, int], np.ndarray] | None
    """Lengths that turn standard normal vectors into the kernel's frequencies; None if it has no random features."""
    cusp: bool = False
    """Whether it is steep between nearly equal rows, so that their distance must be exact."""


def _root(t: Tensor) -> Tensor:
    """√t, with derivative 0 instead of infinity between equal rows."""
    if not torch.is_grad_enabled():
        return t.sqrt()
    return torch.where(t == 0, 0, torch.where(t == 0, 1, t).sqrt())


def decay(exponent: Tensor) -> Tensor:
    """exp(exponent), in place if no graph is recorded. Results near the smallest float are very slow, so they are 0."""
    floor = -600.0 if exponent.dtype == torch.float64 else -60.0
    in_place = not torch.is_grad_enabled()
    values = exponent.clamp_min_(floor).exp_() if in_place else exponent.clamp_min(floor).exp()
    return torch.nn.functional.threshold(values, 1.001 * math.exp(floor), 0.0, inplace=in_place)


def _gaussian(t: Tensor) -> tuple[Tensor, Tensor]:
    k = decay(t * -0.5)
    return k, k * -0.5


def _laplacian(t: Tensor) -> tuple[Tensor, Tensor]:
    r = _root(t)
    k = decay(-r)
    return k, k / torch.where(r == 0, -torch.inf, -2 * r)  # The cusp's subgradient is 0.


def _matern32(t: Tensor) -> tuple[Tensor, Tensor]:
    r = _root(3 * t)
    falling = decay(-r)
    return (1 + r) * falling, -1.5 * falling


def _matern52(t: Tensor) -> tuple[Tensor, Tensor]:
    r = _root(5 * t)
    falling = decay(-r)
    return (1 + r + 5 / 3 * t) * falling, -5 / 6 * (1 + r) * falling


def _rational_quadratic(t: Tensor) -> tuple[Tensor, Tensor]:
    k = 1 / (1 + 0.5 * t)
    return k, -0.5 * k * k


def _inverse_multiquadric(t: Tensor) -> tuple[Tensor, Tensor]:
    k = (1 + t).rsqrt()
    return k, -0.5 * k**3


def _energy(t: Tensor) -> tuple[Tensor, Tensor]:
    r = _root(t)
    return 1 - r, 1 / torch.where(r == 0, -torch.inf, -2 * r)


def _student(degrees: int) -> Callable[[np.random.RandomState, int], np.ndarray]:
    """The frequencies of a Matérn-ν kernel follow Student's t with 2ν degrees of freedom."""
    return lambda random, count: np.sqrt(degrees / random.chisquare(degrees, count))


KERNELS = {
    "gaussian": Kernel(_gaussian, lambda random, count: np.ones(count)),
    "laplacian": Kernel(_laplacian, _student(1), cusp=True),
    "matern32": Kernel(_matern32, _student(3)),
    "matern52": Kernel(_matern52, _student(5)),
    "rational_quadratic": Kernel(
        _rational_quadratic, lambda random, count: np.sqrt(random.standard_exponential(count))
    ),
    "inverse_multiquadric": Kernel(_inverse_multiquadric, lambda random, count: np.sqrt(random.chisquare(1, count))),
    "energy": Kernel(_energy, None, cusp=True),
}
PRODUCT_KERNELS = ("linear", "polynomial")  # Functions of x·y instead. See ``_exact.products``.
# Saved modules name a kernel by its position here: add new ones at the end.
NAMES = (
    "gaussian",
    "laplacian",
    "matern32",
    "matern52",
    "rational_quadratic",
    "inverse_multiquadric",
    "energy",
    *PRODUCT_KERNELS,
)
_ALIASES = {"rbf": "gaussian", "imq": "inverse_multiquadric"}


def has_random_features(kernel: str) -> bool:
    return kernel in KERNELS and KERNELS[kernel].tail is not None


def has_bandwidth(kernel: str) -> bool:
    """The others are used on the rows as they are, unless a number is given to divide them by."""
    return kernel not in ("energy", *PRODUCT_KERNELS)


def parse_kernel(kernel: str, *, random: bool = False) -> str:
    name = _ALIASES.get(kernel, kernel) if isinstance(kernel, str) else None
    if name is None or name not in NAMES:
        raise ValueError(f"kernel must be one of {', '.join((*NAMES, *_ALIASES))}; got {kernel!r}.")
    if random and not has_random_features(name):
        raise ValueError(
            f'The kernel {kernel!r} has no random features. Use it exactly: with fk.mmd, or method="exact".'
        )
    return name
