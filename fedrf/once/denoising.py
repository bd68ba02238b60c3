"""Least squares from noisy sums. All shrinkage follows from the noise's known variance, by empirical Bayes.

A quantity d that is seen with noise of variance v, and that varies as τ·s beforehand, is estimated by

    d · τs / (τs + v),

with the τ under which what was seen is likeliest. The target's own rows say what to expect: their mean, and the
directions in which z varies at all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fedrf.once.basis import PrivateBasis
from fedrf.once.noisy_sums import NoisySums

_FACTORS = torch.logspace(-7, 2, 37, dtype=torch.float64)  # The candidates for τ.
_FLOOR = 0.1  # A source may vary by this share of the mean variance where the target does not vary at all.
_GRAM_FLOOR = 0.01  # The same for the entries of the Gram matrix, of which most are near 0.
_RIDGE = 30.0  # In mean variances. Without the sources' Gram matrix, only the target's strongest directions are sure.
_UNEXPLAINED = 0.6  # The share of a label's variance that is taken for chance in the sources' own rows.
_MOST_EXPLAINED = 0.8  # Without a Gram matrix, no score is believed to explain more of its label.
_EVIDENCE = 6.0  # Twice the log of the likelihood ratio below which the sums may be noise alone.
_TRUST_IN_CHANCE = 0.1  # The factor on the scores of such sums. They keep their order, and claim next to nothing.
_SOLVES, _WIDEST_FOR_RELEVANCE = 6, 1024
_PRIOR_WEIGHTS = 1.0  # A group's variance is drawn to that of all, as by this many more weights.
_MOST_ENTRIES = 1 << 16  # τ is found from about so many.


class Regression(NamedTuple):
    """The scores ``(z − centre) @ weights + label_means``, with what the sources' rows are believed to make of them.

    Attributes:
        explained: For each label, the variance of its score, which is also the score's covariance with the label.
        covariance: That of z, ``(width, width)``, if the sources have sent a Gram matrix.
        kept: The share of the labels' relation to z that the noise has left, from 0 to 1.
    """

    weights: Tensor
    centre: Tensor
    label_means: Tensor
    explained: Tensor
    covariance: Tensor | None
    kept: float


class _Spread(NamedTuple):
    """The target's covariance, as ``variances`` along orthonormal ``directions``. Wide rows may have too few."""

    mean: Tensor
    variances: Tensor
    directions: Tensor

    @classmethod
    def of(cls, z: Tensor, *, whole: bool) -> "_Spread":
        mean = z.mean(0)
        centred = (z - mean) / len(z) ** 0.5
        if whole or len(z) >= z.shape[1]:
            variances, directions = torch.linalg.eigh(centred.T @ centred)
            return cls(mean, variances.clamp(min=0), directions)
        variances, vectors = torch.linalg.eigh(centred @ centred.T)
        used = variances > 1e-9 * variances[-1].clamp(min=1e-9)
        return cls(mean, variances[used], centred.T @ (vectors[:, used] / variances[used].sqrt()))

    @property
    def typical(self) -> float:
        return max(float(self.variances.sum()), 1e-3) / len(self.mean)

    @property
    def expected(self) -> Tensor:
        return self.variances + _FLOOR * self.typical


def _likeliest(squares: Tensor, shape: Tensor, noise: Tensor | float) -> tuple[float, float]:
    """τ for observations with these ``squares``, and the evidence that it is above 0."""
    noises = torch.as_tensor(noise, dtype=torch.float64).clamp(min=1e-30)
    step = 1 + squares.numel() // _MOST_ENTRIES
    squares, shape, noises = (each.flatten()[::step] for each in torch.broadcast_tensors(squares, shape, noises))

    def deviance(factor: float) -> float:
        variance = factor * shape + noises
        return float((variance.log() + squares / variance).sum())

    least, factor = min((deviance(factor), factor) for factor in _FACTORS.tolist())
    return factor, deviance(0.0) - least


def _gains(seen: Tensor, shape: Tensor, noise: Tensor | float) -> Tensor:
    factor, _ = _likeliest(seen.square(), shape, noise)
    expected = factor * shape + _beyond_doubt(seen, noise)
    return expected / (expected + noise).clamp(min=1e-300)


