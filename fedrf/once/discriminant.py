"""Wide rows: a linear discriminant from the sources' means and scatter, moved towards the target's own clusters."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.optimize import brentq
from torch import Tensor
from torch.nn import functional as F

from fedrf.adaptation.class_mix import fit_shares
from fedrf.adaptation.neighbours import NO_AGREEMENT, Graph
from fedrf.adaptation.pseudo_labels import Experience, PseudoLabels, label_rows
from fedrf.once.fitting import (
    STEPS,
    Fit,
    Linear,
    left_out,
    nearly_best,
    rows_for,
    soft_labels,
    unit_margin,
)
from fedrf.once.vector_sums import DENSE_WIDTH, VectorSums

# The candidates: how far the covariance is shrunk to a sphere, and the factor on the scores.
SHRINKAGES = torch.tensor([0.1, 0.3, 0.5, 0.7, 0.85, 0.95], dtype=torch.float64)
SHARPNESSES = torch.logspace(-2.5, 0.5, 13, dtype=torch.float64)
CANDIDATES = len(SHRINKAGES), len(SHARPNESSES)
_SURE_ROWS = 10  # A class's mean over this many rows is taken to be as far off by chance as by its site.
_LEAST_VOTE = 0.05  # This share of the votes is spread evenly, so that every source's classes keep a mean.
_MOST_SHARE = 2 / 3  # The target's own regression takes up to this much of the score.
_KEPT_CLASSES = 0.9  # Adaptation must leave this share of the sources' recognised class means recognised.
_SURE = 0.9  # A row whose calibrated probability is above this counts as labelled.
_NO_COST = 0.002  # Two of the drawn rows.
_HELD_MEANS = 1 << 21
_DRAWN_ROWS, _DRAWN_NUMBERS, _MOST_FACTORS = 1024, 2**22, 512


class Covariance:
    """A sum of outer products and a diagonal: one matrix where that is cheap, and else its longest factors."""

    def __init__(self, width: int) -> None:
        self.dense = torch.zeros(width, width) if width <= DENSE_WIDTH else None
        self.factors = torch.zeros(0, width)
        self.diagonal = torch.zeros(width, dtype=torch.float64)

    def add(self, rows: Tensor) -> None:
        """Add rowsᵀ · rows."""
        if self.dense is not None:
            self.dense.addmm_(rows.T, rows)
        else:
            self.factors, rest = _strongest(self.factors, rows)
            self.diagonal += rest

    def solve(self, columns: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
        """C⁻¹ · columns and about the trace of C⁻¹, where C is this covariance shrunk towards a sphere."""
        variances = self.factors.square().sum(0) if self.dense is None else self.dense.diagonal()
        sphere = (self.diagonal + variances).mean().clamp(min=1e-9)
        diagonal = (1 - shrinkage) * self.diagonal + shrinkage * sphere
        trace = (1 / diagonal).sum()
        if self.dense is not None and self.dense.any():
            matrix = (1 - shrinkage) * self.dense
            matrix.diagonal().add_(diagonal.float())
            return torch.cholesky_solve(columns, torch.linalg.cholesky(matrix)), trace
        # Woodbury's identity.
        factors = self.factors.double() * (1 - shrinkage) ** 0.5
        scaled = factors / diagonal
        along = torch.linalg.solve(torch.eye(len(factors)) + scaled @ factors.T, scaled).float() @ columns
        return (columns / diagonal.float()[:, None]).addmm_(scaled.T.float(), along, alpha=-1), trace


class Classes(NamedTuple):
    """Normal distributions with one covariance. ``noise`` is the privacy noise's variance in each mean."""

    means: Tensor
    covariance: Covariance
    noise: Tensor
    known: Tensor

    @classmethod
    def pooled(cls, sources: Sequence[VectorSums], votes: Tensor | None = None) -> "Classes":
        votes = torch.full((len(sources),), 1 / len(sources)) if votes is None else votes
        counts = torch.stack([source.counts for source in sources])
        width = sources[0].means.shape[1]
        noises = torch.tensor([source.noise for source in sources])[:, None] / counts.clamp(min=1).square()
        shares = votes[:, None] * counts / (counts + _SURE_ROWS * (1 + width * noises * counts))
        known = shares.any(0)
        shares = F.normalize(shares, p=1, dim=0)
        means = torch.zeros_like(sources[0].means)
        for source, share in zip(sources, shares, strict=True):
            means.addcmul_(source.means, share[:, None].float())

        covariance = Covariance(width)
        for source, share, vote in zip(sources, shares, votes.tolist(), strict=True):
            if not source.noise and len(sources) > 1:
                # How a class's mean differs between sources is how it may differ at the target: that counts as scatter.
                covariance.add((source.means - means).mul_((share / known.sum()).sqrt()[:, None]))
            covariance.add((vote / source.rows) ** 0.5 * source.directions)
            covariance.diagonal += vote / source.rows * source.remainder
        return cls(means, covariance, (shares.square() * noises).sum(0), known)

    def discriminant(self, shrinkage: float) -> Linear:
        """Log-likelihoods of the classes."""
        weights, trace = self.covariance.solve(self.means.T, shrinkage)
        # Privacy noise makes a mean longer, which would count against its class.
        return Linear(weights, (self.noise * trace - torch.einsum("dc,cd->c", weights, self.means)) / 2)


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
    """The Brier score of each candidate on parts that it was not fitted to.

    A log loss would be ruled by the few classes that lie far off at some source, and would shrink far too much.
    """
    losses = torch.cat([_fold_losses(Classes.pooled(rest), held[:2]) for rest, held in left_out(parts)])
    return losses.mean(0) if len(losses) else torch.zeros(CANDIDATES, dtype=torch.float64)


