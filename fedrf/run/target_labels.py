"""``--target-labels train``: the last step of any method, at the target. It sends nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fedrf.adaptation.few_labels import FEWEST_ROWS, Correction, ModelSample, correct
from fedrf.errors import InputError
from fedrf.evaluation.intervals import Reservoir, score_with_intervals
from fedrf.evaluation.scoring import Scores, score
from fedrf.evaluation.trained_rows import digests_of

MOST_ROWS = 4096  # The labels correct a model and do not replace it, so a sample of them will do.
_MOST_OUTPUTS = 2**20

Read = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From samples to the input of the model's last layer, and to its outputs."""


class Taught(NamedTuple):
    """What the labels did.

    Attributes:
        scores: By cross-validation, so no row is scored by a model that has seen it.
        findings: The ``target_labels`` of result.json.
        digests: Of the rows that were trained on.
    """

    correction: Correction
    scores: Scores
    findings: dict[str, Any]
    digests: Tensor


def learn_from_labels(
    read: Read,
    batches: Iterable[Sequence[Any]],
    sample: ModelSample,
    task: str,
    classes: Sequence[str],
    counts: Mapping[str, int],
) -> Taught:
    """``batches`` and ``counts`` are as for ``score``."""
    kept = Reservoir(min(MOST_ROWS, max(256, _MOST_OUTPUTS // len(classes))))
    for x, y, *_ in batches:
        if y is None:
            continue
        if task == "classification":
            is_known = (y >= 0) & (y < len(classes))
        else:
            y = y.reshape(len(y), -1)[:, : len(classes)]
            is_known = ~y.isnan().all(1)
        if is_known.any():
            features, outputs = read(x)
            parts = features.cpu(), outputs.cpu().reshape(len(y), -1), y, digests_of(x)
            kept.add(*(part[is_known] for part in parts))
    if kept.seen < FEWEST_ROWS:
        raise InputError(
            f"--target-labels train needs {FEWEST_ROWS} rows or more with a label that the sources know, and the "
            f"target has {kept.seen}. Label more, or leave the flag out."
        )
    features, outputs, labels, digests = kept.columns
    labels = labels.long() if task == "classification" else labels.double()
    correction = correct(features, outputs, labels, ModelSample(sample.features.cpu(), sample.outputs.cpu()), task)

    # Rows of a class that no source has count as wrong, in their share of the sample.
    sampled = {name: round(count * len(labels) / kept.seen) for name, count in counts.items()}
    held_out = correction.held_out if task == "regression" else correction.held_out.float()
    scores = score_with_intervals(lambda found: found, [(held_out, labels)], task, classes, sampled)
    before = score(lambda found: found, [(outputs, labels)], task, classes, sampled).values or {}
    findings: dict[str, Any] = {"rows": len(labels), "weight": correction.weight, "scored_by": "cross-validation"}
    findings["without"] = {name: before[name] for name in ("accuracy", "r2", "micro_f1") if name in before}
    return Taught(correction, scores, findings, digests if correction.weight else digests[:0])
