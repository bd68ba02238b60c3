"""The losses at the sizes of ordinary training, beside what a user would write by hand for the same option."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf_kernels._features.kernels import KERNELS

from . import gram
from .measure import FORWARD, Case, Entry
from .request import SuiteOptions
from .sketch_cases import Shape, plain_sketch

_SIZES = [
    Shape(n, dim) for n, dim in ((8, 8), (32, 256), (128, 256), (1024, 256), (32, 2048), (128, 2048), (1024, 2048))
]
_FORMS = {"pooled": gram.pooled_mmd, "blocks": gram.block_mmd}
_CLASSES = 4


def _options(shape: Shape, device: torch.device) -> Iterator[tuple[str, Callable[..., Tensor], dict[str, gram.Loss]]]:
    """Each option's name, our call, and the formulas for it."""
    sigma = (2 * shape.dim) ** 0.5
    gaussian, ours = partial(gram.kernel_matrix, "gaussian", [sigma]), fk.MMDLoss(method="exact", bandwidth=sigma)

    def each_form(formula: gram.Loss, **options: Any) -> dict[str, gram.Loss]:
        return {name: partial(formula, form, gaussian, **options) for name, form in _FORMS.items()}

    for name in KERNELS:
        kernel = partial(gram.kernel_matrix, name, [sigma])
        formulas: dict[str, gram.Loss] = {form: partial(mmd, kernel) for form, mmd in _FORMS.items()}
        if name == "linear":
            formulas = {"means": lambda x, y: (x.mean(0) - y.mean(0)).square().sum() / sigma**2}
        yield name, fk.MMDLoss(name, "exact", bandwidth=sigma), formulas
    yield "median", fk.MMDLoss(method="exact"), {"pooled": partial(gram.pooled_mmd, gram.gaussian_at_median)}
    sigmas = [sigma * 2.0**power for power in range(-2, 3)]
    mixture = partial(gram.kernel_matrix, "gaussian", sigmas)
    yield "5 bands", fk.MMDLoss(method="exact", bandwidth=sigmas), {n: partial(f, mixture) for n, f in _FORMS.items()}

    a, b = torch.rand(2, shape.n, device=device)
    yield "weights", partial(ours, x_weights=a, y_weights=b), each_form(gram.weighted, a=a, b=b)
    a, b = torch.randn(2, shape.n, 10, device=device).softmax(2)
    yield "soft", partial(ours, x_labels=a, y_labels=b), each_form(gram.weighted, a=a, b=b)
    labels = [torch.randperm(shape.n, device=device) % _CLASSES for _ in "xy"]
    formulas = {"pooled": partial(gram.one_hot_mmd, gram.pooled_mmd, gaussian, labels=labels, classes=_CLASSES)}
    if shape.n % _CLASSES == 0:
        formulas["by class"] = partial(gram.class_by_class_mmd, gaussian, labels=labels, classes=_CLASSES)
    yield "classes", partial(ours, x_labels=labels[0], y_labels=labels[1], num_classes=_CLASSES), formulas


def everyday_cases(request: SuiteOptions) -> Iterator[Case]:
    for shape in request.shapes(_SIZES):
        for name, ours, formulas in _options(shape, request.device):
            entries = request.chosen([Entry("MMDLoss", partial(partial, ours))], gram.eager_and_compiled(formulas))
            # Our median has a gradient, which the peer's lacks.
            truth = None if name == "median" else ours
            yield Case(name, request.samples(shape), entries, shape.facts(), truth)


def _random(request: SuiteOptions, shape: Shape, sampling: str) -> Case:
    device = request.device
    options: dict[str, Any] = {"num_frequencies": shape.num_frequencies, "sampling": sampling}
    features = fk.RandomFeatures(shape.dim, bandwidth=1.0, **options).to(device)
    omega = features.omega.float() * features.scale[:, None]
    step = -(-2 * shape.n // 256)
    upper = torch.triu_indices(-(-2 * shape.n // step), -(-2 * shape.n // step), 1, device=device).unbind()
    signs = torch.cat([torch.ones(shape.n, 1), -torch.ones(shape.n, 1)]).to(device) / shape.n

    def eager(distances: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
        pooled = torch.cat([x, y])
        pairs = distances(pooled.detach()[::step])
        median = pairs.where(pairs > 0, torch.nan).nanmedian(0).values
        return plain_sketch(pooled, 1 / median, omega, signs).square().sum()

    def resampling() -> Callable[..., Tensor]:
        other = fk.RFMMDLoss(**options)
        other(*request.samples(shape))
        return lambda x, y: (other.resample(), x[0, 0])[1]  # type: ignore[func-returns-value]

    ours = [
        Entry("RFMMDLoss", lambda: fk.RFMMDLoss(**options).eval(), passes=Case.passes),
        Entry("resample()", resampling, passes=(FORWARD,), capturable=False),
    ]
    peers = [
        Entry("eager", lambda: partial(eager, torch.nn.functional.pdist), passes=Case.passes),
        # Quicker on some machines, but it takes equal rows for distinct ones.
        Entry("eager, Gram median", lambda: partial(eager, lambda z: torch.cdist(z, z)[upper]), passes=Case.passes),
    ]
    entries = request.chosen(ours, peers)
    return Case(sampling, request.samples(shape), entries, shape.facts(), passes=(*Case.passes, FORWARD))


def random_cases(request: SuiteOptions) -> Iterator[Case]:
    for shape in request.shapes([Shape(32, 256), Shape(128, 2048, 2048)]):
        yield from (_random(request, shape, sampling) for sampling in ("orthogonal", "independent"))


def choice_cases(request: SuiteOptions) -> Iterator[Case]:
    """All estimators on both sides of where ``auto`` changes from one to another."""
    for shape in request.shapes([Shape(n, dim) for dim in (16, 64, 256, 2048) for n in (128, 256, 512, 1024, 2048)]):
        inputs, auto = request.samples(shape), fk.MMDLoss()
        auto(*inputs)
        entries = [Entry(method, partial(_unchanging, method)) for method in ("landmarks", "exact", "random")]
        yield Case("choice", inputs, entries, shape.facts() | {"tiles": f"auto: {auto.last_method}"})


def _unchanging(method: str) -> fk.MMDLoss:
    return fk.MMDLoss(method=method).eval()
