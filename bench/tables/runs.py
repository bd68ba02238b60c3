"""One run of one method, and the file of finished runs that makes the benchmark resumable."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from bench.tables.baselines import BASELINES, LOCKSTEP, METHODS
from bench.tables.data import load, skewed
from bench.tables.federation import WarmUps, num_classes, warmed_up
from fedrf.config import Config
from fedrf.federation.messages import TRAFFIC_KINDS
from fedrf.methods import method_of
from fedrf.model.scoring import score
from fedrf.train import train

DEFAULTS = Config()
# Protocol III needs more than T_C = 100 rounds to mean anything, so a round is a single step, as on the slides.
SINGLE_STEPS: dict[str, Any] = {"local_steps": 1, "rounds": DEFAULTS.rounds * DEFAULTS.local_steps, "warmup": 0.5}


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


def perform(run: Run, root: Path, saved: WarmUps) -> dict[str, Any]:
    """The target's accuracy after the last round, and all bytes sent."""
    clients = dict(load(root, run.data))
    if run.skewed:
        clients[run.target] = skewed(clients[run.target], num_classes(clients, run.target))
    federation = warmed_up(clients, run.target, METHODS.get(run.method, method_of)(run.config()), saved)
    if run.method in LOCKSTEP:
        LOCKSTEP[run.method](federation)
    else:
        for _ in train(*federation):
            pass
    scores = score(federation.engine.clients[run.target].model, clients[run.target])
    assert scores is not None
    traffic = federation.server.channel.traffic
    return {"accuracy": round(scores["accuracy"], 2), **{kind: traffic[kind] for kind in TRAFFIC_KINDS}}


def unfinished(runs: Iterable[Run], results: Path) -> list[Run]:
    """The runs that ``results`` lacks, each once."""
    rows = csv.reader(results.read_text().splitlines()) if results.exists() else ()
    done = {tuple(row[: len(Run._fields)]) for row in rows}
    return [run for run in dict.fromkeys(runs) if tuple(map(str, run)) not in done]


def append_row(row: dict[str, Any], results: Path) -> None:
    """A line at a time, so that an interrupted benchmark loses one run at most."""
    results.parent.mkdir(parents=True, exist_ok=True)
    with results.open("a", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)
