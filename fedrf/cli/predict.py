"""``fedrf predict``."""

import sys
from argparse import Namespace
from typing import Any

from fedrf import storage
from fedrf.cli.arguments import given
from fedrf.data.options import ReadOptions
from fedrf.devices import choose_device
from fedrf.errors import printable
from fedrf.predict import load
from fedrf.predictions import write_predictions


def predict(arguments: Namespace) -> None:
    options: dict[str, Any] = given(arguments, ReadOptions) | {
        "id": getattr(arguments, "id", ""),
        "prior": getattr(arguments, "prior", None),
    }
    if "out" in arguments:
        storage.make_way(arguments.out, overwrite=getattr(arguments, "overwrite", False))
    model = load(arguments.run).to(choose_device(getattr(arguments, "device", "auto")))
    if "out" not in arguments:
        count, read = write_predictions(model, arguments.input, sys.stdout, **options)
        print(printable(f"Read {arguments.input}: {count:,} rows, {read}."), file=sys.stderr)
        return
    with storage.replacing(arguments.out) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        count, read = write_predictions(model, arguments.input, file, **options)
    print(printable(f"Read {arguments.input}: {count:,} rows, {read}."))
    print(f"Wrote {count:,} predictions to {arguments.out}.")
