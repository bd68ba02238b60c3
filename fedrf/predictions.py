"""A model's predictions for files, as CSV."""

import csv
import logging
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from fedrf.data.stream import Stream
from fedrf.errors import printable
from fedrf.predict import Classifier

logger = logging.getLogger("fedrf")


def _as_text(cell: str) -> str:
    """A terminal would obey a control character, and a spreadsheet run a formula that no apostrophe precedes."""
    cell = printable(cell, keep="\t\n")
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith("\t")
    return f"'{cell}" if is_formula and not re.fullmatch(r"[+-]\d*\.?\d+", cell) else cell


def _outputs(model: Classifier) -> tuple[list[str], Callable[[list[float]], list[str]]]:
    """The titles of the columns that the model fills, and the way from one row's numbers to their cells."""
    if model._task == "regression":
        return ["prediction"], lambda row: [f"{row[0]:.12g}"]
    classes, several = model.classes, model._task == "multilabel"
    texts = [_as_text(name) for name in classes]

    def cells(shares: list[float]) -> list[str]:
        if several:
            chosen = _as_text(";".join(name for name, share in zip(classes, shares, strict=True) if share > 0.5))
        else:
            chosen = texts[shares.index(max(shares))]
        return [chosen, *(f"{share:.7g}" for share in shares)]

    return ["labels" if several else "class", *(_as_text(f"p_{name}") for name in classes)], cells


def write_predictions(
    model: Classifier, stream: Stream, output: TextIO, id: str = "", prior: str | None = None
) -> None:
    """Write a CSV line for each row. ``id`` is the column that the stream takes the rows' names from."""
    path, prior = Path(stream.shards.path), model._checked_prior(prior)
    keys = (
        [id] if id else ["file"] if stream.shards.first.image_paths else ["file", "row"] if path.is_dir() else ["row"]
    )
    titles, cells = _outputs(model)
    writer = csv.writer(output, lineterminator="\n")
    written: dict[object, int] = defaultdict(int)
    for x, _, ids, file in stream:
        if not written:
            writer.writerow([*map(_as_text, keys), *titles])
        if ids is not None:
            names: Any = ([_as_text(name)] for name in ids)
        else:
            shard = [_as_text(Path(str(file)).relative_to(path).as_posix())] if path.is_dir() else []
            names = ([*shard, row] for row in count(written[file]))
        for part in model._probabilities(x, prior):
            writer.writerows([*name, *cells(row)] for row, name in zip(part.tolist(), names, strict=False))
        written[file] += len(x)
    for note in model._notes(stream):
        logger.warning("%s", note)
