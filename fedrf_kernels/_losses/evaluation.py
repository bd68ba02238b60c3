"""The way from checked arguments to a loss. Each function also returns the median, where it was found on the way."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._features.bandwidth import Given
from .._features.kernels import has_bandwidth
from .._runtime.modes import needs_gradient
from .advice import warn_of_laplacian_gradient
from .composed import composed_loss
from .everyday import everyday_groups_loss, everyday_loss
from .pair import Batch
from .sets import batched_loss, groups_loss
from .settings import Settings

_LARGE_SET = 2**25  # Rows² × dim, from which matrix products for one set at a time are faster.


def _settle(x: Tensor, y: Tensor, bandwidth: Given | str, settings: Settings) -> tuple[Given | str, Settings]:
    if settings.draw is not None and settings.kernel == "laplacian":
        learned = isinstance(bandwidth, Tensor) and needs_gradient(bandwidth)
        if needs_gradient(x) or needs_gradient(y) or learned:
            warn_of_laplacian_gradient()
    if not isinstance(bandwidth, str):
        return bandwidth, settings
    if not has_bandwidth(settings.kernel):
        return 1.0, settings
    return bandwidth, settings._replace(scale_free=needs_gradient(x) and needs_gradient(y))


def evaluate(batch: Batch, bandwidth: Given | str, settings: Settings) -> tuple[Tensor, Tensor | None]:
    bandwidth, settings = _settle(batch.x, batch.y, bandwidth, settings)
    fused = everyday_loss(batch, bandwidth, settings)
    return composed_loss(batch, bandwidth, settings) if fused is None else fused


def evaluate_sets(
    batch: Batch, member: Callable[[int], Batch], bandwidth: Given | str, settings: Settings
) -> tuple[Tensor, Tensor | None]:
    """``batch`` has one more leading dimension, and ``member`` gives one of its sets, checked."""
    rows, dim = batch.x.shape[1] + batch.y.shape[1], batch.x.shape[2]
    small = rows <= 1024 and (rows**2 * dim < _LARGE_SET or settings.kernel != "gaussian")
    if small and settings.draw is None and batch.x_labels is None:
        return batched_loss(batch, *_settle(batch.x, batch.y, bandwidth, settings))
    values, medians = zip(*(evaluate(member(i), bandwidth, settings) for i in range(batch.x.shape[0])), strict=True)
    return torch.stack(values), None if any(each is None for each in medians) else torch.stack(medians)


def evaluate_groups(
    x: Tensor, groups: Tensor, count: int | None, bandwidth: Given | str, settings: Settings
) -> tuple[Tensor, Tensor | None]:
    bandwidth, settings = _settle(x, x, bandwidth, settings)
    fused = everyday_groups_loss(x, groups, count, bandwidth, settings)
    return groups_loss(x, groups, count, bandwidth, settings) if fused is None else fused
