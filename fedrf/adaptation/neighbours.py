"""Label propagation: rows that lie close together in the target probably share a class, whatever its mix is."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedrf.data.moments import WIDE

NEIGHBOURS = 7
ONE_SIDED = 0.03  # Weight of a link that only one of its rows chose. Mutual links keep hubs from spreading a class.
STRENGTH = 0.85  # The share of a row's label that comes from its neighbours.
NO_AGREEMENT, FULL_AGREEMENT = 0.1, 0.35  # Cohen's κ between the predictions of linked rows.
STEPS = 12
_CLASSES_AT_ONCE = 128  # A step holds a number for each link and each of these.


def propagate(probabilities: Tensor, points: Tensor) -> Tensor:
    """Blend each row's class probabilities with its neighbours'.

    Where neighbours agree no more than chance would have it, distance says nothing about class, and the
    probabilities come back as they are.
    """
    if len(probabilities) < 2:
        return probabilities.clone()
    index, weights = _links(points, probabilities.shape[1])
    kappa = _kappa(probabilities.argmax(1), index, weights)
    strength = float(((kappa - NO_AGREEMENT) / (FULL_AGREEMENT - NO_AGREEMENT)).clamp(0, 1)) * STRENGTH

    found = torch.empty_like(probabilities)
    for own, result in zip(probabilities.split(_CLASSES_AT_ONCE, 1), found.split(_CLASSES_AT_ONCE, 1), strict=True):
        labels = own
        for _ in range(STEPS):
            heard = torch.zeros_like(labels).index_add_(0, index[0], weights[:, None] * labels[index[1]])
            labels = own.lerp(heard, strength)
        result.copy_(labels)
    return F.normalize(found, p=1, out=found)


def agreement(scores: Tensor, points: Tensor) -> float:
    """Cohen's κ between the classes that neighbours are given: 0 is chance, and 1 is always the same."""
    return float(_kappa(scores.argmax(1), *_links(points, scores.shape[1])))


def _kappa(predicted: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    agreed = weights[predicted[index[0]] == predicted[index[1]]].sum() / weights.sum()
    chance = (torch.bincount(predicted) / len(predicted)).square().sum()
    return (agreed - chance) / (1 - chance).clamp(min=1e-6)


def _links(points: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """A symmetric nearest-neighbour graph: pairs of rows ``(2, links)`` and their weights.

    A row's weights add up to less than 1, and to much less if it has no mutual link, so that it keeps its own opinion.
    """
    rows, points = len(points), points - points.mean(0)
    points = F.normalize(points) if points.shape[1] >= WIDE else points
    # A small class must be able to supply all the neighbours of its rows.
    neighbours = min(NEIGHBOURS, max(1, rows // (3 * classes)))
    nearest = torch.cdist(points, points).fill_diagonal_(torch.inf).topk(neighbours, largest=False).indices.flatten()
    chooser = torch.arange(rows).repeat_interleave(neighbours)
    pairs, times = torch.cat([chooser * rows + nearest, nearest * rows + chooser]).unique(return_counts=True)
    index = torch.stack([pairs // rows, pairs % rows])
    weights = (times == 2) + ONE_SIDED * times
    return index, weights / (torch.bincount(index[0], weights, rows)[index[0]] + 0.5)
