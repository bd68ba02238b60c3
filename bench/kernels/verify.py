"""Check every shipped GPU configuration against float64 at ragged sizes, and for equal bits on every run.

    python -m bench.kernels.verify [--runs 300] [--part I N]
    compute-sanitizer --tool racecheck python -m bench.kernels.verify --runs 1 --rows 333

Without a GPU, TRITON_INTERPRET=1 checks the arithmetic, though not the hardware.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import fedrf_kernels as fk

from .variants import FP32, Variant, exact_variants, sketch_variants

Run = Callable[[Sequence[Tensor | None], str], list[Tensor]]
Check = tuple[str, Run, list[Tensor | None], float]


def _value_and_gradients(value: Tensor, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    upstream = torch.arange(value.numel(), device=value.device).add(1).sin().view_as(value).to(value.dtype)
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    return [value.detach(), *torch.autograd.grad(value, wanted, upstream)]


def _sketch(inputs: Sequence[Tensor | None], backend: str) -> list[Tensor]:
    x, omega, weights, scale = inputs
    assert x is not None
    assert omega is not None
    assert scale is not None
    return _value_and_gradients(fk.sketch(x, omega, weights, scale=scale, backend=backend), inputs)


def _exact(kernel: str, inputs: Sequence[Tensor | None], backend: str) -> list[Tensor]:
    x, y, bandwidth = (tensor for tensor in inputs if tensor is not None)
    return _value_and_gradients(fk.mmd(x, y, bandwidth=bandwidth, kernel=kernel, backend=backend), inputs)


def _checks(rows: int, count: int, device: str) -> Iterator[Check]:
    # Half-precision gradients are rounded to their dtype, and bfloat16 slopes once more.
    for variant in sketch_variants():
        bound = 2e-5 if variant.dtype == FP32 else torch.finfo(variant.dtype).eps
        yield str(variant), _sketch, variant.inputs(rows, count, device), bound
    # Long sums, where the truncation in tensor cores' accumulators would show.
    for dim, frequencies in ((64, 8 * count), (600, 8 * count), (4099, count)):
        yield f"dim {dim} N {frequencies}", _sketch, Variant(dim, FP32).inputs(rows // 8, frequencies, device), 2e-5
    for kernel, dim in exact_variants():
        x, y = torch.randn(rows // 8, dim), torch.randn(rows // 7, dim) + 0.5
        y[:3] = x[:3] + torch.tensor([0, 1e-3, 1e-2])[:, None]
        inputs = [tensor.to(device).requires_grad_() for tensor in (x, y, torch.tensor([0.2, 1]) * dim**0.5)]
        yield f"exact {kernel} dim {dim}", partial(_exact, kernel), list(inputs), 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--rows", type=int, default=40_003)
    parser.add_argument("--frequencies", type=int, default=1000)
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="every N-th check from I")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    # Fresh tensors are then filled with NaN, so an element that no kernel writes shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    failures = 0
    for label, run, inputs, bound in itertools.islice(
        _checks(args.rows, args.frequencies, device), args.part[0], None, args.part[1]
    ):
        wide = [None if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in inputs]
        first = run(inputs, "triton")
        errors = torch.stack([(a - b).norm() / b.norm() for a, b in zip(first, run(wide, "reference"), strict=True)])
        differing = sum(not all(map(torch.equal, first, run(inputs, "triton"))) for _ in range(args.runs))
        passed = bool(errors.max() <= bound) and not differing
        failures += not passed
        print(
            f"{'ok  ' if passed else 'FAIL'} {label:<55} error {errors.max():.1e}, {differing}/{args.runs} runs differ"
        )
    sys.exit(f"{failures} checks failed." if failures else None)


if __name__ == "__main__":
    main()
