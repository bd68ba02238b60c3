"""What ``gpu_check`` runs. Each check returns whether it has passed, and its figures."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

import fedrf_kernels as fk
from fedrf_kernels._runtime import proofs

from . import gram
from .measure import BOTH, Case, Entry, measure, step
from .request import SuiteOptions
from .sketch_cases import Shape, sketch_case
from .variants import Variant, value_and_gradients

Result = dict[str, Any]


def _error(actual: list[Tensor], expected: list[Tensor]) -> float:
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]).max())


def against_float64(variant: Variant, rows: int, count: int, device: str) -> Result:
    inputs = variant.inputs(rows, count, device)
    wide = [
        t.detach().double().requires_grad_(t.requires_grad) if t is not None and t.is_floating_point() else t
        for t in inputs
    ]
    error = _error(value_and_gradients(variant, inputs, "triton"), value_and_gradients(variant, wide, "reference"))
    return {"passed": error <= variant.bound, "error": f"{error:.1e}"}


def equal_bits(variant: Variant, rows: int, count: int, device: str, runs: int) -> Result:
    run = partial(value_and_gradients, variant, variant.inputs(rows, count, device), "triton")
    first = run()
    differing = sum(not all(map(torch.equal, first, run())) for _ in range(runs))
    return {"passed": not differing, "differing": f"{differing} of {runs}"}


def captured(name: str, rows: int) -> Result:
    """A replayed graph must follow its inputs, ``resample()`` and LMMD's schedule, as an eager twin does."""
    makers: dict[str, Callable[[], Any]] = {
        "RFMMDLoss": partial(fk.RFMMDLoss, sampling="orthogonal"),
        "mmd": lambda: fk.mmd,
        "landmarks": lambda: fk.MMDLoss(method="landmarks").eval(),
        "LMMDLoss": partial(fk.compat.LMMDLoss, 4, max_iter=10),
    }
    x, y = torch.randn(2, rows, 300, device="cuda").unbind()
    labels = [torch.arange(rows, device="cuda") % 4, y[:, :4].softmax(1)] if name == "LMMDLoss" else []
    ours, twin, side, graph = makers[name](), makers[name](), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def run(loss: Any) -> list[Tensor]:
        leaf = x.detach().requires_grad_()
        value = loss(leaf, y, *labels).sum()
        return [value.detach(), torch.autograd.grad(value, leaf)[0]]

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run(ours), run(twin)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results = run(ours)
    for _ in range(3):
        y.add_(0.1)
        for loss in (ours, twin) if name == "RFMMDLoss" else ():
            loss.resample()
        graph.replay()
        error = _error(results, run(twin))
    return {"passed": error < 1e-4, "error": f"{error:.1e}"}


def training(device: str, steps: int) -> Result:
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


def estimate(method: str, fixed: bool, rows: int, device: str) -> Result:
    """A loss, whole or against fixed rows, beside the same draw in float64 and beside the exact gradient."""
    x, y = (torch.randn(rows, 8, device=device) @ torch.randn(8, 64, device=device) + shift for shift in (0, 1))

    def results(method: str, dtype: torch.dtype) -> list[Tensor]:
        loss, other = fk.MMDLoss(method=method, bandwidth=30.0).eval(), y.to(dtype)
        return step(loss.against(other).eval() if fixed else partial(loss, y=other), [x.to(dtype)], BOTH)

    ours = results(method, torch.float32)
    rounding, noise = _error(ours, results(method, torch.float64)), _error(ours, results("exact", torch.float64))
    return {"passed": rounding < 5e-3 and noise < 0.2, "error": f"{rounding:.1e}", "off the exact loss": f"{noise:.1e}"}


def federation(device: str, rounds: int) -> Result:
    """``fit`` on three clients whose classes lie well apart."""
    import fedrf

    labels, centres = torch.arange(300) % 3, 3 * torch.randn(3, 16)
    clients = {name: TensorDataset(centres[labels] + torch.randn(300, 16) + name / 4, labels) for name in range(3)}
    accuracy = fedrf.fit(
        clients, target=2, config=fedrf.Config(rounds=rounds, warmup=0.5, device=device)
    ).target_accuracy
    return {"passed": (accuracy or 0) > 90 and not proofs.has_failed(), "accuracy": accuracy}


def sketch_speed(shape: Shape, device: str) -> Result:
    case = sketch_case(shape, torch.device(device), ("compile",) if device == "cuda" else (), "triton")
    case.passes, case.floor_ms = (BOTH,), None
    return _timed(case, "device_ms", "device_ratio")


def loss_speed(shape: Shape, method: str, device: str) -> Result:
    """By the wall clock, which a training loop sees."""
    loss = fk.MMDLoss(method=method) if device == "cuda" else partial(fk.mmd, backend="triton")
    formula = partial(gram.pooled_mmd, gram.gaussian_at_median)
    entries = [Entry("MMDLoss", lambda: loss, capturable=False), Entry("Gram", lambda: formula, capturable=False)]
    samples = SuiteOptions(torch.device(device)).samples(shape)
    return _timed(Case(method, samples, entries, shape.facts()), "wall_ms", "ratio")


def _timed(case: Case, time: str, ratio: str) -> Result:
    ours, *peers = measure(case, 0.1 * case.inputs[0].is_cuda)
    measured = [row for row in (ours, *peers) if row["status"] == "ok"]
    times = {f"{row['entry']} ms": float(f"{row.get(time, row['wall_ms']):.3g}") for row in measured}
    ratios = {f"over {row['entry']}": round(row[ratio], 2) for row in peers if ratio in row}
    return {"passed": ours["status"] == "ok", "status": ours["status"], **times, **ratios}
