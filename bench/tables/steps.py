"""What each step of ``fedrf-plus`` is worth: the same run, from the same warm-up, with that step taken out."""

from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pandas as pd

from bench.tables.data import client_names
from bench.tables.federation import WarmUps
from bench.tables.report import markdown
from bench.tables.runs import Run, append_row, perform, unfinished

NOTHING = "nothing"
# For each step, a name in fedrf and what takes its place.
STEPS: dict[str, tuple[str, object]] = {
    "Recentring": ("methods.plus.restandardise", lambda *_: None),
    "Neighbours": ("methods.plus.plan.propagate", lambda probabilities, _: probabilities),
    "One-sided links": ("adaptation.neighbours.ONE_SIDED", 0.0),
    "Sharpening": ("methods.plus.plan.TEMPERATURE", 1.0),
    "Balancing": ("methods.plus.plan.pull_to_sources", lambda *_: 0.0),
    "The MMD term": ("methods.plus.FedRFPlus.loss", lambda self, local, *_: self.pseudo_label_loss(local)),
}
IMAGE_STEPS: dict[str, tuple[str, object]] = {
    "Renewing the labels": ("methods.plus.STEPS_PER_PLAN", 10**9),
    "Harder images": ("methods.plus.STRONG_JITTER", 0.1),
}
COLUMNS = {
    ("resnet50", False): "ResNet-50",
    ("resnet50", True): "… skewed",
    ("surf", False): "SURF",
    ("surf", True): "… skewed",
    ("digits", False): "Digits",
}


class StepRun(NamedTuple):
    data: str
    target: str
    skewed: bool
    without: str


def run_steps(root: Path, results: Path) -> None:
    planned = [
        StepRun(data, target, skewed, without)
        for data, skewed in COLUMNS
        for target in client_names(root, data)
        for without in [NOTHING, *STEPS, *(IMAGE_STEPS if data == "digits" else ())]
    ]
    for (data, target), sharing in groupby(sorted(unfinished(planned, results)), lambda run: run[:2]):
        saved: WarmUps = {}
        for run in sharing:
            change = (STEPS | IMAGE_STEPS).get(run.without)
            with patch(f"fedrf.{change[0]}", change[1]) if change else nullcontext():
                accuracy = perform(Run(data, target, 0, "fedrf-plus", skewed=run.skewed), root, saved)["accuracy"]
            append_row(run._asdict() | {"accuracy": accuracy}, results)
            print(*run, accuracy, flush=True)


def table(results: Path) -> str:
    """Markdown: the points of mean accuracy that are lost without each step."""
    runs = pd.read_csv(results).pivot(index=["data", "skewed", "target"], columns="without", values="accuracy")
    worth = runs.rsub(runs[NOTHING], axis=0).groupby(["data", "skewed"]).mean()
    columns = [each for each in COLUMNS if each in worth.index]
    lines = [["Points that `fedrf-plus` gains by", *(COLUMNS[each] for each in columns)]]
    for step in (each for each in STEPS | IMAGE_STEPS if each in worth):
        lines.append([step, *(f"{value:+z.1f}" if pd.notna(value) else "" for value in worth.loc[columns, step])])
    return f"\n### What each step is worth\n\n{markdown(lines)}"
