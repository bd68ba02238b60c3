"""A permutation test of whether two samples come from one distribution."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._features.bandwidth import Bandwidth, frequency_scale, parse_bandwidth
from .._features.frequencies import make_recipe, shared_draw
from .._losses import pool
from .._losses.pair import Pair, make_batch
from .._runtime.checks import check_count, check_finite
from .._runtime.modes import result_dtype
from .._runtime.scratch import kept_bytes
from .._sketch.function import centered_sketch


@dataclass(frozen=True)
class TwoSampleResult:
    statistic: float
    """The biased random-feature MMD of the samples as given."""
    p_value: float
    bandwidth: float | list[float]


@torch.no_grad()
def two_sample_test(
    x: Tensor,
    y: Tensor,
    *,
    permutations: int = 999,
    seed: int = 0,
    num_frequencies: int = 1024,
    bandwidth: Bandwidth = "median",
    kernel: str = "gaussian",
    sampling: str = "independent",
) -> TwoSampleResult:
    """Test whether the independent rows of ``x`` and ``y`` come from one distribution.

    p = (1 + permutations whose statistic is at least the observed one) / (1 + permutations). It is
    never 0, and exact for any ``num_frequencies``, which affects only the power. Each permutation
    is one group of weights, so a thousand take one pass over the data. ``seed`` decides frequencies
    and permutations; the other options are those of :class:`RFMMDLoss`.

    >>> two_sample_test(torch.randn(100, 4), torch.randn(80, 4) + 3).p_value
    0.001
    """
    check_count("permutations", permutations)
    recipe = make_recipe(num_frequencies, kernel, sampling, seed)
    sigma = parse_bandwidth(bandwidth)
    x, y = make_batch(x, y)[:2]
    check_finite("x", x)
    check_finite("y", y)
    n, m, dtype = len(x), len(y), result_dtype(x.dtype)
    random = np.random.default_rng(seed)

    # The test is exact only if the features ignore the sides, so they are fitted to a random part of the pool.
    chosen = torch.from_numpy(random.choice(n + m, min(n + m, pool.MEDIAN_ROWS), replace=False)).to(x.device)
    rows = torch.where((chosen < n)[:, None], x[chosen.clamp_max(n - 1)], y[(chosen - n).clamp_min(0)]).to(dtype)
    center = pool.center(Pair(rows[:-1], rows[-1:]))
    if isinstance(sigma, str):
        sigma = pool.median(Pair(rows, rows[:0]))
    draw = shared_draw(recipe, x.shape[1], x.device)
    scale = frequency_scale(draw.tail, sigma, dtype)

    def distance(parts: Iterator[tuple[Tensor, np.ndarray]]) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device="cpu")
        for part, in_x in parts:
            weights = torch.from_numpy(in_x).to(x.device).to(dtype).mul_(n + m).sub_(n)  # m on x, −n on y
            total = total + centered_sketch(part.to(dtype), draw.omega, weights, scale, center).cpu().double()
        return total.norm(dim=1) / (n * m)

    groups = max(1, min(1024, permutations, kept_bytes() // (96 * num_frequencies)))
    step = max(1, kept_bytes() // (4 * dtype.itemsize * max(groups, x.shape[1])))
    chunks = [(part, side is x) for side in (x, y.view_as(y)) for part in side.split(step)]
    observed = distance((part, np.full((len(part), 1), in_x)) for part, in_x in chunks)
    threshold = observed - 8 * torch.finfo(dtype).eps  # A tie must count, however it was rounded.
    as_large = 0
    for done in range(0, permutations, groups):
        shuffled = _shuffle([part for part, _ in chunks], n, min(groups, permutations - done), random)
        as_large += int((~(distance(shuffled) < threshold)).sum())
    used = sigma.tolist() if isinstance(sigma, Tensor) else list(sigma) if isinstance(sigma, tuple) else sigma
    return TwoSampleResult(float(observed.square()), (1 + as_large) / (1 + permutations), used)


def _shuffle(
    chunks: list[Tensor], n: int, count: int, random: np.random.Generator
) -> Iterator[tuple[Tensor, np.ndarray]]:
    """``count`` uniform choices of n of the pooled rows, a chunk at a time: first how many it holds, then which."""
    remaining, wanted = sum(map(len, chunks)), np.full(count, n)
    for chunk in chunks:
        here = random.hypergeometric(wanted, remaining - wanted, len(chunk))
        remaining, wanted = remaining - len(chunk), wanted - here
        chosen = np.arange(len(chunk)) < here[:, None]
        yield chunk, random.permuted(chosen, axis=1, out=chosen).T
