"""Wide rows: a linear discriminant from the sources' means and scatter, moved towards the target's own clusters."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.optimize import brentq
from torch import Tensor
from torch.nn import functional as F

from fedrf.adaptation.class_mix import fit_shares
from fedrf.once.fitting import (
    STEPS,
    Fit,
    Linear,
    left_out,
    nearly_best,
    pseudo_labels,
    unit_margin,
)
from fedrf.once.vector_sums import VectorSums

# The candidates: how far the covariance is shrunk to a sphere, and the factor on the scores.
SHRINKAGES = torch.tensor([0.1, 0.3, 0.5, 0.7, 0.85, 0.95], dtype=torch.float64)
SHARPNESSES = torch.logspace(-2.5, 0.5, 13, dtype=torch.float64)
CANDIDATES = len(SHRINKAGES), len(SHARPNESSES)
_SURE_ROWS = 10  # A class's mean over this many rows is taken to be as far off by chance as by its site.
_LEAST_VOTE = 0.05  # This share of the votes is spread evenly, so that every source's classes keep a mean.
_DRAWN_ROWS, _DRAWN_NUMBERS, _MOST_FACTORS = 1024, 2**22, 512


class Classes(NamedTuple):
    """Normal distributions with one covariance, factorsᵀ · factors + diagonal. ``noise`` is that in each mean."""

    means: Tensor
    factors: Tensor
    diagonal: Tensor
    noise: Tensor
    known: Tensor

    @classmethod
    def pooled(cls, sources: Sequence[VectorSums], votes: Tensor | None = None) -> "Classes":
        votes = torch.full((len(sources),), 1 / len(sources)) if votes is None else votes
        counts, each = torch.stack([s.counts for s in sources]), torch.stack([s.means for s in sources])
        noises = torch.tensor([s.noise for s in sources])[:, None] / counts.clamp(min=1).square()
        shares = votes[:, None] * counts / (counts + _SURE_ROWS * (1 + each.shape[2] * noises * counts))
        known, shares = shares.any(0), F.normalize(shares, p=1, dim=0)
        means = torch.einsum("sc,scd->cd", shares, each)
        # How a class's mean differs between sources is how it may differ at the target: that counts as scatter.
        between = ((each - means) * (shares / known.sum()).sqrt()[..., None])[(shares > 0) & (noises == 0)]
        scales = [float(vote) / source.rows for vote, source in zip(votes, sources, strict=True)]
        factors = torch.cat([between, *(k**0.5 * s.directions for k, s in zip(scales, sources, strict=True))])
        diagonal = torch.stack([k * s.remainder for k, s in zip(scales, sources, strict=True)]).sum(0)
        factors = factors[factors.norm(dim=1).argsort(descending=True, stable=True)]
        diagonal += factors[_MOST_FACTORS:].square().sum(0)
        return cls(means, factors[:_MOST_FACTORS], diagonal, (shares.square() * noises).sum(0), known)

    def discriminant(self, shrinkage: float) -> Linear:
        """Log-likelihoods of the classes. Woodbury's identity inverts the covariance."""
        sphere = (self.diagonal + self.factors.square().sum(0)).mean().clamp(min=1e-9)
        diagonal, factors = (1 - shrinkage) * self.diagonal + shrinkage * sphere, self.factors * (1 - shrinkage) ** 0.5
        scaled = factors / diagonal
        inner = torch.eye(len(factors)) + scaled @ factors.T
        weights = self.means.T / diagonal[:, None] - scaled.T @ torch.linalg.solve(inner, scaled @ self.means.T)
        # Privacy noise makes a mean longer, which would count against its class.
        return Linear(weights, (self.noise * (1 / diagonal).sum() - (weights.T * self.means).sum(1)) / 2)


