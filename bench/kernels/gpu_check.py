"""Check the Triton kernels on this machine's GPU, and write one small result file.

It needs torch, triton, numpy and a compiler. The checks that matter most come first, and the file is rewritten after
each, so a run that is cut short still tells something. Without a GPU, --short tries the script in Triton's interpreter.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf_kernels._runtime import proofs
from fedrf_kernels._runtime.files import replacing

from . import machine
from .measure import BOTH, measure
from .sketch_cases import STANDARD, Shape, sketch_case
from .variants import BF16, FP32, LossVariant, SketchVariant, Variant, value_and_gradients, variants

Result = dict[str, Any]
Check = tuple[str, Callable[[], Result]]


def _error(actual: list[Tensor], expected: list[Tensor]) -> float:
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]).max())


def _against_float64(variant: Variant, rows: int, count: int, device: str) -> Result:
    inputs = variant.inputs(rows, count, device)
    wide = [
        t.detach().double().requires_grad_(t.requires_grad) if t is not None and t.is_floating_point() else t
        for t in inputs
    ]
    error = _error(value_and_gradients(variant, inputs, "triton"), value_and_gradients(variant, wide, "reference"))
    return {"passed": error <= variant.bound, "error": f"{error:.1e}"}


def _equal_bits(variant: Variant, rows: int, count: int, device: str, runs: int) -> Result:
    run = partial(value_and_gradients, variant, variant.inputs(rows, count, device), "triton")
    first = run()
    differing = sum(not all(map(torch.equal, first, run())) for _ in range(runs))
    return {"passed": not differing, "differing": f"{differing} of {runs}"}


def _captured(name: str, rows: int) -> Result:
    """A replayed graph must follow its inputs, ``resample()`` and LMMD's schedule, as an eager twin does."""
    makers: dict[str, Callable[[], Any]] = {
        "RFMMDLoss": partial(fk.RFMMDLoss, sampling="orthogonal"),
        "mmd": lambda: fk.mmd,
        "LMMDLoss": partial(fk.compat.LMMDLoss, 4, max_iter=10),
    }
    x, y = torch.randn(2, rows, 300, device="cuda").unbind()
    labels = [torch.arange(rows, device="cuda") % 4, y[:, :4].softmax(1)] * (name == "LMMDLoss")
    ours, twin, side, graph = makers[name](), makers[name](), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step(loss: Any) -> list[Tensor]:
        leaf = x.detach().requires_grad_()
        value = loss(leaf, y, *labels).sum()
        return [value.detach(), torch.autograd.grad(value, leaf)[0]]

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(ours), step(twin)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results = step(ours)
    for _ in range(3):
        y.add_(0.1)
        for loss in (ours, twin) if name == "RFMMDLoss" else ():
            loss.resample()
        graph.replay()
        error = _error(results, step(twin))
    return {"passed": error < 1e-4, "error": f"{error:.1e}"}


def _training(device: str, steps: int) -> Result:
    """As a user's program runs it: each configuration proves itself first, and a failed proof is an error here."""

    def curve(backend: str) -> Tensor:
        torch.manual_seed(0)
        model, (noise, goal) = torch.nn.Linear(8, 8).to(device), torch.randn(2, 50, 8).to(device)
        omega, optimizer, losses = torch.randn(32, 8).to(device), torch.optim.SGD(model.parameters(), 0.5), []
        sketch = partial(fk.sketch, omega=omega, scale=0.3, backend=backend)
        for _ in range(steps):
            made = model(noise)
            loss = fk.mmd(made, goal + 1, backend=backend) + (sketch(made) - sketch(goal + 1)).square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses)

    ours = curve("triton")
    error, failed = _error([ours], [curve("reference")]), proofs.has_failed()
    passed = error < 1e-3 and bool(ours[-1] < ours[0]) and not failed
    return {"passed": passed, "error": f"{error:.1e}", "proofs": proofs.summary(ours.device)}