def _fold_losses(classes: Classes, held: Sequence[VectorSums]) -> Tensor:
    """``(sources, *CANDIDATES)``, for those of the sources that have a class in common with the others."""
    drawn = [_drawn(source, classes.known) for source in held if classes.known.sum() > 1]
    drawn = [(x, labels) for x, labels in drawn if len(labels)]
    losses = torch.empty(len(drawn), *CANDIDATES, dtype=torch.float64)
    for place, shrinkage in enumerate(SHRINKAGES):
        model = classes.discriminant(float(shrinkage))
        for number, (x, labels) in enumerate(drawn):
            scores, truth = model(x)[:, classes.known], classes.known.cumsum(0)[labels] - 1
            wanted = F.one_hot(truth, scores.shape[1])
            each = [((factor * scores).softmax(1) - wanted).square().sum(1).mean() for factor in SHARPNESSES]
            losses[number, place] = torch.stack(each)
    return losses


def fit(sources: Sequence[VectorSums], losses: Tensor | None, x: Tensor, *, adapts: bool = True) -> Fit:
    """The classifier for a target with the features ``x``. ``losses`` are the candidates' held-out ones."""
    if losses is None:  # A lone private source sends no folds, and is scored on its own sums.
        losses = held_out_losses([*sources, *sources])
    least = float(losses.min())
    resolution = (max(least, 0.01) * sum(1 / source.rows for source in sources)) ** 0.5 / len(sources) / 2
    chances = nearly_best(losses, resolution)
    shrinkage = float(chances.sum(1) @ SHRINKAGES)
    sharpness = float((chances.sum(0) @ SHARPNESSES.log()).exp())
    prior = F.normalize(torch.stack([source.counts for source in sources]).sum(0), p=1, dim=0).clamp(min=1e-12).log()
    even = Classes.pooled(sources)
    votes = torch.full((len(sources),), 1 / len(sources), dtype=torch.float64)
    model = plain = even.discriminant(shrinkage).times(sharpness)
    step = 0.0
    if adapts and len(x) > 1:
        graph = Graph(x, len(prior))
        if len(sources) > 1:
            # Favouring some sources wastes the others' rows. It pays only as far as sources fail to predict each other.
            likeness = _likeness(sources, even, _label_rows(plain, sources, graph, x).labels, x)
            votes = votes.lerp(likeness, min(2 * least, 1 - _LEAST_VOTE))
            model = Classes.pooled(sources, votes).discriminant(shrinkage).times(sharpness)
        model, step = _adapted(model, sources, votes, graph, x)
    surest = 1 - 1 / (max(source.rows for source in sources) + 1)  # n rows cannot show an error rate below 1/n.
    if _sureness(model, x) > surest:
        model = _with_sureness(model, surest, x) or model
    model = model.times(1, plus=prior)
    plain = plain.times(1, plus=prior)
    changed = float((model(x).argmax(1) != plain(x).argmax(1)).float().mean())
    return Fit(model, changed, {"shrinkage": shrinkage}, votes, step)


