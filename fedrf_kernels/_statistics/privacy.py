"""The mechanisms that add privacy noise, calibrated and sampled by OpenDP."""

import math
from typing import Any

import torch
from torch import Tensor


def opendp() -> Any:
    try:
        import opendp.prelude as dp
    except ImportError as error:
        raise ImportError("Privacy noise needs OpenDP: pip install 'fedrf[privacy]'.") from error
    dp.enable_features("contrib")
    return dp


def noisy_count(count: int, epsilon: float) -> int:
    """An ε-private release of a count that one row moves by at most 1."""
    dp = opendp()
    scale = math.nextafter(1 / epsilon, math.inf)
    return int(dp.m.make_laplace(dp.atom_domain(T="i64"), dp.absolute_distance(T="i64"), scale=scale)(count))


def add_gaussian_noise(vector: Tensor, sensitivity: float, epsilon: float, delta: float) -> tuple[Tensor, float]:
    """An (ε, δ)-private release of a vector with this L2 sensitivity, and the variance of its noise.

    OpenDP samples from the system's entropy, in a way that leaks nothing through floating point.
    """
    if not 0 < epsilon <= 100 or not 0 < delta < 1:
        raise ValueError(f"epsilon must be between 0 and 100, and delta between 0 and 1; got {epsilon} and {delta}.")
    dp = opendp()
    space = dp.vector_domain(dp.atom_domain(T=float, nan=False), size=len(vector)), dp.l2_distance(T=float)

    def private_enough(deviation: float) -> bool:
        profile = dp.c.make_zCDP_to_approxDP(dp.m.make_gaussian(*space, scale=deviation)).map(sensitivity)
        return bool(profile.epsilon(float(delta)) <= epsilon)

    # The mechanism is ρ-zCDP with ρ = sensitivity²/2σ², and ε lies between about ρ and ρ + 2√(ρ·log(1/δ)).
    least = sensitivity / math.sqrt(2 * epsilon)
    ample = 2 * sensitivity * (math.sqrt(2 * math.log(1 / delta)) + math.sqrt(2 * epsilon)) / epsilon
    deviation = least if private_enough(least) else dp.binary_search(private_enough, bounds=(least, ample))
    noisy = dp.m.make_gaussian(*space, scale=deviation)(vector.tolist())
    return torch.tensor(noisy, dtype=vector.dtype, device=vector.device), deviation**2
