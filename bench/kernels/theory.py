"""Measure ‖ΣᵀΣ − K‖₂ and |RF-MMD − MMD| against N and n, and draw them beside the paper's bounds with C = 1."""

import argparse
import math
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

import fedrf_kernels as fk

DIM, SHIFT, SIGMA = 8, 0.5, 4.0
FIXED = {"N": 256, "n": 256}
SWEEPS = {"N": (16, 64, 256, 1024, 4096), "n": (16, 64, 256, 1024)}


def _norm(symmetric: torch.Tensor) -> float:
    return float(torch.linalg.eigvalsh(symmetric).abs().max())


def measure(n: int, count: int) -> dict[str, float]:
    torch.manual_seed(0)
    x, y = torch.randn(n // 2, DIM), torch.randn(n // 2, DIM) + SHIFT
    z = torch.cat([x, y])
    kernel = torch.exp(-0.5 * (torch.cdist(z, z) / SIGMA) ** 2)
    features = (fk.RandomFeatures(DIM, bandwidth=SIGMA, num_frequencies=count, seed=s).transform(z) for s in range(10))
    values = torch.stack([fk.rf_mmd(x, y, bandwidth=SIGMA, num_frequencies=count, seed=s) for s in range(200)])
    size, ratio = _norm(kernel), n * math.log(n) / count
    return {
        "matrix_error": sum(_norm(phi @ phi.T - kernel) for phi in features) / 10,
        "matrix_bound": math.sqrt(ratio) * size + ratio,
        "matrix_bound_root": math.sqrt(ratio * size) + ratio,
        "mmd_error": float((values - fk.mmd(x, y, bandwidth=SIGMA)).abs().mean()),
        "mmd_bound": math.sqrt(math.log(n) / (n / size * count)),  # The ε at which N = log n / (dim K · ε²).
    }


def draw(rows: pd.DataFrame) -> Figure:
    curves = {
        "‖ΣᵀΣ − K‖₂": {
            "matrix_error": "measured",
            "matrix_bound": "published bound",
            "matrix_bound_root": "‖K‖₂ under the root",
        },
        "|RF-MMD − MMD|": {"mmd_error": "measured", "mmd_bound": "published bound"},
    }
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    panels = iter(figure.subplots(1, 4))
    for title, columns in curves.items():
        for swept, other in (("N", "n"), ("n", "N")):
            axes, part = next(panels), rows[rows["swept"] == swept]
            for column, label in columns.items():
                axes.loglog(part[swept], part[column], "o-" if label == "measured" else "--", label=label)
            axes.set(title=f"{title}, {other} = {FIXED[other]}", xlabel=swept)
            axes.legend(fontsize=8, framealpha=0.9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, default=Path("bench/results/kernels_theory.csv"))
    parser.add_argument("--plot", type=Path, default=Path("docs/img/kernels_theory.png"))
    args = parser.parse_args()
    sizes = [(swept, FIXED | {swept: value}) for swept, values in SWEEPS.items() for value in values]
    rows = pd.DataFrame([{"swept": swept, **size, **measure(size["n"], size["N"])} for swept, size in sizes])
    rows.to_csv(args.csv, index=False, float_format="%.3g")
    draw(rows).savefig(args.plot, dpi=100)
    print(rows.to_string(index=False))


if __name__ == "__main__":
    main()
