"""How often ``DriftDetector`` raises an alarm, and how fast, beside the exact MMD and alibi-detect's ``MMDDrift``.

python -m bench.kernels.drift power DATA    # DATA holds office-caltech10/ and gas/; see docs/statistics.md
python -m bench.kernels.drift tables DATA   # DATA holds tables/; see docs/drift.md
python -m bench.kernels.drift level
python -m bench.kernels.drift speed
"""

import argparse
import csv
import importlib.util
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fedrf_kernels as fk

from .drift_tables import table_rows

Test = Callable[[np.ndarray], float]


def _ours(reference: np.ndarray) -> Test:
    detector = fk.DriftDetector(reference)
    return lambda window: detector.test(window).p_value


def _ours_with_periods(reference: np.ndarray) -> Test:
    detector = fk.DriftDetector(reference, periods=np.arange(len(reference)) % 100)
    return lambda window: detector.test(window).p_value


def _exact(reference: np.ndarray) -> Test:
    return lambda window: fk.two_sample_test(reference, window, method="exact", permutations=199).p_value


def _alibi(reference: np.ndarray) -> Test:
    from alibi_detect.cd.pytorch.mmd import MMDDriftTorch

    detector = MMDDriftTorch(reference, device="cpu")
    return lambda window: float(detector.predict(window)["data"]["p_val"])


DETECTORS = {"fedrf": _ours, "exact MMD": _exact} | (
    {"alibi-detect": _alibi} if importlib.util.find_spec("alibi_detect") else {}
)


def power_cases(data: Path, random: np.random.Generator) -> Iterator[tuple[str, np.ndarray, np.ndarray, int]]:
    """The rows of the reference, the foreign rows, and how many of those a window of 50 holds."""

    def load(name: str) -> np.ndarray:
        return np.load(data / f"{name}.npz")["x"].astype(np.float32)

    def normal() -> np.ndarray:
        return random.standard_normal((3000, 16), np.float32)

    yield "ResNet-50, 30% webcam", *(load(f"office-caltech10/resnet50/{each}") for each in ("amazon", "webcam")), 15  # type: ignore[misc]
    yield "SURF, 30% webcam", *(load(f"office-caltech10/surf-npz/{each}") ** 0.5 for each in ("amazon", "webcam")), 15  # type: ignore[misc]
    gas = load("gas/batch3")
    yield "Gas, 10% of another batch", gas / gas.std(0), load("gas/batch6") / gas.std(0), 5
    yield "Normal, spread x 1.15", normal(), normal() * 1.15, 50
    yield "Normal, mean + 0.15", normal(), normal() + 0.15, 50
    yield "Normal, one column's spread x 2", normal(), normal() * np.where(np.arange(16), 1, 2).astype(np.float32), 50
    common = [normal() + 2 * (normal()[:, :1] + shift) for shift in (0, 0.4)]
    yield "Correlated, along the main axis", common[0], common[1], 50


def _power(args: argparse.Namespace, random: np.random.Generator) -> Iterator[dict[str, Any]]:
    for case, own, other, foreign in power_cases(args.data, random):
        alarms, ranked = dict.fromkeys(DETECTORS, 0), []
        for trial in range(args.trials):
            rows = random.permutation(own)
            window = np.concatenate([rows[600 : 650 - foreign], random.permutation(other)[:foreign]])
            for name, fit in DETECTORS.items():
                alarms[name] += fit(rows[:600])(window) <= 0.05
            if foreign < 50 and trial < 20:
                scores = fk.DriftDetector(rows[:600]).test(window).row_scores
                ranked.append((scores[-foreign:, None] > scores[:-foreign]).mean())
        yield {"case": case, "trials": args.trials, **alarms, "rows_auroc": f"{np.mean(ranked):.2f}" if ranked else ""}


def _tables(args: argparse.Namespace, random: np.random.Generator) -> Iterator[dict[str, Any]]:
    return table_rows(args.data, args.trials, random)


def _level(args: argparse.Namespace, random: np.random.Generator) -> Iterator[dict[str, Any]]:
    for n, m in ((200, 20), (100, 200), (1100, 20), (100, 600), (100, 10_000)):
        trials = args.trials * (8 if n + m < 500 else 1 if m > 1000 else 2) // 2
        samples = (np.exp(random.standard_normal((n + m, 8), np.float32)) for _ in range(trials))
        alarms = sum(fk.DriftDetector(z[:n], seed=i).test(z[n:]).drift for i, z in enumerate(samples))
        yield {"reference": n, "window": m, "trials": trials, "alarms": alarms}


def _speed(args: argparse.Namespace, random: np.random.Generator) -> Iterator[dict[str, Any]]:
    """The seconds that one thread takes to fit each detector, and to test a window."""
    torch.set_num_threads(1)
    reference, window = (random.standard_normal((rows, 64), np.float32) for rows in (20_000, 200))
    fk.backend_info()
    timed = {"fedrf, 100 periods": _ours_with_periods} | {name: fit for name, fit in DETECTORS.items() if fit != _exact}
    for name, fit in timed.items():
        start = time.process_time()
        test = fit(reference)
        fitted = time.process_time()
        test(window)
        yield {"detector": name, "fit_s": round(fitted - start, 3), "test_s": round(time.process_time() - fitted, 3)}


def main() -> None:
    suites = {"power": _power, "tables": _tables, "level": _level, "speed": _speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for kernels_drift_SUITE.csv")
    args = parser.parse_args()
    if args.suite in ("power", "tables") and args.data is None:
        parser.error(f"{args.suite} needs the data folder")
    rows = []
    for row in suites[args.suite](args, np.random.default_rng(1)):
        print(row, flush=True)
        rows.append(row)
    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / f"kernels_drift_{args.suite}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
