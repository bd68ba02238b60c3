"""``python -m bench.federation PART``. Each part but ``plot`` writes bench/results/federation_PART.csv."""

import argparse
from pathlib import Path

import pandas as pd

from bench.federation import growth, leakage, noise, plot, speedup, summaries, wire
from bench.federation.processes import ROOT

RESULTS, IMAGES = ROOT / "bench/results", ROOT / "docs/img"
PARTS = {
    "rows": growth.by_rows,
    "clients": growth.by_clients,
    "ranks": speedup.measure,
    "leakage": leakage.measure,
    "privacy": leakage.measure_privacy,
    "summaries": summaries.measure,
}
WITH_DATA = {
    "flower": lambda arguments: wire.measure(arguments.data, arguments.target),
    "noise": lambda arguments: noise.measure(arguments.data),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.federation", description=__doc__)
    parser.add_argument("part", choices=[*PARTS, *WITH_DATA, "plot"])
    parser.add_argument(
        "--data",
        type=Path,
        help="for flower, a folder with one labelled file per client; for noise, that of all data sets",
    )
    parser.add_argument("--target", default="caltech", help="for flower (default: caltech)")
    arguments = parser.parse_args()
    if arguments.part == "plot":
        plot.growth(RESULTS, IMAGES / "federation_growth.png")
        plot.digits(IMAGES / "federation_digits.png")
        return
    if arguments.part in WITH_DATA and arguments.data is None:
        parser.error(f"{arguments.part} needs --data")
    rows = []
    for row in WITH_DATA[arguments.part](arguments) if arguments.part in WITH_DATA else PARTS[arguments.part]():
        print(", ".join(f"{key} {value}" for key, value in row.items()), flush=True)
        rows.append(row)
    pd.DataFrame(rows).convert_dtypes().to_csv(RESULTS / f"federation_{arguments.part}.csv", index=False)


if __name__ == "__main__":
    main()
