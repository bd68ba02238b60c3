"""The public losses, and the one function that computes them all."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._features.bandwidth import Bandwidth, Given, parse_bandwidth
from .._features.frequencies import make_recipe, shared_draw
from .._features.kernels import check_kernel
from .._features.module import FrequencyModule
from .._runtime.modes import eager
from .advice import BandwidthWatch, warn_of_laplacian_gradient, watch_call
from .composed import composed_loss
from .everyday import everyday_loss
from .pair import Batch, make_batch
from .ranks import Ranks
from .settings import Settings


def evaluate(batch: Batch, bandwidth: Given | str, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """The loss and, for random features, the median distance if that is its bandwidth."""
    if settings.draw is not None and settings.kernel == "laplacian" and torch.is_grad_enabled():
        learned = isinstance(bandwidth, Tensor) and bandwidth.requires_grad
        if batch.x.requires_grad or batch.y.requires_grad or learned:
            warn_of_laplacian_gradient()
    fused = everyday_loss(batch, bandwidth, settings)
    return composed_loss(batch, bandwidth, settings) if fused is None else fused


class RFMMDLoss(FrequencyModule):
    """The squared MMD by random Fourier features, ‖sketch(x) − sketch(y)‖², in time linear in the rows.

    Args:
        num_frequencies: N. The error of the estimate falls as 1/√N.
        bandwidth: σ: a number; a list, whose kernels are averaged; a tensor, which is learned if it is
            an ``nn.Parameter``; or ``"median"``, found anew in each call. It can be assigned later.
        kernel: ``"gaussian"``, ``"laplacian"``, ``"matern32"``, ``"matern52"`` or ``"rational_quadratic"``.
        sampling: ``"independent"`` or ``"orthogonal"``. The second is many times as fast on wide features on a
            CPU, and with N ≥ dim it halves the error of the gradient.
        unbiased: Leave out each row's similarity to itself. The estimate may then be negative. The
            biased one never is, but for samples of one distribution it averages (1/n + 1/m)(1 − E k).
        seed: Decides the frequencies, which are drawn at the first call and kept until ``resample()``.
        process_group: Compute the loss of the global batch of these ranks, with gradients for DDP to average.

    Attributes:
        last_bandwidth: The median found by the latest call that was not compiled or transformed.

    >>> loss = RFMMDLoss()
    >>> x, y = torch.randn(128, 16), torch.randn(100, 16)
    >>> bool(loss(x, y + 1) > loss(x, y))
    True
    >>> loss.bandwidth = loss.last_bandwidth  # Fixed from here on.
    """

    def __init__(
        self,
        *,
        num_frequencies: int = 1024,
        bandwidth: Bandwidth = "median",
        kernel: str = "gaussian",
        sampling: str = "independent",
        unbiased: bool = False,
        seed: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(make_recipe(num_frequencies, kernel, sampling, seed), bandwidth)
        self.unbiased = unbiased
        self.last_bandwidth: Tensor | None = None
        self._ranks = None if process_group is None else Ranks(process_group)
        self._watch = BandwidthWatch()

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        *,
        x_weights: Tensor | None = None,
        y_weights: Tensor | None = None,
        x_labels: Tensor | None = None,
        y_labels: Tensor | None = None,
        num_classes: int | None = None,
    ) -> Tensor:
        """The loss, a float32 scalar (float64 for float64 samples).

        Args:
            x: ``(n, dim)``.
            y: ``(m, dim)``.
            x_weights: ``(n,)``, not negative; normalised to sum 1. Likewise ``y_weights``.
            x_labels: Classes ``(n,)`` or class probabilities ``(n, classes)``. With ``y_labels``, the loss
                is the mean, over the classes that both sides have, of the MMD within each class.
            num_classes: Spares reading the largest label from the device when both labels are classes.
        """
        ranks = self._ranks
        options = (x_weights, y_weights, x_labels, y_labels, num_classes)
        batch = make_batch(x, y, *options, unbiased=self.unbiased, across_ranks=ranks is not None)
        self._watch.observe(batch, self.bandwidth)
        settings = Settings(self.kernel, self.unbiased, self._frequencies.get(x.shape[1], x.device), ranks)
        value, median = evaluate(batch, self.bandwidth, settings)
        if median is not None and eager(x.device):
            self.last_bandwidth = median
        return value

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not any(key.startswith(prefix) for key in state_dict):
            # The checkpoint is from before this loss joined its model. The loss stays as it is.
            state_dict = self.state_dict(prefix=prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)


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

    >>> x = torch.randn(50, 4)
    >>> bool(rf_mmd(x, x) < 1e-12)
    True
    """
    recipe = make_recipe(num_frequencies, kernel, sampling, seed)
    ranks = None if process_group is None else Ranks(process_group)
    options = (x_weights, y_weights, x_labels, y_labels, num_classes)
    batch = make_batch(x, y, *options, unbiased=unbiased, across_ranks=ranks is not None)
    sigma = parse_bandwidth(bandwidth)
    watch_call("rf_mmd", batch, sigma)
    return evaluate(batch, sigma, Settings(kernel, unbiased, shared_draw(recipe, x.shape[1], x.device), ranks))[0]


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

    Its time is quadratic in the rows. The options are those of :class:`RFMMDLoss`, whose value
    converges to this one; as there, the unbiased estimate may be negative. ``backend`` is as in
    :func:`sketch`; both ``"cpp"`` and ``"reference"`` run tiles over BLAS.

    >>> round(float(mmd(torch.tensor([[0.0]]), torch.tensor([[1.0]]), bandwidth=1.0)), 6)
    0.786939
    """
    check_kernel(kernel)
    batch = make_batch(x, y, x_weights, y_weights, x_labels, y_labels, num_classes, unbiased=unbiased)
    sigma = parse_bandwidth(bandwidth)
    watch_call("mmd", batch, sigma)
    return evaluate(batch, sigma, Settings(kernel, unbiased, backend=backend))[0]
