"""The two figures of the manual. Ours are drawn solid, and the rivals dashed."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_STYLES = {
    "exact": ("#2e4057", "s-"),
    "landmarks": ("#d1495b", "o-"),
    "random frequencies": ("#edae49", "o-"),
    "one draw of frequencies": ("#edae49", ":"),
    "Gram formula": ("#8d96a3", "s--"),
    "subsamples": ("#00798c", "^--"),
    "blocks": ("#66a182", "v--"),
    "Nyström": ("#7b6d8d", "d--"),
    "first order": ("#8d96a3", "x--"),
}


def _panels(figure: Figure, table: pd.DataFrame, x: str, y: str, markers: bool) -> Iterator[Axes]:
    settings = table.groupby("setting", sort=False)
    for axes, (setting, part) in zip(figure.subplots(1, 2), settings, strict=True):
        for method, line in part.groupby("method", sort=False):
            colour, style = _STYLES[method]
            size = 0 if not markers else 10 if method == "landmarks" else 6
            axes.plot(line[x], 100 * line[y], style, color=colour, label=method, markersize=size, clip_on=not markers)
        axes.set(xscale="log", title=setting)
        axes.spines[["top", "right"]].set_visible(False)
        yield axes
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)


def tradeoff(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    for axes in _panels(figure, table, "ms", "gradient_error", markers=True):
        axes.set_yscale("symlog", linthresh=1, linscale=0.4)
        axes.set(xlabel="Forward + backward (ms)", ylabel="Error of the gradient (%)", ylim=(0, 600))
        axes.set_xticks([5, 10, 20, 50, 100, 200])
    figure.suptitle(f"ResNet-50 features, {table['rows'][0]} × 2048 a side. Lower left is better.", fontsize=10)
    return figure


def descent(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    for axes in _panels(figure, table, "s", "left", markers=False):
        axes.set(yscale="log", xlabel="Training time (s)", ylabel="Exact MMD that is left (%)")
        axes.set_ylim(top=200)
    figure.suptitle("Gradient descent on one side's rows. Lower is better.", fontsize=10)
    return figure
