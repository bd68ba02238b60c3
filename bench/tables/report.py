"""Tables and plots from the file of finished runs."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from bench.tables.plan import ADAPT, PLUS
from bench.tables.pooled import POOLED
from bench.tables.runs import DEFAULTS
from fedrf.config import ONE_ROUND
from fedrf.federation.messages import TRAFFIC_KINDS

TITLES = {
    "resnet50": "Office-Caltech10, ResNet-50 features",
    "surf": "Office-Caltech10, SURF",
    "gas": "Gas sensors",
    "isolet": "ISOLET",
    "activities-wide": "Activities, 270 columns",
    "activities-table": "Activities, 90 columns",
    "digits": "Digits",
    "adult": "Adult, 1,500 rows a site",
    "flights": "Flights, 1,500 rows a site",
}
ORDER = ["source-only", "adabn", "autodial", "f-dan", "f-dann", "fada", "fedrf-adapt", "fedrf-tca", "fedrf-plus"]
ORDER += [ONE_ROUND, *POOLED]
SETTINGS = ["method", "protocol", "skewed", "message_loss", "num_frequencies"]
PUBLISHED = {
    "resnet50": {
        "source-only": 85.6,
        "adabn": 85.7,
        "autodial": 85.9,
        "f-dan": 85.9,
        "f-dann": 86.3,
        "fada": 87.1,
        "fedrf-adapt": 93.1,
        "fedrf-adapt (II)": 93.2,
        "fedrf-adapt (III)": 92.1,
        "fedrf-tca (III)": 95.5,
    },
    "digits": {"f-dan": 67.7, "f-dann": 66.6, "fada": 73.6, "fedrf-adapt (III)": 73.2, "fedrf-tca (III)": 67.5},
}


def read_runs(results: Path) -> pd.DataFrame:
    """The runs, less those of any seed that has not finished all targets: a mean over some targets would mislead."""
    runs = pd.read_csv(results)
    finished = runs.groupby(["data", "seed", *SETTINGS]).target.transform("nunique")
    runs = runs[finished == runs.groupby("data").target.transform("nunique")].copy()
    runs["megabytes"] = runs[list(TRAFFIC_KINDS)].sum(axis=1) / 1e6
    runs["label"] = runs.method + runs.protocol.map({"I": "", "II": " (II)", "III": " (III)"})
    runs["rank"] = runs.method.map(ORDER.index)
    return runs.sort_values(["rank", "protocol"])


def _plain(runs: pd.DataFrame, *, skewed: bool = False, lost: float = 0.0) -> pd.DataFrame:
    usual = runs.num_frequencies == DEFAULTS.num_frequencies
    return runs[usual & (runs.skewed == skewed) & (runs.message_loss == lost)]


def markdown(lines: list[list[str]]) -> str:
    """A table whose first line is its header."""
    return "".join(f"| {' | '.join(line)} |\n" for line in [lines[0], ["---"] * len(lines[0]), *lines[1:]])


def _table(runs: pd.DataFrame, published: dict[str, float]) -> str:
    targets = sorted(runs.target.unique())
    header = ["Method", *(f"→ {name}" for name in targets), "Mean", "Seeds", "MB in all", "MB to align"]
    lines = [[*header, "Paper"] if published else header]
    for label, own in runs.groupby("label", sort=False):
        by_seed = own.groupby("seed").accuracy.mean()
        line = [label, *(f"{value:.1f}" for value in own.groupby("target").accuracy.mean()[targets])]
        line += [f"{by_seed.mean():.1f}" + (f" ± {by_seed.std():.1f}" if len(by_seed) > 1 else ""), str(len(by_seed))]
        line += [f"{own.megabytes.mean():.{0 if own.megabytes.mean() >= 10 else 2}f}", f"{own.sketch.mean() / 1e6:.2f}"]
        lines.append([*line, str(published.get(label, ""))] if published else line)
    return markdown(lines)


def tables(runs: pd.DataFrame) -> str:
    """Markdown: for each data set the main table, then those with a skewed target and with half the messages lost."""
    sections = []
    for data, title in TITLES.items():
        own = runs[runs.data == data]
        for suffix, chosen, published in [
            ("", _plain(own), PUBLISHED.get(data, {})),
            (", each target skewed", _plain(own, skewed=True), {}),
            (", half of all messages lost", _plain(own, lost=0.5), {}),
        ]:
            if len(chosen):
                sections.append(f"### {title}{suffix}\n\n{_table(chosen, published)}")
    return "\n".join(sections)


def plot_bytes(runs: pd.DataFrame, path: Path) -> None:
    titles = {data: title for data, title in TITLES.items() if (runs.data == data).any()}
    height = (len(titles) + 2) // 3
    figure = Figure(figsize=(13, 3.4 * height), layout="constrained")
    handles = {}
    labels = list(_plain(runs).label.unique())
    for place, (data, title) in enumerate(titles.items(), 1):
        axes = figure.add_subplot(height, 3, place)
        for label, own in _plain(runs[runs.data == data]).groupby("label", sort=False):
            marker = {ONE_ROUND: "*", PLUS["method"]: "P"}.get(label, "o" if label.startswith("fedrf") else "s")
            marker = "x" if label in POOLED else marker
            point, colour = (own.megabytes.mean(), own.accuracy.mean()), f"C{labels.index(label) % 10}"
            (handles[label],) = axes.plot(*point, ls="", ms=10, marker=marker, color=colour)
        axes.set(title=title, xlabel="All bytes sent (MB)", ylabel="Target accuracy (%)")
        axes.set(xscale="log", xlim=(0.03, 1000))
        axes.grid(alpha=0.3)
    figure.legend([handles[label] for label in labels], labels, loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def plot_sweep(runs: pd.DataFrame, setting: str, path: Path) -> None:
    """Accuracy on SURF, where the methods differ most, against ``num_frequencies`` or ``message_loss``."""
    runs = runs[(runs.data == "surf") & (runs.seed == 0) & (runs.protocol == "I") & ~runs.skewed]
    other = "message_loss" if setting == "num_frequencies" else "num_frequencies"
    swept = runs[runs[other] == getattr(DEFAULTS, other)]
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for method in (PLUS["method"], ADAPT["method"]):
        means = swept[swept.method == method].groupby(setting).accuracy.mean()
        if len(means) > 1:
            axes.plot(means.index, means.to_numpy(), "o-", label=method)
    axes.axhline(swept[swept.method == "source-only"].accuracy.mean(), color="grey", ls="--", label="source-only")
    if setting == "num_frequencies":
        axes.set_xscale("log", base=2)
    xlabel = "Frequencies N" if setting == "num_frequencies" else "Share of messages lost"
    axes.set(title=f"{TITLES['surf']}, seed 0", xlabel=xlabel, ylabel="Target accuracy (%)")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
