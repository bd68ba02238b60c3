"""``fedrf predict``."""

import sys
from argparse import Namespace

from fedrf.cli.arguments import given
from fedrf.cli.output import output_file, say
from fedrf.data.options import ReadOptions
from fedrf.devices import choose_device
from fedrf.folder import files_of_run
from fedrf.predict import load
from fedrf.predictions import write_predictions


def predict(arguments: Namespace) -> None:
    id, prior = getattr(arguments, "id", ""), getattr(arguments, "prior", None)
    model = load(arguments.run).to(choose_device(getattr(arguments, "device", "auto")))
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