def _label_rows(model: Linear, sources: Sequence[VectorSums], graph: Graph, x: Tensor) -> PseudoLabels:
    """No source's rows are here to try the neighbours on, so rows that are drawn from its sums stand in.

    Those are tamer than real ones. They can show that neighbours cost nothing, but not how much they cost. For that,
    the target's rows that the calibrated model is sure of count as labelled.
    """
    scores = model(x)
    sureness, predicted = scores.softmax(1).max(1)
    probabilities = soft_labels(scores)
    is_spoilt = (graph.propagate(probabilities).argmax(1) != predicted) & (sureness > _SURE)
    largest = max(sources, key=lambda source: source.rows)
    drawn, truth = _drawn(largest, largest.counts > 0)
    drawn_cost = Graph(drawn, scores.shape[1]).cost(soft_labels(model(drawn)), truth)
    cost = float(is_spoilt.float().mean()) if drawn_cost > _NO_COST else 0.0
    mixes = torch.stack([source.counts / source.rows for source in sources])
    experience = Experience.of(mixes, cost, graph.agreement(predicted))
    return label_rows(probabilities, graph, experience, float(1 - sureness.mean()))


def _likeness(sources: Sequence[VectorSums], even: Classes, labels: Tensor, x: Tensor) -> Tensor:
    """The mixture of sources whose class means lie most like those of the target's ``labels``."""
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
    return torch.from_numpy(fit_shares(root[:, :-1], root[:, -1], 1.0))


def _adapted(
    plain: Linear, sources: Sequence[VectorSums], votes: Tensor, graph: Graph, x: Tensor
) -> tuple[Linear, float]:
    """The model, moved towards a ridge regression on the target's pseudo-labels, and how far that went."""
    if graph.agreement(plain(x).argmax(1)) <= NO_AGREEMENT:
        return plain, 0.0
    labels, _, changed = _label_rows(plain, sources, graph, x)
    if not changed:
        return plain, 0.0
    wanted = labels.argmax(1)
    own = _own_regression(labels, x)
    del labels
    plain_factor, own_factor = unit_margin(plain(x)), unit_margin(own(x))

    def moved(step: float) -> Linear:
        share = _MOST_SHARE * step
        mixed = plain.times((1 - share) * plain_factor)
        for part, other in zip(mixed, own, strict=True):
            part.add_(other, alpha=share * own_factor)
        return mixed

    enough = _KEPT_CLASSES * _recognised(plain, sources, votes)
    harmless = [step for step in STEPS if _recognised(moved(step), sources, votes) >= enough]
    # The regression smooths the labels, and a step that strays further from them than a smaller one has gone too far.
    step = max([*harmless, 0.0], key=lambda step: int((moved(step)(x).argmax(1) == wanted).sum()))
    # Agreeing with its own labels earns the model no more confidence than the calibrated one has.
    return _with_sureness(moved(step), _sureness(plain, x), x) or plain, step


def _own_regression(labels: Tensor, x: Tensor) -> Linear:
    """Least squares on the target's pseudo-labels, which are overwritten, with a penalty of one row."""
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


def _sureness(model: Linear, x: Tensor) -> float:
    """The mean probability of the likeliest class."""
    return float(model(x[: rows_for(len(model.bias), len(x))]).double().softmax(1).amax(1).mean())


def _with_sureness(model: Linear, wanted: float, x: Tensor) -> Linear | None:
    """The model times the factor that makes it so sure, if there is one."""
    scores = model(x[: rows_for(len(model.bias), len(x))]).double()

    def excess(log_factor: float) -> float:
        return float((scores * 10**log_factor).softmax(1).amax(1).mean()) - wanted

    return model.times(10 ** brentq(excess, -3, 2, xtol=1e-6)) if excess(-3) < 0 < excess(2) else None
