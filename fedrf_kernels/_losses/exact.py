"""The exact MMD, ℓᵀKℓ, in memory linear in the number of rows."""

import torch
from torch import Tensor

from .._exact.operator import quadratic_form
from .._features.bandwidth import Bandwidth, Given, as_vector, parse_bandwidth
from .._features.kernels import check_kernel
from .._runtime.modes import result_dtype, transforming, widest_dtype
from .._sketch.reference import TAME
from . import pool
from .advice import watch_call
from .pair import Pair, make_estimator, make_pair, weight_sums


def mmd(
    x: Tensor,
    y: Tensor,
    *,
    bandwidth: Bandwidth = "median",
    kernel: str = "gaussian",
    unbiased: bool = False,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    x_labels: Tensor | None = None,
    y_labels: Tensor | None = None,
    num_classes: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """The exact squared MMD, E k(x, x′) + E k(y, y′) − 2 E k(x, y), without storing the kernel matrix.

    Its time is quadratic in the rows. The options are those of :class:`RFMMDLoss`, whose value
    converges to this one; as there, the unbiased estimate may be negative. ``backend`` is as in
    :func:`sketch`; both ``"cpp"`` and ``"reference"`` run tiles over BLAS.

    >>> round(float(mmd(torch.tensor([[0.0]]), torch.tensor([[1.0]]), bandwidth=1.0)), 6)
    0.786939
    """
    check_kernel(kernel)
    pair = make_pair(x, y, x_weights, y_weights, x_labels, y_labels, num_classes, unbiased=unbiased)
    sigma = parse_bandwidth(bandwidth)
    if isinstance(sigma, str):
        sigma = pool.median(pair)
    else:
        watch_call("mmd", pair, sigma)
    return exact_mmd(pair, sigma, kernel, unbiased, backend)


def exact_mmd(pair: Pair, bandwidth: Given, kernel: str, unbiased: bool, backend: str = "auto") -> Tensor:
    estimator = make_estimator(pair, torch.stack([weight_sums(*side) for side in pair.sides()]), unbiased)
    own = estimator.share * estimator.gain / estimator.total.square()
    cross = -estimator.share / (estimator.total[0] * estimator.total[1])
    blocks = [torch.cat([first.diag(), second.diag()], 1) for first, second in ((own[0], cross), (cross, own[1]))]
    value = pair_form(pair, torch.cat(blocks), bandwidth, kernel, backend)
    if not unbiased:
        value = value - value.detach().clamp_max(0)  # Rounding may leave it below 0; the derivatives stay.
    return (value + estimator.poison).to(result_dtype(pair.x.dtype))


def pair_form(pair: Pair, mix: Tensor, bandwidth: Given, kernel: str, backend: str = "auto") -> Tensor:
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
    gammas = as_vector(bandwidth, wide, device) ** -2
    # An infinite row is merely far from all others; this term is NaN then, and 0 otherwise.
    return quadratic_form(z, v, mix, gammas, kernel, backend) + (z.detach() * 0).sum()