def _beyond_doubt(seen: Tensor, noise: Tensor | float) -> Tensor:
    """The square of what no noise explains. It joins what was expected, so that a plain surprise is believed."""
    return (seen.abs() - 4 * noise**0.5).clamp(min=0).square()


def label_means(sums: NoisySums, task: str) -> Tensor:
    """Each label's mean. The shares of classes are shrunk towards equal ones, and add up to 1."""
    means = sums.counts / sums.rows
    if task == "regression":
        return means
    noise = sums.count_noise / sums.rows**2
    least = (noise.sqrt() / 2).clamp(0.5 / max(sums.rows, 1), 0.5 / len(means))
    if task == "multilabel":
        return means.maximum(least).minimum(1 - least)
    equal = 1 / len(means)
    # A share is expected to lie about its own size from an equal one.
    expected = equal**2 / 2 + _beyond_doubt(means - equal, noise)
    shares = (equal + (means - equal) * expected / (expected + noise)).maximum(least)
    return shares / shares.sum()


def regression(sums: NoisySums, basis: PrivateBasis, target: Tensor, task: str) -> Regression:
    """From the sources' pooled ``sums``, and the z of some of the ``target``'s rows."""
    seen_mean, means = sums.z / sums.rows, label_means(sums, task)
    if not basis.width or (task == "classification" and len(means) == 1):  # There is nothing to learn.
        return Regression(torch.zeros_like(sums.zy), seen_mean, means, torch.zeros_like(means), None, 0.0)
    spread = _Spread.of(target, whole=sums.zz is not None)
    apart = (seen_mean - spread.mean) @ spread.directions
    centre = spread.mean + spread.directions @ (apart * _gains(apart, spread.expected, sums.z_noise / sums.rows**2))

    covariances, noise = sums.zy / sums.rows - seen_mean[:, None] * means, sums.zy_noise / sums.rows**2
    if task == "classification":
        # A class's noisy share would leak the mean of z into its covariance, so that is taken out as it was seen.
        covariances -= centre[:, None] * (sums.counts / sums.rows - means * sums.counts.sum() / sums.rows)
        noise = noise * (1 - 2 * means) + means.square() * noise.sum()
    if task == "regression":
        doubt = (sums.count_noise * sums.zy_noise / sums.z_noise).sqrt() / sums.rows
        variances = (sums.yy / sums.rows - means.square()).maximum(doubt)
    else:
        variances = means * (1 - means)
    # In these units a weight is as large for a rare label as for a common one.
    units = variances.sqrt() if task == "regression" else variances.clamp(min=1e-12)
    covariances, noise, variances = covariances / units, noise / units.square(), variances / units.square()
    covariance = None
    if sums.zz is None:
        weights, explained, kept = _from_means(covariances, noise, variances, spread, task == "classification")
    else:
        gram, doubt = _gram(sums, centre, spread)
        covariance = spread.directions @ gram @ spread.directions.T
        chance = _UNEXPLAINED * variances / sums.rows
        weights, explained, kept = _from_gram(covariances, noise, chance, gram, doubt, spread, basis)
    excess = (explained / variances.clamp(min=1e-300)).clamp(min=1)  # No score explains more than all.
    units = units / excess.sqrt() * (1 if kept else _TRUST_IN_CHANCE)
    return Regression(weights * units, centre, means, explained * units.square(), covariance, kept)


def _from_means(
    covariances: Tensor, noise: Tensor, variances: Tensor, spread: _Spread, is_by_class: bool
) -> tuple[Tensor, Tensor, float]:
    """Each label's covariance with z is denoised, and the target's spread stands in for the sources'."""
    along = spread.directions.T @ covariances
    across = covariances - spread.directions @ along
    shape = spread.expected[:, None]
    factor, evidence = _likeliest(along.square(), shape, noise)
    gains = factor * shape / (factor * shape + noise)
    gain_across = 1 / (1 + noise / (factor * _FLOOR * spread.typical))
    along, across, ridge = gains * along, gain_across * across, _RIDGE * spread.typical

    own = along / (spread.variances[:, None] + ridge)
    covariance = (own * along).sum(0)
    variance = (own.square() * shape).sum(0).clamp(min=1e-300)
    slope = (covariance / variance).minimum(_MOST_EXPLAINED * variances / covariance.clamp(min=1e-300))
    if is_by_class:  # The nearest mean needs one metric for all classes.
        slope = slope.median().expand_as(slope)
    weights = slope * (spread.directions @ own + across / ridge)
    worth = shape / (spread.variances[:, None] + ridge)
    kept = float((gains * worth).sum() / (worth.sum() * len(noise)).clamp(min=1e-300))
    return weights, slope * covariance, kept if evidence > _EVIDENCE else 0.0


