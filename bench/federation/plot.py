"""The figures of docs/traffic.md and docs/privacy.md."""

from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

from bench.federation import leakage

BLUE, ORANGE, GREY = "#1f6fb2", "#d9730d", "#8a9096"
SHOWN = 10


def growth(results: Path, path: Path) -> None:
    rows, clients = (pd.read_csv(results / f"federation_{name}.csv") for name in ("rows", "clients"))
    figure = Figure((8.5, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.loglog(rows["rows"], rows["fdan_bytes"], "o-", color=ORANGE, label="f-DAN, features of one pass")
    left.loglog(rows["rows"], rows["bytes"], "o-", color=BLUE, label="fedrf, all of one round")
    left.loglog(rows["rows"], rows["sketch_bytes"], "o--", color=BLUE, label="its sketches")
    left.set(xlabel="rows per client", ylabel="bytes")
    right.loglog(clients["clients"], clients["clients_s"], "o-", color=BLUE, label="all clients")
    right.loglog(clients["clients"], clients["server_s"], "o-", color=ORANGE, label="server")
    line = clients["clients"] * (clients["clients_s"] / clients["clients"]).median() / 2
    right.loglog(clients["clients"], line, ":", color=GREY, label="linear")
    right.set(xlabel="clients", ylabel="CPU seconds per round")
    for axes in (left, right):
        axes.legend(frameon=False, fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def digits(path: Path) -> None:
    """Rows, and what is rebuilt from nothing but their sketch."""
    torch.manual_seed(0)
    setting = leakage.pixels()
    figure = Figure((8.5, 2.2), layout="constrained")
    sizes = (1, 10, 100)
    for axes, size in zip(figure.subplots(1, 3, width_ratios=[1, SHOWN, SHOWN]), sizes, strict=True):
        rows = setting.private[size : 2 * size]
        guesses, _ = leakage.match(setting, rows, leakage.reconstruct(setting, setting.sketch(rows), size))
        tiles = torch.nn.functional.pad(torch.stack([rows, guesses])[:, :SHOWN].unflatten(2, (8, 8)), (1, 1, 1, 1))
        axes.imshow(tiles.permute(0, 2, 1, 3).flatten(2).flatten(0, 1), cmap="gray_r", vmin=0, vmax=16)
        axes.set(title="1 row" if size == 1 else f"{size} rows", xticks=[], yticks=[])
        axes.spines[:].set_visible(False)
    figure.axes[0].set_yticks([4.5, 14.5], ["private", "rebuilt"])
    figure.axes[0].tick_params(length=0)
    figure.savefig(path, dpi=130, bbox_inches="tight")
