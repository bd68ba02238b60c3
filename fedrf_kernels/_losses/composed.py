"""Every estimator, composed of differentiable operations.

This is the reference back end. It serves float64, any device, ranks, and the second derivatives of the fused losses.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._exact.form import quadratic_form
from .._features.bandwidth import as_vector, frequency_scale
from .._landmarks.estimate import landmark_form
from .._runtime.checks import refuse_if
from .._runtime.finished import gradient_needs
from .._runtime.modes import no_autocast, readable, result_dtype, widest_dtype
from .._runtime.rows import TAME
from .._sketch.function import centered_sketch, to_origin
from .._sketch.hadamard import project
from .groups import Groups, Mix, coefficients, loss_of_means, make_groups, make_mix
from .pool import Pool
from .problem import LossSettings, Problem
from .spread import without_scaling


class _Prepared(NamedTuple):
    """A batch of sets, with what every estimator needs."""

    problem: Problem
    groups: Groups
    pool: Pool
    sigmas: Tensor
    """``(sets, bands)`` in float64."""


def composed_loss(
    problem: Problem, sigmas: Tensor | None, settings: LossSettings, scale_free: bool
) -> tuple[Tensor, Tensor]:
    """The loss in float64, and its first bandwidth. No ``sigmas`` stand for the median."""
    if problem.has_sets and settings.estimator != "exact":
        each_set = [None if sigmas is None else sigmas.expand(len(problem.x), -1)[i] for i in range(len(problem.x))]
        results = [composed_loss(problem.select(i), own, settings, scale_free) for i, own in enumerate(each_set)]
        return torch.stack([value for value, _ in results]), torch.stack([median for _, median in results])
    batch = problem if problem.has_sets else problem.select(None)
    groups = make_groups(batch, across_ranks=settings.ranks is not None)
    pool = Pool.of_problem(batch, groups)
    if sigmas is None:
        sigmas = pool.median(settings.ranks)[:, None]
    if scale_free:
        x, y = without_scaling(*pool, settings.ranks)
        batch = batch._replace(x=x, y=y)
    sigmas = as_vector(sigmas, widest_dtype(problem.x.device), problem.x.device).expand(len(batch.x), -1)
    estimator = _random if settings.estimator == "random" else _linear if settings.kernel == "linear" else _over_pairs
    with no_autocast(problem.x.device):
        value = estimator(_Prepared(batch, groups, pool, sigmas), settings) + groups.nan_if_invalid
    first = sigmas[:, 0].detach().to(result_dtype(problem.x.dtype))
    return (value, first) if problem.has_sets else (value[0], first[0])


def pooled_rows(problem: Problem, groups: Groups, pool: Pool) -> Tensor:
    """Both sides in one tensor. Padding moves amid the data, unless its place matters to its weight's gradient."""
    z = torch.cat([problem.x, problem.y], 1).to(result_dtype(problem.x.dtype))
    if pool.x_active is None and pool.y_active is None:
        return z
    keep = torch.cat([groups.x.active, groups.y.active], 1)[..., None]
    if any(gradient_needs(problem[2:6])):
        keep = keep | (z.abs() < TAME)
    return torch.where(keep, z, pool.center()[:, None])


def row_cliques(problem: Problem, groups: Groups) -> Tensor | None:
    """Each row's class, where ``coefficients`` holds only for the pairs within one."""
    if groups.x.labels is None or groups.y.labels is None or problem.mix != "sides":
        return None
    return torch.cat([groups.x.labels, groups.y.labels], 1)


def _nan_unless_finite(z: Tensor) -> Tensor:
    """An infinite row is merely far from all others, so the sums would not show it."""
    return (z.detach() * 0).sum((1, 2))


def _over_pairs(prepared: _Prepared, settings: LossSettings) -> Tensor:
    problem, groups, pool, _ = prepared
    sums = groups.sums(problem)
    mix, nan_if_empty = make_mix(problem, sums, settings.unbiased)
    z = pooled_rows(problem, groups, pool)
    left, right = coefficients(problem, groups, mix)
    add_pairs = _exact if settings.estimator == "exact" else _landmarks
    value = add_pairs(prepared, z, left, right, settings)
    if problem.y_within is not None:
        value = value + (mix.own - mix.excess)[..., 1] @ problem.y_within
    elif problem.mix == "signed":
        if settings.kernel != "energy":  # The masses may differ, so that the 1 in k − 1 does not cancel.
            value = value + (sums[:, 0, 0, 0] - sums[:, 0, 1, 0]).square()
    elif settings.estimator == "exact" and not settings.unbiased:
        value = value - value.detach().clamp_max(0)  # Rounding may leave it below 0; the derivatives stay.
    return value + nan_if_empty + _nan_unless_finite(z)


