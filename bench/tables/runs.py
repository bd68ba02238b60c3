"""One run of one method, and the file of finished runs that makes the benchmark resumable."""

import csv
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bench.federation import bare
from bench.tables.baselines import BASELINES, LOCKSTEP, METHODS
from bench.tables.data import load, skewed
from bench.tables.federation import WarmUps, num_classes, warmed_up
from bench.tables.pooled import POOLED, fitted_to_arrays
from fedrf.config import ONE_ROUND, Config
from fedrf.data.rows import TensorRows
from fedrf.federation.messages import TRAFFIC_KINDS
from fedrf.methods import method_of
from fedrf.run import coordinator
from fedrf.train import train

DEFAULTS = Config()
# Protocol III needs more than T_C = 100 rounds to mean anything, so a round is a single step, as in FedRF-Adapt.
SINGLE_STEPS: dict[str, Any] = {"local_steps": 1, "rounds": DEFAULTS.rounds * DEFAULTS.local_steps, "warmup": 0.5}

AnyRun = TypeVar("AnyRun", bound=tuple)


class Run(NamedTuple):
    """What sets a run apart from the defaults. These are the first columns of the results."""

    data: str
    target: str
    seed: int
    method: str
    protocol: str = "I"
    skewed: bool = False
    message_loss: float = 0.0
    num_frequencies: int = DEFAULTS.num_frequencies

    def config(self) -> Config:
        return Config(
            method="source-only" if self.method in BASELINES else self.method,
            protocol=self.protocol,
            seed=self.seed,
            message_loss=self.message_loss,
            num_frequencies=self.num_frequencies,
            **(SINGLE_STEPS if self.protocol == "III" else {}),
        )


def perform(run: Run, root: Path, saved: WarmUps, **settings: Any) -> dict[str, Any]:
    """The target's accuracy after the last round, and all bytes sent. ``settings`` are for a run in rounds."""
    clients = dict(load(root, run.data))
    if run.skewed:
        clients[run.target] = skewed(clients[run.target], num_classes(clients, run.target))
    if run.method in POOLED:
        return _pooled(run, root, clients)
    if run.method == ONE_ROUND:
        return _from_files(run, clients)
    federation = warmed_up(
        clients, run.target, METHODS.get(run.method, method_of)(replace(run.config(), **settings)), saved
    )
    if run.method in LOCKSTEP:
        LOCKSTEP[run.method](federation)
    else:
        for _ in train(*federation):
            pass
    accuracy = bare.accuracy(federation.engine.clients[run.target].model, clients[run.target])
    traffic = federation.server.channel.traffic
    return {"accuracy": round(accuracy, 2), **{kind: traffic[kind] for kind in TRAFFIC_KINDS}}


def _pooled(run: Run, root: Path, clients: dict[str, TensorRows]) -> dict[str, Any]:
    """What it sends is the sources' rows, in float32."""
    model, target = fitted_to_arrays(run.method, root, run.data, run.target, run.seed), clients[run.target]
    sent = sum(rows.x.nbytes for name, rows in clients.items() if name != run.target)
    accuracy = 100 * model.score(target.x.numpy(), np.asarray(target.y))
    return {"accuracy": round(accuracy, 2), **dict.fromkeys(TRAFFIC_KINDS, 0), "other": sent}


def _from_files(run: Run, clients: dict[str, TensorRows]) -> dict[str, Any]:
    """As ``fedrf train`` does it, so that what the coordinator passes on is counted, as it is for the other methods."""
    with tempfile.TemporaryDirectory() as scratch:
        paths = {name: Path(scratch, f"{name}.npz") for name in clients}
        for name, rows in clients.items():
            np.savez(paths[name], x=rows.x, y=np.asarray(rows.y))
        job = coordinator.Job(clients=paths, target=run.target, out=Path(scratch, "run"), config=run.config())
        result = coordinator.run(job)
    assert result is not None
    return {
        "accuracy": round(result["target_accuracy"], 2),
        **{kind: result["traffic"][kind] for kind in TRAFFIC_KINDS},
    }


def unfinished(runs: Iterable[AnyRun], results: Path) -> list[AnyRun]:
    """The runs that ``results`` lacks, each once."""
    runs = list(dict.fromkeys(runs))
    rows = csv.reader(results.read_text().splitlines()) if results.exists() and runs else ()
    done = {tuple(row[: len(runs[0])]) for row in rows}
    return [run for run in runs if tuple(map(str, run)) not in done]


def append_row(row: dict[str, Any], results: Path) -> None:
    """A line at a time, so that an interrupted benchmark loses one run at most."""
    results.parent.mkdir(parents=True, exist_ok=True)
    with results.open("a", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)
