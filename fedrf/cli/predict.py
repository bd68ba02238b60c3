"""``fedrf predict``."""

import sys
from argparse import Namespace
from pathlib import Path

from fedrf.cli.arguments import given
from fedrf.cli.output import output_file, say
from fedrf.data.options import ReadOptions
from fedrf.devices import choose_device
from fedrf.folder import files_of_run
from fedrf.model.parts import import_parts
from fedrf.predict import Classifier, load
from fedrf.predictions import write_predictions


def model_of(arguments: Namespace) -> Classifier:
    """The run's model. Only ``--model`` names code, and never the file."""
    own = import_parts(getattr(arguments, "model", ""), folder=Path.cwd()).parts
    model = load(arguments.run, extractor=own.extractor, head=own.head)
    return model.to(choose_device(getattr(arguments, "device", "auto")))


def predict(arguments: Namespace) -> None:
    id, prior = getattr(arguments, "id", ""), getattr(arguments, "prior", None)
    model = model_of(arguments)
    stream = model._stream(arguments.input, given(arguments, ReadOptions), id=id)
    if "out" in arguments:
        claimed = output_file(arguments, arguments.input, stream.shards.options, *files_of_run(arguments.run))
        with claimed as partial, partial.open("w", encoding="utf-8", newline="") as file:
            write_predictions(model, stream, file, id, prior)
    else:
        write_predictions(model, stream, sys.stdout, id, prior)
    read = f"Read {arguments.input}: {stream.rows:,} rows, {stream.shards.summary(model.columns)}."
    if "out" in arguments:
        say(read, f"Wrote {stream.rows:,} predictions to {arguments.out}.")
    else:
        say(read, file=sys.stderr)
