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
    rows_for,
    unit_margin,
)
from fedrf.once.vector_sums import VectorSums

# The candidates: how far the covariance is shrunk to a sphere, and the factor on the scores.
SHRINKAGES = torch.tensor([0.1, 0.3, 0.5, 0.7, 0.85, 0.95], dtype=torch.float64)
SHARPNESSES = torch.logspace(-2.5, 0.5, 13, dtype=torch.float64)
CANDIDATES = len(SHRINKAGES), len(SHARPNESSES)
_SURE_ROWS = 10  # A class's mean over this many rows is taken to be as far off by chance as by its site.
_LEAST_VOTE = 0.05  # This share of the votes is spread evenly, so that every source's classes keep a mean.
_MOST_SHARE = 2 / 3  # The target's own regression takes up to this much of the score.
_KEPT_CLASSES = 0.9  # Adaptation must leave this share of the sources' recognised class means recognised.
_HELD_MEANS = 1 << 21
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
        counts, width = torch.stack([source.counts for source in sources]), sources[0].means.shape[1]
        noises = torch.tensor([source.noise for source in sources])[:, None] / counts.clamp(min=1).square()
        shares = votes[:, None] * counts / (counts + _SURE_ROWS * (1 + width * noises * counts))
        known, shares = shares.any(0), F.normalize(shares, p=1, dim=0)
        means = torch.zeros_like(sources[0].means)
        for source, share in zip(sources, shares, strict=True):
            means.addcmul_(source.means, share[:, None].float())

        factors, diagonal = means.new_zeros(0, width), counts.new_zeros(width)
        for source, share, vote in zip(sources, shares, votes.tolist(), strict=True):
            # How a class's mean differs between sources is how it may differ at the target: that counts as scatter.
            between = (source.means - means).mul_((share * (not source.noise) / known.sum()).sqrt()[:, None])
            for more in (between, (vote / source.rows) ** 0.5 * source.directions):
                factors, rest = _strongest(factors, more)
                diagonal += rest
            diagonal += vote / source.rows * source.remainder
        return cls(means, factors.double(), diagonal, (shares.square() * noises).sum(0), known)

    def discriminant(self, shrinkage: float) -> Linear:
        """Log-likelihoods of the classes. Woodbury's identity inverts the covariance."""
        sphere = (self.diagonal + self.factors.square().sum(0)).mean().clamp(min=1e-9)
        diagonal, factors = (1 - shrinkage) * self.diagonal + shrinkage * sphere, self.factors * (1 - shrinkage) ** 0.5
        scaled = factors / diagonal
        inner = torch.eye(len(factors)) + scaled @ factors.T
        along = torch.linalg.solve(inner, scaled).float() @ self.means.T
        weights = (self.means / diagonal.float()).T.addmm_(scaled.T.float(), along, alpha=-1)
        # Privacy noise makes a mean longer, which would count against its class.
        return Linear(weights, (self.noise * (1 / diagonal).sum() - torch.einsum("dc,cd->c", weights, self.means)) / 2)


def _strongest(factors: Tensor, more: Tensor) -> tuple[Tensor, Tensor]:
    """The longest of these rows, and the squares of the others by column."""
    lengths = torch.cat([factors.norm(dim=1), more.norm(dim=1)])
    is_kept = torch.zeros(len(lengths), dtype=torch.bool)
    is_kept[lengths.argsort(descending=True, stable=True)[:_MOST_FACTORS]] = True
    parts = list(zip((factors, more), (is_kept & (lengths > 0)).split([len(factors), len(more)]), strict=True))
    rest = [torch.einsum("r,rd,rd->d", (~kept).float(), rows, rows) for rows, kept in parts]
    return torch.cat([rows[kept] for rows, kept in parts]), rest[0] + rest[1]


