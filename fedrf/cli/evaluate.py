"""``fedrf evaluate``."""

import json
from argparse import Namespace

from fedrf import storage
from fedrf.cli.arguments import given
from fedrf.cli.output import say_table, warn
from fedrf.cli.predict import model_of
from fedrf.data.labels import Use
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError
from fedrf.evaluation.intervals import intervals_text, score_with_intervals
from fedrf.evaluation.trained_rows import UntrainedRows
from fedrf.report.facts import scores_text

_FORMAT = storage.Format("evaluation")
_MOST_LISTED_CLASSES = 20


def evaluate(arguments: Namespace) -> None:
    model = model_of(arguments)
    prior = model._checked_prior(getattr(arguments, "prior", None))
    stream = model._stream(arguments.input, given(arguments, ReadOptions), Use.SCORE)
    if not stream.shards.first.label:
        raise InputError(f"{arguments.input} has no labels to score. Name their column with --label.")
    untrained = UntrainedRows(arguments.run)
    batches = untrained.of(stream.labelled(), model._schema.expand)
    scores = score_with_intervals(
        lambda x: model._stored_logits(x, prior), batches, model._task, model.classes, stream.labels.counts
    )
    if scores.values is None and untrained.left_out:
        raise InputError(
            f"The model was trained on the labelled rows of {arguments.input}, so they cannot score it. Give other "
            "rows, or read the score by cross-validation in result.json."
        )
    if scores.values is None:
        raise InputError(" ".join(scores.notes) or f"No row of {arguments.input} has a label.")
    notes = [*model._notes(stream), *scores.notes]
    if untrained.left_out:
        notes.append(f"The score leaves out {untrained.left_out:,} rows whose labels the model was trained on.")
    warn(notes)
    if getattr(arguments, "json", False):
        about = {"format_version": _FORMAT.version, "task": model._task, "prior": prior, "classes": model.classes}
        print(json.dumps(about | (scores.as_json() or {}) | {"warnings": notes}))
        return
    lines = {"Read": stream.shards.summary(model.columns), "Score": scores_text(scores.values)}
    lines["95% intervals"] = intervals_text(scores.values["intervals"])
    if "calibration_error" in scores.values:
        assumed = f", for --prior {prior}" if prior else ""
        lines["Calibration error"] = f"{scores.values['calibration_error']:.3f}{assumed}"
    if (confusion := scores.confusion) is not None and len(confusion) <= _MOST_LISTED_CLASSES:
        for place, name in enumerate(model.classes):
            hits, rows, predicted = confusion[place, place], confusion[place].sum(), confusion[:, place].sum()
            lines[f"Class {name}"] = f"{hits:,} of {rows:,} found, {predicted - hits:,} others taken for it"
    say_table(lines)
