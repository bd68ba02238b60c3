"""Whole losses from published work, each as its recipe in docs/recipes.md and as its formula in plain PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import fedrf_kernels as fk

from . import gram
from .measure import Case, Entry
from .request import SuiteOptions
from .set_cases import geomloss
from .sketch_cases import Shape, plain_sketch


class PublishedLoss(NamedTuple):
    inputs: list[Tensor]
    """The inputs that get a gradient."""
    ours: gram.Loss
    formulas: dict[str, gram.Loss]


def _five_gaussians(z: Tensor, _: Tensor) -> Tensor:
    """Σⱼ exp(−r²/2ʲb) for j from −2 to 2, with b the mean of r² over distinct rows."""
    squares = gram.squared_distances(z, z)
    width = squares.detach().sum() / (len(z) * (len(z) - 1))
    return torch.exp(squares / (width * -torch.logspace(-2, 2, 5, 2, device=z.device)[:, None, None])).sum(0)


def dan(request: SuiteOptions, shape: Shape) -> PublishedLoss:
    formulas: dict[str, gram.Loss] = {"pooled": partial(gram.pooled_mmd, _five_gaussians)}
    return PublishedLoss(request.samples(shape), fk.compat.MMDLoss(), formulas)


def lmmd(request: SuiteOptions, shape: Shape, classes: int = 31) -> PublishedLoss:
    labels = torch.randint(classes, (shape.n,), device=request.device)
    probabilities = (3 * torch.randn(shape.n, classes, device=request.device)).softmax(1)
    loss = fk.compat.LMMDLoss(classes, gamma=40.0, max_iter=1)
    loss.curr_iter = 1  # The schedule has reached 1.

    def formula(x: Tensor, y: Tensor) -> Tensor:
        a = torch.nn.functional.one_hot(labels, classes).to(x.dtype)
        shared = a.any(0) & torch.nn.functional.one_hot(probabilities.argmax(1), classes).any(0)
        signed = torch.cat([a / a.sum(0).clamp_min(1), -probabilities.to(x.dtype) / probabilities.sum(0)]) * shared
        z = torch.cat([x, y])
        return ((signed @ signed.T) * _five_gaussians(z, z)).sum()[None] / shared.sum()

    return PublishedLoss(request.samples(shape), lambda x, y: loss(x, y, labels, probabilities), {"pooled": formula})


def m3d(request: SuiteOptions, shape: Shape, classes: int = 10, per_class: int = 10) -> PublishedLoss:
    """``n`` real rows of each class stand against a few synthetic ones."""
    sigma, device = shape.dim**0.5, request.device
    synthetic, real = request.samples(Shape(classes * shape.n, shape.dim))
    x_labels, y_labels = (torch.arange(classes, device=device).repeat_interleave(size) for size in (per_class, shape.n))
    loss, kernel = fk.MMDLoss(bandwidth=sigma), partial(gram.kernel_matrix, "gaussian", [sigma])

    def ours(x: Tensor) -> Tensor:
        return loss(x, real.to(x.dtype), x_labels=x_labels, y_labels=y_labels, num_classes=classes)

    def formula(x: Tensor) -> Tensor:
        return gram.block_mmd(
            kernel, x.view(classes, per_class, -1), real.to(x.dtype).view(classes, shape.n, -1)
        ).mean()

    return PublishedLoss([synthetic[: classes * per_class]], ours, {"blocks": formula})


def _amplitude_and_phase(first: Tensor, second: Tensor) -> Tensor:
    """The mean distance between two characteristic functions, as cosines and then sines."""
    return (first - second).view(2, -1).square().sum(0).add(1e-12).sqrt().mean()


def ncfm(request: SuiteOptions, shape: Shape) -> PublishedLoss:
    """Each step draws fresh frequencies."""
    count, sigma = shape.num_frequencies, shape.dim**0.5
    synthetic, real = request.samples(shape)
    features = fk.RandomFeatures(shape.dim, bandwidth=sigma, num_frequencies=count, sampling="orthogonal").to(
        request.device
    )

    def ours(x: Tensor) -> Tensor:
        features.resample()
        return _amplitude_and_phase(*(count**0.5 * features.sketch(rows) for rows in (x, real)))

    def formula(x: Tensor) -> Tensor:
        omega = torch.randn(count, shape.dim, device=x.device)
        return _amplitude_and_phase(*(count**0.5 * plain_sketch(rows, 1 / sigma, omega, None) for rows in (x, real)))

    return PublishedLoss([synthetic[: max(1, shape.n // 8)]], ours, {"fresh": formula})


def moment_matching(request: SuiteOptions, shape: Shape, sets: int = 64) -> PublishedLoss:
    """Tiny sets, each with the bandwidth of its own time step. The second side is a fixed teacher's."""
    x, y = (each.view(sets, shape.n, shape.dim) for each in request.samples(Shape(sets * shape.n, shape.dim)))
    sigmas = shape.dim**0.5 * (0.5 + torch.rand(sets, 1, device=request.device))
    loss = fk.MMDLoss("laplacian")

    def ours(x: Tensor) -> Tensor:
        loss.bandwidth = sigmas
        return loss(x, y.to(x.dtype)).mean()

    def direct(a: Tensor, b: Tensor) -> Tensor:
        return torch.exp((a[:, :, None] - b[:, None]).square().sum(3).clamp_min(1e-12).sqrt() / -sigmas[..., None])

    def formula(kernel: gram.Kernel, x: Tensor) -> Tensor:
        return gram.block_mmd(kernel, x, y.to(x.dtype)).mean()

    by_products = partial(gram.kernel_matrix, "laplacian", [sigmas[..., None]])
    return PublishedLoss([x], ours, {"differences": partial(formula, direct), "blocks": partial(formula, by_products)})