def _drawn(source: VectorSums, known: Tensor) -> tuple[Tensor, Tensor]:
    """Made-up rows with a source's means and scatter, equally many of each known class, and their labels."""
    classes, width = (known & (source.counts > 0)).nonzero()[:, 0], source.means.shape[1]
    classes = classes[:: 1 + len(classes) // (rows_for(len(known), _DRAWN_ROWS) + 1)]
    labels = classes.repeat(max(1, min(_DRAWN_ROWS, _DRAWN_NUMBERS // width) // max(len(classes), 1)))
    random = torch.Generator().manual_seed(0)
    along = torch.randn(len(labels), len(source.directions), generator=random) @ source.directions
    across = torch.randn(len(labels), width, generator=random) * source.remainder.sqrt().float()
    return source.means[labels].float() + (along + across) / source.rows**0.5, labels


def held_out_losses(parts: Sequence[VectorSums]) -> Tensor:
    """The mean log loss of each candidate on parts that it was not fitted to."""
    losses = torch.cat([_fold_losses(Classes.pooled(rest), held[:2]) for rest, held in left_out(parts)])
    return losses.mean(0) if len(losses) else torch.zeros(CANDIDATES, dtype=torch.float64)


def _fold_losses(classes: Classes, held: Sequence[VectorSums]) -> Tensor:
    """``(sources, *CANDIDATES)``, for those of the sources that have a class in common with the others."""
    drawn = [(source, *_drawn(source, classes.known)) for source in held if classes.known.sum() > 1]
    drawn = [(source, x, labels) for source, x, labels in drawn if len(labels)]
    losses = torch.empty(len(drawn), *CANDIDATES, dtype=torch.float64)
    for place, shrinkage in enumerate(SHRINKAGES):
        model = classes.discriminant(float(shrinkage))
        for number, (source, x, labels) in enumerate(drawn):
            scores, truth = model(x)[:, classes.known], classes.known.cumsum(0)[labels] - 1
            doubt = 1 / (source.rows + 1)  # n rows cannot show an error rate below 1/n.
            each = [F.cross_entropy(factor * scores, truth, label_smoothing=doubt) for factor in SHARPNESSES]
            losses[number, place] = torch.stack(each)
    return losses


def fit(sources: Sequence[VectorSums], losses: Tensor | None, x: Tensor) -> Fit:
    """The classifier for a target with the features ``x``. ``losses`` are the candidates' held-out ones."""
    if losses is None:  # A lone private source sends no folds, and is scored on its own sums.
        losses = held_out_losses([*sources, *sources])
    resolution = (max(float(losses.min()), 0.01) * sum(1 / source.rows for source in sources)) ** 0.5 / len(sources)
    chances = nearly_best(losses, resolution)
    shrinkage, sharpness = float(chances.sum(1) @ SHRINKAGES), float((chances.sum(0) @ SHARPNESSES.log()).exp())
    prior = F.normalize(torch.stack([source.counts for source in sources]).sum(0), p=1, dim=0).clamp(min=1e-12).log()
    before, votes = _vote(sources, shrinkage, sharpness, prior, x)
    model, step = _adapted(Classes.pooled(sources, votes).discriminant(shrinkage).times(sharpness), sources, votes, x)
    model = model._replace(bias=model.bias + prior)
    return Fit(model, float((model(x).argmax(1) != before).float().mean()), {"shrinkage": shrinkage}, votes, step)


def _vote(
    sources: Sequence[VectorSums], shrinkage: float, sharpness: float, prior: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """The target's classes under equal votes, and the mixture of sources whose class means lie most like its own."""
    even = Classes.pooled(sources)
    labels = even.discriminant(shrinkage)(x).mul_(sharpness)
    predicted = (labels + prior.float()).argmax(1)
    labels = pseudo_labels(labels, x)[0]
    shares = labels.mean(0).double()
    weights = F.normalize(labels, p=1, dim=0, out=labels).T
    # The least squares need only the products of each pair of sites' centred means, and those add up over columns.
    products = shares.new_zeros(len(sources) + 1, len(sources) + 1)
    for columns in torch.arange(x.shape[1]).split(max(1, _HELD_MEANS // (len(shares) * len(sources)))):
        theirs = (torch.where(s.counts[:, None] > 0, s.means[:, columns], even.means[:, columns]) for s in sources)
        means = torch.stack([*theirs, weights @ x[:, columns]]).double()
        centred = ((means - (shares @ means)[:, None]) * shares.sqrt()[:, None]).flatten(1)
        products += centred @ centred.T
    values, vectors = torch.linalg.eigh(products)
    root = (vectors * values.clamp(min=0).sqrt()).T.numpy()
    found = torch.from_numpy(fit_shares(root[:, :-1], root[:, -1], 1.0))
    return predicted, (1 - _LEAST_VOTE) * found + _LEAST_VOTE / len(sources)


def _adapted(plain: Linear, sources: Sequence[VectorSums], votes: Tensor, x: Tensor) -> tuple[Linear, float]:
    """The model, moved towards a ridge regression on the target's pseudo-labels, and how far that went."""
    if (own := _own_regression(plain, x)) is None:
        return plain, 0.0
    plain_factor, own_factor = unit_margin(plain(x)), unit_margin(own(x))

    def moved(step: float) -> Linear:
        share = _MOST_SHARE * step
        mixed = plain.times((1 - share) * plain_factor)
        for part, other in zip(mixed, own, strict=True):
            part.add_(other, alpha=share * own_factor)
        return mixed

    enough = _KEPT_CLASSES * _recognised(plain, sources, votes)
    step = next((step for step in STEPS if _recognised(moved(step), sources, votes) >= enough), 0.0)
    return _as_confident(moved(step), plain, x[: rows_for(len(plain.bias), len(x))]), step


def _own_regression(model: Linear, x: Tensor) -> Linear | None:
    """Least squares on the target's pseudo-labels, with a penalty of one row; None if they add nothing."""
    labels, informative = pseudo_labels(model(x), x)
    if not informative:
        return None
    shares = labels.mean(0)
    centred = labels.sub_(shares)
    if len(x) < x.shape[1]:
        weights = x.T @ torch.linalg.solve(x @ x.T + torch.eye(len(x)), centred)
    else:
        weights = torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ centred)
    return Linear(weights, shares)


def _recognised(model: Linear, sources: Sequence[VectorSums], votes: Tensor) -> float:
    """The share of the sources' class means that the model gives to their own class."""
    shares = []
    for source in sources:
        size = rows_for(len(source.means), len(source.means))
        found = torch.cat([model(means).argmax(1) for means in source.means.split(size)])
        shares.append((found == torch.arange(len(found)))[source.counts > 0].double().mean())
    return float(votes @ torch.stack(shares))


def _as_confident(model: Linear, reference: Linear, x: Tensor) -> Linear:
    """The model with the mean confidence of a calibrated one. Agreeing with its own labels earns it none."""
    scores, wanted = model(x).double(), reference(x).double().softmax(1).amax(1).mean()

    def excess(log_factor: float) -> float:
        return float((scores * 10**log_factor).softmax(1).amax(1).mean() - wanted)

    return model.times(10 ** brentq(excess, -3, 2, xtol=1e-6)) if excess(-3) < 0 < excess(2) else reference