def _in_order(order: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [each.take_along_dim(order[..., None], 1) for each in tensors]


def _exact(prepared: _Prepared, z: Tensor, left: Tensor, right: Tensor, settings: LossSettings) -> Tensor:
    problem = prepared.problem
    cliques = row_cliques(problem, prepared.groups)
    known_from = problem.rows if problem.y_within is None or cliques is not None else problem.x.shape[1]
    if cliques is not None:
        cliques, order = cliques.sort(dim=1, stable=True)
        z, left, right = _in_order(order, z, left, right)
    return quadratic_form(z, left, right, prepared.sigmas**-2, cliques, settings.kernel, settings.unbiased, known_from)


def _landmarks(prepared: _Prepared, z: Tensor, left: Tensor, right: Tensor, settings: LossSettings) -> Tensor:
    """Each class gets landmarks and blocks of its own."""
    problem, groups, pool, sigmas = prepared
    assert settings.key is not None
    gammas, everyone = sigmas[0] ** -2, torch.ones(problem.rows, dtype=torch.bool, device=z.device)
    if problem.mix == "groups":
        assert groups.x.labels is not None
        z, left, right = _in_order(groups.x.labels.argsort(dim=1, stable=True), z, left, right)
    if problem.x_labels is None or problem.mix == "groups":
        equal = problem.mix == "sides" and pool.x_active is None and pool.y_active is None
        x_rows = problem.x.shape[1] if equal else 0
        return landmark_form(z[0], left[0], right[0], gammas, everyone, settings.key, settings.kernel, x_rows)[None]

    cliques, values = row_cliques(problem, groups), []
    for label in range(groups.x.classes):
        members = everyone if cliques is None else cliques[0] == label
        columns = slice(label, None, groups.x.classes) if cliques is None else slice(None)
        own = [z[0], left[0, :, columns] * members[:, None], right[0, :, columns] * members[:, None], members]
        rows, own_left, own_right, members = [each[members] for each in own] if readable(members) else own
        if len(rows):
            key = settings.key + label
            values.append(landmark_form(rows, own_left, own_right, gammas, members, key, settings.kernel, 0))
    return torch.stack(values).sum()[None]


def _by_group(problem: Problem, x_part: Tensor, y_part: Tensor) -> Tensor:
    """From each side's ``(sets, classes, …)`` to ``(sets, cliques, groups, …)``."""
    return x_part[:, None] if problem.mix == "groups" else torch.stack([x_part, y_part], 2)


def _linear(prepared: _Prepared, settings: LossSettings) -> Tensor:
    problem, groups, pool, sigmas = prepared
    mix, nan_if_empty = make_mix(problem, groups.sums(problem), settings.unbiased)
    z = pooled_rows(problem, groups, pool).to(sigmas.dtype)
    sides = list(zip(z.split([problem.x.shape[1], problem.y.shape[1]], 1), (groups.x, groups.y), strict=True))
    weighted = [(rows, members.dense().to(z.dtype).mT) for rows, members in sides]
    sums = _by_group(problem, *(weights @ rows for rows, weights in weighted))
    value = loss_of_means(sums / mix.total[..., None], mix)
    if settings.unbiased:
        selves = _by_group(
            problem, *(weights.square() @ rows.square().sum(2, keepdim=True) for rows, weights in weighted)
        )
        value = value - (mix.own * selves[..., 0] / mix.total.square()).sum((1, 2))
    return value * (sigmas**-2).mean(1) + nan_if_empty + _nan_unless_finite(z)


def _random(prepared: _Prepared, settings: LossSettings) -> Tensor:
    """‖Σℓ‖², for one set."""
    problem, groups, pool, sigmas = prepared
    assert settings.draw is not None
    omega, scale = settings.draw.omega, frequency_scale(settings.draw.tail, sigmas[0], sigmas.dtype)
    center = pool.sketch_center()

    def sketches(rows: Tensor, weights: Tensor) -> Tensor:
        return centered_sketch(rows[0], omega, weights[0], scale, center, backend=settings.backend, sharers=2)[None]

    x_part = sketches(problem.x, groups.x.dense())
    y_part = x_part if problem.mix == "groups" else sketches(problem.y, groups.y.dense())
    sums, totals = _by_group(problem, x_part, y_part).to(sigmas.dtype), groups.sums(problem)
    nan_if_mismatched: Tensor | float = 0.0
    if settings.ranks is not None:
        # Each rank has a centre of its own. A signature of its features rides along, to catch a rank that differs.
        probe = scale.new_ones(problem.x.shape[2])
        signature = (project(omega, probe, scale.shape[0]) * scale.detach()).abs().sum()
        parts = (to_origin(sums, omega, scale, center), totals, signature + groups.nan_if_invalid)
        everyone = settings.ranks.add_differentiably(torch.cat([part.reshape(-1) for part in parts]))
        all_sums, all_totals, signatures = everyone.split([part.numel() for part in parts])
        sums, totals = all_sums.view_as(sums), all_totals.view_as(totals)
        mismatch = (signatures.detach()[0] / settings.ranks.size - signature).abs()
        nan_if_mismatched = 0 * mismatch + refuse_if(
            mismatch > 1e-6 * signature,
            "The ranks use different frequencies. Give all one seed, sampling and bandwidth, and resample() on all.",
        )
    mix, nan_if_empty = make_mix(problem, totals, settings.unbiased)
    return loss_of_sketches(sums / mix.total[..., None], mix) + nan_if_empty + nan_if_mismatched


def loss_of_sketches(means: Tensor, mix: Mix) -> Tensor:
    """Random features have norm 1, so that is the pair with itself which the unbiased estimate leaves out."""
    return loss_of_means(means, mix) - mix.excess.sum((1, 2))
