"""The losses at the sizes of ordinary training, beside what a user would write by hand."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import fedrf_kernels as fk

from .loss_cases import samples
from .measure import FORWARD, Case, Entry
from .sketch_cases import Shape, plain_sketch


def _gram(z: Tensor) -> Tensor:
    """The Gaussian kernel matrix at the median distance, which is taken from at most 256 rows, as ours is."""
    norms = z.square().sum(1)
    squares = torch.addmm(norms[:, None] + norms, z, z.T, alpha=-2)
    step = -(-len(z) // 256)
    return torch.exp(squares / (-2 * squares.detach()[::step, ::step].median()))


def _gram_mmd(x: Tensor, y: Tensor) -> Tensor:
    signs = torch.cat([x.new_full((len(x),), 1 / len(x)), x.new_full((len(y),), -1 / len(y))])
    return signs @ _gram(torch.cat([x, y])) @ signs


def _gram_between(x: Tensor, groups: Tensor, count: int) -> Tensor:
    member = torch.nn.functional.one_hot(groups, count).float()
    member = member / member.sum(0)
    means = member.T @ _gram(x) @ member
    return 2 * (count * means.trace() - means.sum()) / (count * (count - 1))


def _random(shape: Shape, device: torch.device, sampling: str) -> Case:
    options = {"num_frequencies": shape.num_frequencies, "sampling": sampling}
    features = fk.RandomFeatures(shape.dim, bandwidth=1.0, **options).to(device)  # type: ignore[arg-type]
    omega, loss = features.omega.float() * features.scale[:, None], fk.RFMMDLoss(**options)  # type: ignore[arg-type]
    upper = torch.triu_indices(2 * shape.n, 2 * shape.n, 1, device=device).unbind()
    signs = torch.cat([torch.ones(shape.n, 1), -torch.ones(shape.n, 1)]).to(device) / shape.n

    def eager(distances: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
        pooled = torch.cat([x, y])
        pairs = distances(pooled.detach())
        median = pairs.where(pairs > 0, torch.nan).nanmedian(0).values
        return plain_sketch(pooled, 1 / median, omega, signs).square().sum()

    def resampling() -> Callable[..., Tensor]:
        other = fk.RFMMDLoss(**options)  # type: ignore[arg-type]
        other(*samples(shape, device))
        return lambda x, y: (other.resample(), x[0, 0])[1]  # type: ignore[func-returns-value]

    entries = [
        Entry("RFMMDLoss", lambda: loss, passes=Case.passes),
        Entry("eager", lambda: partial(eager, torch.nn.functional.pdist), passes=Case.passes),
        # Quicker on some machines, but it takes equal rows for distinct ones.
        Entry("eager, Gram median", lambda: partial(eager, lambda z: torch.cdist(z, z)[upper]), passes=Case.passes),
        Entry("resample()", resampling, passes=(FORWARD,), capturable=False),
    ]
    return Case(sampling, samples(shape, device), entries, shape.facts(), passes=(*Case.passes, FORWARD))


def everyday_cases(device: torch.device) -> Iterator[Case]:
    yield from (_random(Shape(128, 2048, 2048), device, sampling) for sampling in ("orthogonal", "independent"))
    for n in (32, 64, 128, 160, 256, 1024):
        for dim in (256, 2048):
            entries = [Entry("mmd", lambda: fk.mmd), Entry("eager Gram", lambda: _gram_mmd)]
            yield Case("everyday", samples(Shape(n, dim), device), entries, Shape(n, dim).facts())


def _geomloss(kernel: str, blur: float) -> Callable[..., Tensor]:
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


def set_cases(device: torch.device) -> Iterator[Case]:
    for batch, n, dim in ((256, 16, 3), (64, 32, 64), (16, 128, 256), (32, 32, 2048), (8, 500, 3)):
        inputs = [each.view(batch, n, dim) for each in samples(Shape(batch * n, dim), device)]
        for kernel in ("gaussian", "energy"):
            entries = [
                Entry("MMDLoss", partial(fk.MMDLoss, kernel, bandwidth=dim**0.5)),
                Entry("SamplesLoss", partial(fk.compat.SamplesLoss, kernel, blur=dim**0.5)),
                Entry("geomloss", partial(_geomloss, kernel, dim**0.5), capturable=False),
            ]
            yield Case(kernel, inputs, entries, Shape(n, dim).facts() | {"batch": batch})
    for n, dim in ((64, 32), (256, 256), (1024, 128), (512, 2048)):
        groups = torch.arange(n, device=device) % 8
        entries = [
            Entry("between", partial(partial, fk.MMDLoss(method="exact").between, groups=groups), capturable=False),
            Entry("eager Gram", partial(partial, _gram_between, groups=groups, count=8)),
        ]
        yield Case("between", samples(Shape(n, dim), device)[:1], entries, Shape(n, dim, groups=8).facts())
    entries = [
        Entry("kid", lambda: lambda x, y: torch.tensor(fk.kid(x, y).value), capturable=False),
        Entry("torchmetrics", lambda: _torchmetrics, capturable=False),
    ]
    yield Case("kid", samples(Shape(5000, 2048), device), entries, Shape(5000, 2048).facts(), passes=(FORWARD,))


def choice_cases(device: torch.device) -> Iterator[Case]:
    for dim in (16, 64, 256, 2048):
        for n in (128, 256, 512, 1024, 2048):
            inputs, auto = samples(Shape(n, dim), device), fk.MMDLoss()
            auto(*inputs)
            entries = [Entry(method, partial(fk.MMDLoss, method=method)) for method in ("random", "exact")]
            facts = Shape(n, dim, auto._frequencies.recipe.count_for(dim)).facts() | {
                "tiles": f"auto: {auto.last_method}"
            }
            yield Case("choice", inputs, entries, facts)