def cell_energy(request: SuiteOptions, shape: Shape, sets: int = 4) -> PublishedLoss:
    """Predicted sets of cells against observed ones."""
    x, y = (each.view(sets, shape.n, shape.dim) for each in request.samples(Shape(sets * shape.n, shape.dim)))
    loss, kernel = fk.compat.SamplesLoss("energy"), partial(gram.kernel_matrix, "energy", [1.0])
    formulas: dict[str, gram.Loss] = {"blocks": lambda x: 0.5 * gram.block_mmd(kernel, x, y.to(x.dtype)).mean()}
    return PublishedLoss([x], lambda x: loss(x, y.to(x.dtype)).mean(), formulas)


def hsic(request: SuiteOptions, shape: Shape, classes: int = 10) -> PublishedLoss:
    """Between features and their labels: tr(K H Y Yᵀ H)/n², with K by random features. One peer has the exact K."""
    x, sigma = request.samples(shape)[0], shape.dim**0.5
    targets = torch.nn.functional.one_hot(torch.arange(shape.n, device=request.device) % classes).float()
    options = {"bandwidth": sigma, "num_frequencies": shape.num_frequencies, "sampling": "orthogonal"}
    features = fk.RandomFeatures(shape.dim, **options).to(request.device)
    omega, scale = features.omega.float(), features.scale

    def centred(x: Tensor) -> Tensor:
        return (targets - targets.mean(0)).to(x.dtype) / len(x)

    def exact(x: Tensor) -> Tensor:
        return (centred(x) * (gram.kernel_matrix("gaussian", [sigma], x, x) @ centred(x))).sum()

    formulas = {
        "features": lambda x: plain_sketch(x, scale, omega.to(x.dtype), centred(x)).square().sum(),
        "exact": exact,
    }
    return PublishedLoss([x], lambda x: features.sketch(x, centred(x)).square().sum(), formulas)


LOSSES: dict[str, tuple[Callable[[SuiteOptions, Shape], PublishedLoss], Shape]] = {
    "DAN": (dan, Shape(32, 256)),
    "LMMD": (lmmd, Shape(32, 256)),
    "M3D": (m3d, Shape(128, 2048)),
    "NCFM": (ncfm, Shape(256, 2048, 4096)),
    "IMM": (moment_matching, Shape(4, 4096)),
    "cells": (cell_energy, Shape(512, 2000)),
    "HSIC": (hsic, Shape(512, 512)),
}


def published_cases(request: SuiteOptions) -> Iterator[Case]:
    for name, (make, standard) in LOSSES.items():
        for shape in request.shapes([standard]):
            loss = make(request, shape)
            peers = list(gram.eager_and_compiled(loss.formulas))
            if name == "cells":
                observed = request.samples(Shape(4 * shape.n, shape.dim))[1].view_as(loss.inputs[0])
                peers.append(Entry("geomloss", partial(_mean_geomloss, observed), capturable=False))
            entries = request.chosen([Entry("fedrf", partial(partial, loss.ours), capturable=name != "NCFM")], peers)
            # Fresh frequencies give another value at each call.
            yield Case(name, loss.inputs, entries, shape.facts(), truth=None if name == "NCFM" else loss.ours)


def _mean_geomloss(observed: Tensor) -> gram.Loss:
    loss = geomloss("energy")
    return lambda x: loss(x, observed).mean()
