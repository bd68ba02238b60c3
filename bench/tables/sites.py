"""Real tables, one Parquet file for each site, through the command line. Any method of ``fedrf train`` can be run."""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, roc_auc_score

from bench.tables.pooled import POOLED, for_tables
from bench.tables.report import markdown
from fedrf.cli import main
from fedrf.config import ONE_ROUND

DELTA = 1e-6
SEEDS = 3


class Table(NamedTuple):
    target: str
    label: str
    task: str = "classification"
    label_range: tuple[float, ...] = ()


TABLES = {
    "adult": Table("Local-gov", "income"),
    "flights": Table("LGA", "late"),
    "air": Table("Dingling", "PM2.5", "regression", (0, 500)),  # The top of the air quality index, in µg/m³.
}
# Each method, with the ε of its summaries (0 for none) and how many seeds it gets.
VARIANTS = [
    ("source-only", 0, 1),
    ("fedrf-plus", 0, 1),
    (ONE_ROUND, 0, SEEDS),
    (ONE_ROUND, 8, 1),
    (ONE_ROUND, 1, 1),
    *((name, 0, 1) for name in POOLED),
]


class TableRun(NamedTuple):
    data: str
    method: str
    epsilon: int
    seed: int


def planned_runs(root: Path) -> list[TableRun]:
    return [
        TableRun(data, method, epsilon, seed)
        for data, table in TABLES.items()
        for method, epsilon, seeds in VARIANTS
        for seed in range(seeds)
        if (root / "tables" / data).is_dir() and (table.task == "classification" or method in (ONE_ROUND, *POOLED))
    ]


def _fedrf(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if main([str(argument) for argument in arguments]):
            raise SystemExit(1)


def _federated(run: TableRun, target: Path, sources: list[Path], scratch: Path) -> tuple[np.ndarray, int]:
    """The target's predictions, or probabilities of the last class, and all bytes sent."""
    table, out = TABLES[run.data], scratch / "run"
    flags = "--label", table.label, "--missing", "mean", "--task", table.task, "--seed", run.seed
    if run.epsilon:
        _fedrf("invite", target, *flags, "--out", scratch / "invitation")
        private = ["--epsilon", run.epsilon, "--delta", DELTA]
        if table.label_range:
            private += ["--label-range", *table.label_range]
        for path in sources:
            _fedrf("summarize", path, "--invitation", scratch / "invitation", *private, "--out", scratch / path.stem)
        _fedrf("adapt", target, *(scratch / path.stem for path in sources), "--out", out)
    else:
        _fedrf(
            "train", target.parent, "--target", table.target, "--method", run.method, *flags, "--quiet", "--out", out
        )
    prior = ["--prior", "sources"] if table.task == "classification" else []
    _fedrf("predict", out, target, *prior, "--out", scratch / "predictions.csv")
    sent = sum(json.loads((out / "result.json").read_text())["traffic"].values())
    return pd.read_csv(scratch / "predictions.csv").iloc[:, -1].to_numpy(), sent


def _pooled(run: TableRun, target: Path, sources: list[Path]) -> tuple[np.ndarray, int]:
    table, rows = TABLES[run.data], pd.concat(map(pd.read_parquet, sources))
    labels = rows.pop(table.label)
    model, x = for_tables(run.method, table.task, run.seed).fit(rows, labels), pd.read_parquet(target)[rows.columns]
    predicted = model.predict(x) if table.task == "regression" else model.predict_proba(x)[:, -1]
    return predicted, sum(path.stat().st_size for path in sources)


def perform(run: TableRun, root: Path) -> dict[str, Any]:
    """AUROC or R², and the calibration error: the mean gap between probability and frequency, in ten bins."""
    table, folder = TABLES[run.data], root / "tables" / run.data
    target = folder / f"{table.target}.parquet"
    sources = sorted(set(folder.glob("*.parquet")) - {target})
    with tempfile.TemporaryDirectory() as scratch:
        pools = run.method in POOLED
        predicted, sent = _pooled(run, target, sources) if pools else _federated(run, target, sources, Path(scratch))
    truth, error = pd.read_parquet(target)[table.label], None
    if table.task == "regression":
        score = r2_score(truth, predicted)
    else:
        happened = (truth == truth.max()).to_numpy()
        gaps = np.bincount(np.minimum(10 * predicted, 9).astype(int), predicted - happened)
        score, error = roc_auc_score(happened, predicted), round(np.abs(gaps).sum() / len(truth), 4)
    return {"score": round(score, 4), "calibration_error": error, "bytes_per_source": sent // len(sources)}


def _with_spread(mean: float, deviation: float) -> str:
    """Runs that are missing have no mean, and a single one has no deviation."""
    return " ± ".join(f"{value:.3f}" for value in (mean, deviation) if np.isfinite(value))


def table(results: Path) -> str:
    """Markdown, with a row for each method."""
    runs = pd.read_csv(results)
    names = [data for data in TABLES if (runs.data == data).any()]
    kinds = {data: "R²" if TABLES[data].task == "regression" else "AUROC" for data in names}
    lines = [["Method", *(f"{data} → {TABLES[data].target}, {kinds[data]}" for data in names)]]
    lines[0] += ["Calibration error", "MB a source"]
    for (method, epsilon), own in runs.groupby(["method", "epsilon"], sort=False):
        scores = own.groupby("data").score.agg(["mean", "std"]).reindex(names).to_numpy()
        line = [f"{method}, ε = {epsilon}" if epsilon else str(method)]
        line += [_with_spread(mean, deviation) for mean, deviation in scores]
        means = own.groupby("data", sort=False)[["calibration_error", "bytes_per_source"]].mean()
        line.append(" / ".join(f"{value:.3f}" for value in means.calibration_error.dropna()))
        lines.append([*line, " / ".join(f"{value / 1e6:.2f}" for value in means.bytes_per_source)])
    return f"\n### Real tables\n\n{markdown(lines)}"
