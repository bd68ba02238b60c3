"""What the two solvers share: their result, the leaving out of sources, and the target's own labels for its rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fedrf.adaptation.neighbours import Graph

MOST_FOLDS = 8  # With more sources, several are left out at a time.
NEIGHBOUR_ROWS = 4096  # The target adapts on at most this many of its rows.
_HELD_SCORES = 1 << 21  # Wherever a part of the rows will do, it has no more scores than this.
STEPS = (1.0, 0.5, 0.25)  # How far to adapt: the first of these that does no harm.
_MEDIAN_MARGIN, _SHARPNESS = 2.0, 3.3

Part = TypeVar("Part")


class Linear(NamedTuple):
    """Scores ``x @ weights + bias``."""

    weights: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return (x @ self.weights.to(x.dtype)).add_(self.bias.to(x.dtype))

    def times(self, factor: float | Tensor, plus: float | Tensor = 0.0) -> "Linear":
        return Linear(self.weights * factor, self.bias * factor + plus)

    def outputs(self, places: Tensor) -> "Linear":
        return Linear(self.weights[:, places], self.bias[places])

    @classmethod
    def side_by_side(cls, models: Iterable["Linear"]) -> "Linear":
        weights, biases = zip(*models, strict=True)
        return cls(torch.cat(weights, 1), torch.cat(biases))


class Fit(NamedTuple):
    """The model, and what was chosen on the way.

    Attributes:
        changed: The share of the target's predictions that adaptation changed.
        penalties: By name.
        weights: Each source's share in the model.
        step: How far it adapted, from 0 to 1.
        kept: The share of what the sources know that their privacy noise has left, from 0 to 1.
    """

    model: Linear
    changed: float
    penalties: dict[str, float]
    weights: Tensor
    step: float
    kept: float = 1.0


def rows_for(outputs: int, most: int) -> int:
    """How many rows to take at a time for a model with so many outputs."""
    return min(most, _HELD_SCORES // outputs)


def left_out(parts: Sequence[Part]) -> Iterator[tuple[list[Part], list[Part]]]:
    """Each fold of the parts, after the rest of them."""
    folds = min(len(parts), MOST_FOLDS)
    for fold in range(folds):
        yield [part for place, part in enumerate(parts) if place % folds != fold], list(parts[fold::folds])


def nearly_best(losses: Tensor, resolution: float) -> Tensor:
    """Weights over candidates. Those within ``resolution`` of the best count too, since it may have won by chance."""
    return ((losses.min() - losses) / max(resolution, 1e-12)).flatten().softmax(0).view_as(losses)


def unit_margin(scores: Tensor) -> float:
    """The factor that puts scores of any scale on a common one, by the median gap between the two best classes."""
    first, second = scores.topk(2).values.unbind(1)
    return _MEDIAN_MARGIN / max(float((first - second).median()), 1e-6)


def soft_labels(scores: Tensor) -> Tensor:
    """Probabilities on a common scale, on which a row's second choice still counts. The scores are overwritten."""
    return _softmax_(scores.float().mul_(unit_margin(scores)))


def pseudo_labels(scores: Tensor, points: Tensor) -> tuple[Tensor, bool]:
    """Sharpened probabilities after label propagation among the ``points``. Also returns whether that changed any.

    With thousands of classes each matrix here is large, so the ``scores`` are overwritten.
    """
    own = soft_labels(scores)
    heard = Graph(points, own.shape[1]).propagate(own)
    has_changed = bool(own.sub_(heard).abs_().max() > 1e-4)
    return _softmax_(heard.clamp_(min=1e-9).log_().mul_(_SHARPNESS)), has_changed


def _softmax_(logits: Tensor) -> Tensor:
    return logits.sub_(logits.amax(1, keepdim=True)).exp_().div_(logits.sum(1, keepdim=True))
