"""Rows counted by class and outcome. Scores follow from these counts, so they stream and sites can pool them."""

from typing import Any

import torch
from torch import Tensor

MARGIN_BINS = 1024  # AUROC comes from a histogram of the logit margin; a bin is 1/32 of a logit wide.
LARGEST_MARGIN = 16.0


def empty_tally(num_classes: int) -> Tensor:
    """Per class: rows that were wrong and right, then, for two classes, a histogram of the margin."""
    return torch.zeros(num_classes, 2 + MARGIN_BINS * (num_classes == 2), dtype=torch.int64)


def add_to_tally(tally: Tensor, logits: Tensor, labels: Tensor) -> None:
    """Count these rows in."""
    tally.index_put_((labels, (logits.argmax(1) == labels).long()), torch.tensor(1), accumulate=True)
    if len(tally) == 2:
        position = ((logits[:, 1] - logits[:, 0]) / LARGEST_MARGIN + 1) / 2
        bins = (position * MARGIN_BINS).long().clamp(0, MARGIN_BINS - 1)
        tally.index_put_((labels, 2 + bins), torch.tensor(1), accumulate=True)


def scores_of(tally: Tensor) -> dict[str, Any] | None:
    """Rows, accuracy and balanced accuracy in percent, and AUROC (None unless two classes both occur)."""
    right, rows = tally[:, 1].double(), tally[:, :2].sum(1).double()
    if not rows.any():
        return None
    auroc = None
    if len(tally) == 2 and rows.all():
        negative, positive = tally[:, 2:].double()
        auroc = float(positive @ (negative.cumsum(0) - negative / 2) / rows.prod())
    return {
        "rows": int(rows.sum()),
        "accuracy": 100 * float(right.sum() / rows.sum()),
        "balanced_accuracy": 100 * float((right / rows)[rows > 0].mean()),
        "auroc": auroc,
    }


def is_no_better_than_chance(tally: Tensor) -> bool:
    """Whether the AUROC or, with more classes, the balanced accuracy is within two standard errors of guessing."""
    rows, scores = tally[:, :2].sum(1).double(), scores_of(tally)
    rows, chance = rows[rows > 0], 1 / len(tally)
    if scores is None or len(rows) < 2:
        return False
    if scores["auroc"] is not None:
        return bool(scores["auroc"] <= 0.5 + 2 * ((rows.sum() + 1) / (12 * rows.prod())).sqrt())
    error = (chance * (1 - chance) / rows).sum().sqrt() / len(rows)
    return bool(scores["balanced_accuracy"] / 100 <= chance + 2 * error)
