"""What a summary of ``fedrf-once`` gives away, with and without privacy noise, to someone with similar public rows."""

from collections.abc import Iterator
from typing import Any

import torch
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn import functional as F

from bench.federation.leakage import DELTA
from fedrf.config import ONE_ROUND, Config
from fedrf.data.classes import places_in
from fedrf.data.datasets import DatasetData, Samples
from fedrf.data.labels import Use
from fedrf.data.layout import Layout
from fedrf.data.options import ReadOptions
from fedrf.data.rows import TensorRows
from fedrf.once.basis import PrivateBasis
from fedrf.once.features import TableFeatures
from fedrf.once.invitation import Invitation, InvitationSettings, invite
from fedrf.once.noisy_sums import NoisySums
from fedrf.once.privacy import Budget
from fedrf.run.once_steps import summarize_files

# Rows in a summary and its ε, or 0 for no noise. Each case has so many members in all.
CASES, MEMBERS = ((20, 0), (100, 0), (100, 8), (100, 1)), 500


def _data() -> Iterator[tuple[str, Tensor, Tensor]]:
    x, y = map(torch.tensor, load_breast_cancer(return_X_y=True))
    yield "table, 10 columns", x[:, :10], y
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    yield "wide, 256 pixels", F.interpolate(x.view(-1, 1, 8, 8), 16, mode="bilinear").flatten(1), y


def _released(invitation: Invitation, x: Tensor, y: Tensor, classes: int, epsilon: float) -> Any:
    """The sums as the target reads them, with a place for every class."""
    names = [str(number) for number in range(classes)]
    shards = DatasetData("source", Samples(TensorRows(x, y)), Use.TRAIN).shards
    budget = Budget(epsilon, DELTA, tuple(names)) if epsilon else None
    summary, _ = summarize_files(invitation, shards, "source", "cpu", budget=budget, folds=False)
    return summary.unpacked(invitation).relabelled(torch.tensor(places_in(names, summary.classes)))


def _noisy_scores(
    features: Any, sums: NoisySums, known: Tensor, labels: Tensor, public: Tensor, theirs: Tensor
) -> list[Tensor]:
    """A member pulls its class's sum towards itself, and adds its own outer product to the Gram matrix, if any."""
    basis = PrivateBasis(features)
    known, public = (basis(features(x)) for x in (known, public))
    means = torch.stack([public[theirs == number].mean(0) for number in range(len(sums.counts))])
    offsets = known - means[labels]
    pulled = (sums.zy.T - sums.counts[:, None] * means)[labels]
    scores = [(offsets * pulled).sum(1) / offsets.square().sum(1)]
    if sums.zz is not None:
        scores.append(((known @ (sums.zz - sums.rows * public.T @ public / len(public))) * known).sum(1))
    return scores


def _table_scores(features: TableFeatures, sums: Any, known: Tensor, public: Tensor) -> list[Tensor]:
    """Two tests. A member lies within the span of the Gram matrix, and it adds its own outer product to it."""
    known, public = (features(x).double() for x in (known, public))
    gram, expected = sums.xx + sums.rows * sums.x.outer(sums.x), public.T @ public / len(public)
    values, vectors = torch.linalg.eigh(gram)
    leverage = ((known @ vectors).square() / values.clamp(min=1e-4)).sum(1)
    ridge = 0.01 * expected.diagonal().mean()
    probes = torch.linalg.solve(expected + ridge * torch.eye(features.width), known.T).T
    excess = ((probes @ (gram - sums.rows * expected)) * probes).sum(1) / (probes * known).sum(1).square()
    return [-leverage, excess]


def _vector_scores(
    features: Any, sums: Any, known: Tensor, labels: Tensor, public: Tensor, theirs: Tensor
) -> list[Tensor]:
    """Two tests. A member pulls its class's mean and sketch towards itself, and lies along the main directions."""
    random = features.random_features()
    known, public = (torch.cat([features(x), random(features(x))], 1).double() for x in (known, public))
    means = torch.stack([public[theirs == number].mean(0) for number in range(len(sums.counts))])
    covariance, offsets = (public - means[theirs]).T.cov(), known - means[labels]
    ridge = 0.01 * covariance.diagonal().mean()
    probes = torch.linalg.solve(covariance + ridge * torch.eye(len(covariance)), offsets.T).T
    pulled = (sums.counts[:, None] * (torch.cat([sums.means, sums.sketches], 1) - means))[labels]
    rest = F.normalize(known[:, : features.width] - sums.means[labels])
    along = (rest @ F.normalize(sums.directions.double()).T).square().sum(1)
    return [(probes * pulled).sum(1) / (probes * offsets).sum(1), along]


def measure() -> Iterator[dict[str, Any]]:
    """The membership AUROC of the better test, and the share of members that it finds before any false alarm."""
    torch.manual_seed(0)
    for name, x, y in _data():
        order, classes = torch.randperm(len(x)), int(y.max()) + 1
        private, public = order[::2], order[1::2]
        invitation = invite(
            InvitationSettings(Config(method=ONE_ROUND), ReadOptions()), Layout.of(x.shape[1], {}), x[public]
        )
        for size, epsilon in CASES:
            trials, features = [], invitation.features
            for _ in range(MEMBERS // size):
                chosen = private[torch.randperm(len(private))[: 2 * size]]
                sums = _released(invitation, x[chosen[:size]], y[chosen[:size]], classes, epsilon)
                rows = x[chosen], y[chosen], x[public], y[public]
                if epsilon:
                    trials.append(_noisy_scores(features, sums, *rows))
                elif isinstance(features, TableFeatures):
                    trials.append(_table_scores(features, sums, x[chosen], x[public]))
                else:
                    trials.append(_vector_scores(features, sums, *rows))
            inside = (torch.arange(2 * size) < size).repeat(len(trials))
            scores = max(map(torch.cat, zip(*trials, strict=False)), key=lambda each: roc_auc_score(inside, each))
            yield {
                "summary": name,
                "rows": size,
                "epsilon": epsilon or None,
                "membership_auroc": round(roc_auc_score(inside, scores), 3),
                "found_without_false_alarm": round(float((scores[inside] > scores[~inside].max()).float().mean()), 3),
            }
