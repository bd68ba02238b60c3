"""Both losses, composed of differentiable operators. This way serves every size, device and mode."""

import torch
from torch import Tensor

from .._exact.operator import quadratic_form
from .._exact.products import product_form
from .._features.bandwidth import Given, as_vector, frequency_scale
from .._features.frequencies import Draw
from .._features.kernels import PRODUCT_KERNELS
from .._runtime.checks import refuse_if
from .._runtime.modes import result_dtype, transforming, widest_dtype
from .._runtime.rows import TAME
from .._runtime.scratch import working_bytes
from .._sketch.function import centered_sketch, to_origin
from .._sketch.hadamard import project
from . import pool
from .pair import Batch, Pair, make_estimator, weight_sums
from .ranks import Ranks
from .settings import Settings
from .spread import scale_free

_POOLED_ROWS = 4096  # Up to here launches cost more than a copy, and n·m is exact in float32.


def composed_loss(batch: Batch, bandwidth: Given | str, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """The loss, and the median distance if that is its bandwidth."""
    pair, median = batch.pair(), None
    if isinstance(bandwidth, str):
        bandwidth = median = pool.median(pair, settings.ranks)
    if settings.scale_free:
        x, y = scale_free(pair.x, pair.y, pair.x_weights, pair.y_weights, settings.ranks)
        pair = pair._replace(x=x, y=y)
    compute = _exact if settings.draw is None else _random
    return compute(pair, bandwidth, settings).to(result_dtype(pair.x.dtype)), median


def _random(pair: Pair, bandwidth: Given, settings: Settings) -> Tensor:
    """‖Σℓ‖²."""
    unbiased, draw, ranks = settings.unbiased, settings.draw, settings.ranks
    assert draw is not None
    if pair.x_weights is None and pair.y_weights is None and not unbiased and ranks is None:
        return _plain_random(pair, draw.omega, frequency_scale(draw.tail, bandwidth, result_dtype(pair.x.dtype)))
    sketches, sums, poison = _side_sums(pair, draw, bandwidth, ranks)
    estimator = make_estimator(pair, sums, unbiased)
    means = sketches / estimator.total[..., None]
    distances = (means[0] - means[1]).square().sum(-1)
    if unbiased:
        # Features have norm 1, so a self term is (‖s‖² − q)/(1 − q) = ‖s‖² − (gain − 1)(1 − ‖s‖²).
        distances = distances - ((estimator.gain - 1) * (1 - means.square().sum(-1))).sum(0)
    return (estimator.share * distances).sum() + estimator.poison + poison


def _unit_weights(x: Tensor) -> Tensor:
    return torch.ones((1, 1), dtype=result_dtype(x.dtype), device=x.device).expand(x.shape[0], 1)


def _plain_random(pair: Pair, omega: Tensor, scale: Tensor) -> Tensor:
    """The everyday loss in as few operations as possible: equal weights, biased, one process."""
    x, y, center = pair.x, pair.y, pool.center(pair)
    n, m = x.shape[0], y.shape[0]
    if not torch.compiler.is_compiling() and n + m <= _POOLED_ROWS and x.nbytes + y.nbytes <= working_bytes() // 8:
        # The slides' ℓ, times n·m: whole numbers, which cancel exactly where the samples are equal.
        weights = torch.full((n + m, 1), m, dtype=scale.dtype, device=x.device)
        weights[n:].fill_(-n)
        difference = centered_sketch(torch.cat([x, y]), omega, weights, scale, center) / (n * m)
    else:
        # On a GPU, weights keep these batches on the kernels that the small ones have compiled.
        first, second = (
            centered_sketch(rows, omega, _unit_weights(rows), scale, center, sharers=2) / rows.shape[0]
            if rows.is_cuda
            else centered_sketch(rows, omega, None, scale, center, sharers=2)
            for rows in (x, y)
        )
        difference = first - second
    return difference.square().sum()


def _side_sums(pair: Pair, draw: Draw, bandwidth: Given, ranks: Ranks | None) -> tuple[Tensor, Tensor, Tensor | float]:
    """Σwφ ``(2, classes, 2N)`` and the ``weight_sums`` of both sides over all ranks, in float64; and a poison."""
    wide = widest_dtype(pair.x.device)
    scale, center = frequency_scale(draw.tail, bandwidth, wide), pool.center(pair)
    sketches = torch.stack(
        [
            centered_sketch(rows, draw.omega, _unit_weights(rows) if w is None else w, scale, center, sharers=2)
            for rows, w in pair.sides()
        ]
    ).to(wide)
    sums = torch.stack([weight_sums(rows, weights) for rows, weights in pair.sides()])
    if ranks is None:
        return sketches, sums, 0.0
    # Each rank has a centre of its own. A signature of its features rides along, to catch a rank that differs.
    probe = torch.ones(pair.x.shape[1], dtype=wide, device=scale.device)
    signature = (project(draw.omega, probe, scale.shape[0]) * scale.detach()).abs().sum()
    parts = (to_origin(sketches, draw.omega, scale, center), sums, signature + pair.poison)
    total = ranks.add_differentiably(torch.cat([part.reshape(-1) for part in parts]))
    all_sketches, all_sums, signatures = total.split([part.numel() for part in parts])
    mismatch = (signatures.detach()[0] / ranks.size - signature).abs()
    poison = 0 * mismatch + refuse_if(
        mismatch > 1e-6 * signature,
        "The ranks use different frequencies. Give all one seed, sampling and bandwidth, and resample() on all.",
    )
    return all_sketches.view_as(sketches), all_sums.view_as(sums), poison


def _exact(pair: Pair, bandwidth: Given, settings: Settings) -> Tensor:
    """ℓᵀKℓ."""
    sums = torch.stack([weight_sums(*side) for side in pair.sides()])
    estimator = make_estimator(pair, sums, settings.unbiased)
    own = estimator.share * estimator.gain / estimator.total.square()
    cross = -estimator.share / (estimator.total[0] * estimator.total[1])
    blocks = [torch.cat([first.diag(), second.diag()], 1) for first, second in ((own[0], cross), (cross, own[1]))]
    value = _pair_form(pair, torch.cat(blocks), bandwidth, settings)
    if not pair.normalised and settings.kernel != "energy":
        value = value + (sums[0, 0, 0] - sums[1, 0, 0]).square()  # The masses may differ, so that K − 1 is not K.
    return value + estimator.poison


def _pair_form(pair: Pair, mix: Tensor, bandwidth: Given, settings: Settings) -> Tensor:
    """Σ mix[g, h] · v_gᵀ(K − 1)v_h in float64, where v holds x's columns of weights and then y's.

    The weights stay as given and ``mix`` normalises them, so equal weights are exactly 1 in float32.
    """
    device, wide = pair.x.device, widest_dtype(pair.x.device)
    z = torch.cat([pair.x, pair.y]).to(result_dtype(pair.x.dtype))
    first, second = (mix.new_ones(rows.shape[0], 1) if w is None else w.to(wide) for rows, w in pair.sides())
    columns = first.shape[1]
    v = torch.cat([torch.nn.functional.pad(first, (0, columns)), torch.nn.functional.pad(second, (columns, 0))])
    if pair.x_weights is not None or pair.y_weights is not None:
        # Padding moves amid the data, unless its place matters to its weight's gradient.
        keep = (v != 0).any(1, keepdim=True)
        if v.requires_grad or transforming():
            keep = keep | (z.abs() < TAME)
        amid = pool.center(pair._replace(x=z[: pair.x.shape[0]], y=z[pair.x.shape[0] :]))
        assert amid is not None
        z = torch.where(keep, z, amid)
    return kernel_sums(z, v, mix, as_vector(bandwidth, wide, device) ** -2, settings, pair.normalised)


def kernel_sums(
    z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, settings: Settings, normalised: bool = True
) -> Tensor:
    """Σ mix[g, h] · v_gᵀ(K − 1)v_h for any kernel, and for one set or a batch."""
    if settings.kernel in PRODUCT_KERNELS:
        value = product_form(z, v, mix, gammas, settings.kernel, settings.unbiased)
    else:
        value = quadratic_form(z, v, mix, gammas, settings.kernel, settings.backend)
    if normalised and not settings.unbiased:
        value = value - value.detach().clamp_max(0)  # Rounding may leave it below 0; the derivatives stay.
    # An infinite row is merely far from all others; this term is NaN then, and 0 otherwise.
    return value + (z.detach() * 0).sum((-2, -1))
