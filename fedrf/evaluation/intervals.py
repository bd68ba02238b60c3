"""How far each score could lie from its value on all rows of the same kind: 95% intervals."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrf.evaluation.scoring import Scores, outputs_of, score

Z = 1.96
RESAMPLES = 200
_MOST_ROWS, _MOST_NUMBERS = 10_000, 2**18  # The bootstrap works on a sample within both limits.
_PERCENT, _SHARE, _POSITIVE = (0.0, 100.0), (0.0, 1.0), (0.0, np.inf)
# Each score that gets an interval, with its range.
_RANGES = {
    "accuracy": _PERCENT,
    "balanced_accuracy": _PERCENT,
    "exact_match": _PERCENT,
    "auroc": _SHARE,
    "micro_f1": _SHARE,
    "macro_f1": _SHARE,
    "calibration_error": _SHARE,
    "r2": (-np.inf, 1.0),
    "rmse": _POSITIVE,
    "mae": _POSITIVE,
    "bias": (-np.inf, np.inf),
}


class Reservoir:
    """A seeded random sample of at most ``size`` of the rows that pass, in ``columns``."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.seen = 0
        self.columns: list[Tensor] = []
        self._keys = torch.zeros(0)
        self._random = torch.Generator().manual_seed(0)

    def add(self, *columns: Tensor) -> None:
        self.seen += len(columns[0])
        self._keys = torch.cat([self._keys, torch.rand(len(columns[0]), generator=self._random)])
        if self.columns:
            columns = tuple(torch.cat(pair) for pair in zip(self.columns, columns, strict=True))
        kept = self._keys.argsort()[: self.size].sort().values
        self._keys = self._keys[kept]
        self.columns = [column[kept] for column in columns]


def wilson(percent: float, rows: int) -> tuple[float, float]:
    """Wilson's interval for a share of the rows. Unlike a bootstrap, it has a width when no row is wrong."""
    share, extra = percent / 100, Z**2 / rows
    middle = (share + extra / 2) / (1 + extra)
    reach = (extra * share * (1 - share) + extra**2 / 4) ** 0.5 / (1 + extra)
    return max(0.0, 100 * (middle - reach)), min(100.0, 100 * (middle + reach))


@torch.no_grad()
def score_with_intervals(
    predict: Callable[[Tensor], Tensor],
    batches: Iterable[Sequence[Any]],
    task: str,
    classes: Sequence[str],
    counts: Mapping[str, int] | None = None,
) -> Scores:
    """``score``, with ``[low, high]`` for each of its scores under the key ``intervals``."""
    sample = Reservoir(min(_MOST_ROWS, max(100, _MOST_NUMBERS // len(classes))))

    def pairs() -> Iterator[tuple[Tensor, Tensor]]:
        for outputs, labels in outputs_of(predict, batches, len(classes)):
            # Several labels gain a column whenever the pass meets one that the model does not have.
            sample.add(outputs, labels[:, : len(classes)] if labels.ndim == 2 else labels)
            yield outputs, labels

    scores = score(_unchanged, pairs(), task, classes, counts)
    if (values := scores.values) is None:
        return scores
    outputs, labels = sample.columns
    random = torch.Generator().manual_seed(0)
    draws = (torch.randint(len(labels), (len(labels),), generator=random) for _ in range(RESAMPLES))
    resampled = [score(_unchanged, [(outputs[draw], labels[draw])], task, classes).values or {} for draw in draws]
    intervals = {}
    for name, (least, most) in _RANGES.items():
        found = [each[name] for each in resampled if each.get(name) is not None]
        if values.get(name) is None or not found:
            continue
        # The error shrinks with the root of the rows, of which the sample may hold only a part.
        reach = (np.percentile(found, [2.5, 97.5]) - np.median(found)) * (len(labels) / sample.seen) ** 0.5
        low, high = np.clip(values[name] + reach, least, most).tolist()
        is_share_of_rows = name == "exact_match" or (task == "classification" and name == "accuracy")
        if is_share_of_rows or (low == high and _RANGES[name] == _PERCENT):
            low, high = wilson(values[name], values["rows"])
        intervals[name] = [low, high]
    return scores._replace(values=values | {"intervals": intervals})


def _unchanged(outputs: Tensor) -> Tensor:
    return outputs


def intervals_text(intervals: Mapping[str, Sequence[float]]) -> str:
    words = {"r2": "R²", "rmse": "RMSE", "mae": "mean absolute error", "auroc": "AUROC"}
    words |= {"micro_f1": "F1", "macro_f1": "macro F1"}
    parts = []
    for name, (low, high) in intervals.items():
        ends = f"{low:.1f} to {high:.1f}%" if _RANGES[name] == _PERCENT else f"{low:.3g} to {high:.3g}"
        parts.append(f"{words.get(name, name.replace('_', ' '))} {ends}")
    return ", ".join(parts)
