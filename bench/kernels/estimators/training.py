"""What training with each estimate reaches, as judged by the exact loss."""

import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import fedrf_kernels as fk

from .. import gram
from ..measure import Row
from . import rivals
from .data import digits, load, pairs
from .errors import Loss

_DOMAINS = ("amazon", "caltech", "dslr", "webcam")


def _resampled(loss: fk.MMDLoss, x: Tensor, y: Tensor) -> Tensor:
    loss.resample()
    return loss(x, y)


def _descents(sigmas: Sequence[float]) -> dict[str, Loss]:
    make = partial(fk.MMDLoss, bandwidth=sigmas)
    return {
        "exact": make(method="exact"),
        "landmarks": make(method="landmarks"),
        "random frequencies": partial(_resampled, make(method="random")),
        "one draw of frequencies": make(method="random").eval(),
        "subsamples": partial(rivals.subsample, sigmas, 64),
        "blocks": partial(rivals.blocks, sigmas, 64),
        "Nyström": partial(rivals.nystrom, sigmas, 64),
        "first order": partial(rivals.first_order, sigmas, 0),
    }


def _descend(loss: Loss, truth: Loss, start: Tensor, y: Tensor, rate: float, seconds: float) -> Iterator[Row]:
    x, spent, steps, next_look, before = start.clone().requires_grad_(), 0.0, 0, 0.02, truth(start)
    while spent < seconds:
        began = time.perf_counter()
        x.data.sub_(torch.autograd.grad(loss(x, y), x)[0], alpha=rate)
        spent, steps = spent + time.perf_counter() - began, steps + 1
        if spent >= min(next_look, seconds):
            next_look = 1.5 * spent
            yield {"s": spent, "steps": steps, "left": float(truth(x.detach()) / before)}


def descent(data: Path, seconds: float = 4.0) -> Iterator[Row]:
    """Plain gradient steps on one side's rows. Each method gets the best of four step sizes."""
    samples = {name: (x, y) for name, x, y in pairs(data)}
    for name, setting, factors in (("SURF", "median", [1]), ("gas", "median × (¼, 1, 4)", [0.25, 1, 4])):
        start, y = samples[name]
        sigmas = [factor * float(fk.median_bandwidth(start, y)) for factor in factors]
        unit = len(start) * len(sigmas) / sum(sigma**-2 for sigma in sigmas)
        truth = partial(fk.mmd, y=y, bandwidth=sigmas)
        for method, loss in _descents(sigmas).items():
            runs = {rate: list(_descend(loss, truth, start, y, rate * unit, seconds)) for rate in (0.125, 0.5, 2, 8)}
            best = min(runs, key=lambda rate: runs[rate][-1]["left"])
            yield from ({"setting": f"{name}, {setting}", "method": method, "rate": best, **row} for row in runs[best])


def overfitting(data: Path) -> Iterator[Row]:
    """Free rows train against a stored sketch of the digits, whose frequencies cannot be drawn again."""
    y = digits(data)
    exact = fk.MMDLoss(method="exact").against(y)
    for rows, count in itertools.product((10, 100), (1024, 4096, 16_384, 65_536, 262_144, 0)):
        start, loss = y[:: len(y) // rows], exact
        if count:
            options = {"bandwidth": exact.bandwidth, "num_frequencies": count, "sampling": "orthogonal"}
            loss = fk.MMDLoss().against(fk.Sketch(fk.RandomFeatures(y.shape[1], **options)).update(y))  # type: ignore[arg-type]
        x = nn.Parameter(start.clone())
        optimizer = torch.optim.Adam([x], 0.03)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
        for _ in range(400):
            optimizer.zero_grad()
            loss(x).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            shares = {"loss_left": float(loss(x) / exact(start)), "exact_left": float(exact(x) / exact(start))}
        yield {"rows": rows, "dim": y.shape[1], "num_frequencies": count, **shares}


def _plain_class_wise(x: Tensor, y: Tensor, *, x_labels: Tensor, y_labels: Tensor, bandwidth: float) -> Tensor:
    members = nn.functional.one_hot(x_labels, y_labels.shape[1]).float()
    shared, kernel = members.any(0), partial(gram.kernel_matrix, "gaussian", [bandwidth])
    return gram.weighted(gram.pooled_mmd, kernel, x, y, a=members[:, shared], b=y_labels[:, shared])


def _adapted(source: Tensor, labels: Tensor, target: Tensor, loss: Loss | None) -> nn.Module:
    """A bottleneck and a classifier. The target's classes are the model's own probabilities."""
    torch.manual_seed(0)
    bottleneck, classifier = nn.Sequential(nn.Linear(2048, 256), nn.LayerNorm(256)), nn.Linear(256, 10)
    model = nn.Sequential(bottleneck, classifier)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for step in range(200):
        rows = torch.randint(len(source), (48,))
        x, y = bottleneck(source[rows]), bottleneck(target[torch.randint(len(target), (48,))])
        value = nn.functional.cross_entropy(classifier(x), labels[rows])
        if loss is not None:
            guesses = classifier(y).detach().softmax(1)
            value = value + step / 200 * loss(x, y, x_labels=labels[rows], y_labels=guesses, bandwidth=16.0)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    return model


def adaptation(data: Path) -> Iterator[Row]:
    """Class-wise adaptation between all pairs of Office-Caltech10's domains, on ResNet-50 features."""
    domains = {name: load(data, f"office-caltech10/resnet50/{name}") for name in _DOMAINS}
    for source, target in itertools.permutations(_DOMAINS, 2):
        x, labels = domains[target]
        for name, loss in {"none": None, "plain formula": _plain_class_wise, "fedrf": fk.mmd}.items():
            model = _adapted(*domains[source], x, loss)
            accuracy = 100 * float((model(x).argmax(1) == labels).float().mean())
            yield {"source": source, "target": target, "loss": name, "accuracy": accuracy}
