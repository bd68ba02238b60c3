"""The model of private sources. Each counts for as much as its noise allows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import torch
from scipy.optimize import brentq
from torch import Tensor

from fedrf.once import denoising
from fedrf.once.basis import PrivateBasis
from fedrf.once.denoising import Regression
from fedrf.once.features import Features, TableFeatures
from fedrf.once.fitting import NEIGHBOUR_ROWS, Fit, Linear, pseudo_labels, rows_for, unit_margin
from fedrf.once.logits import label_logits
from fedrf.once.noisy_sums import NoisySums
from fedrf.once.table_sums import TableSums
from fedrf.once.vector_sums import VectorSums

_MOST_EXPLAINED = 0.75  # Classes are believed to explain at most this share of a score's variance.
_SHARPEST = 2.0  # The greatest factor on many classes' logits. A target that has shifted could ask for any.
_NOISE_FACTOR = 2  # Noise counts double, since the Gram matrix has some too.
_SAMPLE_NUMBERS = 1 << 24


def worth_of_a_row(sums: NoisySums, basis: PrivateBasis, task: str) -> float:
    """Beside a row without noise: the variance of a sum by chance, over that by chance and noise together."""
    noise = float(sums.zy_noise.max()) if task == "classification" else sums.z_noise
    chance = sums.rows * basis.columns / max(basis.width, 1)
    return chance / (chance + _NOISE_FACTOR * noise)


def keeps_old_rules(sums: TableSums | VectorSums | NoisySums, basis: PrivateBasis) -> bool:
    """Private summaries of version 1 give the model that they gave, if they are alone and have little noise."""
    if isinstance(sums, NoisySums) or not sums.noise:
        return False
    return worth_of_a_row(NoisySums.of(sums, basis), basis, "classification") > 1 / 2


def _pooled(sources: Sequence[NoisySums], basis: PrivateBasis, task: str) -> tuple[NoisySums, Tensor]:
    """Their weighted sum, and each one's share in it."""
    worths = [worth_of_a_row(each, basis, task) for each in sources]
    weighted = [each.weighted(worth / max(worths)) for each, worth in zip(sources, worths, strict=True)]
    total = reduce(NoisySums.merge, weighted)
    with_gram = [each for each in weighted if each.zz is not None]
    if total.zz is None and 2 * sum(each.rows for each in with_gram) >= total.rows:
        # The sources that have sent a Gram matrix lend their covariance to the others.
        lent = reduce(NoisySums.merge, with_gram)
        lent = lent.weighted(total.rows / lent.rows)
        assert lent.zz is not None
        zz = lent.zz + (total.z.outer(total.z) - lent.z.outer(lent.z)) / total.rows
        total = replace(total, zz=zz, zz_noise=lent.zz_noise)
    return total, torch.tensor([each.rows / total.rows for each in weighted], dtype=torch.float64)


def _scores(found: Regression) -> Linear:
    return Linear(found.weights, found.label_means - found.centre @ found.weights)


def _logits(found: Regression, z: Tensor, rows: float, task: str) -> Linear:
    """The scores are posterior means, so noise has already made them small, and with them the logits."""
    means, explained = found.label_means, found.explained
    if task == "regression":
        return _scores(found)
    centred = Linear(found.weights, -found.centre @ found.weights)
    variances = means * (1 - means)
    share = (explained / variances.clamp(min=1e-12)).clamp(max=_MOST_EXPLAINED)
    if task == "classification" and len(means) != 2:
        # Normal classes with one covariance: the nearest mean, in the metric of the scores.
        # That metric takes all their variance for overlap. So the logits are sharpened until the target's rows expect
        # of their class the score that the sources' rows have for theirs.
        nearness = centred.times(1 / means, -explained / (2 * means.square()))
        scores, wanted = nearness(z[: rows_for(len(means), len(z))]), float((explained / (2 * means)).sum())

        def excess(factor: float) -> float:
            return float(((factor * scores + means.log()).softmax(1) * scores).sum(1).mean()) - wanted

        return nearness.times(_root(excess, 0.25, _SHARPEST), means.log())
    if found.covariance is not None and found.kept:
        covariance = rows * found.covariance
        sums = TableSums(rows, found.centre, means, covariance, covariance @ found.weights, rows * variances)
        model = label_logits(_scores(found), sums, torch.zeros_like(means), z)
    else:
        slope = 1 / (variances * (1 - share))
        model = centred.times(slope, means.logit() - share * (0.5 - means) * slope)
    return model if task == "multilabel" else model.outputs(torch.tensor([1])).times(torch.tensor([-0.5, 0.5]))