def _speed(shape: Shape, device: str) -> Result:
    case = sketch_case(shape, torch.device(device), ("compile",) if device == "cuda" else (), "triton")
    case.passes, case.floor_ms = (BOTH,), None
    ours, *peers = measure(case, 0.1 * (device == "cuda"))
    times = {
        f"{row['entry']} ms": float(f"{row.get('device_ms', row['wall_ms']):.3g}")
        for row in (ours, *peers)
        if row["status"] == "ok"
    }
    ratios = {f"over {row['entry']}": round(row["device_ratio"], 2) for row in peers if "device_ratio" in row}
    return {"passed": ours["status"] == "ok", "status": ours["status"], **times, **ratios}


def _stages(device: str, short: bool) -> Iterator[tuple[str, bool, list[Check]]]:
    """Each stage's name, whether its checks may share the card, and its checks."""
    sizes = (131, 40, device) if short else (40_003, 1000, device)
    few: list[Variant] = [SketchVariant(13, FP32), SketchVariant(100, BF16, groups=3), LossVariant(13, None)]
    chosen = few if short else list(variants())
    yield "float64", True, [(str(each), partial(_against_float64, each, *sizes)) for each in chosen]
    yield "equal bits", True, [(str(each), partial(_equal_bits, each, *sizes, 1 if short else 200)) for each in chosen]
    phases = [SketchVariant(dim, FP32, phase=phase) for dim in (13, 600)[: 2 - short] for phase in (30.0, 3e3, 1e5)]
    yield "large phases", True, [(str(each), partial(_against_float64, each, *sizes)) for each in phases]
    graphs = [(name, rows) for name in ("RFMMDLoss", "mmd", "LMMDLoss") for rows in (100, 1500) if device == "cuda"]
    yield "graph capture", True, [(f"{name}, {rows} rows", partial(_captured, name, rows)) for name, rows in graphs]
    yield "training", False, [("beside the reference", partial(_training, device, 3 if short else 100))]
    shapes = [Shape(*size, dtype) for size in STANDARD["cuda"] for dtype in (BF16, FP32)]
    yield (
        "speed",
        False,
        [
            (", ".join(map(str, list(shape.facts().values())[:4])), partial(_speed, shape, device))
            for shape in ([Shape(70, 3, 20)] if short else shapes)
        ],
    )


def _attempt(job: tuple[str, Check]) -> tuple[str, Result]:
    stage, (name, check) = job
    torch.manual_seed(0)
    # Fresh tensors are then filled with NaN, so an element that no kernel writes shows.
    torch._C._set_deterministic_algorithms(stage != "speed", warn_only=True)
    try:
        if stage == "training":
            return name, check()
        with proofs.unguarded():
            return name, check()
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
        name: {"passed": 0, "failed": 0, "not run": len(checks), "checks": {}} for name, _, checks in stages
    }

    def write() -> None:
        # One line for each check keeps the file small, and its changes readable.
        text = json.dumps(report | {"seconds": round(time.monotonic() - start)}, indent=1, ensure_ascii=False)
        with replacing(out) as partial_file:
            partial_file.write_text(text + "\n", encoding="utf-8")

    out.parent.mkdir(parents=True, exist_ok=True)
    write()
    for stage, shared, checks in stages:
        jobs, summary = [(stage, check) for check in checks], report["stages"][stage]
        for name, result in _outcomes(jobs, workers if shared and jobs else 1, start + args.seconds):
            outcome = "passed" if result.pop("passed") else "failed"
            summary[outcome], summary["not run"] = summary[outcome] + 1, summary["not run"] - 1
            summary["checks"][name] = ", ".join([outcome, *(f"{key} {value}" for key, value in result.items())])
            print(f"{stage:<14}{name:<66}{summary['checks'][name]}", flush=True)
            write()
    failed, left = (sum(stage[key] for stage in report["stages"].values()) for key in ("failed", "not run"))
    print(f"Wrote {out}: {failed} checks failed, and {left} had no time.")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
