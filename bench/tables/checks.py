"""Two checks on the same data sets: a rehearsal's forecast beside the true score, and what fifty target labels gain."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch.utils.data import TensorDataset

import fedrf
from bench.tables.data import FOLDERS, LABELS, client_names, load
from bench.tables.report import TITLES, markdown
from bench.tables.runs import append_row, unfinished
from fedrf.config import ONE_ROUND, Config
from fedrf.run.coordinator import Job
from fedrf.run.rehearsal import Wishes, rehearse

LABELLED = 50
METHODS = (ONE_ROUND, Config.method)
ON_ARRAYS = [data for data in FOLDERS if data not in (*LABELS, "digits")]


class Check(NamedTuple):
    kind: str
    data: str
    target: str
    method: str


def planned_checks(root: Path, kind: str) -> list[Check]:
    """A rehearsal takes a run for each source, so only the first target of each data set gets one."""
    targets = {data: client_names(root, data)[: 1 if kind == "rehearsals" else None] for data in ON_ARRAYS}
    return [Check(kind, data, target, method) for method in METHODS for data in targets for target in targets[data]]


def run_checks(checks: list[Check], root: Path, results: Path) -> None:
    for check in unfinished(checks, results):
        outcome = _forecast(check, root) if check.kind == "rehearsals" else _with_labels(check, root)
        append_row(check._asdict() | outcome, results)
        print(*check, *outcome.values(), flush=True)


def _forecast(check: Check, root: Path) -> dict[str, Any]:
    names = [name for name in client_names(root, check.data) if name != check.target]
    sources = {name: root / FOLDERS[check.data] / f"{name}.npz" for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(clients=sources, target=names[0], out=Path(scratch), progress=False)
        (line,) = rehearse(job, wishes=Wishes([check.method]))["methods"]
    return {"score": round(line["score"], 2), "spread": round(line["spread"], 2)}


def _with_labels(check: Check, root: Path) -> dict[str, Any]:
    """The accuracy on all the other rows."""
    clients = load(root, check.data)
    x, y = clients[check.target].x, clients[check.target].y
    assert y is not None
    is_labelled = torch.randperm(len(y), generator=torch.Generator().manual_seed(0)) < LABELLED
    datasets = {name: TensorDataset(rows.x, torch.as_tensor(rows.y)) for name, rows in clients.items()}
    datasets[check.target] = TensorDataset(x, y.where(is_labelled, -1))
    config = Config(method=check.method, target_labels="train")
    model = fedrf.fit(datasets, target=check.target, config=config, progress=False).model
    is_right = model(x[~is_labelled]).argmax(1) == y[~is_labelled]
    return {"score": round(100 * float(is_right.float().mean()), 2), "spread": ""}


def tables(results: Path, runs: pd.DataFrame) -> str:
    """Markdown. ``runs`` has the true scores without labels."""
    plain = runs.query("seed == 0 and protocol == 'I' and not skewed and message_loss == 0")
    plain = plain[plain.num_frequencies == Config.num_frequencies]
    checks = pd.read_csv(results).merge(plain, on=["data", "target", "method"])
    means = plain.groupby(["data", "method"]).accuracy.mean()
    forecasts = [["Data", "Method", "Forecast", "Its target's score", "Mean over all targets"]]
    for each in checks[checks.kind == "rehearsals"].itertuples():
        scores = [
            f"{each.score:.1f} ± {each.spread:.1f}",
            f"{each.accuracy:.1f}",
            f"{means[each.data, each.method]:.1f}",
        ]
        forecasts.append([TITLES[str(each.data)], str(each.method), *scores])
    gains = [["Data", "Method", "Targets", "Without", f"With {LABELLED} labels", "Least gain"]]
    for (data, method), own in checks[checks.kind == "labels"].groupby(["data", "method"], sort=False):
        scores = [f"{own.accuracy.mean():.1f}", f"{own.score.mean():.1f}", f"{(own.score - own.accuracy).min():+z.1f}"]
        gains.append([TITLES[str(data)], str(method), str(len(own)), *scores])
    return f"\n### Rehearsals\n\n{markdown(forecasts)}\n### A few target labels\n\n{markdown(gains)}"
