"""How many frequencies a wanted accuracy takes.

RF-MMD is the mean of N independent terms |χₓ(ω) − χᵧ(ω)|², each between 0 and 4, where χ is a sample's
characteristic function. Their expectation is the exact MMD, so the usual tail bounds for means apply.
"""

import math

import torch
from torch import Tensor

from .._features.bandwidth import Bandwidth, Given, count_bands, frequency_scale, parse_bandwidth
from .._features.frequencies import Draw, Recipe, draw_anew, make_recipe, shared_draw
from .._losses.pool import Pool
from .._losses.problem import pair_problem
from .._runtime.checks import check_finite
from .._runtime.modes import result_dtype
from .._sketch.function import centered_sketch

_PILOT = 8192  # Frequencies from which the terms' spread is estimated.
_FEWEST, _SEEDS = 64, 16


@torch.no_grad()
def suggest_num_frequencies(
    x: Tensor | None = None,
    y: Tensor | None = None,
    *,
    error: float,
    relative: bool = False,
    confidence: float = 0.95,
    bandwidth: Bandwidth = "median",
    kernel: str = "gaussian",
    sampling: str = "independent",
) -> int:
    """An N at which |RF-MMD − MMD| ≤ ``error`` for a share ``confidence`` of the seeds. It is not about the gradient.

    Without samples it is Hoeffding's bound, N = 8 ln(2 / (1 − confidence)) / error², which holds for any data and is
    far too large for most. With them it is Bernstein's, from the variance and range in a pilot of 8,192 frequencies.
    Orthogonal frequencies are not independent, so no such bound holds. With samples, their N is the first power of
    two at which the spread over 16 seeds is small enough.

    Args:
        x: ``(n, dim)``. Pass both samples, or neither.
        y: ``(m, dim)``.
        error: The largest error of the value.
        relative: Whether ``error`` is a share of the MMD. That needs samples.
        confidence: The share of the seeds.
        bandwidth: That of the loss.
        kernel: That of the loss.
        sampling: That of the loss.

    Returns:
        N, the loss's ``num_frequencies``.

    Raises:
        ValueError: If ``error`` or ``confidence`` is out of range, or a sample is missing or not finite.

    Examples:
        >>> suggest_num_frequencies(error=0.1)
        2952
        >>> x = torch.randn(500, 8)
        >>> 100 < suggest_num_frequencies(x, x + 1, error=0.1, relative=True) < 10_000
        True
    """
    if not 0 < error < math.inf or not 0 < confidence < 1:
        raise ValueError(f"error must be positive, and confidence between 0 and 1; got {error} and {confidence}.")
    recipe = make_recipe(_PILOT, kernel, sampling, 0)
    surprise = math.log(2 / (1 - confidence))
    if x is None or y is None:
        if x is not y or relative:
            raise ValueError("Pass both x and y, or neither; relative=True needs both.")
        return math.ceil(8 * surprise / error**2)

    pool = Pool.of_problem(pair_problem(x, y))
    sigma = parse_bandwidth(bandwidth)
    check_finite("x", x)
    check_finite("y", y)
    sigma = pool.median() if isinstance(sigma, str) else sigma
    terms = _terms(pool, shared_draw(recipe, x.shape[1], x.device), sigma)
    mean = float(terms.mean())
    least = count_bands(sigma)
    if mean == 0:
        return least
    allowed = error * mean if relative else error
    spread = 2 * float(terms.var()) + 2 / 3 * float((terms - mean).abs().max()) * allowed
    enough = max(least, math.ceil(surprise * spread / allowed**2))
    if sampling == "independent":
        return enough
    count = 1 << (max(least, _FEWEST) - 1).bit_length()
    while count < enough and count <= _PILOT:
        deviation = _deviation(pool, recipe._replace(size=count), sigma)
        needed = math.ceil(count * surprise * 2 * deviation**2 / allowed**2)
        if needed <= count or count == _PILOT:  # Beyond the pilot, the error falls at least as 1/√N.
            return min(enough, 1 << (max(count, needed) - 1).bit_length())
        count *= 2
    return enough


def _terms(pool: Pool, draw: Draw, sigma: Given) -> Tensor:
    """|χₓ(ω) − χᵧ(ω)|² for each frequency."""
    scale, center = frequency_scale(draw.tail, sigma, result_dtype(pool.x.dtype)), pool.sketch_center()
    first, second = (centered_sketch(rows, draw.omega, None, scale, center) for rows in (pool.x[0], pool.y[0]))
    return len(scale) * (first - second).cpu().double().view(2, -1).square().sum(0)


def _deviation(pool: Pool, recipe: Recipe, sigma: Given) -> float:
    """The standard deviation of the loss from seed to seed."""
    draws = (draw_anew(recipe._replace(seed=seed), pool.x.shape[2], pool.x.device) for seed in range(_SEEDS))
    return float(torch.stack([_terms(pool, draw, sigma).mean() for draw in draws]).std())
