"""Check the Triton kernels on this machine's GPU, and write one small result file.

It needs torch, triton, numpy and a compiler. The checks that matter most come first, and the file is rewritten after
each, so a run that is cut short still tells something. Without a GPU, --short tries the script in Triton's interpreter.
The exit status is 1 if a check failed, and 2 if any had no time.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import fedrf_kernels as fk
from fedrf_kernels._runtime import proofs
from fedrf_kernels._runtime.files import replacing

from . import gpu_checks, machine
from .gpu_checks import Result
from .sketch_cases import STANDARD, Shape
from .variants import BF16, FP32, LossVariant, SketchVariant, Variant, variants

_LOSS_SHAPES = [Shape(n, dim) for dim in (256, 2048) for n in (32, 256, 2048, 16_384)]
Check = tuple[str, Callable[[], Result]]


class Stage(NamedTuple):
    name: str
    until: float
    """The share of the time by which it must end, so that the later stages get theirs."""
    checks: list[Check]
    alone: bool = False
    """Whether its checks need the card to themselves."""


def _stages(device: str, short: bool) -> Iterator[Stage]:
    sizes = (131, 40, device) if short else (40_003, 1000, device)
    few: list[Variant] = [SketchVariant(13, FP32), SketchVariant(100, BF16, groups=3), LossVariant(13, None)]
    chosen = few if short else list(variants())
    phases = [SketchVariant(dim, FP32, phase=phase) for dim in (13, 600)[: 2 - short] for phase in (30.0, 3e3, 1e5)]
    yield Stage(
        "float64", 0.4, [(str(each), partial(gpu_checks.against_float64, each, *sizes)) for each in chosen + phases]
    )
    equal_bits = partial(gpu_checks.equal_bits, runs=1 if short else 200)
    yield Stage("equal bits", 0.55, [(str(each), partial(equal_bits, each, *sizes)) for each in chosen])

    checks: list[Check] = []
    for method, fixed in itertools.product(("landmarks", "exact", "random"), (False, True)):
        name = f"{method}, against fixed rows" if fixed else method
        checks.append((name, partial(gpu_checks.estimate, method, fixed, 600 if short else 8000, device)))
    if device == "cuda":
        for name, rows in itertools.product(("RFMMDLoss", "mmd", "landmarks", "LMMDLoss"), (100, 1500)):
            checks.append((f"CUDA graph of {name}, {rows} rows", partial(gpu_checks.captured, name, rows)))
    checks.append(("training beside the reference", partial(gpu_checks.training, device, 3 if short else 100)))
    checks.append(("four rounds of fit", partial(gpu_checks.federation, device, 4)))
    yield Stage("as users call", 0.7, checks)

    losses = [(Shape(20, 3), "exact")] if short else itertools.product(_LOSS_SHAPES, ("auto", "random"))
    checks = [
        (f"{how}, {each.n} × {each.dim}", partial(gpu_checks.loss_speed, each, how, device)) for each, how in losses
    ]
    yield Stage("loss speed", 0.8, checks, alone=True)
    shapes = [Shape(*size, dtype) for size in STANDARD["cuda"] for dtype in (BF16, FP32)]
    checks = [
        (", ".join(map(str, list(shape.facts().values())[:4])), partial(gpu_checks.sketch_speed, shape, device))
        for shape in ([Shape(70, 3, 20)] if short else shapes)
    ]
    yield Stage("sketch speed", 1.0, checks, alone=True)


def _attempt(job: tuple[str, Check]) -> tuple[str, Result]:
    stage, (name, check) = job
    torch.manual_seed(0)
    # Fresh tensors are then filled with NaN, so an element that no kernel writes shows.
    torch.use_deterministic_algorithms("speed" not in stage, warn_only=True)
    try:
        with proofs.unguarded() if stage in ("float64", "equal bits") else nullcontext(), warnings.catch_warnings():
            warnings.filterwarnings("error", "fedrf: a Triton kernel")  # The fallback would pass, and hide the fault.
            return name, check()
    except ModuleNotFoundError as error:
        return name, {"passed": None, "not installed:": error.name}
    except Exception as error:  # Whatever went wrong is the result.
        return name, {"passed": False, "raised": f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"}


def _outcomes(jobs: list[tuple[str, Check]], workers: int, deadline: float) -> Iterator[tuple[str, Result]]:
    """Compiling takes most of the time, so several processes share the card."""
    if workers == 1:
        yield from (_attempt(job) for job in jobs if time.monotonic() < deadline)
        return
    with multiprocessing.get_context("spawn").Pool(min(workers, len(jobs))) as pool:
        pending = pool.imap_unordered(_attempt, jobs)
        try:
            yield from (pending.next(max(0, deadline - time.monotonic())) for _ in jobs)
        except multiprocessing.TimeoutError:
            return


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.kernels.gpu_check", description=__doc__)
    parser.add_argument("--short", action="store_true", help="a few small checks of each kind")
    parser.add_argument("--seconds", type=float, default=450, help="start nothing after this long (default: 450)")
    parser.add_argument("--workers", type=int, help="processes that share the card (default: up to 12)")
    parser.add_argument("--out", type=Path, help="default: bench/results/gpu_check_CARD.json")
    args, start = parser.parse_args(arguments), time.monotonic()
    device = "cuda" if torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1" else "cpu"
    if device == "cuda" and (backend := fk.backend_info(device)).name != "triton":
        parser.error(f"this GPU takes the reference: {backend.reason}")
    if device == "cpu" and not args.short:
        parser.error("there is no CUDA GPU. TRITON_INTERPRET=1 and --short try the script without one")

    fk.backend_info()  # Builds the extension once, for all workers.
    facts = machine.describe(torch.device(device))
    card = facts["hardware"] if device == "cuda" else "Triton's interpreter"
    out = (
        args.out or Path(__file__).parents[1] / "results" / f"gpu_check_{re.sub(r'[^a-z0-9]+', '_', card.lower())}.json"
    )
    report = {"format_version": 1, "card": card, **{key: facts[key] for key in ("python", "torch", "triton")}}
    report |= {"driver": proofs.driver_version() if device == "cuda" else None, "short": args.short, "stages": {}}
    gibibytes = torch.cuda.mem_get_info()[0] // 2**30 if device == "cuda" else 0
    workers = args.workers or max(1, min(12, os.cpu_count() or 1, gibibytes // 5))
    stages = list(_stages(device, args.short))
    report["stages"] = {
        stage.name: {"passed": 0, "failed": 0, "skipped": 0, "not run": len(stage.checks), "checks": {}}
        for stage in stages
    }

    def write() -> None:
        # One line for each check keeps the file small, and its changes readable.
        text = json.dumps(report | {"seconds": round(time.monotonic() - start)}, indent=1, ensure_ascii=False)
        with replacing(out) as partial_file:
            partial_file.write_text(text + "\n", encoding="utf-8")

    out.parent.mkdir(parents=True, exist_ok=True)
    write()
    for stage, until, checks, alone in stages:
        jobs, summary = [(stage, check) for check in checks], report["stages"][stage]
        for name, result in _outcomes(jobs, 1 if alone else workers, start + until * args.seconds):
            outcome = {True: "passed", False: "failed", None: "skipped"}[result.pop("passed")]
            summary[outcome], summary["not run"] = summary[outcome] + 1, summary["not run"] - 1
            summary["checks"][name] = ", ".join([outcome, *(f"{key} {value}" for key, value in result.items())])
            print(f"{stage:<14}{name:<66}{summary['checks'][name]}", flush=True)
            write()
    failed, left = (sum(stage[key] for stage in report["stages"].values()) for key in ("failed", "not run"))
    print(f"Wrote {out}: {failed} checks failed, and {left} had no time.")
    sys.exit(1 if failed else 2 if left else 0)


if __name__ == "__main__":
    main()
