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
SKETCH, BOTH = "Σℓ, beside the pseudo-labels", "Σℓ alone"  # The second is measured without the pseudo-labels.
PSEUDO_LABELS = "Pseudo-labels, beside Σℓ"
# For each step, a name in fedrf and what takes its place.
STEPS: dict[str, tuple[str, object]] = {
    "Recentring": ("methods.plus.restandardise", lambda *_: None),
    "Neighbours": ("adaptation.pseudo_labels.neighbours_pay", lambda *_: False),
    "The sources' trial of neighbours": ("adaptation.pseudo_labels.neighbours_pay", lambda *_: True),
    "One-sided links": ("adaptation.neighbours.ONE_SIDED", 0.0),
    "Sharpening": ("adaptation.pseudo_labels.TEMPERATURE", 1.0),
    "Balancing within the errors": ("adaptation.pseudo_labels.pull_by_errors", lambda *_: 0.0),
    "Balancing of clusters": ("adaptation.pseudo_labels.pull_by_clusters", lambda *_: 0.0),
    PSEUDO_LABELS: ("methods.plus.FedRFPlus.pseudo_label_loss", lambda *_: 0.0),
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
    ("isolet", False): "ISOLET",
    ("activities-wide", False): "Activities, 270",
    ("activities-table", False): "Activities, 90",
    ("digits", False): "Digits",
}


class StepRun(NamedTuple):
    data: str
    target: str
    skewed: bool
    without: str


def perform_without(run: StepRun, root: Path, saved: WarmUps) -> float:
    change = (STEPS | IMAGE_STEPS).get(PSEUDO_LABELS if run.without == BOTH else run.without)
    settings = {"mmd_weight": 0.0} if run.without in (SKETCH, BOTH) else {}
    with patch(f"fedrf.{change[0]}", change[1]) if change else nullcontext():
        return perform(Run(run.data, run.target, 0, "fedrf-plus", skewed=run.skewed), root, saved, **settings)[
            "accuracy"
        ]


def run_steps(root: Path, results: Path) -> None:
    planned = [
        StepRun(data, target, skewed, without)
        for data, skewed in COLUMNS
        for target in client_names(root, data)
        for without in [NOTHING, SKETCH, BOTH, *STEPS, *(IMAGE_STEPS if data == "digits" else ())]
    ]
    for _, sharing in groupby(sorted(unfinished(planned, results)), lambda run: run[:2]):
        saved: WarmUps = {}
        for run in sharing:
            accuracy = perform_without(run, root, saved)
            append_row(run._asdict() | {"accuracy": accuracy}, results)
            print(*run, accuracy, flush=True)


def table(results: Path) -> str:
    """Markdown: the points of mean accuracy that are lost without each step."""
    runs = pd.read_csv(results).pivot(index=["data", "skewed", "target"], columns="without", values="accuracy")
    worth = runs.rsub(runs[NOTHING], axis=0).groupby(["data", "skewed"]).agg(lambda each: each.mean(skipna=False))
    if BOTH in worth:
        worth[BOTH] -= worth[PSEUDO_LABELS]
    columns = [each for each in COLUMNS if each in worth.index and worth.loc[each].count() > 1]
    lines = [["Points that `fedrf-plus` gains by", *(COLUMNS[each] for each in columns)]]
    for step in (each for each in [BOTH, SKETCH, *STEPS, *IMAGE_STEPS] if each in worth):
        lines.append([step, *(f"{value:+z.1f}" if pd.notna(value) else "" for value in worth.loc[columns, step])])
    return f"\n### What each step is worth\n\n{markdown(lines)}"
