"""Draw the sketch rows of a benchmark's CSV: time and memory against whichever size it sweeps."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_LABELS = {"compile": "torch.compile", "compile tf32": "torch.compile, TF32", "keops": "KeOps", "sklearn": "RBFSampler"}
_COLOURS = {"fedrf": "#d1495b", "compile": "#00798c", "compile tf32": "#66a182", "eager": "#8d96a3", "keops": "#edae49"}


def _bars(axes: Axes, rows: pd.DataFrame, column: str, title: str) -> None:
    table = rows.pivot_table(index=["dim", "n", "num_frequencies"], columns="entry", values=column, sort=False)
    width = 0.84 / len(table.columns)
    for place, entry in enumerate(table.columns):
        positions = [index + (place + 0.5) * width - 0.42 for index in range(len(table))]
        bars = axes.bar(
            positions, table[entry], width, label=_LABELS.get(entry, entry), color=_COLOURS.get(entry, "#2e4057")
        )
        axes.bar_label(
            bars, fmt=lambda value: f"{value:.0f}" if value >= 10 else f"{value:.2g}", fontsize=6.5, padding=1
        )
    several = rows["num_frequencies"].nunique() > 1
    names = [f"dim {dim}\nn = {n:,}" + (f"\nN = {count}" if several else "") for dim, n, count in table.index]
    axes.set_xticks(range(len(table)), names, fontsize=8)
    axes.set_title(title, fontsize=10, loc="left")
    axes.spines[["top", "right"]].set_visible(False)


def draw(rows: pd.DataFrame) -> Figure:
    clock = "device_ms" if rows["device_ms"].notna().any() else "wall_ms"
    rows = rows.assign(time=rows[clock].fillna(rows["wall_ms"]))
    dtypes = rows.groupby("dtype", sort=False)
    figure = Figure(figsize=(13, 0.6 + 3.2 * len(dtypes)), layout="constrained")
    for panels, (dtype, part) in zip(figure.subplots(len(dtypes), 3, squeeze=False), dtypes, strict=True):
        both = part[part["pass"] != "forward"]
        _bars(panels[0], both, "time", f"Forward + backward, {dtype} (ms)")
        _bars(panels[1], part[part["pass"] == "forward"], "time", "Forward (ms)")
        _bars(panels[2], both, "peak_mib", "Extra memory, forward + backward (MiB)")
    entries = {label: bar for axes in figure.axes for bar, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=6, frameon=False)
    first = rows.iloc[0]
    figure.suptitle(
        f"The sketch on {first['hardware']}, {first['threads']} threads, torch {first['torch']}. Lower is better."
    )
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--out", type=Path, help="default: beside the CSV, as .png")
    args = parser.parse_args(arguments)
    rows = pd.read_csv(args.csv, dtype={"torch": str})
    # A peer that was given fewer rows has no ratio.
    rows = rows[(rows["case"] == "sketch") & rows["ratio"].notna() & (rows["entry"] != "geomloss exact")]
    if rows.empty:
        parser.error(f"{args.csv} has no measured rows of the sketch suite")
    out = args.out or args.csv.with_suffix(".png")
    draw(rows).savefig(out, dpi=110)
    print(f"Wrote {out}.")


if __name__ == "__main__":
    main()
