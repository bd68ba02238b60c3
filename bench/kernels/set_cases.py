"""Losses over many sets of rows: batches, classes and groups. Also KID."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import fedrf_kernels as fk

from . import gram
from .measure import FORWARD, Case, Entry
from .request import SuiteOptions
from .sketch_cases import Shape

_BATCHES = ((256, 16, 3), (64, 32, 64), (16, 128, 256), (32, 32, 2048), (8, 500, 3), (4, 512, 2000))


def geomloss(kernel: str, blur: float = 1.0) -> Callable[..., Tensor]:
    from geomloss import SamplesLoss

    return SamplesLoss(kernel, blur=blur, backend="tensorized")


def _torchmetrics(x: Tensor, y: Tensor) -> Tensor:
    from torchmetrics.image.kid import KernelInceptionDistance

    features = torch.nn.Identity()
    features.num_features = x.shape[1]  # type: ignore[assignment]
    metric = KernelInceptionDistance(features).to(x.device)
    metric.update(x, real=True)
    metric.update(y, real=False)
    return metric.compute()[0]


def _batches(request: SuiteOptions) -> Iterator[Case]:
    for batch, n, dim in _BATCHES:
        inputs = [each.view(batch, n, dim) for each in request.samples(Shape(batch * n, dim))]
        for kernel in ("gaussian", "energy"):
            ours = [
                Entry("MMDLoss", partial(fk.MMDLoss, kernel, "exact", bandwidth=dim**0.5)),
                Entry("SamplesLoss", partial(fk.compat.SamplesLoss, kernel, blur=dim**0.5)),
            ]
            peers = [Entry("geomloss", partial(geomloss, kernel, dim**0.5), capturable=False)]
            yield Case(kernel, inputs, request.chosen(ours, peers), Shape(n, dim).facts() | {"batch": batch})


def _many_classes(request: SuiteOptions, dim: int) -> Case:
    """Ours gets labels. The peer gets the rows already stacked by class."""
    classes, device = 100, request.device
    x, y = request.samples(Shape(30 * classes, dim))
    x_labels, y_labels = (torch.arange(classes, device=device).repeat_interleave(size) for size in (10, 30))
    kernel = partial(gram.kernel_matrix, "gaussian", [dim**0.5])

    def stacked(form: gram.Loss, x: Tensor, y: Tensor) -> Tensor:
        return form(kernel, x.view(classes, -1, dim), y.view(classes, -1, dim)).mean()

    ours = partial(fk.MMDLoss(bandwidth=dim**0.5), x_labels=x_labels, y_labels=y_labels, num_classes=classes)
    peers = gram.eager_and_compiled(
        {"pooled": partial(stacked, gram.pooled_mmd), "blocks": partial(stacked, gram.block_mmd)}
    )
    entries = request.chosen([Entry("MMDLoss", lambda: ours)], peers)
    return Case("classes", [x[: 10 * classes], y], entries, Shape(40 * classes, dim, groups=classes).facts(), ours)


def _between(request: SuiteOptions, n: int, dim: int) -> Case:
    groups = torch.arange(n, device=request.device) % 8
    ours = Entry("between", lambda: partial(fk.MMDLoss(method="exact").between, groups=groups, num_groups=8))
    peers = gram.eager_and_compiled(
        {"pooled": partial(gram.between_mmd, gram.gaussian_at_median, groups=groups, count=8)}
    )
    return Case(
        "between", request.samples(Shape(n, dim))[:1], request.chosen([ours], peers), Shape(n, dim, groups=8).facts()
    )


def set_cases(request: SuiteOptions) -> Iterator[Case]:
    yield from _batches(request)
    yield from (_many_classes(request, dim) for dim in (256, 768))
    yield from (_between(request, n, dim) for n, dim in ((64, 32), (256, 256), (1024, 128), (512, 2048)))
    ours = Entry("kid", lambda: lambda x, y: torch.tensor(fk.kid(x, y).value), capturable=False)
    entries = request.chosen([ours], [Entry("torchmetrics", lambda: _torchmetrics, capturable=False)])
    yield Case("kid", request.samples(Shape(5000, 2048)), entries, Shape(5000, 2048).facts(), passes=(FORWARD,))
