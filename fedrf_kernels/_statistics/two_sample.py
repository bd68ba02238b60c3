"""A permutation test of whether two samples come from one distribution."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._exact.tiles import pair_tiles
from .._features.bandwidth import Bandwidth, Given, as_vector, frequency_scale, parse_bandwidth
from .._features.frequencies import make_recipe, shared_draw
from .._features.kernels import has_bandwidth, mean_profile, parse_kernel
from .._losses.pool import Pool
from .._runtime.checks import check_count, check_seed
from .._runtime.modes import no_autocast, result_dtype, widest_dtype
from .._runtime.rows import MEDIAN_ROWS
from .._runtime.scratch import kept_bytes
from .._sketch.function import centered_sketch
from .inputs import read_pair

MOST_PERMUTATIONS = 100_000


@dataclass(frozen=True)
class TwoSampleResult:
    statistic: float
    """The biased MMD of the samples as given."""
    p_value: float
    bandwidth: float | list[float]


@torch.no_grad()
def two_sample_test(
    x: Any,
    y: Any,
    *,
    method: str = "random",
    permutations: int = 999,
    seed: int = 0,
    num_frequencies: int = 1024,
    bandwidth: Bandwidth = "median",
    kernel: str = "gaussian",
    sampling: str = "independent",
) -> TwoSampleResult:
    """Test whether the independent rows of ``x`` and ``y`` come from one distribution.

        p = (1 + permutations whose MMD is at least the observed one) / (1 + permutations)

    It is exact for any ``num_frequencies``, which affects only the power. Each permutation is one group of weights,
    so a thousand take one pass over the data.

    Args:
        x: ``(n, dim)``: a tensor, a NumPy array or a DataFrame of numbers.
        y: ``(m, dim)``, likewise. A DataFrame's columns are matched by name.
        method: ``"random"`` is linear in the rows. ``"exact"`` is quadratic, and takes every kernel.
        permutations: At most 100,000.
        seed: Decides the frequencies and the permutations.
        num_frequencies: N, for ``"random"``.
        bandwidth: σ, as for ``MMDLoss``. The median ignores which side a row is on.
        kernel: As for ``MMDLoss``.
        sampling: ``"independent"`` or ``"orthogonal"``, for ``"random"``.

    Returns:
        A result with ``p_value``, the biased MMD as ``statistic``, and the ``bandwidth`` that was used.

    Raises:
        ValueError: If a sample is empty or not finite, the columns differ, or an option is out of range.

    Examples:
        >>> two_sample_test(torch.randn(100, 4), torch.randn(80, 4) + 3).p_value
        0.001
    """
    check_count("permutations", permutations)
    if permutations > MOST_PERMUTATIONS:
        raise ValueError(f"permutations must be at most {MOST_PERMUTATIONS:,}; got {permutations:,}.")
    if method not in ("random", "exact"):
        raise ValueError(f"method must be random or exact; got {method!r}.")
    check_seed(seed)
    kernel, sigma = parse_kernel(kernel), parse_bandwidth(bandwidth)
    recipe = make_recipe(num_frequencies, kernel, sampling, seed) if method == "random" else None
    x, y = read_pair("x", x, "y", y)
    n, m, dtype = len(x), len(y), result_dtype(x.dtype)
    random = np.random.default_rng(seed)

    # The test is exact only if the features ignore the sides, so they are fitted to a random part of the pool.
    chosen = torch.from_numpy(random.choice(n + m, min(n + m, MEDIAN_ROWS), replace=False)).to(x.device)
    rows = torch.where((chosen < n)[:, None], x[chosen.clamp_max(n - 1)], y[(chosen - n).clamp_min(0)]).to(dtype)
    center = Pool.of(rows).sketch_center()
    if isinstance(sigma, str):
        sigma = Pool.of(rows).median()[0] if has_bandwidth(kernel) else 1.0

    if recipe is None:
        statistics = _exact_statistics(x, y, sigma, kernel, permutations, random)
        observed, others = statistics[0], statistics[1:]
        threshold = observed - 1e-9 * statistics.abs().max()  # A tie must count, however it was rounded.
    else:
        draw = shared_draw(recipe, x.shape[1], x.device)
        scale = frequency_scale(draw.tail, sigma, dtype)

        def sketch(part: Tensor, in_x: Tensor) -> Tensor:
            weights = in_x.to(x.device).to(dtype).mul_(n + m).sub_(n)  # m on x, −n on y
            return centered_sketch(part.to(dtype), draw.omega, weights, scale, center).cpu().double()

        first, permuted = permuted_sketches(x, y, sketch, permutations, num_frequencies, random)
        others, distance = torch.cat([each.norm(dim=1) for each in permuted]) / (n * m), first.norm() / (n * m)
        observed, threshold = distance.square(), distance - 8 * torch.finfo(dtype).eps
    used = sigma.tolist() if isinstance(sigma, Tensor) else list(sigma) if isinstance(sigma, tuple) else sigma
    return TwoSampleResult(float(observed), (1 + int((~(others < threshold)).sum())) / (1 + permutations), used)


def permuted_sketches(
    x: Tensor,
    y: Tensor,
    sketch: Callable[[Tensor, Tensor], Tensor],
    permutations: int,
    count: int,
    random: np.random.Generator,
) -> tuple[Tensor, Iterator[Tensor]]:
    """The sum over chunks of ``sketch(rows, in_x)``, of N = ``count``: as observed, and for groups of permutations."""
    groups = max(1, min(1024, permutations, kept_bytes() // (96 * count)))
    step = max(1, kept_bytes() // (4 * result_dtype(x.dtype).itemsize * max(groups, x.shape[1])))
    chunks = [(part, in_x) for side, in_x in ((x, True), (y, False)) for part in side.split(step)]

    def total(parts: Iterator[tuple[Tensor, np.ndarray]]) -> Tensor:
        return sum((sketch(part, torch.from_numpy(in_x)) for part, in_x in parts), torch.zeros((), device="cpu"))

    sizes = (min(groups, permutations - done) for done in range(0, permutations, groups))
    permuted = (total(_shuffle([part for part, _ in chunks], len(x), size, random)) for size in sizes)
    return total((part, np.full((len(part), 1), in_x)) for part, in_x in chunks), permuted


def _exact_statistics(
    x: Tensor, y: Tensor, sigma: Given, kernel: str, permutations: int, random: np.random.Generator
) -> Tensor:
    """ℓᵀKℓ as observed and for each permutation. Each tile of K is computed once for as many as fit the scratch."""
    n, m, wide = len(x), len(y), widest_dtype(x.device)
    z, gammas = torch.cat([x, y]).to(wide), as_vector(sigma, wide, x.device) ** -2
    if kernel == "linear":  # Moving all rows then changes nothing, and spares the sums a cancellation.
        z = z - z.mean(0)
    groups, parts = max(1, min(1024, kept_bytes() // (2 * (n + m)))), []
    for done in range(0, 1 + permutations, groups):
        in_x = np.tile(np.arange(n + m) < n, (min(groups, 1 + permutations - done), 1))
        random.permuted(in_x[not done :], axis=1, out=in_x[not done :])
        sides, total = torch.from_numpy(in_x.T).to(x.device), z.new_zeros(len(in_x))
        with no_autocast(x.device):
            for tile in pair_tiles(z[None], None, kernel):
                left, right = (sides[span].to(wide) * (1 / n + 1 / m) - 1 / m for span in (tile.rows, tile.columns))
                similarity = mean_profile(kernel, tile.arguments[0], gammas)[0]
                total += (1 + (tile.rows != tile.columns)) * (left * (similarity @ right)).sum(0)
        parts.append(total.cpu())
    return torch.cat(parts).clamp_min(0)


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