def _gram(sums: NoisySums, centre: Tensor, spread: _Spread) -> tuple[Tensor, Tensor]:
    """The sources' covariance along the target's directions, shrunk to the target's, and each entry's variance."""
    assert sums.zz is not None
    own, noise = spread.variances.diag(), sums.zz_noise / sums.rows**2
    apart = spread.directions.T @ (sums.zz / sums.rows - centre.outer(centre)) @ spread.directions - own
    expected = spread.variances + _GRAM_FLOOR * spread.typical
    gains = _gains(apart, expected.outer(expected), noise)
    values, vectors = torch.linalg.eigh(own + gains * apart)
    return vectors * values.clamp(min=0) @ vectors.T, gains * noise


def _from_gram(
    covariances: Tensor,
    noise: Tensor,
    chance: Tensor,
    gram: Tensor,
    doubt: Tensor,
    spread: _Spread,
    basis: PrivateBasis,
) -> tuple[Tensor, Tensor, float]:
    """The posterior mean of w ~ N(0, τ·prior), given covariances = gram·w + chance in the rows + noise.

    The ``doubt`` in the Gram matrix acts as more noise, by an amount that depends on w. And each of the basis's groups
    gets a prior of its own, by MacKay's rule for automatic relevance. So this solves several times.
    """
    seen = spread.directions.T @ covariances
    response = spread.directions @ gram  # From the weights on z to what is seen.
    noise = noise.clamp(min=1e-6 * float(chance.mean()) * spread.typical)
    # One whitening serves all labels, each of which has its own level of noise.
    levels = noise + chance * spread.typical
    levels = levels / levels.median()
    errors, prior = torch.zeros(len(gram), dtype=torch.float64), basis.prior
    for _ in range(_SOLVES if len(gram) <= _WIDEST_FOR_RELEVANCE else 2):
        covariance = (chance / levels).mean() * gram + ((noise / levels).mean() + errors).diag()
        values, vectors = torch.linalg.eigh(covariance)
        whitening = vectors / values.clamp(min=1e-12 * float(values[-1])).sqrt()
        whitened = response @ whitening
        strengths, vectors = torch.linalg.eigh(whitened.T @ (prior[:, None] * whitened))
        strengths, along = strengths.clamp(min=0)[:, None], whitened @ vectors
        white = (whitening @ vectors).T @ seen
        factor, evidence = _likeliest(white.square(), strengths, levels)
        precision = 1 / (factor * strengths + levels)
        reach = factor * prior[:, None] * along
        weights = reach @ (precision * white)
        if not errors.any():
            first_evidence = evidence  # Later priors are fitted to the sums, and would overstate it.
        expected = factor * (prior * (response * spread.directions).sum(1)).sum()
        errors = doubt @ ((spread.directions.T @ weights).square() / levels).mean(1) + 1e-300
        prior = _relevance(weights, (reach * along) @ precision.sum(1), basis)
    covariance = response @ spread.directions.T
    # Of the variance that a score is expected to have, the share that these sums can show.
    shown = ((reach * (covariance @ reach)).sum(0) @ precision).mean()
    kept = float(shown / expected.clamp(min=1e-300)) if first_evidence > _EVIDENCE else 0.0
    return weights, (weights * (covariance @ weights)).sum(0), kept


def _relevance(weights: Tensor, determined: Tensor, basis: PrivateBasis) -> Tensor:
    """The prior, with each group's variance set to its squared weights over how many of them the sums determine."""
    squares = basis.groups.bincount(weights.square().sum(1) / basis.prior)
    counts = basis.groups.bincount(determined)
    overall = squares.sum() / counts.sum().clamp(min=1e-300)
    variances = (squares + _PRIOR_WEIGHTS * overall) / (counts + _PRIOR_WEIGHTS)
    return basis.prior * (variances / overall.clamp(min=1e-300)).clamp(1e-3, 1e3)[basis.groups]
