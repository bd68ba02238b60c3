"""How far an estimator's gradient lies from the exact one, measured on a few rows in linear time."""

import torch
from torch import Tensor

from .._exact.tiles import add_pulls, pair_tiles
from .._features.bandwidth import Given, as_vector
from .._features.kernels import KERNELS, has_bandwidth, mean_profile
from .._runtime.modes import lasting_tensors, no_autocast, result_dtype, widest_dtype
from .composed import pooled_rows, row_cliques
from .dispatch import solve
from .groups import coefficients, make_groups, make_mix
from .pool import Pool
from .problem import LossSettings, Problem

_PROBES = 128  # Rows of each side. Their error is within about a tenth of that of all rows.


def gradient_error(problem: Problem, bandwidth: Given | str, settings: LossSettings) -> float:
    """‖g − exact‖ / ‖exact‖ over the rows of both sides, at a fixed bandwidth."""
    with lasting_tensors(), no_autocast(problem.x.device):
        tensors = [_ordinary(each) for each in problem[:6]]
        settings = settings._replace(key=_ordinary(settings.key))
        problem = problem._replace(**dict(zip(Problem._fields[:6], tensors, strict=True)))  # type: ignore[arg-type]
        if isinstance(bandwidth, str):
            bandwidth = Pool.of_problem(problem).median()[0] if has_bandwidth(settings.kernel) else 1.0
        sigmas = as_vector(bandwidth, widest_dtype(problem.x.device), problem.x.device).detach().clone()
        x, y = (rows.to(result_dtype(rows.dtype)).requires_grad_() for rows in problem[:2])
        with torch.enable_grad():
            gradients = torch.autograd.grad(solve(problem._replace(x=x, y=y), sigmas, settings)[0], (x, y))
        with torch.no_grad():
            return _compare(problem.select(None), sigmas, settings, torch.cat(gradients))


def _ordinary(tensor: Tensor | None) -> Tensor | None:
    """Detached, and fit to be saved for a backward pass even if it was made in inference mode."""
    return None if tensor is None else tensor.clone() if tensor.is_inference() else tensor.detach()


def _probes(active: Tensor) -> tuple[Tensor, Tensor]:
    """Evenly spaced active rows, and how many rows each stands for."""
    rows = active.nonzero()[:, 0]
    count = min(len(rows), _PROBES)
    chosen = rows[torch.arange(count, device=rows.device) * len(rows) // count]
    return chosen, torch.full((count,), len(rows) / count, device=rows.device)


def _compare(problem: Problem, sigmas: Tensor, settings: LossSettings, gradient: Tensor) -> float:
    groups = make_groups(problem)
    left, right = coefficients(problem, groups, make_mix(problem, groups.sums(problem), settings.unbiased)[0])
    z, cliques = pooled_rows(problem, groups, Pool.of_problem(problem, groups)), row_cliques(problem, groups)
    (x_probes, x_shares), (y_probes, y_shares) = _probes(groups.x.active[0]), _probes(groups.y.active[0])
    probes, shares = torch.cat([x_probes, problem.x.shape[1] + y_probes]), torch.cat([x_shares, y_shares])

    exact = left.new_zeros(1, len(probes), z.shape[2])
    with_itself = KERNELS[settings.kernel].of_products and not settings.unbiased
    for tile in pair_tiles(z[:, probes], z, settings.kernel):
        rows = probes[tile.rows]
        slopes = 2 * mean_profile(settings.kernel, tile.arguments, sigmas**-2)[1]
        slopes *= left[:, rows] @ right[:, tile.columns].mT
        if cliques is not None:
            slopes *= cliques[:, rows, None] == cliques[:, None, tile.columns]
        if not with_itself:
            slopes *= rows[:, None] != torch.arange(tile.columns.start, tile.columns.stop, device=z.device)
        add_pulls(tile, slopes, settings.kernel, exact[:, tile.rows], None)
    error, size = (
        float(each.square().sum(1) @ shares.to(each.dtype)) for each in (gradient[probes] - exact[0], exact[0])
    )
    return (error / size) ** 0.5 if size else 0.0 if error == 0 else error * float("inf")
