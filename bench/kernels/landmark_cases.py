"""The losses in linear time, beside our own exact loss and beside the moving terms by hand."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

import fedrf_kernels as fk

from . import gram
from .measure import Case, Entry
from .request import SuiteOptions
from .sketch_cases import Shape

_MOVING_ROWS = 100


def landmark_cases(request: SuiteOptions) -> Iterator[Case]:
    for shape in request.shapes([Shape(1024, 2048), Shape(3072, 2048), Shape(12_288, 256)]):
        sigma = (2 * shape.dim) ** 0.5
        bandwidths = {"median": "median", "fixed": sigma, "3 bands": [sigma / 4, sigma, 4 * sigma]}
        for name, bandwidth in bandwidths.items():
            make = partial(fk.MMDLoss, bandwidth=bandwidth)
            entries = [Entry(method, partial(make, method=method)) for method in ("landmarks", "exact")]
            yield Case(name, request.samples(shape), entries, shape.facts())


def _moving_terms(kernel: gram.Kernel, y: Tensor, x: Tensor) -> Tensor:
    return kernel(x, x).mean() - 2 * kernel(x, y).mean()


def against_cases(request: SuiteOptions) -> Iterator[Case]:
    """A step of 100 rows against ``n`` fixed ones."""
    for shape in request.shapes([Shape(10_000, 768), Shape(100_000, 768)]):
        x, y = request.samples(shape)
        sigma = (2 * shape.dim) ** 0.5
        ours = [
            Entry(method, partial(fk.MMDLoss(method=method, bandwidth=sigma).against, y))
            for method in ("exact", "landmarks")
        ]
        formula = partial(_moving_terms, partial(gram.kernel_matrix, "gaussian", [sigma]), y)
        entries = request.chosen(ours, gram.eager_and_compiled({"moving terms": formula}))
        yield Case("against", [x[:_MOVING_ROWS]], entries, shape.facts())
