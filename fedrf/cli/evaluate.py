"""``fedrf evaluate``."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

import torch

from fedrf import storage
from fedrf.cli.arguments import given
from fedrf.data.formats.cells import class_name
from fedrf.data.options import NO_LABEL, ReadOptions
from fedrf.data.rows import rows_per_batch
from fedrf.devices import choose_device
from fedrf.errors import InputError, printable
from fedrf.once.labels import Labels
from fedrf.once.scores import score
from fedrf.once.streams import Chunk, Files
from fedrf.predict import load
from fedrf.report.facts import scores_text

_FORMAT = storage.Format("evaluation")

logger = logging.getLogger("fedrf")


def evaluate(arguments: Namespace) -> None:
    model = load(arguments.run).to(choose_device(getattr(arguments, "device", "auto")))
    prior, flags = model._checked_prior(getattr(arguments, "prior", None)), given(arguments, ReadOptions)
    options = model._reading(flags)
    files = Files(arguments.input, replace(options, label=options.label.replace(NO_LABEL, "")), model._task)
    files.owner, files.pads = "the model", flags.get("missing") == "mean"
    if not files.has_labels:
        raise InputError(f"{arguments.input} has no labels to score. Name their column with --label.")

    def stream(labels: Labels) -> Iterator[Chunk]:
        size = rows_per_batch(model._schema.shape)
        for x, y in files.chunks(model._schema, labels, strict=True):
            yield from map(Chunk, x.split(size), y.split(size))

    classes = list(map(class_name, model.classes))
    with torch.no_grad():
        scores, notes = score(lambda x: model._stored_logits(x, prior), stream, model._task, classes)
    if scores is None:
        raise InputError(" ".join(notes) or f"No row of {arguments.input} has a label.")
    scores.pop("pairs", None)
    for note in (*files.reader.notes, *notes):
        logger.warning("%s", note)
    if getattr(arguments, "json", False):
        about = {"format_version": _FORMAT.version, "task": model._task, "prior": prior, "classes": model.classes}
        print(json.dumps(about | scores | {"warnings": notes}))
        return
    lines = {"Read": files.reader.summary(model.columns), "Score": scores_text(scores)}
    if "calibration_error" in scores:
        lines["Calibration error"] = f"{scores['calibration_error']:.3f}" + f", for --prior {prior}" * bool(prior)
    if len(confusion := scores.get("confusion", ())) <= 20:
        for place, row in enumerate(confusion):
            predicted = sum(each[place] for each in confusion)
            found = f"{row[place]:,} of {sum(row):,} found, {predicted - row[place]:,} others taken for it"
            lines[f"Class {printable(model.classes[place])}"] = found
    width = max(map(len, lines))
    print("\n".join(f"{name:<{width}}  {printable(text)}" for name, text in lines.items()))
