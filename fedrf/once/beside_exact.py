"""Private sources beside exact ones. The exact sources' model comes first, and the private ones may only move it."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fedrf.once import least_squares, with_noise
from fedrf.once.basis import PrivateBasis
from fedrf.once.features import Features, TableFeatures, VectorFeatures
from fedrf.once.fitting import NEIGHBOUR_ROWS, Fit, rows_for
from fedrf.once.noisy_sums import NoisySums
from fedrf.once.table_sums import TableSums
from fedrf.once.vector_sums import VectorSums

_SEEN_SHARE = 0.05  # A class that only private sources have matters once so much of the target seems to be of one.
_MOST_CHANGED = 0.01  # Private sources may change this share of the target's classes, and so cost at most that,
_MAIN_EVIDENCE = 3  # unless their rows, for all their noise, are worth so many times the exact sources'.
_HALVINGS = 10

Sums = TableSums | VectorSums | NoisySums


def _lacked_by_exact(sources: Sequence[Sums]) -> Tensor:
    return torch.stack([each.counts for each in sources if not isinstance(each, NoisySums)]).sum(0) < 0.5


def _sample(features: Features, rows: Tensor, classes: int) -> Tensor:
    return features(rows[: rows_for(classes, NEIGHBOUR_ROWS)])


def _with_new_classes(sources: Sequence[Sums], features: Features, rows: Tensor) -> Fit | None:
    """One model of all the sources as if they were private, if the target has classes that no exact one has."""
    is_new = _lacked_by_exact(sources)
    if not is_new.any():
        return None
    basis = PrivateBasis(features)
    noisy = [NoisySums.of(each, basis) for each in sources]
    joint = with_noise.fit(noisy, features, rows, "classification", adapts=False)
    predicted = joint.model(_sample(features, rows, len(is_new))).argmax(1)
    return joint if is_new[predicted].float().mean() >= _SEEN_SHARE else None


def _harmless(pull: float, own: Fit, other: Fit, sources: Sequence[Sums], features: Features, rows: Tensor) -> float:
    """The ``pull`` of the ``other`` model, halved until it changes few of the target's classes."""
    basis, task = PrivateBasis(features), "classification"
    private = [each for each in sources if isinstance(each, NoisySums)]
    worth = sum(each.rows * with_noise.worth_of_a_row(each, basis, task) for each in private)
    if worth >= _MAIN_EVIDENCE * sum(each.rows for each in sources if not isinstance(each, NoisySums)):
        return pull
    x = _sample(features, rows, len(own.model.bias))
    before, after = own.model(x), other.model(x)
    for _ in range(_HALVINGS):
        if (before.lerp(after, pull).argmax(1) != before.argmax(1)).double().mean() <= _MOST_CHANGED:
            return pull
        pull /= 2
    return 0.0


def _moved(own: Fit, other: Fit, pull: Tensor, own_shares: Tensor, other_shares: Tensor) -> Fit:
    shares = own_shares.lerp(other_shares, pull.mean())
    return own._replace(model=with_noise.mixture(own.model, other.model, pull), weights=shares)


def _spread_over(shares: Tensor, has_one: Sequence[bool]) -> Tensor:
    """Some sources' shares as those of all."""
    return torch.zeros(len(has_one), dtype=torch.float64).masked_scatter(torch.tensor(has_one), shares.double())


def fit_table(
    sources: Sequence[Sums], own: Fit, losses: Tensor | None, features: TableFeatures, rows: Tensor, task: str
) -> Fit:
    """The exact sources' ``own`` model, moved towards the private ones' as far as that lowers its error."""
    if task == "classification" and (joint := _with_new_classes(sources, features, rows)):
        return joint
    exact = [each for each in sources if isinstance(each, TableSums)]
    private = [each for each in sources if isinstance(each, NoisySums)]
    other, scores = with_noise.fit_and_scores(private, features, rows, task, adapts=False)
    pull = least_squares.pull_towards(scores, exact, losses, features, each_label=task == "multilabel")
    if not other.kept:
        pull.zero_()
    if task == "multilabel":
        pull[_lacked_by_exact(sources)] = 1
    elif task == "classification":
        pull.fill_(_harmless(float(pull[0]), own, other, sources, features, rows))
    own_shares = _spread_over(own.weights, [isinstance(each, TableSums) for each in sources])
    other_shares = _spread_over(other.weights, [isinstance(each, NoisySums) for each in sources])
    return _moved(own, other, pull, own_shares, other_shares)


def fit_vectors(
    sources: Mapping[str, Sums], fit_of: Callable[[dict[str, VectorSums]], Fit], features: VectorFeatures, rows: Tensor
) -> Fit:
    """The exact sources' discriminant, moved towards one with each private source that has less noise than chance."""
    sums = list(sources.values())
    if joint := _with_new_classes(sums, features, rows):
        return joint
    exact = {name: each for name, each in sources.items() if isinstance(each, VectorSums)}
    clear = {
        name: each.as_vectors(features.frequencies)
        for name, each in sources.items()
        if isinstance(each, NoisySums) and each.z_noise * features.width < each.rows / 2
    }
    own = fit_of(exact)
    own_shares = _spread_over(own.weights, [name in exact for name in sources])
    if not clear:
        return own._replace(weights=own_shares)
    used = exact | clear
    other = fit_of({name: used[name] for name in sources if name in used})
    pull = torch.tensor(_harmless(1.0, own, other, sums, features, rows), dtype=torch.float64)
    return _moved(own, other, pull, own_shares, _spread_over(other.weights, [name in used for name in sources]))
