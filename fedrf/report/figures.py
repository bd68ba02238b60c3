"""The report's figures, as SVG. They are drawn without pyplot, so that no window or global state is involved."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedrf.model.network import View

BLUE, ORANGE = "#1f6fb2", "#d9730d"
_PALETTE = matplotlib.colormaps["tab10"].colors  # type: ignore[attr-defined]
_OTHER = "#c4c8cc"
_MOST_POINTS = 1500
_STYLE: Any = {
    "svg.fonttype": "none",  # The browser has fonts for every script that a class name may be in.
    "svg.hashsalt": "fedrf",
    "text.parse_math": False,  # A class may be named $5-$10.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def _svg(draw: Callable[[Figure], None], height: float) -> str:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((9, height), layout="constrained")
        draw(figure)
        text = io.StringIO()
        figure.savefig(text, format="svg", dpi=160, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()


def curves(history: Sequence[dict[str, Any]]) -> str:
    """Loss and MMD by round, with the warm-up shaded."""
    warmup = sum(record["phase"] == "warm-up" for record in history)
    panels = {
        "Loss": {"source_loss": "sources", "target_loss": "target"},
        "MMD to the target": {"mmd": "mean of sources"},
    }

    def draw(figure: Figure) -> None:
        for axes, (title, lines) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            for (key, label), colour in zip(lines.items(), (BLUE, ORANGE), strict=False):
                if points := [(record["round"], record[key]) for record in history if record[key] is not None]:
                    marker = "." if len(points) < 60 else None
                    axes.plot(*zip(*points, strict=True), color=colour, label=label, marker=marker, markersize=4)
            if not axes.lines:
                axes.text(0.5, 0.5, "No sketches were sent.", ha="center", transform=axes.transAxes)
                axes.set_axis_off()
                continue
            if 0 < warmup < len(history):
                axes.axvspan(0.5, warmup + 0.5, color="#eef0f2", label="warm-up", linewidth=0)
            axes.set(title=title, xlabel="round", xlim=(0.5, len(history) + 0.5))
            axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()

    return _svg(draw, 2.8)


def predictions(values: np.ndarray, title: str, points: Sequence[Sequence[float]] | None, names: Sequence[str]) -> str:
    """A histogram of ``values`` and, if there are any, ``points`` that should lie on the diagonal."""
    values = values.astype(float)  # In float32, the margin around equal values would be lost to rounding.

    def draw(figure: Figure) -> None:
        histogram, *others = figure.subplots(1, 2 if points else 1, squeeze=False)[0]
        margin = 1e-3 * max(np.ptp(values), 1e-3 * np.abs(values).max(), 1e-9)  # All the values may be equal.
        histogram.hist(values, 30, range=(values.min() - margin, values.max() + margin), color=BLUE)
        histogram.set(xlabel=title, yticks=[])
        for axes in others:
            across, up = np.array(points)[:, :2].T
            axes.axline((across[0], across[0]), slope=1, color=_OTHER)
            axes.scatter(across, up, s=8 if len(up) > 100 else 30, color=BLUE, linewidths=0, rasterized=True)
            axes.set(xlabel=names[0], ylabel=names[1])

    return _svg(draw, 3.2)


def _plane(features: np.ndarray) -> np.ndarray:
    """The rows' first two principal components."""
    centred = features - features.mean(axis=0)
    directions = np.linalg.eigh(centred.T @ centred)[1][:, :-3:-1]
    return centred @ directions


def features(views: dict[str, View], classes: Sequence[str]) -> str:
    """The target's features in a plane, coloured by predicted class. The ten most frequent classes get a colour."""
    predicted = [np.asarray(view.predicted)[:_MOST_POINTS] for view in views.values()]
    counts = np.bincount(np.concatenate(predicted))
    frequent = sorted(number for number in np.argsort(-counts, kind="stable")[: len(_PALETTE)] if counts[number])
    colours = dict(zip(frequent, _PALETTE, strict=False))
    planes = [_plane(view.features[:_MOST_POINTS].double().numpy()) for view in views.values()]
    # Principal axes have no fixed sign or order, so rotate the last view to match the first.
    left, _, right = np.linalg.svd(planes[-1].T @ planes[0])
    planes[-1] = planes[-1] @ left @ right

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, len(views), sharex=True, sharey=True, squeeze=False)[0]
        for axes, title, plane, numbers in zip(panels, views, planes, predicted, strict=True):
            paint = [colours.get(number, _OTHER) for number in numbers]
            axes.scatter(*plane.T, c=paint, s=10, alpha=0.75, linewidths=0, rasterized=True)
            axes.set(title=title, xticks=[], yticks=[], aspect="equal")
            axes.spines[:].set_visible(False)
        handles = [panels[0].scatter([], [], color=colour, s=24) for colour in colours.values()]
        labels = ["".join(filter(str.isprintable, classes[number][:28])) for number in colours]
        figure.legend(handles, labels, loc="outside right center", title="predicted")

    return _svg(draw, 3.6)
