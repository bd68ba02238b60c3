"""Small data sets, and ways to read them and run the command in this process."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from fedrf.cli import main
from fedrf.data.labels import Use
from fedrf.data.options import ReadOptions
from fedrf.data.schema import Schema, merge
from fedrf.data.site_data import FileData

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


def read(path, **options):
    return read_all([path], **options)[0]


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
