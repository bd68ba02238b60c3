"""Each way to a gradient, with its time and its error."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import fedrf_kernels as fk

from .. import gram
from ..measure import BOTH, Row, step, wall_ms
from . import rivals
from .data import pairs
from .errors import Loss, errors_of, outcome

RIVALS = {
    "subsamples": (rivals.subsample, (16, 64, 256)),
    "blocks": (rivals.blocks, (31, 95, 239)),
    "Nyström": (rivals.nystrom, (64, 256, 512)),
    "first order": (rivals.first_order, (0,)),
}


def _methods(sigmas: Sequence[float]) -> Iterator[tuple[str, int, Loss]]:
    yield "exact", 0, fk.MMDLoss(method="exact", bandwidth=sigmas)
    yield "Gram formula", 0, partial(gram.block_mmd, partial(gram.kernel_matrix, "gaussian", sigmas))
    yield "landmarks", 0, fk.MMDLoss(method="landmarks", bandwidth=sigmas)
    for count in (2048, 8192, 32_768):
        yield "random frequencies", count, fk.MMDLoss(method="random", num_frequencies=count, bandwidth=sigmas).eval()
    for name, (rival, sizes) in RIVALS.items():
        yield from ((name, size, partial(rival, sigmas, size)) for size in sizes)


def tradeoff(data: Path) -> Iterator[Row]:
    _, x, y = next(pairs(data))
    y = y[: len(x)]
    median = float(fk.median_bandwidth(x, y))
    for setting, sigmas in {"median": [median], "median × (¼, 1, 4)": [median / 4, median, 4 * median]}.items():
        exact, methods = outcome(partial(fk.mmd, bandwidth=sigmas), x.double(), y.double()), list(_methods(sigmas))
        turns = [[wall_ms(partial(step, loss, (x, y), BOTH), x.device) for *_, loss in methods] for _ in range(15)]
        for (name, size, loss), times in zip(methods, zip(*turns, strict=True), strict=True):
            error = errors_of([outcome(loss, x, y) for _ in range(4)], exact)["gradient_error"]
            figures = {"ms": statistics.median(times), "gradient_error": error}
            yield {"setting": setting, "rows": len(x), "method": name, "size": size, **figures}
