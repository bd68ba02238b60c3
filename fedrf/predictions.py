"""A model's predictions for files, as CSV."""

import csv
import logging
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import numpy as np

from fedrf.data.client_data import unseen_notes
from fedrf.data.reader import Reader
from fedrf.errors import InputError, listing
from fedrf.predict import Classifier

logger = logging.getLogger("fedrf")


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe precedes it."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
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

    return ["labels" if several else "class", *(f"p_{name}" for name in classes)], cells


def write_predictions(
    model: Classifier, path: Path, output: TextIO, *, id: str = "", prior: str | None = None, **options: Any
) -> tuple[int, str]:
    """Write a CSV line for each row of ``path``. Return their number, and what was read. See ``ReadOptions``."""
    reader, schema, prior = Reader(path, model._reading(options)), model._schema, model._checked_prior(prior)
    pads = options.get("missing") == "mean"  # Only on request, since a lost column is usually a mistake.
    keys = [id] if id else ["file"] if reader.first.image_paths else ["file", "row"] if path.is_dir() else ["row"]
    titles, cells = _outputs(model)
    header = [*map(_as_text, keys), *titles]
    # The writer quotes only the line breaks that its own line end has.
    writer = csv.writer(SimpleNamespace(write=lambda line: output.write(line[:-2] + "\n")), lineterminator="\r\n")
    written: dict[Path, int] = defaultdict(int)
    unseen: dict[str, set[str]] = defaultdict(set)
    filled = 0
    selection = schema.selection(id)._replace(several_labels=model._task == "multilabel")
    for shard, block in reader.blocks(selection, owner="the model", pads=pads):
        if block.ids is not None:
            names: Any = ([_as_text(name)] for name in block.ids)
        else:
            file = [_as_text(shard.path.relative_to(path).as_posix())] if path.is_dir() else []
            names = ([*file, row] for row in count(written.get(shard.path, 0)))
        for part in model._probabilities(block, prior):
            if not written:
                writer.writerow(header)
            written[shard.path] += len(part)
            writer.writerows([*name, *cells(row)] for row, name in zip(part.tolist(), names, strict=False))
        filled += 0 if schema.image_size else int(np.isnan(block.values).sum())
        for column, values in schema.unseen(block).items():
            unseen[column].update(sorted(values)[: max(0, 1000 - len(unseen[column]))])
    if not written:
        raise InputError(f"{path} has no rows.")
    filling = [f"{path}: filled in {filled:,} values that were missing or not numbers."] if filled else []
    if pads and (lacking := sorted(set(model.columns) - set(reader.first.columns or ()))):
        filling.append(f"{path} lacks the column {listing(lacking)}, so its rows count as gaps there.")
    for note in (*reader.notes, *filling, *unseen_notes(path, unseen)):
        logger.warning("%s", note)
    return sum(written.values()), reader.summary(model.columns)
