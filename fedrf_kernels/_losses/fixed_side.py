"""What a fixed side keeps, so that a step need not visit its rows again.

With landmarks, a step is the exact loss against a few fresh rows of y, plus a correction whose mean is 0:

    correction = (the landmarks' estimate of x's pairs with all of y) − (the same with the fresh rows)

It takes out nearly all of those rows' sampling noise, and the sums over all of y are taken only once.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._features.bandwidth import Given, as_vector, count_bands
from .._landmarks.basis import SAMPLE_PER_LANDMARK, Basis, LandmarkSums, estimate_sums
from .._landmarks.deal import random_integers, scramble
from .._landmarks.estimate import chunk_rows
from .._runtime.modes import no_autocast, readable, result_dtype, widest_dtype
from .._runtime.rows import TAME
from .advice import BandwidthWatch
from .choice import ALWAYS_EXACT, FIXED_LANDMARKS, fresh_rows, landmarks_pay
from .dispatch import solve
from .groups import make_groups, make_mix, unbiased_gain
from .pool import Pool
from .problem import LossSettings, Problem


class _Class(NamedTuple):
    label: int
    rows: Tensor
    """The numbers of its rows of nonzero weight."""
    weights: Tensor
    """Those rows' weights, which sum to 1."""
    gain: float


def _classes(fixed: Problem, unbiased: bool) -> Iterator[_Class]:
    """Those of y that are present. This waits for the device."""
    batch = fixed.select(None)._replace(y_within=fixed.y.new_zeros(()))  # That keeps the classes' numbers as they are.
    groups = make_groups(batch)
    sums = groups.sums(batch)
    if (make_mix(batch, sums, unbiased)[1] + groups.nan_if_invalid + torch.zeros(())).isnan():
        raise ValueError("y_weights or y_labels hold values that are not allowed, or too few weights are above 0.")
    totals, squares = sums[0, :, 1].unbind(1)
    gains = unbiased_gain(totals, squares).nan_to_num(0.0) if unbiased else (totals > 0).to(totals.dtype)
    for label in gains.nonzero()[:, 0].tolist():
        y = groups.y
        weights = y.weights[0, :, label] if y.labels is None else y.weights[0, :, 0] * (y.labels[0] == label)
        rows = weights.nonzero()[:, 0]
        yield _Class(label, rows, weights[rows].to(totals.dtype) / totals[label], float(gains[label]))


def _rows_of(y: Tensor, members: _Class) -> Tensor:
    return y if len(members.rows) == len(y) else y[members.rows]


def own_pairs(fixed: Problem, sigmas: Given, settings: LossSettings) -> Tensor:
    """Each class's mean of k − 1 over y's own pairs, ``(classes,)`` in float64."""
    within = fixed.y.new_zeros(fixed.classes, dtype=widest_dtype(fixed.y.device))
    for members in _classes(fixed, settings.unbiased):
        rows, weights = _rows_of(fixed.y, members), members.weights.to(result_dtype(fixed.y.dtype))
        # Against a side of no weight, the signed loss is the mean of k itself.
        alone = Problem(rows, rows[:1], weights, weights.new_zeros(1), mix="signed")
        mass = weights.sum(dtype=within.dtype).square()
        value = solve(alone, sigmas, settings._replace(wide=True))[0] / mass
        within[members.label] = members.gain * (value if settings.kernel == "energy" else value - 1)
    return within


