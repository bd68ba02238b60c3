"""Errors against the exact loss."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import fedrf_kernels as fk

from ..measure import BOTH, Row, step
from .data import digits, load, pairs

Loss = Callable[..., Tensor]
Outcome = tuple[Tensor, Tensor]


def outcome(loss: Loss, *inputs: Tensor) -> Outcome:
    """The value, and all rows' gradients."""
    value, *gradients = step(loss, inputs, BOTH)
    return value.double(), torch.cat(gradients).double()


def errors_of(draws: Iterable[Outcome], exact: Outcome) -> Row:
    """Relative RMS errors of one draw, and the errors of the draws' mean."""
    ratios, squares, total = [], 0.0, torch.zeros_like(exact[1])
    for value, gradient in draws:  # One at a time, since a hundred gradients can take gigabytes.
        ratios.append(value / exact[0] - 1)
        difference = gradient - exact[1]
        squares += float(difference.norm()) ** 2
        total += difference
    values, count, length = torch.stack(ratios), len(ratios), exact[1].norm()
    return {
        "draws": count,
        "value_error": float(values.square().mean().sqrt()),
        "gradient_error": float((squares / count) ** 0.5 / length),
        "bias": float(values.mean()),
        "bias_error": float(values.std() / count**0.5),
        "mean_gradient_error": float(total.norm() / count / length),
    }


def landmarks(data: Path) -> Iterator[Row]:
    for name, x, y in pairs(data):
        median = float(fk.median_bandwidth(x, y))
        settings = {
            "median": ("gaussian", [median]),
            "median × (¼, 1, 4)": ("gaussian", [median / 4, median, 4 * median]),
            "energy": ("energy", [1.0]),
            "median / 4": ("gaussian", [median / 4]),
            "Matérn 3/2": ("matern32", [median]),
            "Laplacian": ("laplacian", [median]),
        }
        for setting, (kernel, sigmas) in settings.items():
            exact = outcome(fk.MMDLoss(kernel, "exact", bandwidth=sigmas), x, y)
            loss = fk.MMDLoss(kernel, "landmarks", bandwidth=sigmas)
            yield {"data": name, "setting": setting} | errors_of((outcome(loss, x, y) for _ in range(100)), exact)


def frequencies(data: Path) -> Iterator[Row]:
    def normal(dim: int) -> list[Tensor]:
        return [torch.randn(256, dim) + shift for shift in (0, 0.25)]

    def real(folder: str) -> list[Tensor]:
        return [load(data, f"office-caltech10/{folder}/{name}")[0][:256] for name in ("amazon", "webcam")]

    one_hot = [torch.eye(300)[torch.randint(top, (256,))] for top in (300, 100)]
    cases = [
        ("normal", normal(2), (1024,), (1, 0.1)),
        ("normal", normal(16), (16, 1024), (1,)),
        ("normal", normal(64), (1024,), (1, 0.25)),
        ("normal", normal(256), (256, 1024), (1,)),
        ("normal", normal(1100), (1100,), (1,)),
        ("one-hot", one_hot, (1024,), (1, 0.5, 0.1, 0.01, 0.008)),
        ("SURF", real("surf-npz"), (1024,), (1,)),
        ("ResNet-50", real("resnet50"), (1024, 2048, 8192), (1,)),
    ]
    for name, (x, y), counts, factors in cases:
        for count, factor, sampling in itertools.product(counts, factors, ("independent", "orthogonal")):
            sigma = factor * float(fk.median_bandwidth(x, y))
            exact = outcome(partial(fk.mmd, y=y.double(), bandwidth=sigma), x.double())
            loss = partial(fk.rf_mmd, y=y, bandwidth=sigma, num_frequencies=count, sampling=sampling)
            seeds = 400 if sampling == "orthogonal" else max(12, min(200, 2**25 // (count * x.shape[1])))
            case = {"data": name, "dim": x.shape[1], "num_frequencies": count, "medians": factor, "sampling": sampling}
            yield case | errors_of((outcome(partial(loss, seed=seed), x) for seed in range(seeds)), exact)


def fixed(data: Path) -> Iterator[Row]:
    """100 of the digits against all of them, beside a minibatch of as many rows as a step of ours takes."""
    y = digits(data)
    x, ours = y[torch.randperm(len(y))[:100]], fk.MMDLoss(method="landmarks").against(y)
    exact = partial(fk.mmd, bandwidth=fk.median_bandwidth(y))
    losses: dict[str, Loss] = {
        "landmarks": ours,
        "minibatch of 256": lambda x: exact(x, y[torch.randperm(len(y))[:256]]),
    }
    truth = outcome(partial(exact, y=y), x)
    for name, loss in losses.items():
        yield {"method": name} | errors_of([outcome(loss, x) for _ in range(100)], truth)
