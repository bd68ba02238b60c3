"""The Gaussian mechanism, calibrated and sampled by OpenDP."""

import math

import torch
from torch import Tensor


def add_gaussian_noise(vector: Tensor, sensitivity: float, epsilon: float, delta: float) -> tuple[Tensor, float]:
    """An (ε, δ)-private release of a vector with this L2 sensitivity, and the variance of its noise.

    OpenDP samples from the system's entropy, in a way that leaks nothing through floating point.
    """
    if not 0 < epsilon < math.inf or not 0 < delta < 1:
        raise ValueError(f"epsilon must be positive and finite, and delta between 0 and 1; got {epsilon} and {delta}.")
    try:
        import opendp.prelude as dp
    except ImportError as error:
        raise ImportError("A private sketch needs OpenDP. Install fedrf with the extra [privacy].") from error

    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T=float, nan=False), size=len(vector)), dp.l2_distance(T=float)

    def private_enough(deviation: float) -> bool:
        profile = dp.c.make_zCDP_to_approxDP(dp.m.make_gaussian(*space, scale=deviation)).map(sensitivity)
        return bool(profile.epsilon(float(delta)) <= epsilon)

    # The noise for ε in zero-concentrated privacy, by the simplest conversion, is ample: search below it.
    ample = 2 * sensitivity * (math.sqrt(2 * math.log(1 / delta)) + math.sqrt(2 * epsilon)) / epsilon
    deviation = dp.binary_search(private_enough, bounds=(min(ample, sensitivity) / 1000, ample))
    noisy = dp.m.make_gaussian(*space, scale=deviation)(vector.tolist())
    return torch.tensor(noisy, dtype=vector.dtype, device=vector.device), deviation**2
