"""The one scorer: for the end of a run under any method, for ``fit``, and for ``fedrf evaluate``."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedrf.config import SMALLEST_GROUP
from fedrf.data.classes import shifted
from fedrf.data.formats.cells import class_key
from fedrf.data.rows import rows_per_batch
from fedrf.errors import listing
from fedrf.evaluation.tally import add_to_tally, empty_tally, scores_of

BINS = 10
_SHOWN_ROWS = 1500

Pairs = Iterable[tuple[Tensor, Tensor]]


class Scores(NamedTuple):
    """What a model scored.

    Attributes:
        values: JSON values, or None if no row has a label that the model knows.
        notes: Warnings.
        confusion: Rows by true class and by predicted class. It grows with their square, so it is no JSON value.
        pairs: For a regression's figure, the label and the prediction of a sample of the rows.
    """

    values: dict[str, Any] | None = None
    notes: Sequence[str] = ()
    confusion: np.ndarray | None = None
    pairs: np.ndarray | None = None

    def as_json(self, most_classes: int | None = None) -> dict[str, Any] | None:
        """With the confusion matrix, or with None for it if there are more than ``most_classes``."""
        if self.values is None or self.confusion is None:
            return self.values
        fits = most_classes is None or len(self.confusion) <= most_classes
        return self.values | {"confusion": self.confusion.tolist() if fits else None}


@torch.no_grad()
def score(
    predict: Callable[[Tensor], Tensor],
    batches: Iterable[Sequence[Any]],
    task: str,
    classes: Sequence[str],
    counts: Mapping[str, int] | None = None,
) -> Scores:
    """Score a model in one pass.

    Args:
        predict: From samples to logits, or to a regression's numbers ``(n, 1)``.
        batches: Each starts with samples and their labels, as ``Labels`` gives them, or None.
        counts: The rows of each class or label that occurs, once the pass has ended. It shows those that the model
            does not have.
    """
    pairs = outputs_of(predict, batches, len(classes))
    if task == "regression":
        return _of_numbers(pairs)
    of_task = _of_classes if task == "classification" else _of_labels
    return of_task(pairs, classes, {} if counts is None else counts)


def outputs_of(predict: Callable[[Tensor], Tensor], batches: Iterable[Sequence[Any]], outputs: int) -> Iterator[Any]:
    """In parts, each of a bounded size however large the samples and however many the classes are."""
    for x, y, *_ in batches:
        if y is not None:
            size = min(rows_per_batch(tuple(x.shape[1:])), rows_per_batch((outputs,)))
            for samples, labels in zip(x.split(size), y.split(size), strict=True):
                yield predict(samples).cpu(), labels


def _foreign(counts: Mapping[str, int], classes: Sequence[str]) -> dict[str, int]:
    known = set(map(class_key, classes))
    return {name: count for name, count in counts.items() if count and class_key(name) not in known}


def _add_to_bins(bins: Tensor, probabilities: Tensor, happened: Tensor) -> None:
    """For each tenth of the probabilities: how many there are, their sum, and how many came true."""
    values = torch.stack([torch.ones_like(probabilities), probabilities, happened]).flatten(1).double()
    bins.index_add_(1, (values[1] * BINS).long().clamp(0, BINS - 1), values)


def _calibration(bins: Tensor) -> dict[str, Any]:
    count, promised, happened = bins[:, bins[0] > 0]
    curve = torch.stack([promised / count, happened / count, count], 1).tolist()
    return {"calibration_error": float((promised - happened).abs().sum() / count.sum()), "calibration": curve}


def _of_classes(pairs: Pairs, classes: Sequence[str], counts: Mapping[str, int]) -> Scores:
    """Calibration is that of the second class's probability, or with more classes that of the likeliest."""
    size = len(classes)
    tally = empty_tally(size)
    bins = torch.zeros(3, BINS, dtype=torch.float64)
    confusion = np.zeros((size, size), dtype=np.int32)
    for logits, y in pairs:
        known = (y >= 0) & (y < size)
        logits, truth = logits[known], y[known].long()
        add_to_tally(tally, logits, truth)
        np.add.at(confusion, (truth.numpy(), logits.argmax(1).numpy()), 1)
        judged = torch.ones_like(truth) if size == 2 else logits.argmax(1)
        _add_to_bins(bins, logits.softmax(1).gather(1, judged[:, None])[:, 0], (judged == truth).float())

    foreign = _foreign(counts, classes)
    foreign.pop("-1", None)  # scikit-learn's mark for a row without a label.
    if (values := scores_of(tally)) is None:
        note = f"The target is not scored: its labels ({listing(foreign)}) match none of {listing(classes)}."
        return Scores(None, [note] if foreign else [])
    values |= _calibration(bins)
    if not foreign:
        return Scores(values, [], confusion)
    present = [name for name, rows in zip(classes, tally[:, :2].sum(1), strict=True) if rows]
    wrong = sum(foreign.values())
    values["accuracy"] *= values["rows"] / (values["rows"] + wrong)
    values["balanced_accuracy"] *= len(present) / (len(present) + len(foreign))
    values["rows"] += wrong
    note = f"No source has the class {listing(foreign)}: {wrong:,} of the target's rows count as wrong."
    if shifted([*present, *foreign], classes):
        note += " One side numbers its classes from 0 and the other from 1, and they are matched by value."
    return Scores(values, [note], confusion)


