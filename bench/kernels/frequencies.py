"""What orthogonal frequencies buy: errors against the exact MMD, the time that they take, and a training run.

python -m bench.kernels.frequencies errors DATA    # DATA is Office-Caltech10's folder; see docs/choosing.md
python -m bench.kernels.frequencies tradeoff DATA
python -m bench.kernels.frequencies training DATA
"""

import argparse
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fedrf_kernels as fk

from .measure import wall_ms

SAMPLINGS = ("independent", "orthogonal")
DOMAINS = ("amazon", "caltech", "dslr", "webcam")
Loss = Callable[[Tensor, Tensor], Tensor]
Row = dict[str, Any]


def _load(data: Path, name: str) -> tuple[Tensor, Tensor]:
    file = np.load(data / f"{name}.npz")
    order = torch.randperm(len(file["y"]), generator=torch.Generator().manual_seed(0))
    return torch.tensor(file["x"]).float()[order], torch.tensor(file["y"])[order]


def _step(loss: Loss, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    value = loss(x, y)
    return value.detach().double(), torch.autograd.grad(value, x)[0].double()


def _errors(
    x: Tensor, y: Tensor, sigma: float, count: int, sampling: str, seeds: int, exact: tuple[Tensor, Tensor]
) -> Row:
    loss = partial(fk.rf_mmd, bandwidth=sigma, num_frequencies=count, sampling=sampling)
    results = [_step(partial(loss, seed=seed), x, y) for seed in range(seeds)]
    values = torch.stack([value / exact[0] - 1 for value, _ in results])
    gradients = torch.stack([(gradient - exact[1]).norm() / exact[1].norm() for _, gradient in results])
    figures = (
        values.square().mean().sqrt(),
        gradients.square().mean().sqrt(),
        values.mean(),
        values.std() / seeds**0.5,
    )
    return dict(zip(("value_error", "gradient_error", "bias", "bias_error"), map(float, figures), strict=True))


def errors(data: Path) -> Iterator[Row]:
    def normal(dim: int) -> list[Tensor]:
        return [torch.randn(256, dim) + shift for shift in (0, 0.25)]

    def real(folder: str) -> list[Tensor]:
        return [_load(data, f"{folder}/{name}")[0][:256] for name in ("amazon", "webcam")]

    one_hot = [torch.eye(300)[torch.randint(top, (256,))] for top in (300, 100)]
    cases = [
        ("normal", normal(2), (1024,), (1, 0.1)),
        ("normal", normal(16), (16, 1024), (1,)),
        ("normal", normal(64), (1024,), (1, 0.25)),
        ("normal", normal(256), (256, 1024), (1,)),
        ("normal", normal(1100), (1100,), (1,)),
        ("one-hot", one_hot, (1024,), (1, 0.5, 0.1, 0.01, 0.008)),
        ("SURF", real("surf-npz"), (1024,), (1,)),
        ("ResNet-50", real("resnet50"), (1024, 2048, 8192), (1,)),
    ]
    for name, (x, y), counts, factors in cases:
        for count, factor in itertools.product(counts, factors):
            sigma = factor * float(fk.median_bandwidth(x, y))
            exact = _step(partial(fk.mmd, bandwidth=sigma), x.double(), y.double())
            for sampling in SAMPLINGS:
                seeds = 1000 if sampling == "orthogonal" else max(16, min(200, 2**26 // (count * x.shape[1])))
                case = {"data": name, "dim": x.shape[1], "num_frequencies": count, "medians": factor}
                yield (
                    case | {"sampling": sampling, "seeds": seeds} | _errors(x, y, sigma, count, sampling, seeds, exact)
                )


def tradeoff(data: Path) -> Iterator[Row]:
    sides = [_load(data, f"resnet50/{name}")[0] for name in ("amazon", "caltech")]
    for rows in (128, 958):
        x, y = (side[:rows] for side in sides)
        sigma = float(fk.median_bandwidth(x, y))
        exact = _step(partial(fk.mmd, bandwidth=sigma), x.double(), y.double())
        for sampling, count in [
            ("exact", 0),
            *itertools.product(SAMPLINGS, (1024, 2048, 4096, 8192)),
            ("orthogonal", 32_768),
        ]:
            loss = (
                fk.RFMMDLoss(num_frequencies=count, bandwidth=sigma, sampling=sampling)
                if count
                else partial(fk.mmd, bandwidth=sigma)
            )
            times = [wall_ms(partial(_step, loss, x, y), x.device) for _ in range(10)]
            error = _errors(x, y, sigma, count, sampling, 2, exact)["gradient_error"] if count else 0.0
            yield {
                "rows": rows,
                "method": sampling,
                "num_frequencies": count,
                "ms": statistics.median(times[1:]),
                "gradient_error": error,
            }


def draw(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 3.7), layout="constrained")
    colours = {"exact": "#2e4057", "independent": "#8d96a3", "orthogonal": "#d1495b"}
    for axes, (rows, part) in zip(figure.subplots(1, 2, sharey=True), table.groupby("rows"), strict=True):
        for method, line in part.groupby("method"):
            axes.plot(
                line["ms"], 100 * line["gradient_error"], "o-", color=colours[method], label=method, clip_on=False
            )
            for row in line[line["num_frequencies"] > 0].itertuples():
                place = {"xytext": (5, 3), "textcoords": "offset points", "fontsize": 8}
                axes.annotate(f"{row.num_frequencies:,}", (row.ms, 100 * row.gradient_error), **place)
        axes.set(xscale="log", xlabel="Forward + backward (ms)", ylim=(0, 175), title=f"{rows} rows a side")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Error of the gradient (%)")
    figure.axes[0].legend(frameon=False)
    figure.suptitle("ResNet-50 features, 2048 wide. Points are labelled with N; lower left is better.", fontsize=10)
    return figure


def _adapt(source: tuple[Tensor, Tensor], target: Tensor, loss: Loss | None) -> nn.Module:
    """A residual adapter keeps all 2048 columns, and the loss sees them all."""
    torch.manual_seed(0)
    adapter, classifier = nn.Sequential(nn.Linear(2048, 64), nn.ReLU(), nn.Linear(64, 2048)), nn.Linear(2048, 10)
    optimizer = torch.optim.Adam([*adapter.parameters(), *classifier.parameters()], 1e-3, fused=True)
    for _ in range(200):
        rows = torch.randint(len(source[0]), (64,))
        pooled = torch.cat([source[0][rows], target[torch.randint(len(target), (64,))]])
        x, y = (pooled + adapter(pooled)).chunk(2)
        value = nn.functional.cross_entropy(classifier(x), source[1][rows]) + (0 if loss is None else 3 * loss(x, y))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        if isinstance(loss, fk.RFMMDLoss):
            loss.resample()
    return nn.ModuleList([adapter, classifier])


def training(data: Path) -> Iterator[Row]:
    domains = {name: _load(data, f"resnet50/{name}") for name in DOMAINS}
    for source, target in itertools.permutations(DOMAINS, 2):
        orthogonal = fk.RFMMDLoss(num_frequencies=2048, sampling="orthogonal")
        for name, loss in (("none", None), ("exact", fk.mmd), ("orthogonal", orthogonal)):
            start, (x, labels) = time.perf_counter(), domains[target]
            adapter, classifier = _adapt(domains[source], x, loss).children()
            accuracy = 100 * float((classifier(x + adapter(x)).argmax(1) == labels).float().mean())
            yield {
                "source": source,
                "target": target,
                "loss": name,
                "accuracy": accuracy,
                "seconds": time.perf_counter() - start,
            }


def main() -> None:
    suites = {"errors": errors, "tradeoff": tradeoff, "training": training}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for kernels_SUITE.csv")
    args = parser.parse_args()
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "fedrf: the bandwidth")
    table = pd.DataFrame(suites[args.suite](args.data))
    args.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(args.out / f"kernels_{args.suite}.csv", index=False, float_format="%.4g", lineterminator="\n")
    print(table.groupby("loss").mean(numeric_only=True) if args.suite == "training" else table.to_string())
    if args.suite == "tradeoff":
        draw(table).savefig(args.out / "kernels_tradeoff.png", dpi=110)


if __name__ == "__main__":
    main()
