"""The random-feature MMD, ‖Σℓ‖², as a module and as a function."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._features.bandwidth import Bandwidth, Given, frequency_scale, parse_bandwidth
from .._features.frequencies import Draw, make_recipe, shared_draw
from .._features.module import FrequencyModule
from .._runtime.checks import refuse_if
from .._runtime.modes import eager, result_dtype, widest_dtype
from .._runtime.scratch import working_bytes
from .._sketch.function import centered_sketch, to_origin
from .._sketch.hadamard import project
from . import pool
from .advice import BandwidthWatch, warn_of_laplacian_gradient, watch_call
from .pair import Pair, make_estimator, make_pair, weight_sums
from .ranks import Ranks

_POOLED_ROWS = 4096  # Up to here launches cost more than a copy, and n·m is exact in float32.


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
        pair = make_pair(x, y, *options, unbiased=self.unbiased, across_ranks=ranks is not None)
        bandwidth = self.bandwidth
        if isinstance(bandwidth, str):
            bandwidth = pool.median(pair, ranks)
            if eager(x.device):
                self.last_bandwidth = bandwidth
        else:
            self._watch.observe(pair, bandwidth)
        draw = self._frequencies.get(x.shape[1], x.device)
        return random_feature_mmd(pair, draw, bandwidth, self.kernel, self.unbiased, ranks)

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
    pair = make_pair(x, y, *options, unbiased=unbiased, across_ranks=ranks is not None)
    sigma = parse_bandwidth(bandwidth)
    if isinstance(sigma, str):
        sigma = pool.median(pair, ranks)
    else:
        watch_call("rf_mmd", pair, sigma)
    draw = shared_draw(recipe, x.shape[1], x.device)
    return random_feature_mmd(pair, draw, sigma, kernel, unbiased, ranks)


def random_feature_mmd(
    pair: Pair, draw: Draw, bandwidth: Given, kernel: str, unbiased: bool, ranks: Ranks | None
) -> Tensor:
    if pair.x_weights is None and pair.y_weights is None and not unbiased and ranks is None:
        return _plain_mmd(pair, draw.omega, _scale(pair, draw, bandwidth, kernel, result_dtype(pair.x.dtype)))
    sketches, sums, poison = side_sums(pair, draw, bandwidth, kernel, ranks)
    estimator = make_estimator(pair, sums, unbiased)
    means = sketches / estimator.total[..., None]
    distances = (means[0] - means[1]).square().sum(-1)
    if unbiased:
        # Features have norm 1, so a self term is (‖s‖² − q)/(1 − q) = ‖s‖² − (gain − 1)(1 − ‖s‖²).
        distances = distances - ((estimator.gain - 1) * (1 - means.square().sum(-1))).sum(0)
    return ((estimator.share * distances).sum() + estimator.poison + poison).to(result_dtype(pair.x.dtype))


def _scale(pair: Pair, draw: Draw, bandwidth: Given, kernel: str, dtype: torch.dtype) -> Tensor:
    scale = frequency_scale(draw.tail, bandwidth, dtype)
    moving = pair.x.requires_grad or pair.y.requires_grad or scale.requires_grad
    if kernel == "laplacian" and moving and torch.is_grad_enabled():
        warn_of_laplacian_gradient()
    return scale


def _unit_weights(x: Tensor) -> Tensor:
    return torch.ones((1, 1), dtype=result_dtype(x.dtype), device=x.device).expand(x.shape[0], 1)


def _plain_mmd(pair: Pair, omega: Tensor, scale: Tensor) -> Tensor:
    """The everyday loss in as few operations as possible: equal weights, biased, one process."""
    x, y, center = pair.x, pair.y, pool.center(pair)
    n, m = x.shape[0], y.shape[0]
    if not torch.compiler.is_compiling() and n + m <= _POOLED_ROWS and x.nbytes + y.nbytes <= working_bytes() // 8:
        # The slides' ℓ, times n·m: whole numbers, which cancel exactly where the samples are equal.
        weights = torch.full((n + m, 1), m, dtype=scale.dtype, device=x.device)
        weights[n:].fill_(-n)
        difference = centered_sketch(torch.cat([x, y]), omega, weights, scale, center) / (n * m)
    else:
        # On a GPU, weights keep these batches on the kernels that the small ones have compiled.
        first, second = (
            centered_sketch(rows, omega, _unit_weights(rows), scale, center, sharers=2) / rows.shape[0]
            if rows.is_cuda
            else centered_sketch(rows, omega, None, scale, center, sharers=2)
            for rows in (x, y)
        )
        difference = first - second
    return difference.square().sum()


def side_sums(
    pair: Pair, draw: Draw, bandwidth: Given, kernel: str, ranks: Ranks | None
) -> tuple[Tensor, Tensor, Tensor | float]:
    """Σwφ ``(2, classes, 2N)`` and the ``weight_sums`` of both sides over all ranks, in float64; and a poison."""
    wide = widest_dtype(pair.x.device)
    scale, center = _scale(pair, draw, bandwidth, kernel, wide), pool.center(pair)
    sketches = torch.stack(
        [
            centered_sketch(rows, draw.omega, _unit_weights(rows) if w is None else w, scale, center, sharers=2)
            for rows, w in pair.sides()
        ]
    ).to(wide)
    sums = torch.stack([weight_sums(rows, weights) for rows, weights in pair.sides()])
    if ranks is None:
        return sketches, sums, 0.0
    # Each rank has a centre of its own. A signature of its features rides along, to catch a rank that differs.
    probe = torch.ones(pair.x.shape[1], dtype=wide, device=scale.device)
    signature = (project(draw.omega, probe, scale.shape[0]) * scale.detach()).abs().sum()
    parts = (to_origin(sketches, draw.omega, scale, center), sums, signature + pair.poison)
    total = ranks.add_differentiably(torch.cat([part.reshape(-1) for part in parts]))
    all_sketches, all_sums, signatures = total.split([part.numel() for part in parts])
    mismatch = (signatures.detach()[0] / ranks.size - signature).abs()
    poison = 0 * mismatch + refuse_if(
        mismatch > 1e-6 * signature,
        "The ranks use different frequencies. Give all one seed, sampling and bandwidth, and resample() on all.",
    )
    return all_sketches.view_as(sketches), all_sums.view_as(sums), poison
