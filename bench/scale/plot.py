"""Where the loop's time goes, from scale_throughput.csv."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

_PHASES = {
    "loading": ("loading", "#d9730d"),
    "sketch_forward": ("sketch, forward", "#1f6fb2"),
    "backward": ("backward, sketch included", "#8db8dc"),
    "other": ("extractor, classifier, Adam, messages", "#c4c8cc"),
}


def plot(results: Path, path: Path) -> None:
    table = pd.read_csv(results / "scale_throughput.csv")[::-1]
    names, per_row = table.method + ", " + table.sketch, 1e6 / table.rows_per_s
    figure = Figure((8, 2.9), layout="constrained")
    axes = figure.subplots()
    left = 0 * per_row
    for phase, (label, colour) in _PHASES.items():
        bars = axes.barh(names, width := per_row * table[f"{phase}_share"], left=left, label=label, color=colour)
        left += width
    axes.bar_label(bars, [f"{rate:,.0f} rows/s" for rate in table.rows_per_s.round(-3)], padding=4)
    first = table.iloc[0]
    axes.set(xlabel="µs per row", xlim=(0, 1.25 * per_row.max()))
    axes.set_title(f"Batch {first.batch:,}, width {first.width}, N = {first.num_frequencies}, {first.threads} threads")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=130)
