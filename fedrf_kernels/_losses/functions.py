"""The losses as functions."""

import torch.distributed as dist
from torch import Tensor

from .._features.bandwidth import Bandwidth, parse_bandwidth
from .._features.frequencies import make_recipe, shared_draw
from .._features.kernels import parse_kernel
from .advice import watch_call
from .evaluation import evaluate
from .pair import make_batch
from .ranks import Ranks
from .settings import Settings


def rf_mmd(
    x: Tensor,
    y: Tensor,
    *,
    num_frequencies: int = 1024,
    bandwidth: Bandwidth = "median",
    kernel: str = "gaussian",
    sampling: str = "independent",
    unbiased: bool = False,
    seed: int = 0,
    process_group: "dist.ProcessGroup | None" = None,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    x_labels: Tensor | None = None,
    y_labels: Tensor | None = None,
    num_classes: int | None = None,
) -> Tensor:
    """:class:`RFMMDLoss` as a function, with the same options. The latest few sets of frequencies are cached.

    >>> import torch
    >>> x = torch.randn(50, 4)
    >>> bool(rf_mmd(x, x) < 1e-12)
    True
    """
    recipe = make_recipe(num_frequencies, kernel, sampling, seed)
    ranks = None if process_group is None else Ranks(process_group)
    options = (x_weights, y_weights, x_labels, y_labels, num_classes)
    batch = make_batch(x, y, *options, unbiased=unbiased, across_ranks=ranks is not None)
    sigma = parse_bandwidth(bandwidth)
    watch_call("rf_mmd", batch, sigma, recipe.kernel)
    return evaluate(batch, sigma, Settings(recipe.kernel, unbiased, shared_draw(recipe, x.shape[1], x.device), ranks))[
        0
    ]


def mmd(
    x: Tensor,
    y: Tensor,
    *,
    bandwidth: Bandwidth = "median",
    kernel: str = "gaussian",
    unbiased: bool = False,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    x_labels: Tensor | None = None,
    y_labels: Tensor | None = None,
    num_classes: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """The exact squared MMD, E k(x, x′) + E k(y, y′) − 2 E k(x, y), without storing the kernel matrix.

    Its time is quadratic in the rows. The options are those of :class:`MMDLoss`; as there,
    the unbiased estimate may be negative. ``backend`` is as in
    :func:`sketch`; both ``"cpp"`` and ``"reference"`` run tiles over BLAS.

    >>> import torch
    >>> round(float(mmd(torch.tensor([[0.0]]), torch.tensor([[1.0]]), bandwidth=1.0)), 6)
    0.786939
    """
    kernel = parse_kernel(kernel)
    batch = make_batch(x, y, x_weights, y_weights, x_labels, y_labels, num_classes, unbiased=unbiased)
    sigma = parse_bandwidth(bandwidth)
    watch_call("mmd", batch, sigma, kernel)
    return evaluate(batch, sigma, Settings(kernel, unbiased, backend=backend))[0]
