"""From a problem to its loss: which estimator takes it, and which back end runs that."""

from typing import NamedTuple

from torch import Tensor

from .._features.bandwidth import Given, as_vector, check_bands, count_bands
from .._features.kernels import KERNELS, has_bandwidth, has_random_features
from .._runtime.backends import choose_backend
from .._runtime.modes import needs_gradient, result_dtype, widest_dtype
from .advice import warn_of_laplacian_gradient
from .composed import composed_loss
from .fused import fused_loss
from .problem import LossSettings, Problem


class Estimator(NamedTuple):
    kernels: tuple[str, ...]
    fused_on: tuple[str, ...]
    """The back ends that have one fused call for it. On all others it is composed of PyTorch's operations."""
    spans_ranks: bool


TABLE = {
    "exact": Estimator(tuple(KERNELS), fused_on=("cpp", "triton"), spans_ranks=False),
    "landmarks": Estimator(
        tuple(name for name, kernel in KERNELS.items() if not kernel.of_products), fused_on=("cpp",), spans_ranks=False
    ),
    "random": Estimator(tuple(filter(has_random_features, KERNELS)), fused_on=("cpp", "triton"), spans_ranks=True),
}


def solve(problem: Problem, bandwidth: Given | str, settings: LossSettings) -> tuple[Tensor, Tensor | None]:
    """The loss, and the median distance if that is its bandwidth."""
    x = problem.x
    if isinstance(bandwidth, str) and not has_bandwidth(settings.kernel):
        bandwidth = 1.0
    elif isinstance(bandwidth, Tensor) and bandwidth.ndim == 2:
        _check_sets_of_bandwidths(problem, bandwidth)
    if settings.draw is not None:
        _check_random_features(problem, bandwidth, settings)
    by_median = isinstance(bandwidth, str)
    # See `spread` for the median's gradient.
    scale_free = by_median and needs_gradient(x) and (problem.mix == "groups" or needs_gradient(problem.y))

    backend = choose_backend(settings.backend, x.device, x.dtype)
    if _is_fused(settings, backend):
        value, median = fused_loss(problem, bandwidth, settings, scale_free, backend)
    else:
        sigmas = None if isinstance(bandwidth, str) else as_vector(bandwidth, widest_dtype(x.device), x.device)
        value, median = composed_loss(problem, sigmas, settings, scale_free)
        value = value if settings.wide else value.to(result_dtype(x.dtype))
    return value, median if by_median else None


def _is_fused(settings: LossSettings, backend: str) -> bool:
    # Ranks meet between the sketches and the loss. On a GPU, the linear kernel is two thin products as it stands.
    exception = settings.ranks is not None or (backend == "triton" and settings.kernel == "linear")
    return backend in TABLE[settings.estimator].fused_on and not exception


def _check_sets_of_bandwidths(problem: Problem, bandwidth: Tensor) -> None:
    if not problem.has_sets or bandwidth.shape[0] not in (1, problem.x.shape[0]):
        raise ValueError(
            f"The bandwidth has shape {tuple(bandwidth.shape)}, a row for each set, so x must be "
            f"({bandwidth.shape[0]}, n, dim); got {tuple(problem.x.shape)}."
        )


def _check_random_features(problem: Problem, bandwidth: Given | str, settings: LossSettings) -> None:
    assert settings.draw is not None
    check_bands(count_bands(bandwidth), settings.draw.tail.shape[0])
    if settings.kernel == "laplacian" and trains(problem, bandwidth):
        warn_of_laplacian_gradient()


def trains(problem: Problem, bandwidth: Given | str) -> bool:
    """Whether the rows or the bandwidth will get a gradient."""
    learned = isinstance(bandwidth, Tensor) and needs_gradient(bandwidth)
    return needs_gradient(problem.x) or needs_gradient(problem.y) or learned
