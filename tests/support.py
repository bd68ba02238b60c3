"""Small data sets, and ways to read them and run the command in this process."""

import contextlib
import io
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch

from fedrf.cli import main
from fedrf.data import store
from fedrf.data.formats.cells import natural
from fedrf.data.labels import Use
from fedrf.data.layout import Layout
from fedrf.data.options import ReadOptions
from fedrf.data.reader import Reader
from fedrf.data.schema import Schema, merge
from fedrf.data.site_data import FileData
from fedrf.data.stream import Stream
from fedrf.data.survey import survey
from fedrf.errors import InputError

QUICK = ("--rounds", 4, "--local-steps", 3, "--feature-dim", 16, "--num-frequencies", 32, "--quiet")
ODD_NAMES = {"sick": "=1+1", "well": "<b>$5 & $6</b>"}


def patients(rows=60, seed=0, shift=0.0):
    """Two unscaled measurements, a count, a text column and a label that follows from them."""
    random = np.random.default_rng(seed)
    sick = random.permutation(rows) % 2
    return pd.DataFrame(
        {
            "dose": (random.normal(size=rows) + 4 * sick + shift).round(4),
            "cost": (random.normal(2500, 400, rows)).round(2),
            "age": random.integers(20, 90, rows),
            "ward": random.permutation(np.resize(["east", "west", "Zürich"], rows)),
            "label": np.array(["well", "sick"])[sick],
        }
    )


def write_clients(folder, frames=None):
    frames = frames or {name: patients(seed=seed, shift=seed / 4) for seed, name in enumerate("abc")}
    folder.mkdir(exist_ok=True)
    for name, frame in frames.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    return folder


class Read(NamedTuple):
    x: torch.Tensor
    labels: list
    schema: Schema
    notes: list


def read_all(paths, image_size=8, **options):
    """What training would get from each of these sources."""
    with tempfile.TemporaryDirectory() as cache:
        clients = [FileData(Path(path), ReadOptions(**options), Path(cache), Use.TRAIN) for path in paths]
        schema, notes = merge({each.shards.path.name: each.survey.description for each in clients}, image_size)
        found = []
        for client in clients:
            batches = list(client.rows(schema).scan(1 << 20))
            labels = [schema.classes[y] for batch in batches for y in batch.y.tolist()]
            found.append(Read(torch.cat([batch.x for batch in batches]), labels, schema, notes + client.notes(schema)))
        return found


def _read_in_one_round(path, image_size=8, **options):
    """The rows and labels that a source of fedrf-once sums, under an invitation that it has made itself."""
    reader = Reader(Path(path), ReadOptions(**options))
    found = survey(reader, Use.NONE).description
    categories = {name: sorted(values, key=natural) for name, values in sorted(found.categories.items())}
    layout = Layout.of(found.columns or [], categories, 0 if found.columns else image_size)
    stream = Stream(reader, layout, reader.first.path, Use.TRAIN)
    x, y = (torch.cat(parts) for parts in list(zip(*stream.labelled(), strict=True))[:2])
    return x[:, : len(layout.numbers)] if layout.columns else x, [stream.labels.names[place] for place in y]


def read(path, **options):
    """What training in rounds gets from this source. One round must get the same rows, or the same refusal."""
    try:
        found = read_all([path], **options)[0]
    except InputError as refusal:
        with pytest.raises(InputError, match=f"{re.escape(str(refusal))}|cannot be read as"):
            _read_in_one_round(path, **options)
        raise
    x, labels = _read_in_one_round(path, **options)
    if len(x) <= store.SMALL_ROWS:  # A larger store is shuffled.
        assert labels == found.labels
        theirs = found.x[:, : x.shape[1]] + (torch.tensor(found.schema.offset) if found.schema.columns else 0)
        torch.testing.assert_close(x.where(x == x, theirs), theirs, check_dtype=False, rtol=1e-6, atol=0)
    return found


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
    return Outcome(status, out.getvalue(), err.getvalue())


def succeed(*arguments):
    outcome = command(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def refusal(*arguments):
    """The one line with which the command fails."""
    outcome = command(*arguments)
    errors = [line for line in outcome.err.splitlines() if not line.startswith("warning: ")]
    assert outcome.status in (1, 2), outcome
    assert len(errors) == 1, outcome.err
    assert errors[0].startswith("error: ")
    return errors[0]