def _drawn(source: VectorSums, known: Tensor) -> tuple[Tensor, Tensor]:
    """Made-up rows with a source's means and scatter, equally many of each known class, and their labels."""
    classes, width = (known & (source.counts > 0)).nonzero()[:, 0], source.means.shape[1]
    labels = classes.repeat(max(1, min(_DRAWN_ROWS, _DRAWN_NUMBERS // width) // max(len(classes), 1)))
    random = torch.Generator().manual_seed(0)
    along = torch.randn(len(labels), len(source.directions), generator=random) @ source.directions
    across = torch.randn(len(labels), width, generator=random) * source.remainder.sqrt().float()
    return source.means[labels].float() + (along + across) / source.rows**0.5, labels


def held_out_losses(parts: Sequence[VectorSums]) -> Tensor:
    """The mean log loss of each candidate on parts that it was not fitted to."""
    losses = []
    for rest, held in left_out(parts):
        classes = Classes.pooled(rest)
        models = [classes.discriminant(float(shrinkage)) for shrinkage in SHRINKAGES]
        for source in held[:2]:
            x, labels = _drawn(source, classes.known)
            if len(labels) and classes.known.sum() > 1:
                labels = classes.known.cumsum(0)[labels] - 1
                # n rows cannot show an error rate below 1/n.
                doubt = 1 / (source.rows + 1)
                scores = (model(x)[:, classes.known] for model in models)
                losses.append(
                    [[F.cross_entropy(k * s, labels, label_smoothing=doubt) for k in SHARPNESSES] for s in scores]
                )
    return torch.tensor(losses).double().mean(0) if losses else torch.zeros(CANDIDATES, dtype=torch.float64)


def fit(sources: Sequence[VectorSums], losses: Tensor | None, x: Tensor) -> Fit:
    """The classifier for a target with the features ``x``. ``losses`` are the candidates' held-out ones."""
    if losses is None:  # A lone private source sends no folds, and is scored on its own sums.
        losses = held_out_losses([*sources, *sources])
    resolution = (max(float(losses.min()), 0.01) * sum(1 / source.rows for source in sources)) ** 0.5 / len(sources)
    chances = nearly_best(losses, resolution)
    shrinkage, sharpness = float(chances.sum(1) @ SHRINKAGES), float((chances.sum(0) @ SHARPNESSES.log()).exp())
    even = Classes.pooled(sources)
    before = even.discriminant(shrinkage).times(sharpness)
    votes = _votes(sources, even, x, pseudo_labels(before(x), x)[0])
    plain = Classes.pooled(sources, votes).discriminant(shrinkage).times(sharpness)

    after, step = plain, 0.0
    labels, informative = pseudo_labels(plain(x), x)
    if informative:
        own, start = _ridge(x, labels), plain.times(unit_margin(plain(x)))
        goal = start.towards(own.times(unit_margin(own(x))), 2 / 3)
        step = next((step for step in STEPS if _is_harmless(start, start.towards(goal, step), sources, votes)), 0.0)
        after = _as_confident(start.towards(goal, step), plain, x)
    prior = F.normalize(torch.stack([source.counts for source in sources]).sum(0), p=1, dim=0).clamp(min=1e-12).log()
    return Fit(before.times(1, prior), after.times(1, prior), {"shrinkage": shrinkage}, votes, step)


def _votes(sources: Sequence[VectorSums], even: Classes, x: Tensor, labels: Tensor) -> Tensor:
    """The mixture of sources whose class means lie most like those of the target's pseudo-labels."""
    shares = labels.mean(0).double()

    def layout(means: Tensor) -> Tensor:
        return ((means - shares @ means) * shares.sqrt()[:, None]).flatten()

    each = torch.stack([layout(torch.where(s.counts[:, None] > 0, s.means, even.means)) for s in sources], 1)
    wanted = layout((F.normalize(labels, p=1, dim=0).T @ x).double())
    found = torch.from_numpy(fit_shares(each.numpy(), wanted.numpy(), 1.0))
    return (1 - _LEAST_VOTE) * found + _LEAST_VOTE / len(sources)


def _ridge(x: Tensor, labels: Tensor) -> Linear:
    """Least squares on rows of unit length, with the weight of one row as its penalty."""
    centred = labels - labels.mean(0)
    if len(x) < x.shape[1]:
        weights = x.T @ torch.linalg.solve(x @ x.T + torch.eye(len(x)), centred)
    else:
        weights = torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ centred)
    return Linear(weights.double(), labels.mean(0).double())


def _is_harmless(start: Linear, adapted: Linear, sources: Sequence[VectorSums], votes: Tensor) -> bool:
    """Whether the adapted model still recognises the class means that the sources vouch for."""
    kept = [
        torch.stack([model(source.means).argmax(1) == torch.arange(len(source.means)) for model in (start, adapted)])
        .double()[:, source.counts > 0]
        .mean(1)
        for source in sources
    ]
    was, now = votes @ torch.stack(kept)
    return bool(now >= 0.9 * was)


def _as_confident(model: Linear, reference: Linear, x: Tensor) -> Linear:
    """The model with the mean confidence of a calibrated one. Agreeing with its own labels earns it none."""
    scores, wanted = model(x).double(), reference(x).double().softmax(1).amax(1).mean()

    def excess(log_factor: float) -> float:
        return float((scores * 10**log_factor).softmax(1).amax(1).mean() - wanted)

    return model.times(10 ** brentq(excess, -3, 2, xtol=1e-6)) if excess(-3) < 0 < excess(2) else reference
