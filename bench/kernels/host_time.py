"""Python's time for a loss and its backward pass on the GPU path, beside the Gram formula's. It needs no GPU.

    python -m bench.kernels.host_time [--out FILE.csv]

At everyday sizes a card waits for Python, so this time decides. Our calls run as on a card, through Triton's own code,
up to the driver's launch. The formulas run on 8 rows a side, where their arithmetic takes no time: the usual one, and
the leanest for the same option. A card adds a few microseconds for each launch, to all of them.
"""

import argparse
import csv
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

import fedrf_kernels as fk
from fedrf_kernels._runtime import proofs

from . import gram, machine
from .absent import absent_card

Loss = Callable[[Tensor, Tensor], Tensor]
_FEW_ROWS, _CLASSES = 8, 4


class _Binary(CompiledKernel):
    """Everything but the launch."""

    def __init__(self) -> None:
        self.name = self.src = self.function = self.packed_metadata = None
        self.module, self._run = self, lambda *arguments: None

    def __del__(self) -> None:
        pass


def _instead_of_compiling(kernel: Any, key: str, signature: object, device: int, *rest: object) -> _Binary:
    return kernel.device_caches[device][0].setdefault(key, _Binary())


def _usual(x: Tensor, y: Tensor) -> Tensor:
    """The Gaussian MMD at the median, as it is mostly written."""
    z, n = torch.cat([x, y]), len(x)
    norms = z.square().sum(1)
    squares = (norms[:, None] + norms - 2 * z @ z.T).clamp_min(0)
    kernel = torch.exp(squares / (-2 * squares.detach().median()))
    return kernel[:n, :n].mean() + kernel[n:, n:].mean() - 2 * kernel[:n, n:].mean()


def _options(rows: int, method: str) -> Iterator[tuple[str, Loss, Loss]]:
    """Each option's name, our call, and the formula for it that takes the fewest operations."""
    make = partial(fk.MMDLoss, method=method, num_frequencies=1024 if method == "random" else None)
    gaussian, fixed = partial(gram.kernel_matrix, "gaussian", [4.0]), make(bandwidth=4.0)
    yield "median", make(), partial(gram.pooled_mmd, gram.gaussian_at_median)
    yield "fixed", fixed, partial(gram.pooled_mmd, gaussian)
    for name, kernel, sigmas in (("5 bands", "gaussian", [1.0, 2.0, 4.0, 8.0, 16.0]), ("matern32", "matern32", [4.0])):
        yield (
            name,
            make(kernel, bandwidth=sigmas),
            partial(gram.pooled_mmd, partial(gram.kernel_matrix, kernel, sigmas)),
        )
    sigma = torch.nn.Parameter(torch.tensor(4.0))
    yield "learned", make(bandwidth=sigma), partial(gram.pooled_mmd, partial(gram.kernel_matrix, "gaussian", [sigma]))

    weighted = partial(gram.weighted, gram.pooled_mmd, gaussian)
    a, b = torch.rand(2, rows)
    yield "weights", partial(fixed, x_weights=a, y_weights=b), partial(weighted, a=a, b=b)
    a, b = torch.rand(2, rows, _CLASSES)
    yield "soft", partial(fixed, x_labels=a, y_labels=b), partial(weighted, a=a, b=b)
    a, b = (torch.rand(rows, _CLASSES, requires_grad=True) for _ in "xy")
    yield "learned soft", partial(fixed, x_labels=a, y_labels=b), partial(weighted, a=a, b=b)
    labels = torch.arange(rows) % _CLASSES
    formula = partial(gram.one_hot_mmd, gram.pooled_mmd, gaussian, labels=[labels, labels], classes=_CLASSES)
    yield "classes", partial(fixed, x_labels=labels, y_labels=labels, num_classes=_CLASSES), formula
    between = partial(gram.between_mmd, gaussian, groups=labels, count=_CLASSES)
    yield "groups", lambda x, y: fixed.between(x, labels, num_groups=_CLASSES), lambda x, y: between(x)


def _microseconds(calls: Sequence[tuple[Loss, int]], dim: int, repeats: int) -> list[float]:
    """The calls take turns, in bursts, so that they share the machine's moods."""
    upstream, times = torch.tensor(2.0), [list[float]() for _ in calls]  # On a CPU we would not multiply by 1.
    samples = [[torch.randn(rows, dim, requires_grad=True) for _ in "xy"] for _, rows in calls]
    for _ in range(repeats):
        for (loss, _), (x, y), own in zip(calls, samples, times, strict=True):
            for _ in range(20):
                x.grad = y.grad = None
                start = time.thread_time()
                loss(x, y).backward(upstream)
                own.append(time.thread_time() - start)
    return [1e6 * statistics.median(own) for own in times]


def measure(sizes: Sequence[int], repeats: int, dim: int = 16) -> Iterator[dict[str, object]]:
    with absent_card(90), mock.patch.object(JITFunction, "_do_compile", _instead_of_compiling):
        for method in ("exact", "random"):
            for rows in sizes:
                formulas = {name: formula for name, _, formula in _options(_FEW_ROWS, method)}
                for name, ours, _ in _options(rows, method):
                    calls = [(ours, rows), (_usual, _FEW_ROWS), (formulas[name], _FEW_ROWS)]
                    own, usual, leanest = _microseconds(calls, dim, repeats)
                    times = {"fedrf_us": round(own), "usual_us": round(usual), "leanest_us": round(leanest)}
                    shares = {"of_usual": round(own / usual, 2), "of_leanest": round(own / leanest, 2)}
                    yield {"method": method, "option": name, "rows": rows, **times, **shares}
        assert not proofs.has_failed(), "A call fell back to the reference, so its time is not the GPU path's."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[32, 1024, 2048], help="of each side")
    parser.add_argument("--repeats", type=int, default=15, help="bursts of 20 calls (default: 15)")
    parser.add_argument("--out", type=Path, help="default: print the table")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET, under which Triton dispatches differently")
    warnings.filterwarnings("ignore", "fedrf: (one draw|the bandwidth)")
    torch.set_num_threads(1)
    facts = {key: machine.describe(torch.device("cpu"))[key] for key in ("hardware", "torch", "triton")}
    rows = [row | facts for row in measure(args.rows, args.repeats)]
    with args.out.open("w", newline="") if args.out else sys.stdout as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