class FixedLandmarks(NamedTuple):
    """Every tensor but the last two has a leading dimension for the classes that y has."""

    labels: Tensor
    centers: Tensor
    basis: Basis
    moments: LandmarkSums
    rows: Tensor
    """The numbers of all classes' rows, one class after another."""
    running_weights: Tensor
    """For those: from 0 to 1 through the first class, from 1 to 2 through the second, and so on."""

    @classmethod
    def of(cls, fixed: Problem, sigmas: Given, settings: LossSettings) -> Self:
        assert settings.key is not None
        y, dtype, kernel = fixed.y, result_dtype(fixed.y.dtype), settings.kernel
        gammas = as_vector(sigmas, dtype, y.device) ** -2
        classes = list(_classes(fixed, settings.unbiased))
        if not classes:
            raise ValueError("With unbiased=True, some class of y needs at least 2 rows of nonzero weight.")
        rows = torch.cat([each.rows for each in classes])
        running = torch.cat([index + each.weights.cumsum(0) for index, each in enumerate(classes)])
        count = SAMPLE_PER_LANDMARK * FIXED_LANDMARKS
        centers, bases, sums = [], [], []
        for members, picks in zip(classes, _draw(rows, running, len(classes), count, settings.key), strict=True):
            center = Pool.of(y[picks]).center()
            basis = Basis.fit(y[picks] - center, kernel, gammas)
            step = chunk_rows(y.shape[1], FIXED_LANDMARKS) // 4
            total = None
            for some, weights in zip(members.rows.split(step), members.weights.split(step), strict=True):
                part = LandmarkSums.of(basis.describe(y[some] - center, kernel, gammas), weights.to(dtype)[None])
                total = part if total is None else total.plus(part)
            centers.append(center)
            bases.append(basis)
            sums.append(total)
        labels = torch.tensor([each.label for each in classes], device=y.device)
        all_bases = Basis(*map(torch.stack, zip(*bases, strict=True)))
        all_moments = LandmarkSums(*map(torch.stack, zip(*sums, strict=True)))
        return cls(labels, torch.stack(centers), all_bases, all_moments, rows, running)

    def loss(self, problem: Problem, sigmas: Given, settings: LossSettings, watch: BandwidthWatch) -> Tensor:
        assert settings.key is not None
        classes = len(self.labels)
        fresh = problem.y[_draw(self.rows, self.running_weights, classes, fresh_rows(classes), settings.key)]
        labels = None if problem.x_labels is None else self.labels[:, None].expand(fresh.shape[:2]).flatten()
        problem = problem._replace(y=fresh.flatten(0, 1).to(problem.x.dtype), y_weights=None, y_labels=labels)
        watch.observe(problem, sigmas, settings.kernel)
        # So many moving rows that their own pairs are the larger part get landmarks for those too.
        many = problem.x.shape[0] > ALWAYS_EXACT and landmarks_pay(problem, settings.kernel, count_bands(sigmas))
        value = solve(problem, sigmas, settings if many else settings._replace(estimator="exact", key=None))[0]
        with no_autocast(fresh.device):
            return value + self._correction(problem, fresh, sigmas, settings).to(value.dtype)

    def _correction(self, problem: Problem, fresh: Tensor, sigmas: Given, settings: LossSettings) -> Tensor:
        dtype, kernel = self.centers.dtype, settings.kernel
        gammas = as_vector(sigmas, dtype, fresh.device) ** -2
        x, coefficients = self._by_class(problem, settings.unbiased)
        x = x.where(x.abs() < TAME, 0).to(dtype)  # Padding may hold anything.
        features = self.basis.describe(fresh - self.centers, kernel, gammas)
        missed = self.moments.plus(
            LandmarkSums.of(features, features.norms.new_ones(1, fresh.shape[1])), -1 / fresh.shape[1]
        )
        sums = estimate_sums(self.basis.describe(x.detach() - self.centers, kernel, gammas), missed)
        # The second term is 0, and has the gradient.
        return (coefficients * (sums.potential[..., 0] + ((x - x.detach()) * sums.gradient).sum(2))).sum()

    def _by_class(self, problem: Problem, unbiased: bool) -> tuple[Tensor, Tensor | float]:
        """x's rows ``(classes, rows, dim)``, and the coefficient of each row's pairs with all of that class of y."""
        if problem.x_weights is None and problem.x_labels is None:
            return problem.x[None], -2 / problem.x.shape[0]
        batch = problem.select(None)
        groups = make_groups(batch)
        mix = make_mix(batch, groups.sums(batch), unbiased)[0]
        coefficients = (2 * groups.x.dense() * (mix.cross / mix.total)[:, None, :, 0])[0].mT[self.labels]
        if groups.x.labels is None or not readable(coefficients):
            return problem.x[None], coefficients
        members = coefficients != 0
        rows = members.argsort(dim=1, descending=True, stable=True)[:, : int(members.sum(1).max())]
        return problem.x[rows], coefficients.gather(1, rows)


def _draw(rows: Tensor, running_weights: Tensor, classes: int, count: int, key: Tensor) -> Tensor:
    """``(classes, count)`` numbers of rows: one from each of so many runs of equal weight."""
    jitter = random_integers(scramble(key), classes * count).to(running_weights.dtype) / 2**32
    positions = (torch.arange(classes * count, device=rows.device) + jitter) / count
    found = torch.searchsorted(running_weights, positions, right=True)
    return rows[found.clamp_max(len(rows) - 1)].view(classes, count)
