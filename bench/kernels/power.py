"""How often the random-feature test rejects at level 0.05, beside the exact permutation test on the same samples."""

import argparse
import csv
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import fedrf_kernels as fk

ROWS, DIM, PERMUTATIONS, LEVEL = 100, 8, 199, 0.05
CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda y: y,
    "mean + 0.1": lambda y: y + 0.1,
    "mean + 0.2": lambda y: y + 0.2,
    "deviation x 1.15": lambda y: y * 1.15,
    "deviation x 1.3": lambda y: y * 1.3,
}


def exact_p_value(x: Tensor, y: Tensor) -> float:
    z = torch.cat([x, y])
    kernel = torch.exp(-0.5 * (torch.cdist(z, z) / fk.median_bandwidth(x, y)) ** 2)
    signs = torch.cat([torch.ones(len(x)) / len(x), -torch.ones(len(y)) / len(y)])
    labels = torch.cat([signs[None], signs[torch.rand(PERMUTATIONS, len(z)).argsort(1)]])
    statistics = (labels @ kernel * labels).sum(1)
    return int((statistics >= statistics[0]).sum()) / len(statistics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    trials, counts = parser.parse_args().trials, (16, 64, 1024)
    torch.manual_seed(0)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["change", "trials", "exact", *(f"N={count}" for count in counts)])
    for name, change in CHANGES.items():
        p_values = []
        for seed in range(trials):
            x, y = torch.randn(ROWS, DIM), change(torch.randn(ROWS, DIM))
            ours = (fk.two_sample_test(x, y, permutations=PERMUTATIONS, seed=seed, num_frequencies=n) for n in counts)
            p_values.append([exact_p_value(x, y), *(result.p_value for result in ours)])
        rates = (torch.tensor(p_values, dtype=torch.float64) <= LEVEL).double().mean(0)
        writer.writerow([name, trials, *(f"{rate:.3f}" for rate in rates)])


if __name__ == "__main__":
    main()
