"""The final scores of each task, from one pass over the target's labelled rows."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedrf.data.schema import shifted
from fedrf.errors import listing
from fedrf.evaluation.scoring import add_to_tally, empty_tally, scores_of
from fedrf.once.labels import Labels
from fedrf.once.streams import Chunk, Stream, labelled

BINS = 10
_SHOWN_ROWS = 1500

Scored = tuple[dict[str, Any] | None, list[str]]


def score(predict: Callable[[Tensor], Tensor], stream: Stream, task: str, classes: list[str]) -> Scored:
    """The scores, or None without labels, and warnings."""
    labels = Labels(task, classes)
    outputs = (Chunk(predict(x), y) for x, y in labelled(stream(labels), Counter()))
    if task == "regression":
        return _of_numbers(outputs), []
    return (_of_classes if task == "classification" else _of_labels)(outputs, labels, classes)


def _add_to_bins(bins: Tensor, probabilities: Tensor, happened: Tensor) -> None:
    """For each tenth of the probabilities: how many there are, their sum, and how many came true."""
    values = torch.stack([torch.ones_like(probabilities), probabilities, happened]).flatten(1).double()
    bins.index_add_(1, (values[1] * BINS).long().clamp(max=BINS - 1), values)


def _calibration(bins: Tensor) -> dict[str, Any]:
    count, promised, happened = bins[:, bins[0] > 0]
    curve = torch.stack([promised / count, happened / count, count], 1).tolist()
    return {"calibration_error": float((promised - happened).abs().sum() / count.sum()), "calibration": curve}


def _of_classes(outputs: Iterable[Chunk], labels: Labels, classes: list[str]) -> Scored:
    """Calibration is that of the second class's probability, or with more classes that of the likeliest."""
    size, foreign = len(classes), Counter[str]()
    tally, bins = empty_tally(size), torch.zeros(3, BINS, dtype=torch.float64)
    confusion = torch.zeros(size, size, dtype=torch.int64)
    for logits, y in outputs:
        truth, names = y.argmax(1), labels.names
        foreign.update(names[place] for place in truth[truth >= size].tolist())
        logits, truth = logits[truth < size], truth[truth < size]
        add_to_tally(tally, logits, truth)
        confusion.index_put_((truth, logits.argmax(1)), torch.tensor(1), accumulate=True)
        judged = torch.ones_like(truth) if size == 2 else logits.argmax(1)
        _add_to_bins(bins, logits.softmax(1).gather(1, judged[:, None])[:, 0], (judged == truth).float())
    del foreign["-1"]  # scikit-learn's mark for a row without a label.
    if (scores := scores_of(tally)) is None:
        note = f"The target is not scored: its labels ({listing(foreign)}) match none of {listing(classes)}."
        return None, [note] * bool(foreign)
    present = [name for name, count in zip(classes, confusion.sum(1), strict=True) if count]
    scores["accuracy"] *= scores["rows"] / (scores["rows"] + foreign.total())
    scores["balanced_accuracy"] *= len(present) / (len(present) + len(foreign))
    scores["rows"] += foreign.total()
    note = f"No source has the class {listing(foreign)}: {foreign.total():,} of the target's rows count as wrong."
    if shifted([*present, *foreign], classes):
        note += " One side numbers its classes from 0 and the other from 1, and they are matched by value."
    return scores | _calibration(bins) | {"confusion": confusion.tolist()}, [note] * bool(foreign)


def _of_labels(outputs: Iterable[Chunk], labels: Labels, classes: list[str]) -> Scored:
    tallies, bins = [empty_tally(2) for _ in classes], torch.zeros(3, BINS, dtype=torch.float64)
    rows = exact = marks = 0
    for logits, y in outputs:
        truth = y[:, : len(classes)]
        for tally, own, known in zip(tallies, logits.T, truth.T, strict=True):
            add_to_tally(tally, F.pad(own[:, None], (1, 0)), known.long())
        _add_to_bins(bins, logits.sigmoid(), truth)
        right = ((logits > 0) == truth).all(1) & ~y[:, len(classes) :].any(1)
        rows, exact, marks = rows + len(y), exact + int(right.sum()), marks + int(truth.sum())
    foreign = labels.names[len(classes) :]
    notes = [f"No source has the label {listing(foreign)}, so the model never predicts it."] * bool(foreign)
    if not marks:
        return None, notes
    counts = torch.stack(tallies)[:, :, :2].double()
    hits, errors, positives = counts[:, 1, 1], counts[:, :, 0].sum(1), counts[:, 1].sum(1)
    f1, aurocs = 2 * hits / (2 * hits + errors).clamp(min=1), [(scores_of(each) or {})["auroc"] for each in tallies]
    defined = [auroc for auroc in aurocs if auroc is not None]
    by_label = zip(classes, (positives / rows).tolist(), f1.tolist(), aurocs, strict=True)
    return {
        "rows": rows,
        "accuracy": 100 * (1 - float(errors.mean()) / rows),
        "exact_match": 100 * exact / rows,
        "micro_f1": float(2 * hits.sum() / (2 * hits.sum() + errors.sum())),
        "macro_f1": float(f1[positives > 0].mean()),
        "auroc": sum(defined) / len(defined) if defined else None,
        **_calibration(bins),
        "labels": {name: {"share": share, "f1": each, "auroc": auroc} for name, share, each, auroc in by_label},
    }, notes


def _of_numbers(outputs: Iterable[Chunk]) -> dict[str, Any] | None:
    sums, origin, shown = torch.zeros(6, dtype=torch.float64), None, torch.empty(0, 2)
    random = torch.Generator().manual_seed(0)
    keys = torch.empty(0)
    for predicted, y in outputs:
        origin = y.mean() if origin is None else origin  # Squares about a value near the mean keep their digits.
        error, centred = predicted - y, y - origin
        sums += torch.cat([torch.ones_like(y), error, error.abs(), error.square(), centred, centred.square()], 1).sum(0)
        keys, kept = torch.cat([keys, torch.rand(len(y), generator=random)]).sort()
        keys, shown = keys[:_SHOWN_ROWS], torch.cat([shown, torch.cat([y, predicted], 1)])[kept[:_SHOWN_ROWS]]
    if origin is None:
        return None
    _, bias, absolute, squared, mean, second = (sums / sums[0]).tolist()
    r2 = 1 - squared / (second - mean**2) if second > mean**2 else None
    return {
        "rows": int(sums[0]),
        "r2": r2,
        "rmse": squared**0.5,
        "mae": absolute,
        "bias": bias,
        "pairs": shown.tolist(),
    }
