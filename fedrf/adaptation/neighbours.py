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


class Graph:
    """A symmetric nearest-neighbour graph of ``points``, on the CPU.

    Attributes:
        starts: The row at which each link starts. ``ends`` has the other row.
        weights: A row's add up to less than 1, and to much less if it has no mutual link, so that it keeps its opinion.
    """

    def __init__(self, points: Tensor, classes: int) -> None:
        rows = len(points)
        points = points - points.mean(0)
        if points.shape[1] >= WIDE:
            points = F.normalize(points)
        # A small class must be able to supply all the neighbours of its rows.
        neighbours = min(NEIGHBOURS, max(1, rows // (3 * classes)))
        distances = torch.cdist(points, points).fill_diagonal_(torch.inf)
        chosen = distances.topk(neighbours, largest=False).indices.flatten()
        chooser = torch.arange(rows).repeat_interleave(neighbours)
        pairs, times = torch.cat([chooser * rows + chosen, chosen * rows + chooser]).unique(return_counts=True)
        self.starts = pairs // rows
        self.ends = pairs % rows
        weights = (times == 2) + ONE_SIDED * times
        self.weights = weights / (torch.bincount(self.starts, weights, rows)[self.starts] + 0.5)

    def cut(self, classes: Tensor) -> float:
        """The share of the links that join rows of different classes."""
        return float(self.weights[classes[self.starts] != classes[self.ends]].sum() / self.weights.sum())

    def agreement(self, classes: Tensor) -> float:
        """Cohen's κ between the classes of linked rows: 0 is chance or less, and 1 is always the same."""
        chance = float((torch.bincount(classes) / len(classes)).square().sum())
        return max(0.0, (1 - self.cut(classes) - chance) / max(1 - chance, 1e-6))

    def propagate(self, probabilities: Tensor) -> Tensor:
        """Blend each row's class probabilities with its neighbours'.

        Where neighbours agree no more than chance would have it, distance says nothing about class, and the
        probabilities come back as they are.
        """
        trust = (self.agreement(probabilities.argmax(1)) - NO_AGREEMENT) / (FULL_AGREEMENT - NO_AGREEMENT)
        strength = STRENGTH * min(max(trust, 0.0), 1.0)
        found = torch.empty_like(probabilities)
        for own, result in zip(probabilities.split(_CLASSES_AT_ONCE, 1), found.split(_CLASSES_AT_ONCE, 1), strict=True):
            labels = own
            for _ in range(STEPS):
                heard = torch.zeros_like(labels).index_add_(0, self.starts, self.weights[:, None] * labels[self.ends])
                labels = own.lerp(heard, strength)
            result.copy_(labels)
        return F.normalize(found, p=1, out=found)

    def cost(self, probabilities: Tensor, labels: Tensor) -> float:
        """The accuracy, from 0 to 1, that propagation takes from rows with these true ``labels``. A gain is 0."""
        before = probabilities.argmax(1) == labels
        after = self.propagate(probabilities).argmax(1) == labels
        return max(0.0, float(before.float().mean() - after.float().mean()))
