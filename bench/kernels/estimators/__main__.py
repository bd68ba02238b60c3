"""Measure the estimates in linear time. DATA is the folder that docs/accuracy.md describes."""

import argparse
import warnings
from pathlib import Path

import pandas as pd
import torch

from . import errors, figures, tradeoff, training

SUITES = {
    "landmarks": errors.landmarks,
    "frequencies": errors.frequencies,
    "fixed": errors.fixed,
    "tradeoff": tradeoff.tradeoff,
    "descent": training.descent,
    "overfitting": training.overfitting,
    "adaptation": training.adaptation,
}
FIGURES = {"tradeoff": figures.tradeoff, "descent": figures.descent}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.kernels.estimators", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for estimators_SUITE.csv and .png")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "fedrf: the bandwidth")
    args.out.mkdir(parents=True, exist_ok=True)
    for suite in args.suites:
        torch.manual_seed(0)
        table, path = pd.DataFrame(SUITES[suite](args.data)), args.out / f"estimators_{suite}.csv"
        table.to_csv(path, index=False, float_format="%.4g", lineterminator="\n")
        print(table.to_string())
        if suite in FIGURES:
            FIGURES[suite](table).savefig(path.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
