"""How many frequencies a wanted accuracy takes.

RF-MMD is the mean of N independent terms |χₓ(ω) − χᵧ(ω)|², each between 0 and 4, where χ is a sample's
characteristic function. Their expectation is the exact MMD, so the usual tail bounds for means apply.
"""

import math

import torch
from torch import Tensor

from .._features.bandwidth import Bandwidth, frequency_scale, parse_bandwidth
from .._features.frequencies import check_recipe, shared_draw
from .._losses import pool
from .._losses.pair import make_pair
from .._runtime.checks import check_finite
from .._runtime.modes import result_dtype
from .._sketch.function import centered_sketch

_PILOT = 8192  # Frequencies from which the terms' spread is estimated.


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
) -> int:
    """An N at which |RF-MMD − MMD| ≤ ``error`` for a share ``confidence`` of the seeds.

    Without samples it is Hoeffding's bound, which holds for any data and is far too large for most.
    With them it is Bernstein's, from the variance and range that a pilot of 8,192 frequencies shows.
    ``relative`` makes ``error`` a share of the MMD. ``bandwidth`` and ``kernel`` are those of the loss.

    >>> suggest_num_frequencies(error=0.1)
    2952
    >>> x = torch.randn(500, 8)
    >>> 100 < suggest_num_frequencies(x, x + 1, error=0.1, relative=True) < 10_000
    True
    """
    if not 0 < error < math.inf or not 0 < confidence < 1:
        raise ValueError(f"error must be positive, and confidence between 0 and 1; got {error} and {confidence}.")
    surprise = math.log(2 / (1 - confidence))
    if x is None or y is None:
        if x is not y or relative:
            raise ValueError("Pass both x and y, or neither; relative=True needs both.")
        return math.ceil(8 * surprise / error**2)

    check_recipe(_PILOT, kernel, 0)
    pair, sigma = make_pair(x, y), parse_bandwidth(bandwidth)
    check_finite("x", x)
    check_finite("y", y)
    sigma = pool.median(pair) if isinstance(sigma, str) else sigma
    draw, center = shared_draw(_PILOT, x.shape[1], kernel, 0, x.device), pool.center(pair)
    scale = frequency_scale(draw.tail, sigma, result_dtype(pair.x.dtype))
    first, second = (centered_sketch(rows, draw.omega, None, scale, center) for rows in (pair.x, pair.y))
    terms = _PILOT * (first - second).cpu().double().view(2, _PILOT).square().sum(0)
    mean = float(terms.mean())
    least = len(sigma) if isinstance(sigma, tuple) else sigma.numel() if isinstance(sigma, Tensor) else 1
    if mean == 0:
        return least
    allowed = error * mean if relative else error
    spread = 2 * float(terms.var()) + 2 / 3 * float((terms - mean).abs().max()) * allowed
    return max(least, math.ceil(surprise * spread / allowed**2))