def mixture(own: Linear, other: Linear, share: Tensor | float) -> Linear:
    return Linear(*(mine.double().lerp(theirs.double(), share) for mine, theirs in zip(own, other, strict=True)))


def _adapted(model: Linear, z: Tensor, points: Tensor, basis: PrivateBasis) -> Linear | None:
    """The model, half way to a ridge regression on the target's pseudo-labels, whose rows have no noise.

    None if those labels add nothing. The mean confidence stays, since agreeing with its own labels earns it none.
    """
    labels, informative = pseudo_labels(model(z), points)
    if not informative:
        return None
    mean, shares = z.mean(0), labels.double().mean(0)
    centred, labels = z - mean, labels - shares
    if len(z) < basis.width:
        weights = centred.T @ torch.linalg.solve(centred @ centred.T + basis.columns * torch.eye(len(z)), labels)
    else:
        weights = torch.linalg.solve(centred.T @ centred + basis.columns * torch.eye(basis.width), centred.T @ labels)
    own = Linear(weights, shares - mean @ weights)
    mixed = mixture(model.times(unit_margin(model(z))), own.times(unit_margin(own(z))), 0.5)
    scores, wanted = mixed(z), float(model(z).softmax(1).amax(1).mean())
    return mixed.times(_root(lambda factor: float((factor * scores).softmax(1).amax(1).mean()) - wanted, 1e-4, 1e2))


def _root(rising: Callable[[float], float], low: float, high: float) -> float:
    """Where a rising function is 0, or the nearer end."""
    if rising(low) >= 0:
        return low
    return high if rising(high) <= 0 else brentq(rising, low, high, rtol=1e-4)


def fit_and_scores(
    sources: Sequence[NoisySums], features: Features, rows: Tensor, task: str, *, adapts: bool
) -> tuple[Fit, Linear]:
    """The model, and its least-squares scores."""
    basis = PrivateBasis(features)
    rows = rows[: max(256, min(2 * NEIGHBOUR_ROWS, _SAMPLE_NUMBERS // max(basis.width, 1)))]
    z = torch.cat([basis(features(part)) for part in rows.split(1024)])
    total, shares = _pooled(sources, basis, task)
    found = denoising.regression(total, basis, z, task)
    logits, kept = _logits(found, z, total.rows, task), found.kept
    has_many_classes = task == "classification" and len(total.counts) > 2
    if has_many_classes and total.zz is not None:
        # Many classes' least squares leans on weak directions, where sites differ. Their means alone do not.
        plain = denoising.regression(replace(total, zz=None), basis, z, task)
        logits, kept = mixture(logits, _logits(plain, z, total.rows, task), 0.5), max(kept, plain.kept)
    changed = step = 0.0
    if adapts and has_many_classes and kept:
        z = z[: rows_for(len(total.counts), NEIGHBOUR_ROWS)]
        points = features.points(rows[: len(z)]) if isinstance(features, TableFeatures) else z.float()
        if (adapted := _adapted(logits, z, points, basis)) is not None:
            changed = float((adapted(z).argmax(1) != logits(z).argmax(1)).float().mean())
            logits, step = adapted, 0.5
    model = Linear(*basis.on_features(*logits))
    return Fit(model, changed, {}, shares, step, kept), Linear(*basis.on_features(*_scores(found)))


def fit(sources: Sequence[NoisySums], features: Features, rows: Tensor, task: str, *, adapts: bool = True) -> Fit:
    """The model for a target with these ``rows``, from private sources alone."""
    return fit_and_scores(sources, features, rows, task, adapts=adapts)[0]