def _of_labels(pairs: Pairs, classes: Sequence[str], counts: Mapping[str, int]) -> Scores:
    """Each label is scored on the rows that have it recorded."""
    tallies = [empty_tally(2) for _ in classes]
    bins = torch.zeros(3, BINS, dtype=torch.float64)
    rows = exact = 0
    for logits, y in pairs:
        truth = y[:, : len(classes)]
        recorded = ~truth.isnan()
        for tally, own, wanted, known in zip(tallies, logits.T, truth.T, recorded.T, strict=True):
            add_to_tally(tally, F.pad(own[known, None], (1, 0)), wanted[known].long())
        _add_to_bins(bins, logits[recorded].sigmoid(), truth[recorded])
        right = (((logits > 0) == truth) | ~recorded).all(1) & ~(y[:, len(classes) :] == 1).any(1)
        rows += int(recorded.any(1).sum())
        exact += int((right & recorded.any(1)).sum())

    outcomes = torch.stack([tally[:, :2] for tally in tallies]).double()  # By label, truth, and wrong or right.
    totals, positives = outcomes.sum((1, 2)), outcomes[:, 1].sum(1)
    notes = []
    if foreign := _foreign(counts, classes):
        notes.append(f"No source has the label {listing(foreign)}, so the model never predicts it.")
    if not positives.any():
        return Scores(None, notes)
    if absent := [name for name, total in zip(classes, totals, strict=True) if not total]:
        notes.append(f"No row has the label {listing(absent)} recorded, so the score leaves it out.")
    hits, errors = outcomes[:, 1, 1], outcomes[:, :, 0].sum(1)
    f1 = 2 * hits / (2 * hits + errors).clamp(min=1)
    by_label = {
        name: {"share": float(positives[place] / totals[place]), "f1": float(f1[place]), "auroc": own["auroc"]}
        for place, name in enumerate(classes)
        if (own := scores_of(tallies[place]))
    }
    aurocs = [each["auroc"] for each in by_label.values() if each["auroc"] is not None]
    values = {
        "rows": rows,
        "accuracy": 100 * (1 - float(errors.sum() / totals.sum())),
        "exact_match": 100 * exact / rows,
        "micro_f1": float(2 * hits.sum() / (2 * hits.sum() + errors.sum())),
        "macro_f1": float(f1[positives > 0].mean()),
        "auroc": sum(aurocs) / len(aurocs) if aurocs else None,
        **_calibration(bins),
        "labels": by_label,
    }
    return Scores(values, notes)


def _of_numbers(pairs: Pairs) -> Scores:
    sums = torch.zeros(6, dtype=torch.float64)
    origin = None
    random = torch.Generator().manual_seed(0)
    keys, shown = torch.empty(0), torch.empty(0, 2)
    for predicted, y in pairs:
        known = ~y[:, 0].isnan()
        if not known.any():
            continue
        predicted, y = predicted[known], y[known]
        origin = y.mean() if origin is None else origin  # Squares about a value near the mean keep their digits.
        error, centred = predicted - y, y - origin
        sums += torch.cat([torch.ones_like(y), error, error.abs(), error.square(), centred, centred.square()], 1).sum(0)
        keys, order = torch.cat([keys, torch.rand(len(y), generator=random)]).sort()
        keys = keys[:_SHOWN_ROWS]
        shown = torch.cat([shown, torch.cat([y, predicted], 1)])[order[:_SHOWN_ROWS]]
    if origin is None:
        return Scores()
    _, bias, absolute, squared, mean, second = (sums / sums[0]).tolist()
    r2 = 1 - squared / (second - mean**2) if second > mean**2 else None
    values = {"rows": int(sums[0]), "r2": r2, "rmse": squared**0.5, "mae": absolute, "bias": bias}
    notes = []
    if r2 is not None and r2 < -1 and sums[0] >= SMALLEST_GROUP:
        notes.append(
            f"R² is {r2:.3g}: the labels average {float(origin) + mean:.4g}, and the predictions "
            f"{float(origin) + mean + bias:.4g}. Look for a label in another unit, here or at a source."
        )
    return Scores(values, notes, pairs=shown.numpy())
